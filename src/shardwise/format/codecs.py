"""Read a list of codecs as the one pipeline that the kernel runs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shardwise.format.documents import Document, named
from shardwise.format.dtypes import has_fixed_size

SHUFFLES = ("noshuffle", "shuffle", "bitshuffle")
_GDAL_SHUFFLES = ("NONE", "BYTE", "BIT")
BLOSC_COMPRESSORS = ("zstd", "lz4", "lz4hc", "zlib", "blosclz")


@dataclass(frozen=True)
class Pipeline:
    """In the order of encoding: transpose, swap bytes, checksum, compress, checksum."""

    order: tuple[int, ...]
    swap_unit: int = 0
    inner_crc: bool = False
    method: str = "raw"
    level: int = 0
    zstd_checksum: bool = False
    blosc: bool = False
    shuffle: str = "noshuffle"
    typesize: int = 1
    blocksize: int = 0
    outer_crc: bool = False

    @property
    def can_encode(self) -> bool:
        """The BloscLZ that we link writes streams for Blosc 2 alone."""
        return self.method != "blosclz"


def split_transposes(codecs: Sequence[Any], rank: int) -> tuple[tuple[int, ...], list[Any]]:
    """The order of axes after any leading `transpose` codecs, and the codecs that follow."""
    order, rest = tuple(range(rank)), list(codecs)
    while rest and named(rest[0])[0] == "transpose":
        step = named(rest.pop(0))[1]["order"]
        if step in ("C", "F"):  # As drafts of the specification wrote it.
            step = range(rank) if step == "C" else range(rank - 1, -1, -1)
        if sorted(step) != list(range(rank)):
            raise ValueError(f"the transpose order {step} does not arrange {rank} axes")
        order = tuple(order[axis] for axis in step)
    return order, rest


def v3_pipeline(codecs: Sequence[Any], dtype: np.dtype[Any], rank: int) -> Pipeline | None:
    """None if the kernel does not know one of the codecs."""
    order, rest = split_transposes(codecs, rank)
    if not rest:
        raise ValueError("no codec turns the array into bytes")
    (serializer, settings), *stages = map(named, rest)
    if serializer not in ("bytes", "endian"):
        return None
    endian = settings.get("endian") or "little"
    if endian not in ("little", "big"):
        raise ValueError(f"the byte order {endian!r} is neither 'little' nor 'big'")
    return _pipeline(order, dtype.newbyteorder(">") if endian == "big" else dtype, stages)


def respelled_v2(codec: Document, dtype: np.dtype[Any]) -> Document:
    """A codec as numcodecs spells it, where netCDF-C and GDAL have their own ways."""
    codec = {  # netCDF-C writes numbers as text.
        key: int(value) if isinstance(value, str) and value.removeprefix("-").isdecimal() else value
        for key, value in codec.items()
    }
    name, level = codec["id"], codec.get("level")
    if name == "shuffle" and codec.get("elementsize") == 0:  # netCDF-C means the type's size.
        is_string = dtype.kind == "S" and dtype.itemsize > 1  # To netCDF-C that is a pointer.
        codec["elementsize"] = 8 if is_string else dtype.itemsize
    elif name == "zstd" and isinstance(level, int) and level >= 1 << 31:  # It has no signs.
        codec["level"] = level - (1 << 32)
    elif name == "blosc" and (word := str(codec.get("shuffle")).upper()) in _GDAL_SHUFFLES:
        codec["shuffle"] = _GDAL_SHUFFLES.index(word)
    elif name == "lzma":  # GDAL's setting, which the stream itself states too.
        codec.pop("delta", None)
    return codec


def v2_pipeline(
    layout: str, codecs: Sequence[Document], dtype: np.dtype[Any], rank: int
) -> Pipeline | None:
    if layout not in ("C", "F"):
        raise ValueError(f"the order {layout!r} is neither 'C' nor 'F'")
    order = tuple(range(rank) if layout == "C" else reversed(range(rank)))
    stages = []
    for codec in codecs:
        settings = dict(codec)
        if settings["id"] == "blosc":
            shuffle = settings.get("shuffle", 1)
            if isinstance(shuffle, int):  # -1 lets the item size choose.
                settings["shuffle"] = SHUFFLES[
                    shuffle if shuffle >= 0 or dtype.itemsize == 1 else 1
                ]
        elif settings["id"] == "crc32c" and settings.get("location") == "start":
            return None
        stages.append((settings.pop("id"), settings))
    return _pipeline(order, dtype, stages)


def _pipeline(
    order: tuple[int, ...], dtype: np.dtype[Any], stages: list[tuple[str, Document]]
) -> Pipeline | None:
    """`dtype` has the stored byte order."""
    if any(name == "blosc" and settings.get("cname") == "snappy" for name, settings in stages):
        raise ValueError(
            "Blosc's snappy compressor is not supported. "
            "Rewrite the array with a tool that has it, such as tensorstore"
        )
    native = dtype == dtype.newbyteorder("=") if has_fixed_size(dtype) else False
    if not has_fixed_size(dtype) or (dtype.names and not native):
        return None
    unit = 0 if native else {"c": dtype.itemsize // 2, "U": 4}.get(dtype.kind, dtype.itemsize)
    pipeline = Pipeline(order, swap_unit=unit)
    if stages and stages[-1][0] == "crc32c":
        pipeline, stages = replace(pipeline, outer_crc=True), stages[:-1]
    if stages and stages[0][0] == "crc32c":
        pipeline, stages = replace(pipeline, inner_crc=True), stages[1:]
    if len(stages) != 1:
        return None if stages else pipeline

    name, settings = stages[0]
    if name == "zstd":
        level = _number(settings, "level", 0, range(-131072, 23))
        return replace(
            pipeline, method=name, level=level, zstd_checksum=bool(settings.get("checksum"))
        )
    if name in ("gzip", "zlib"):
        return replace(pipeline, method=name, level=_number(settings, "level", 5, range(-1, 10)))
    if name != "blosc":
        return None
    method, shuffle = settings.get("cname", "lz4"), settings.get("shuffle", "noshuffle")
    if isinstance(shuffle, int):
        shuffle = SHUFFLES[shuffle]
    if method not in BLOSC_COMPRESSORS or shuffle not in SHUFFLES:
        raise ValueError(f"Blosc has no compressor {method!r} with shuffle {shuffle!r}")
    return replace(
        pipeline,
        blosc=True,
        method=method,
        shuffle=shuffle,
        level=_number(settings, "clevel", 5, range(10)),
        typesize=_number(settings, "typesize", dtype.itemsize, range(1 << 31)) or dtype.itemsize,
        blocksize=_number(settings, "blocksize", 0, range(1 << 31)),
    )


def _number(settings: Document, name: str, default: int, allowed: range) -> int:
    value = default if settings.get(name) is None else settings[name]
    if not isinstance(value, int) or value not in allowed:
        raise ValueError(f"the {name} {value!r} is not from {allowed[0]} to {allowed[-1]}")
    return value
