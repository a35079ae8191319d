"""A dataset as unsharded Zarr v2 with OME-Zarr 0.4, which a server shows and an export writes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from posixpath import join
from typing import Any

import numcodecs
import numpy as np
from numpy.typing import NDArray
from zarr.dtype import VariableLengthBytes, parse_dtype

from shardwise.copying.any_array import stored_behind
from shardwise.copying.block_size import run_of_cells
from shardwise.copying.dataset import ArrayNode, Dataset
from shardwise.copying.raw_chunks import looks_whole
from shardwise.engine.shard_reader import read_stored
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import muted
from shardwise.format import ome
from shardwise.format.cf import mark_cell
from shardwise.format.codecs import SHUFFLES, Pipeline
from shardwise.format.documents import Document, node_files, to_json
from shardwise.format.dtypes import has_fixed_size, parse_type, storable_dtype
from shardwise.format.geometry import (
    Box,
    Geometry,
    Shape,
    blocks_touched,
    relative_to,
    whole_box,
)
from shardwise.hierarchy.downgrade_ome import downgraded
from shardwise.stores.base import Store

# The most in a chunk whose shape no Zarr source decides.
_CHUNK_BYTES = 16 << 20
_LEAST_CHUNK_BYTES = 1 << 20
_ENCODED_ANEW = Pipeline((), blosc=True, method="lz4", level=5, shuffle="shuffle")
_OBJECT_CODECS = {"T": "vlen-utf8", "O": "vlen-bytes"}


class V2Array:
    """A Zarr source keeps its chunks, and their bytes too where Zarr v2 has their codecs."""

    def __init__(self, node: ArrayNode, *, is_level: bool, is_variable: bool = False) -> None:
        """An image's level has its axes in the image. xarray may open a variable of a group."""
        self.cells, self.source = node.cells, stored_behind(node.cells)
        self.dtype, shape = storable_dtype(node.cells.dtype), tuple(node.cells.shape)
        chunks = _chunk_shape(node)
        self.geometry = Geometry(shape, chunks, chunks)
        self._kept = _v2_pipeline(self.source)
        pipeline = self._kept or _ENCODED_ANEW
        self._stored_dtype = self.dtype.newbyteorder(">") if pipeline.swap_unit else self.dtype
        self._fill = np.zeros((), self.dtype)
        if node.fill_value is not None:
            self._fill[()] = node.fill_value
        names = None if is_level else node.dimension_names if shape else ()
        attributes, fill = _with_names(node.attributes, names, self._fill, is_variable)
        name, fill_value = _dump_type(self._stored_dtype, fill)
        object_codec = _OBJECT_CODECS.get(self.dtype.kind)
        self.document: Document = {
            "zarr_format": 2,
            "shape": shape,
            "chunks": chunks,
            "dtype": name,
            "fill_value": fill_value,
            "order": "C" if list(pipeline.order) == sorted(pipeline.order) else "F",
            "filters": [{"id": object_codec}] if object_codec else None,
            "compressor": _compressor(pipeline),
            "dimension_separator": "/",
            "attributes": attributes,
        }
        # Whether a chunk that is left out reads as it does in the source.
        self.is_sparse = fill is not None and _all_same(
            parse_type(name, fill_value, 2, object_codec).astype(self.dtype), self._fill
        )

    def coords_of(self, key: str) -> Shape | None:
        """None for a key that is no chunk of this array."""
        grid, parts = self.geometry.chunk_grid, key.split("/")
        if not grid:
            return () if key == "0" else None
        if len(parts) != len(grid) or not all(p.isdecimal() and len(p) < 20 for p in parts):
            return None
        coords = tuple(map(int, parts))
        return coords if chunk_key(coords) == key and all(np.less(coords, grid)) else None

    def chunks_in(self, box: Box) -> Iterator[tuple[Shape, memoryview]]:
        """The chunks of a box that consists of whole ones, but for those that may be left out."""
        wanted = blocks_touched(box, self.geometry.chunks)
        if self.source and self._kept:
            yield from self._passed_on(self.source, self._kept, list(wanted))
            return
        values: Any = np.asarray(self.cells[box])
        for coords in wanted:
            part = values[(*relative_to(self.geometry.chunk_box(coords), box), ...)]
            part = part.astype(self.dtype, copy=False)
            if not (self.is_sparse and _all_same(part, self._fill)):
                yield coords, self._encode(part)

    def _passed_on(
        self, source: StoredArray, pipeline: Pipeline, wanted: list[Shape]
    ) -> Iterator[tuple[Shape, memoryview]]:
        absent = {source.geometry.chunk_key(coords): coords for coords in wanted}
        batch, stop = read_stored(source, list(absent)), 0
        for key, length in zip(batch.keys.tolist(), batch.lengths.tolist(), strict=True):
            coords, data = absent.pop(key), batch.data[stop : (stop := stop + length)]
            if not looks_whole(data, pipeline, source.metadata.chunk_nbytes) or (
                pipeline.method == "zstd" and not pipeline.blosc and _lacks_size(data)
            ):
                # Decoding either names the damage, or shows that the frame is only unusual.
                values = np.asarray(self.cells[self.geometry.chunk_box(coords)])
                if pipeline.method == "zstd":
                    yield coords, self._encode(values)
                    continue
            yield coords, data[:-4] if pipeline.outer_crc else data
        if absent and not self.is_sparse:
            blank = self._encode(np.broadcast_to(self._fill, self.geometry.chunks))
            yield from ((coords, blank) for coords in absent.values())

    def _encode(self, values: NDArray[Any]) -> memoryview:
        document, is_fixed = self.document, has_fixed_size(self.dtype)
        dtype = self._stored_dtype if is_fixed else np.dtype(object)
        chunk: Any = np.full(self.geometry.chunks, self._fill, dtype, document["order"])
        chunk[(*whole_box(values.shape), ...)] = values
        chunk = chunk.ravel("K")
        if is_fixed:  # The codecs take no dates or records, but need the size of an item.
            chunk = chunk.view(f"S{dtype.itemsize}")
        for codec in filter(None, [*(document["filters"] or ()), document["compressor"]]):
            chunk = numcodecs.get_codec(codec).encode(chunk)
        return memoryview(bytes(chunk.data if isinstance(chunk, np.ndarray) else chunk))


