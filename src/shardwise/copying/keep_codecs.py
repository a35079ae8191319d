"""What `compressors="keep"` stands for."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np

from shardwise.copying.raw_chunks import same_compressors
from shardwise.format.codecs import v2_pipeline, v3_pipeline
from shardwise.format.compressors import LITTLE_ENDIAN, chunk_codecs, describe_codecs
from shardwise.format.documents import named
from shardwise.format.geometry import Shape
from shardwise.format.metadata import ArrayMetadata

# These say how cells become bytes, which is the same in every new array.
_LAYOUT = ("bytes", "endian", "transpose", "vlen-utf8", "vlen-bytes")


def kept_codecs(source: ArrayMetadata, chunks: Shape) -> list[Any]:
    """The codecs for a copy of `source` in these chunks. Those that it cannot have are warned of.

    Of filters only BitRound stays: others, such as Delta on floats, would change values again.
    """
    filters, stages, lost = list[Any](), list[Any](), list[Any]()
    for codec in source.codecs:
        name, settings = named(codec) if source.zarr_format == 3 else (codec["id"], codec)
        if name.removeprefix("numcodecs.") == "bitround":
            # After another filter, it has rounded other numbers than the values.
            bits = settings.get("keepbits")
            if not lost and _has_bitround() and _rounds_nothing(source, bits, chunks):
                filters.append({"name": "numcodecs.bitround", "configuration": {"keepbits": bits}})
            else:
                lost.append(codec)
        elif name not in _LAYOUT:
            (stages if _as_v3(source, [*stages, codec]) != "auto" else lost).append(codec)
    if lost:
        warnings.warn(
            f"compressors='keep' cannot keep {describe_codecs(lost)}. The values are copied as "
            "they read, and stored without it.",
            stacklevel=1,  # Arrays are planned on other threads.
        )
    if lost and not stages:
        return [*filters, *chunk_codecs("auto", source.dtype)[1:]]
    return [*filters, *_as_v3(source, stages)]


def _as_v3(source: ArrayMetadata, stages: list[Any]) -> Any:
    cell = np.dtype(f"V{source.dtype.itemsize}")
    if source.zarr_format == 3:
        pipeline = v3_pipeline([LITTLE_ENDIAN, *stages], cell, 0)
    else:
        pipeline = v2_pipeline("C", stages, cell, 0)
    return same_compressors(replace(source, pipeline=pipeline))


def _has_bitround() -> bool:
    """zarr-python 3.1.2 has it for Zarr v3 only together with an old numcodecs."""
    from zarr.registry import get_codec_class

    try:
        get_codec_class("numcodecs.bitround")
    except (KeyError, ValueError):
        return False
    return True


def _rounds_nothing(source: ArrayMetadata, bits: Any, chunks: Shape) -> bool:
    """Stored cells are rounded already. Absent ones are not, and other chunks may take them in."""
    if source.dtype.kind != "f" or not isinstance(bits, int):
        return False
    spare = max(0, np.finfo(source.dtype).nmant - bits)
    is_round = source.fill.view(f"u{source.dtype.itemsize}").item() % (1 << spare) == 0
    return bool(is_round or chunks == source.geometry.chunks)
