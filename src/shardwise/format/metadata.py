"""What an array's document means."""

import functools
import json
import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwise.errors import ArgumentError, MetadataError
from shardwise.format import limits
from shardwise.format.codecs import (
    Pipeline,
    respelled_v2,
    split_transposes,
    v2_pipeline,
    v3_pipeline,
)
from shardwise.format.compressors import CRC32C, LITTLE_ENDIAN, Compressors, chunk_codecs
from shardwise.format.documents import V2_ARRAY_KEY, V3_KEY, Document, named, to_json
from shardwise.format.dtypes import dump_type, has_fixed_size, parse_type, respelled_v2_fill
from shardwise.format.geometry import Geometry, Shape, ravel, unravel
from shardwise.format.shard_index import IndexFormat

_V3_FIELDS = {
    *("zarr_format", "node_type", "shape", "data_type", "chunk_grid", "chunk_key_encoding"),
    *("fill_value", "codecs", "attributes", "dimension_names", "storage_transformers"),
}


@dataclass(frozen=True, eq=False)
class ArrayMetadata:
    document: Document
    geometry: Geometry
    fill: NDArray[Any]  # 0-d, of the array's type in native byte order.
    codecs: list[Any]  # Those of one chunk, as the document's version of Zarr spells them.
    pipeline: Pipeline | None  # None if the codecs need zarr-python.
    index: IndexFormat | None  # None without sharding.
    key_prefix: tuple[str, ...]
    key_separator: str
    dimension_names: tuple[str | None, ...] | None

    @property
    def zarr_format(self) -> int:
        return int(self.document["zarr_format"])

    @property
    def document_key(self) -> str:
        return V3_KEY if self.zarr_format == 3 else V2_ARRAY_KEY

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.fill.dtype

    @property
    def chunk_nbytes(self) -> int:
        return math.prod(self.geometry.chunks) * self.dtype.itemsize

    def shard_key(self, shard: int) -> str:
        coords = map(str, unravel(shard, self.geometry.shard_grid))
        return self.key_separator.join((*self.key_prefix, *coords)) or "0"

    def shard_number(self, key: str) -> int | None:
        """None for a key that is no shard of this array."""
        grid = self.geometry.shard_grid
        parts = key.split(self.key_separator)[len(self.key_prefix) :] if grid else []
        if len(parts) != len(grid) or 0 in grid or not all(map(str.isdecimal, parts)):
            return None
        shard = ravel([int(part) for part in parts], grid)
        return shard if self.shard_key(shard) == key else None


def parse_array(document: Document, where: str) -> ArrayMetadata:
    try:
        return _parse(document)
    except KeyError as error:
        raise MetadataError(f"{where}: the array's metadata lacks {error}.") from error
    except (ValueError, TypeError, AttributeError, IndexError, OverflowError, SyntaxError) as error:
        raise MetadataError(f"{where}: cannot use this array's metadata: {error}.") from error


def new_array(
    shape: Shape,
    dtype: np.dtype[Any],
    chunks: Shape,
    shards: Shape | None,
    compressors: Compressors = "auto",
    fill_value: Any = None,
    dimension_names: Sequence[str | None] | None = None,
    attributes: Mapping[str, Any] | None = None,
) -> ArrayMetadata:
    """Describe an array in the plainest form of Zarr v3."""
    data_type, fill = dump_type(dtype, fill_value)
    codecs = chunk_codecs(compressors, dtype)
    if shards is not None:
        sharding = {
            "chunk_shape": chunks,
            "codecs": codecs,
            "index_codecs": [LITTLE_ENDIAN, CRC32C],
            "index_location": "end",
        }
        codecs = [{"name": "sharding_indexed", "configuration": sharding}]
    document = {
        "zarr_format": 3,
        "node_type": "array",
        "shape": shape,
        "data_type": data_type,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": shards or chunks}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
        "fill_value": fill,
        "codecs": codecs,
        "attributes": attributes or {},
    }
    if dimension_names is not None:
        document["dimension_names"] = dimension_names
    try:
        return _parse(to_json(document))
    except (ValueError, TypeError) as error:
        raise ArgumentError(f"Cannot create this array: {str(error).rstrip('.')}.") from error


def _parse(document: Document) -> ArrayMetadata:
    """Arrays that differ only in attributes, as a plate's thousands do, share all the rest."""
    attributes = document.get("attributes")
    names = attributes.get("_ARRAY_DIMENSIONS") if isinstance(attributes, dict) else None
    fields = respelled_v2_fill(document) | {"attributes": {"_ARRAY_DIMENSIONS": names}}
    bare = _parse_text(json.dumps(document | fields))
    own = bare.document | {name: document.get(name) for name in fields}
    if "attributes" not in document:
        del own["attributes"]
    return replace(bare, document=own)


@functools.lru_cache(256)
def _parse_text(text: str) -> ArrayMetadata:
    fields = json.loads(text).items()
    document = {sys.intern(key): _field(json.dumps(value)) for key, value in fields}
    if document["zarr_format"] not in (2, 3):
        raise ValueError(f"Zarr format {document['zarr_format']!r} is not supported")
    shape = _shape(document["shape"], "shape", least=0)
    if len(shape) > limits.MAX_RANK:
        raise ValueError(f"it has {len(shape)} axes; the limit is {limits.MAX_RANK}")
    metadata = (_parse_v3 if document["zarr_format"] == 3 else _parse_v2)(document, shape)

    geometry = metadata.geometry
    if metadata.key_separator not in ("/", "."):
        raise ValueError(f"the key separator {metadata.key_separator!r} is neither '/' nor '.'")
    if not metadata.dtype.itemsize:
        raise ValueError(f"the type {metadata.dtype} has no size")
    all_slots = math.prod(filter(None, geometry.shard_grid)) * geometry.slots
    for what, amount, limit in [
        ("bytes in a chunk", metadata.chunk_nbytes, limits.MAX_CHUNK_BYTES),
        ("chunks in a shard", geometry.slots, limits.MAX_CHUNKS_PER_SHARD),
        ("chunks", all_slots, limits.MAX_CHUNKS),
    ]:
        if amount > limit:
            raise ValueError(f"it has {amount:,} {what}; the limit is {limit:,}")
    return metadata