@dataclass(frozen=True)
class V2Dataset:
    arrays: dict[str, V2Array]
    documents: dict[str, Document]  # Of all nodes by path, each with its "attributes".
    files: dict[str, tuple[Store, str]]  # Those that are not Zarr.

    @classmethod
    def of(cls, dataset: Dataset) -> "V2Dataset":
        levels = {
            ome.member_path(path, level)
            for path, attributes in dataset.groups.items()
            for multiscale in ome.multiscales_of(attributes)
            for level in ome.level_paths(multiscale)
        }
        nodes = dict(dataset.arrays)
        for path, derived in dataset.derived.items():
            parent = nodes[derived.parent]
            cells = derived.derive(parent.cells)
            nodes[path] = ArrayNode(cells, parent.fill_value, None, derived.attributes)
        arrays = {
            path: V2Array(node, is_level=path in levels, is_variable=bool(path))
            for path, node in nodes.items()
        }
        groups = {
            path: {"zarr_format": 2, "attributes": downgraded(own, join(dataset.where, path))}
            for path, own in dataset.groups.items()
        }
        documents = groups | {path: array.document for path, array in arrays.items()}
        return cls(arrays, documents, dataset.files)

    def consolidated(self) -> Document:
        """What `.zmetadata` holds."""
        files = {
            join(path, key): file
            for path, document in sorted(self.documents.items())
            for key, file in node_files(document).items()
        }
        return {"zarr_consolidated_format": 1, "metadata": files}


def chunk_key(coords: Shape) -> str:
    return "/".join(map(str, coords)) or "0"


