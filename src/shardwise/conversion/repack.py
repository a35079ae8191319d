"""Move stored chunks into other shards, without decoding them."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shardwise.conversion.frames import looks_whole
from shardwise.conversion.occupancy import Occupancy
from shardwise.conversion.small_files import fetch_files
from shardwise.engine.commit import Cover, Encoded, commit_shard
from shardwise.engine.plans import box_request
from shardwise.engine.read import read
from shardwise.engine.shards import Shard
from shardwise.engine.stored import StoredArray
from shardwise.errors import StoreError
from shardwise.format.geometry import Box
from shardwise.format.selection import Indices
from shardwise.format.shard_index import ABSENT


class Batch(NamedTuple):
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


def _check(source: StoredArray, batch: Batch) -> None:
    pipeline, nbytes = source.metadata.pipeline, source.metadata.chunk_nbytes
    assert pipeline
    for at, (start, stop) in enumerate(itertools.pairwise([0, *batch.lengths.cumsum().tolist()])):
        if not looks_whole(batch.data[start:stop], pipeline, nbytes):
            # Decoding either names the damage, or shows that the frame is only unusual.
            read(source, box_request(source.geometry.chunk_box(batch.coords[at].tolist())))


def _from_files(occupancy: Occupancy, box: Box, batch_bytes: int) -> Iterator[Batch]:
    source, numbers = occupancy.source, occupancy.shards_in(box)
    step = max(1, batch_bytes // source.metadata.chunk_nbytes)
    for at in range(0, len(numbers), step):
        data, lengths = fetch_files(source, some := numbers[at : at + step])
        stored = lengths != ABSENT
        coords = np.column_stack(np.unravel_index(some[stored], source.geometry.shard_grid))
        yield Batch(coords, lengths[stored], data)


def _from_shards(occupancy: Occupancy, box: Box, batch_bytes: int) -> Iterator[Batch]:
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
                yield Batch(coords[run], (stops[run] - starts[run]), chunks)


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