@functools.lru_cache(1024)
def _field(text: str) -> Any:
    """One object for equal fields, such as the codecs of arrays whose shapes differ."""
    return json.loads(text)


def _shape(value: Any, name: str, least: int = 1, rank: int | None = None) -> Shape:
    if not isinstance(value, list) or (rank is not None and len(value) != rank):
        raise ValueError(f"the {name} {value!r} is not a list with one length for each axis")
    if not all(type(n) is int and least <= n <= limits.MAX_AXIS_LENGTH for n in value):
        raise ValueError(f"the {name} {value} needs whole numbers from {least} to 2**61")
    return tuple(value)


def _native(fill: NDArray[Any]) -> NDArray[Any]:
    return fill.astype(fill.dtype.newbyteorder("=")) if has_fixed_size(fill.dtype) else fill


def _are_names(names: Any, rank: int) -> bool:
    return (
        isinstance(names, list)
        and len(names) == rank
        and all(name is None or isinstance(name, str) for name in names)
    )


def _parse_v2(document: Document, shape: Shape) -> ArrayMetadata:
    chunks = _shape(document["chunks"], "chunk shape", rank=len(shape))
    codecs = [*(document.get("filters") or []), *filter(None, [document.get("compressor")])]
    object_codec = codecs[0]["id"] if codecs and document["dtype"] == "|O" else None
    fill = parse_type(document["dtype"], document.get("fill_value"), 2, object_codec)
    codecs = [respelled_v2(codec, fill.dtype) for codec in codecs]
    names = document.get("attributes", {}).get("_ARRAY_DIMENSIONS")
    return ArrayMetadata(
        document,
        Geometry(shape, chunks, chunks),
        _native(fill),
        codecs,
        v2_pipeline(document["order"], codecs, fill.dtype, len(shape)),
        index=None,
        key_prefix=(),
        key_separator=document.get("dimension_separator") or ".",
        dimension_names=tuple(names) if _are_names(names, len(shape)) else None,
    )


def _parse_v3(document: Document, shape: Shape) -> ArrayMetadata:
    for field in document.keys() - _V3_FIELDS:
        value = document[field]
        if not (isinstance(value, dict) and value.get("must_understand") is False):
            raise ValueError(f"the field {field!r} is not supported")
    if document.get("storage_transformers"):
        raise ValueError("storage transformers are not supported")
    grid, grid_settings = named(document["chunk_grid"])
    encoding, key_settings = named(document["chunk_key_encoding"])
    if grid != "regular":
        raise ValueError(f"the chunk grid {grid!r} is not supported")
    if encoding not in ("default", "v2"):
        raise ValueError(f"the chunk key encoding {encoding!r} is not supported")
    names = document.get("dimension_names")
    if names is not None and not _are_names(names, len(shape)):
        raise ValueError(f"dimension_names {names!r} is not one name for each of {len(shape)} axes")

    fill = _native(parse_type(document["data_type"], document["fill_value"], 3))
    shards = _shape(grid_settings["chunk_shape"], "chunk shape", rank=len(shape))
    chunks, codecs, index = _sharding(document["codecs"], shards)
    return ArrayMetadata(
        document,
        Geometry(shape, chunks, shards),
        fill,
        codecs,
        v3_pipeline(codecs, fill.dtype, len(shape)),
        index,
        key_prefix=("c",) if encoding == "default" else (),
        key_separator=key_settings.get("separator", "/" if encoding == "default" else "."),
        dimension_names=None if names is None else tuple(names),
    )


def _sharding(codecs: list[Any], shards: Shape) -> tuple[Shape, list[Any], IndexFormat | None]:
    """The chunks, their codecs and the index, all in terms of the array's own axes.

    A shard that is filtered or compressed as a whole cannot be read in parts, so it is one chunk.
    """
    if not isinstance(codecs, list):
        raise ValueError(f"the codecs {codecs!r} are not a list")
    rank = len(shards)
    order, rest = split_transposes(codecs, rank)
    if len(rest) != 1 or named(rest[0])[0] != "sharding_indexed":
        return shards, codecs, None
    settings = named(rest[0])[1]
    transposed = _shape(settings["chunk_shape"], "inner chunk shape", rank=rank)
    chunks = tuple(transposed[order.index(axis)] for axis in range(rank))
    if any(shard % chunk for shard, chunk in zip(shards, chunks, strict=True)):
        raise ValueError(f"the shards {shards} are no multiple of the chunks {chunks}")
    location = settings.get("index_location", "end")
    if location not in ("start", "end"):
        raise ValueError(f"the index location {location!r} is neither 'start' nor 'end'")

    pipeline = v3_pipeline(settings["index_codecs"], np.dtype("u8"), rank + 1)
    if pipeline is None or pipeline.method != "raw" or pipeline.inner_crc:
        return shards, codecs, None
    index = IndexFormat(
        shape=(*(shard // chunk for shard, chunk in zip(shards, chunks, strict=True)), 2),
        order=tuple((*order, rank)[axis] for axis in pipeline.order),
        big_endian=bool(pipeline.swap_unit),
        checksum=pipeline.outer_crc,
        at_end=location == "end",
    )
    return chunks, [*codecs[:-1], *settings["codecs"]], index
