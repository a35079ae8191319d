"""Whether to copy directly or through temporary arrays, and with how many tasks at a time."""

import functools
import math
from dataclasses import replace
from typing import NamedTuple

from shardwise.copying.block_size import Copy, choose_block, round_up, with_length
from shardwise.format.geometry import Geometry, Shape, ceil_div, grid_shape

# Writing a temporary array costs about as much as reading the source this many times.
_STAGING_COST = 2
# Every task of the next pass reads the index of many temporary shards, which must stay small.
_TEMPORARY_SLOTS = 4096
_TEMPORARY_CHUNK_BYTES = 1 << 20
_MAX_PASSES = 5


class Hop(NamedTuple):
    """One pass over the data."""

    copy: Copy
    block: Shape


class Route(NamedTuple):
    hops: tuple[Hop, ...]  # All but the last write temporary arrays.
    workers: int

    @property
    def cost(self) -> float:
        rereads = sum(hop.copy.rereads(hop.block) for hop in self.hops)
        return (rereads + _STAGING_COST * (len(self.hops) - 1)) * (1 + 1 / self.workers)

    @property
    def memory(self) -> int:
        return max(hop.copy.memory(hop.block, self.workers) for hop in self.hops)


@functools.lru_cache(256)
def choose_route(copy: Copy, memory: int, workers: int, passes: int = _MAX_PASSES) -> Route | None:
    """Fewer tasks and threads work at once if that leaves room for better blocks.

    None if nothing fits.
    """
    routes = [route := _route(copy, memory, workers, passes)]
    if route and route.cost <= 1.01 + 1 / workers:
        return route
    if copy.in_parallel and copy.itemsize * math.prod(copy.source_chunks) > _TEMPORARY_CHUNK_BYTES:
        routes.append(_route(replace(copy, in_parallel=False), memory, workers, passes))
    if workers > 1:
        routes.append(choose_route(copy, memory, workers // 2, passes))
    return min(filter(None, routes), key=lambda route: route.cost, default=None)


def _route(copy: Copy, memory: int, workers: int, passes: int) -> Route | None:
    if (block := choose_block(copy, memory, workers)) is None:
        return None
    direct = Route((Hop(copy, block),), workers)
    if passes == 1 or copy.rereads(block) <= 2 + _STAGING_COST:
        return direct
    temporary = _temporary(copy, block, memory, workers)
    first = _route(replace(copy, target=temporary), memory, workers, 1)
    onward = replace(copy, source_chunks=temporary.chunks, in_parallel=True, held_per_byte=1)
    rest = _route(onward, memory, workers, passes - 1)
    if first is None or rest is None:
        return direct
    return min(direct, Route(first.hops + rest.hops, workers), key=lambda route: route.cost)


def _temporary(copy: Copy, wanted: Shape, memory: int, workers: int) -> Geometry:
    """An array whose shards suit the source, and whose chunks suit blocks of shape `wanted`."""
    shape = copy.target.shape

    def geometry(shard: Shape) -> Geometry:
        chunks = _temporary_chunks(copy, shard, wanted)
        return Geometry(shape, chunks, tuple(map(round_up, shard, chunks)))

    shard = tuple(map(min, copy.source_chunks, shape))
    while short := [a for a, n in enumerate(shard) if n < min(wanted[a], shape[a])]:
        axis = max(short, key=lambda a: wanted[a] / shard[a])
        larger = geometry(grown := with_length(shard, axis, min(2 * shard[axis], shape[axis])))
        if replace(copy, target=larger).memory(larger.shards, workers) > memory:
            break
        shard = grown
    return geometry(shard)


def _temporary_chunks(copy: Copy, shard: Shape, wanted: Shape) -> Shape:
    chunks, axes = tuple(map(min, shard, wanted)), range(len(shard))
    while copy.nbytes(chunks) > max(_TEMPORARY_CHUNK_BYTES, copy.itemsize):
        axis = max(axes, key=chunks.__getitem__)
        chunks = with_length(chunks, axis, ceil_div(chunks[axis], 2))
    while math.prod(counts := grid_shape(shard, chunks)) > _TEMPORARY_SLOTS:
        axis = max(axes, key=counts.__getitem__)
        chunks = with_length(chunks, axis, min(2 * chunks[axis], shard[axis]))
    return tuple(map(_divisor_near, chunks, shard, copy.target.shape))


def _divisor_near(chunk: int, shard: int, length: int) -> int:
    """A chunk that divides the shard keeps shards on the borders of the source's chunks."""
    divisors = (n for n in range(chunk, chunk // 2, -1) if shard % n == 0)
    return chunk if shard == length else next(divisors, chunk)
