"""The chunks and shards of a new array."""

import math
from typing import Any, Literal

import numpy as np

from shardwise.errors import ArgumentError
from shardwise.format.axes import Names, PerAxis, per_axis
from shardwise.format.geometry import Shape, ceil_div

Chunks = PerAxis | Literal["auto"]
Shards = PerAxis | Literal["auto"] | None

_CHUNK_BYTES = 128 << 10
_SHARD_BYTES = 128 << 20


def choose_layout(
    shape: Shape, dtype: np.dtype[Any], chunks: Chunks, shards: Shards, names: Names
) -> tuple[Shape, Shape | None]:
    """Fill in whatever is "auto" or left out, and check the rest."""
    rank = len(shape)
    given_chunks = (None,) * rank if _is_auto(chunks) else per_axis(chunks, rank, names, "chunks")
    given_shards = (
        (None,) * rank
        if _is_auto(shards) or shards is None
        else per_axis(shards, rank, names, "shards")
    )
    extent = [n or 1 << 20 for n in shape]
    bounds = [shard or n for shard, n in zip(given_shards, extent, strict=True)]
    chunk_shape = _grow(
        given_chunks, (1,) * rank, bounds, _CHUNK_BYTES // dtype.itemsize, given_shards
    )
    if shards is None:
        return chunk_shape, None
    shard_shape = _grow(
        given_shards, chunk_shape, extent, _SHARD_BYTES // dtype.itemsize, (None,) * rank
    )
    if any(shard % chunk for shard, chunk in zip(shard_shape, chunk_shape, strict=True)):
        pairs = list(zip(shard_shape, chunk_shape, strict=True))
        below = tuple(max(1, shard // chunk) * chunk for shard, chunk in pairs)
        above = tuple(ceil_div(shard, chunk) * chunk for shard, chunk in pairs)
        nearby = " or ".join(map(str, dict.fromkeys([below, above])))
        raise ArgumentError(
            f"shards {shard_shape} are no multiple of chunks {chunk_shape}. Try shards {nearby}."
        )
    return chunk_shape, shard_shape


def _is_auto(value: Any) -> bool:
    return isinstance(value, str) and value == "auto"


def _grow(given: Any, unit: Shape, bounds: list[int], cells: int, divides: Any) -> Shape:
    """Double the last three free axes in turn, then the others, up to about `cells`."""
    block = [n or size for n, size in zip(given, unit, strict=True)]
    free = [axis for axis in reversed(range(len(block))) if given[axis] is None]
    for axes in (free[:3], free[3:]):
        while 2 * math.prod(block) <= cells:
            open_axes = [
                a for a in axes if block[a] < bounds[a] and not (divides[a] or 0) % (2 * block[a])
            ]
            if not open_axes:
                break
            axis = min(open_axes, key=block.__getitem__)
            block[axis] = min(2 * block[axis], ceil_div(bounds[axis], unit[axis]) * unit[axis])
    return tuple(block)
