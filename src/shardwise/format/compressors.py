"""The codecs of a new array, from the `compressors` that a user gives."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from shardwise.errors import ArgumentError
from shardwise.format.codecs import BLOSC_COMPRESSORS
from shardwise.format.documents import Document, named, to_json
from shardwise.format.dtypes import has_fixed_size

# "auto", "fast", None, a name such as "blosc-zstd:5", a codec dict, a zarr-python codec, or a list.
Compressors = Any

LITTLE_ENDIAN = {"name": "bytes", "configuration": {"endian": "little"}}
CRC32C = {"name": "crc32c"}

# Codecs that work on an array's values, and those that turn them into bytes.
_FILTERS = (
    *("transpose", "bitround", "scale_offset", "cast_value"),
    *(f"numcodecs.{name}" for name in ("astype", "bitround", "delta", "fixedscaleoffset")),
    *("numcodecs.packbits", "numcodecs.quantize"),
)
_SERIALIZERS = ("bytes", "vlen-utf8", "vlen-bytes", "numcodecs.pcodec", "numcodecs.zfpy")

_DEFAULT_LEVELS = {"zstd": 3, "gzip": 5, "blosc-zstd": 1} | {
    f"blosc-{name}": 5 for name in BLOSC_COMPRESSORS if name != "zstd"
}


def chunk_codecs(compressors: Compressors, dtype: np.dtype[Any]) -> list[Document]:
    if isinstance(compressors, str) and (word := compressors.strip().lower()) in ("auto", "fast"):
        compressors = [_preset(word, dtype), CRC32C]
    elif isinstance(compressors, str):
        compressors = compressors.split(",")
    elif not isinstance(compressors, list | tuple):
        compressors = [compressors]
    serializer: dict[str, Document] = {"T": {"name": "vlen-utf8"}, "O": {"name": "vlen-bytes"}}
    codecs = list(filter(None, (_codec(compressor, dtype) for compressor in compressors)))
    if not any(codec["name"] in _SERIALIZERS for codec in codecs):
        filters = list(itertools.takewhile(lambda codec: codec["name"] in _FILTERS, codecs))
        codecs.insert(len(filters), serializer.get(dtype.kind, LITTLE_ENDIAN))
    return codecs


def describe_codecs(codecs: list[Any]) -> str:
    """A short form such as "blosc-zstd:1, crc32c"."""
    names = []
    for codec in codecs:
        name, settings = (codec["id"], codec) if "id" in codec else named(codec)
        level = settings.get("clevel", settings.get("level"))
        if name == "blosc":
            name = f"blosc-{settings.get('cname')}"
        if name != "bytes":
            names.append(name if level is None else f"{name}:{level}")
    return ", ".join(names) or "none"


def _preset(name: str, dtype: np.dtype[Any]) -> str | Document:
    """The compressor of "auto" or "fast". docs/performance.md has the measurements behind them."""
    if not has_fixed_size(dtype):
        return "zstd"
    if name == "auto":
        return "blosc-zstd"
    shuffle = "bitshuffle" if dtype.itemsize == 1 else "shuffle"
    return {"name": "blosc", "configuration": {"cname": "lz4", "shuffle": shuffle}}


def _codec(compressor: Any, dtype: np.dtype[Any]) -> Document | None:
    if isinstance(compressor, str):
        compressor = _from_text(compressor)
    elif hasattr(compressor, "to_dict"):
        compressor = compressor.to_dict()
    if compressor is None:
        return None
    if not isinstance(compressor, Mapping) or "name" not in compressor:
        raise _unknown(compressor)

    name, settings = named(to_json(compressor))
    if name == "zstd":
        settings = {"level": 3, "checksum": False} | settings
    elif name == "gzip":
        settings = {"level": 5} | settings
    elif name == "blosc":
        defaults = {"cname": "zstd", "clevel": 5, "shuffle": "shuffle", "blocksize": 0}
        settings = defaults | {key: value for key, value in settings.items() if value is not None}
        # zarr-python's codec says 1 until it meets an array, which would turn shuffling off.
        if settings.get("typesize", 1) == 1:
            settings["typesize"] = dtype.itemsize if dtype.itemsize < 256 else 1
    # zarr-python wants a configuration for numcodecs' codecs, even an empty one.
    is_bare = not settings and not name.startswith("numcodecs.")
    return {"name": name} if is_bare else {"name": name, "configuration": settings}


def _from_text(text: str) -> Document | None:
    name, colon, digits = (part.strip() for part in text.lower().replace("_", "-").partition(":"))
    name = {"blosc": "blosc-zstd", "lz4": "blosc-lz4"}.get(name, name)
    if name in ("none", "raw", "crc32c") and not colon:
        return CRC32C if name == "crc32c" else None
    if name not in _DEFAULT_LEVELS or (colon and not digits.removeprefix("-").isdecimal()):
        raise _unknown(text)
    level = int(digits) if colon else _DEFAULT_LEVELS[name]
    if name.startswith("blosc-"):
        settings = {"cname": name.removeprefix("blosc-"), "clevel": level}
        return {"name": "blosc", "configuration": settings}
    return {"name": name, "configuration": {"level": level}}


def _unknown(compressor: Any) -> ArgumentError:
    return ArgumentError(
        f"compressors: {compressor!r} is not known. Give 'auto' or 'fast' alone; or 'none', "
        f"'crc32c', a Zarr v3 codec, or one of {', '.join(_DEFAULT_LEVELS)} with an optional "
        "level, as in 'zstd:5'."
    )