def _chunk_shape(node: ArrayNode) -> Shape:
    cells = node.cells
    if stored_behind(cells):
        return tuple(cells.chunks)
    unit = tuple(max(1, min(pair)) for pair in zip(cells.chunks, cells.shape, strict=True))
    if math.prod(unit) * cells.dtype.itemsize > _CHUNK_BYTES:
        return run_of_cells(unit, cells.dtype, _CHUNK_BYTES)
    grid = Geometry(tuple(cells.shape), unit, unit).chunk_grid[-2:]  # Strips and tiles are joined.
    counts = run_of_cells(grid, cells.dtype, _LEAST_CHUNK_BYTES // math.prod(unit))
    return (*unit[:-2], *(count * length for count, length in zip(counts, unit[-2:], strict=True)))


def _v2_pipeline(source: StoredArray | None) -> Pipeline | None:
    """The source's codecs, if Zarr v2 has them but for a checksum at the end."""
    if not source or not (pipeline := source.metadata.pipeline) or pipeline.inner_crc:
        return None
    straight = sorted(pipeline.order)
    return pipeline if straight and list(pipeline.order) in (straight, straight[::-1]) else None


def _compressor(pipeline: Pipeline) -> Document | None:
    if not pipeline.blosc:
        return (
            None if pipeline.method == "raw" else {"id": pipeline.method, "level": pipeline.level}
        )
    shuffle = SHUFFLES.index(pipeline.shuffle)
    settings = {"cname": pipeline.method, "clevel": pipeline.level, "shuffle": shuffle}
    return {"id": "blosc", **settings, "blocksize": 0}


def _lacks_size(frame: memoryview) -> bool:
    """The numcodecs of zarr-python 2 refuses a zstd frame that does not state its decoded size."""
    return not frame[4] & 0xE0


def _with_names(
    attributes: Document,
    names: tuple[str | None, ...] | None,
    fill: NDArray[Any],
    is_variable: bool,
) -> tuple[Document, NDArray[Any] | None]:
    """The attributes and the fill value. Where a v2 array has names, xarray masks the latter."""
    attributes = to_json(attributes)
    if names is None or None in names:
        return attributes, fill
    attributes["_ARRAY_DIMENSIONS"] = list(names)
    if attributes.get("_FillValue") is not None:
        if (mark := _mark(attributes, fill.dtype)) is not None:
            del attributes["_FillValue"]
        return attributes, mark
    if fill.dtype.kind == "f" and np.isnan(fill):
        return attributes, fill
    # A lone array may be large and sparse, and without a fill value every chunk must be stored.
    return (attributes, None) if is_variable else (attributes | {"_FillValue": None}, fill)


def _mark(attributes: Document, dtype: np.dtype[Any]) -> NDArray[Any] | None:
    given = attributes["_FillValue"]
    if dtype.kind in "iuf":
        cell = mark_cell("_FillValue", dtype, attributes)
        return None if cell is None else np.asarray(cell)
    if dtype.kind == "S":  # In base 64, as a fill value is.
        return np.asarray(parse_type(dtype.str, given, 2))
    return np.array(given, dtype) if dtype.kind in "bUT" else None


def _dump_type(dtype: np.dtype[Any], fill: NDArray[Any] | None) -> tuple[Any, Any]:
    """The `dtype` and `fill_value` of a v2 document."""
    with muted():  # That some types await a specification.
        kind: Any = (
            VariableLengthBytes() if dtype.kind == "O" else parse_dtype(dtype, zarr_format=2)
        )
        value = None if fill is None else kind.to_json_scalar(fill[()], zarr_format=2)
        return to_json(kind.to_json(2)["name"]), to_json(value)


def _all_same(values: NDArray[Any], fill: NDArray[Any]) -> bool:
    """By their bits, so that NaN equals itself and -0.0 is not 0."""
    if not has_fixed_size(fill.dtype):
        return bool((values == fill).all())
    size = fill.dtype.itemsize
    bits = f"u{size}" if size in (1, 2, 4, 8) else f"V{size}"
    return bool((values.view(bits) == fill.view(bits)).all())
