"""Layouts for arrays that grow along one axis.

Chunks are one step long there. A new step then leaves the bytes of all earlier ones in their
place, where a reader that holds an older index of the shard still finds them.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from shardwise.format.axes import Names, PerAxis
from shardwise.format.geometry import Shape, ceil_div
from shardwise.layout.choose import Chunks, Shards, choose_layout, gather_needs, given_lengths
from shardwise.layout.cost_model import StorageKind
from shardwise.layout.read_patterns import Reads
from shardwise.layout.search import Needs, rank_chunks

# An append rewrites the last shard, so on average it writes 8.5 times the bytes of one step.
_APPENDED_STEPS = 16
_PLANNED_STEPS = 365  # The length of a series that chunks are planned for.
_MIN_CHUNK_BYTES = 16 << 10
# Steps as small as a coordinate's lie in files of one chunk, which a reader takes in one request.
_SMALL_STEP_BYTES = 1 << 10
_SMALL_STEPS_FILE_BYTES = 128 << 10

# Each flush of a stream adds an index to its shard. In a bucket it uploads all of the shard again.
_STREAMED_STEPS = 64
_STREAMED_SHARD_BYTES = {"local": 512 << 20, "remote": 32 << 20}


def appended_needs(
    axis: int,
    shape: Shape,
    dtype: np.dtype[Any],
    chunks: Chunks,
    shards: Shards,
    names: Names,
    storage: StorageKind,
    *,
    reads: Reads,
    writes: PerAxis | None,
) -> Needs:
    """Like `gather_needs`, for an array that will get a few steps at a time along `axis`."""
    planned = _with(shape, axis, _PLANNED_STEPS)
    if not reads:
        maps = "planes" if axis < len(shape) - 2 else _with(planned, axis, 1)
        reads = [maps, _with((1,) * len(shape), axis, _PLANNED_STEPS)]
    needs = gather_needs(planned, dtype, chunks, shards, names, "local", reads=reads, writes=writes)
    step_nbytes = max(1, needs.nbytes // _PLANNED_STEPS)
    is_small = step_nbytes <= _SMALL_STEP_BYTES
    in_file = _SMALL_STEPS_FILE_BYTES // step_nbytes if is_small else _APPENDED_STEPS
    in_file = needs.writes[axis] or in_file
    if is_small and not any(needs.chunks) and not any(needs.shards or ()):
        needs = replace(needs, chunks=_with(needs.extent, axis, in_file), shards=None)
    depth = needs.chunks[axis] or 1
    needs = replace(
        needs,
        chunks=_with(needs.chunks, axis, depth),
        shards=needs.shards
        and _with(needs.shards, axis, needs.shards[axis] or ceil_div(in_file, depth) * depth),
        min_chunk_bytes=max(needs.min_chunk_bytes, _MIN_CHUNK_BYTES),
    )
    now = gather_needs(shape, dtype, chunks, shards, names, storage, reads=reads, writes=writes)
    return replace(now, chunks=rank_chunks(needs)[0], shards=needs.shards)


def streamed_layout(
    step: Shape,
    dtype: np.dtype[Any],
    chunks: Chunks,
    shards: Shards,
    names: Names,
    storage: StorageKind,
) -> tuple[Shape, Shape | None]:
    """For an image that gets one `step` after the other along its first axis."""
    depth, *across = given_lengths(chunks, 1 + len(step), names, "chunks")
    depth = depth or 1
    shape, wanted = (depth, *step), (depth, *across)
    if shards is None:
        return choose_layout(shape, dtype, wanted, None, names, storage)
    length, *wide = given_lengths(shards, 1 + len(step), names, "shards")
    chunks, row = choose_layout(shape, dtype, wanted, (length or depth, *wide), names, storage)
    assert row
    fitting = _STREAMED_SHARD_BYTES[storage] // (math.prod(row) * dtype.itemsize)
    return chunks, (length or depth * max(1, min(fitting, _STREAMED_STEPS // depth)), *row[1:])


def _with(lengths: tuple[Any, ...], axis: int, length: int) -> tuple[Any, ...]:
    return (*lengths[:axis], length, *lengths[axis + 1 :])
