"""What can be said of a stored chunk without decoding it."""

import struct
from dataclasses import replace

from shardwise.format.codecs import Pipeline
from shardwise.format.compressors import Compressors
from shardwise.format.metadata import ArrayMetadata
from shardwise.kernel import crc32c

_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_BLOSC_LENGTHS = struct.Struct("<4xI4xI")  # Of the cells, and of the whole frame.


def same_compressors(metadata: ArrayMetadata) -> Compressors:
    """An array's compressors as Zarr v3 spells them, or "auto" if it cannot."""
    pipeline = metadata.pipeline
    if pipeline is None or (pipeline.method == "zlib" and not pipeline.blosc):
        return "auto"
    name, settings = pipeline.method, dict[str, object](level=pipeline.level)
    if pipeline.blosc:
        name = "blosc"
        settings = {
            "cname": pipeline.method,
            "clevel": pipeline.level,
            "shuffle": pipeline.shuffle,
            "typesize": pipeline.typesize,
            "blocksize": pipeline.blocksize,
        }
    elif name == "zstd":
        settings["checksum"] = pipeline.zstd_checksum
    compressor = None if name == "raw" else {"name": name, "configuration": settings}
    return [*["crc32c"] * pipeline.inner_crc, compressor, *["crc32c"] * pipeline.outer_crc]


def same_chunks(source: ArrayMetadata, target: ArrayMetadata) -> bool:
    """Whether the source's stored chunks are what the target asks for."""

    def facts(metadata: ArrayMetadata) -> object:
        # A Blosc frame states its own block size and type size.
        pipeline = metadata.pipeline and replace(metadata.pipeline, blocksize=0, typesize=1)
        return metadata.geometry.chunks, metadata.dtype, pipeline

    return source.pipeline is not None and facts(source) == facts(target)


def looks_whole(data: memoryview, pipeline: Pipeline, nbytes: int) -> bool:
    """Whether the checksum, or else the lengths that the frame states, agree with `data`."""
    if pipeline.outer_crc:
        return len(data) > 4 and crc32c(data[:-4]) == _number(data[-4:])
    nbytes += 4 * pipeline.inner_crc
    if pipeline.blosc:
        return len(data) >= 16 and _BLOSC_LENGTHS.unpack_from(data) == (nbytes, len(data))
    if pipeline.method == "zstd":
        return _zstd_frame_length(data) == len(data)
    if pipeline.method == "gzip":
        return _number(data[-4:]) == nbytes
    return len(data) == nbytes


def _zstd_frame_length(data: memoryview) -> int | None:
    """Step from one block's header to the next (RFC 8878, section 3.1.1)."""
    if len(data) < 6 or data[:4] != _ZSTD_MAGIC:
        return None
    flags = data[4]
    single_segment, has_checksum = flags >> 5 & 1, flags >> 2 & 1
    at = 6 - single_segment + (0, 1, 2, 4)[flags & 3] + (single_segment, 2, 4, 8)[flags >> 6]
    while at + 3 <= len(data):
        header = _number(data[at : at + 3])
        repeats_one_byte = header >> 1 & 3 == 1
        at += 3 + (1 if repeats_one_byte else header >> 3)
        if header & 1:
            return at + 4 * has_checksum
    return None


def _number(data: memoryview) -> int:
    return int.from_bytes(data, "little")
