"""Move stored chunks into other shards, without decoding them."""

import itertools
import struct
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from shardwise.copying.sparse import Occupancy
from shardwise.engine.commit import Cover, Encoded, commit_shard
from shardwise.engine.read import read
from shardwise.engine.requests import box_request
from shardwise.engine.shard_reader import StoredChunks, read_stored
from shardwise.engine.shards import Shard
from shardwise.engine.stored_array import StoredArray
from shardwise.format.codecs import Pipeline
from shardwise.format.compressors import Compressors
from shardwise.format.geometry import Box, ceil_div
from shardwise.format.metadata import ArrayMetadata
from shardwise.format.selection import Indices
from shardwise.kernel import crc32c
from shardwise.threads import prefetched


def repack_shard(
    occupancy: Occupancy,
    target: StoredArray,
    number: int,
    batch_bytes: int,
    check: Callable[[], None],
    note: Callable[[Indices, StoredChunks], None] = lambda *_: None,
) -> None:
    """About `batch_bytes`, or one chunk, are held at a time. `check` is as for `copy_shard`.

    `note` sees each batch with its new slots, in the order in which they are stored.
    """
    source, geometry = occupancy.source, target.geometry

    def read_batch(keys: Indices) -> StoredChunks:
        _check(source, batch := read_stored(source, keys))
        return batch

    def produce(_: Shard | None) -> Iterator[Encoded]:
        ahead = 2 if source.store.concurrency > 1 else 0  # Requests stay in flight meanwhile.
        keys = _batches(occupancy, geometry.shard_box(number), ceil_div(batch_bytes, 1 + ahead))
        if ahead and keys:  # With the first chunk, the shard's folder and file can be made.
            keys[:1] = filter(len, np.split(keys[0], [1]))
        for batch in prefetched(read_batch, keys, ahead) if ahead else map(read_batch, keys):
            coords = source.geometry.chunk_coords(batch.keys)
            slots = coords % geometry.chunks_per_shard @ geometry.slot_keys
            note(slots, batch)
            yield Encoded(slots, batch.lengths, [batch.data])
        check()

    commit_shard(target, number, produce, Cover.ALL)


def _check(source: StoredArray, batch: StoredChunks) -> None:
    geometry, pipeline = source.geometry, source.metadata.pipeline
    nbytes = source.metadata.chunk_nbytes
    assert pipeline
    for at, (start, stop) in enumerate(itertools.pairwise([0, *batch.lengths.cumsum().tolist()])):
        if not looks_whole(batch.data[start:stop], pipeline, nbytes):
            # Decoding either names the damage, or shows that the frame is only unusual.
            coords = tuple(geometry.chunk_coords(batch.keys[at]).tolist())
            read(source, box_request(geometry.chunk_box(coords)))


def _batches(occupancy: Occupancy, box: Box, batch_bytes: int) -> list[Indices]:
    """The keys of the source's chunks under `box`, in the order in which they are stored."""
    source, geometry = occupancy.source, occupancy.source.geometry
    if source.metadata.index is None:
        keys = occupancy.shards_in(box)
        sizes = np.full(len(keys), source.metadata.chunk_nbytes)
    else:
        found = [np.zeros((2, 0), np.int64)]
        for number, shard, coords in occupancy.chunks_in(box):
            slots = coords % geometry.chunks_per_shard @ geometry.slot_keys
            slots = slots[np.argsort(shard.index[slots, 0])]
            found.append(np.stack([number * geometry.slots + slots, shard.index[slots, 1]]))
        keys, sizes = np.concatenate(found, axis=1)
    borders = np.flatnonzero(np.diff((sizes.cumsum() - sizes) // batch_bytes)) + 1
    return list(filter(len, np.split(keys, borders)))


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
