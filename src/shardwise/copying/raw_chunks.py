"""Move stored chunks into other shards, without decoding them."""

import itertools
import struct
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shardwise.copying.sparse import Occupancy
from shardwise.engine.commit import Cover, Encoded, commit_shard
from shardwise.engine.read import read
from shardwise.engine.requests import box_request
from shardwise.engine.shards import Shard
from shardwise.engine.small_files import fetch_files
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import StoreError
from shardwise.format.codecs import Pipeline
from shardwise.format.compressors import Compressors
from shardwise.format.geometry import Box
from shardwise.format.metadata import ArrayMetadata
from shardwise.format.selection import Indices
from shardwise.format.shard_index import ABSENT
from shardwise.kernel import crc32c


class RawChunks(NamedTuple):
    """Stored chunks, whose bytes follow each other in `data`."""

    coords: Indices
    lengths: Indices
    data: memoryview


def repack_shard(occupancy: Occupancy, target: StoredArray, number: int, batch_bytes: int) -> None:
    """About `batch_bytes`, or one chunk, are in memory at a time."""
    source, geometry = occupancy.source, target.geometry
    batches = _from_shards if source.metadata.index else _from_files

    def produce(_: Shard | None) -> Iterator[Encoded]:
        for batch in batches(occupancy, geometry.shard_box(number), batch_bytes):
            _check(source, batch)
            slots = batch.coords % geometry.chunks_per_shard @ geometry.slot_keys
            yield Encoded(slots, batch.lengths, [batch.data])

    commit_shard(target, number, produce, Cover.ALL)


def _check(source: StoredArray, batch: RawChunks) -> None:
    pipeline, nbytes = source.metadata.pipeline, source.metadata.chunk_nbytes
    assert pipeline
    for at, (start, stop) in enumerate(itertools.pairwise([0, *batch.lengths.cumsum().tolist()])):
        if not looks_whole(batch.data[start:stop], pipeline, nbytes):
            # Decoding either names the damage, or shows that the frame is only unusual.
            read(source, box_request(source.geometry.chunk_box(batch.coords[at].tolist())))


def _from_files(occupancy: Occupancy, box: Box, batch_bytes: int) -> Iterator[RawChunks]:
    source, numbers = occupancy.source, occupancy.shards_in(box)
    step = max(1, batch_bytes // source.metadata.chunk_nbytes)
    for at in range(0, len(numbers), step):
        data, lengths = fetch_files(source, some := numbers[at : at + step])
        stored = lengths != ABSENT
        coords = np.column_stack(np.unravel_index(some[stored], source.geometry.shard_grid))
        yield RawChunks(coords, lengths[stored], data)


def _from_shards(occupancy: Occupancy, box: Box, batch_bytes: int) -> Iterator[RawChunks]:
    source, geometry = occupancy.source, occupancy.source.geometry
    for number, shard, coords in occupancy.chunks_in(box):
        places = shard.index[coords % geometry.chunks_per_shard @ geometry.slot_keys]
        order = np.argsort(places[:, 0])
        coords, starts, stops = coords[order], places[order, 0], places[order].sum(axis=1)
        apart = (starts[1:] - stops[:-1] > source.store.gap) | (np.diff(starts // batch_bytes) > 0)
        for run in np.split(np.arange(len(order)), np.flatnonzero(apart) + 1):
            if len(run):
                first = int(starts[run[0]])
                data = _read_range(source, number, shard, first, int(stops[run].max()))
                spans = map(slice, (starts[run] - first).tolist(), (stops[run] - first).tolist())
                chunks = memoryview(b"".join(map(data.__getitem__, spans)))
                yield RawChunks(coords[run], (stops[run] - starts[run]), chunks)


def _read_range(
    source: StoredArray, number: int, shard: Shard, start: int, stop: int
) -> memoryview:
    if shard.file:
        try:
            return shard.file.read(start, stop)
        except OSError as error:
            raise source.failure(number, error) from error
    key = source.metadata.shard_key(number)
    if (fetched := source.store.read(key, start, stop, shard.version)) is None:
        raise StoreError(f"{source.store}: shard {key!r} was deleted while it was read.")
    return fetched.data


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
