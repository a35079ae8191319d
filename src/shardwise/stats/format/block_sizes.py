"""How large blocks, tiles and the chunks of nodes are."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from shardwise.format.geometry import Shape, ceil_div, grid_shape
from shardwise.kernel import thread_count
from shardwise.stats.format.manifest import AxisSet, Manifest, lowest

# Of the data's uncompressed size.
_SHARE = 0.05
# A tile is one task. It is worth its files, yet little is lost when a job is interrupted.
_TILE_DATA_BYTES = (32 << 20, 4 << 30)
_TILE_NODE_BYTES = 64 << 20
_CHUNK_NODES = (256, 16384)


def with_blocks(draft: Manifest, given: Sequence[int | None]) -> Manifest:
    """Start from single chunks, and coarsen the largest set until all fit their share."""
    chunks, shards = draft.source["chunks"], draft.source["shards"]
    summed = {axis for axes in draft.sets for axis in axes}
    block = [(given[axis] or n) if axis in summed else 1 for axis, n in enumerate(chunks)]
    allowed = _SHARE * _data_bytes(draft, draft.shape)
    while True:
        draft = replace(draft, block=tuple(block))
        counts = grid_shape(draft.shape, block)
        free = [a for a in sorted(summed, reverse=True) if given[a] is None and counts[a] > 1]
        open_sets = [axes for axes in draft.sets if set(axes) & set(free)]
        if not open_sets or sum(map(draft.nbytes, draft.sets)) <= allowed:
            return draft
        largest = max(open_sets, key=draft.nbytes)
        axis = max((axis for axis in free if axis in largest), key=counts.__getitem__)
        block[axis] += chunks[axis] * max(1, block[axis] // chunks[axis] // 8)
        # ZEP 5 counts in shards, so its steps must be made of whole blocks and whole shards.
        while draft.zep5 and shards[axis] % block[axis] and block[axis] % shards[axis]:
            block[axis] += chunks[axis]


def with_tiles(draft: Manifest, memory: int) -> Manifest:
    """Double the shortest side for as long as a tile's data and nodes stay within their bounds."""
    tile = list(map(_unit, draft.block, draft.source["chunks"]))
    least, most = _TILE_DATA_BYTES
    share = _data_bytes(draft, draft.shape) // max(8, 2 * thread_count())
    data_bytes = min(max(share, least), most)
    node_bytes = min(_TILE_NODE_BYTES, memory // (8 * thread_count()))
    while short := [axis for axis in reversed(range(len(tile))) if tile[axis] < draft.shape[axis]]:
        axis, larger = min(short, key=tile.__getitem__), list(tile)
        unit = _unit(draft.block[axis], draft.source["chunks"][axis])
        larger[axis] = min(2 * tile[axis], ceil_div(draft.shape[axis], unit) * unit)
        if _data_bytes(draft, larger) > data_bytes or tile_node_bytes(draft, larger) > node_bytes:
            break
        tile = larger
    return replace(draft, tile=tuple(tile))


def _unit(block: int, chunk: int) -> int:
    """Whole blocks, and whole chunks too if that takes only a few of them."""
    both = math.lcm(block, chunk)
    return both if both <= 4 * max(block, chunk) else ceil_div(chunk, block) * block


def _data_bytes(manifest: Manifest, shape: Sequence[int]) -> int:
    itemsize = np.dtype(manifest.decoding.dtype).itemsize
    return math.prod(map(min, shape, manifest.shape)) * itemsize


def tile_node_bytes(manifest: Manifest, tile: Sequence[int]) -> int:
    return sum(
        8 * len(manifest.stored_fields(axes)) * math.prod(_nodes_in(manifest, axes, tile))
        for axes in manifest.sets
    )


def _nodes_in(manifest: Manifest, axes: AxisSet, tile: Sequence[int]) -> Shape:
    return grid_shape(tile, manifest.node_size(lowest(axes)))


def node_layout(manifest: Manifest, axes: AxisSet) -> tuple[Shape, Shape]:
    """Chunks and shards. A query takes few nodes along `axes` and long rows along the others."""
    shards = _nodes_in(manifest, axes, manifest.tile)
    chunks, (least, most) = list(shards), _CHUNK_NODES
    for some, bound in [(axes, least), (range(len(shards)), most)]:
        while math.prod(chunks) > bound and max(chunks[axis] for axis in some) > 1:
            axis = max(some, key=chunks.__getitem__)
            length = chunks[axis]
            divisors = (n for n in range(2, math.isqrt(length) + 1) if length % n == 0)
            chunks[axis] //= next(divisors, length)
    return (1, *chunks), (len(manifest.stored_fields(axes)), *shards)
