"""The chunks and shards of the arrays in a group of statistics."""

import math
from collections.abc import Sequence

from shardwise.format.geometry import Shape, ceil_div
from shardwise.stats.format.blocks import BlockSet, TreeLevel
from shardwise.stats.format.manifest import Manifest

_CHUNK_NODES = (512, 16384)
_WHOLE_SHARD_NODES = 1 << 19
_CHUNK_RECORDS = (4096, 1 << 16)
# The first axis is the one that grows, so layouts take it to be at least this long.
_FIRST_AXIS = 256


def with_room(shape: Shape) -> Shape:
    return tuple(max(n, 1 if axis else _FIRST_AXIS) for axis, n in enumerate(shape))


def nodes_in(over: BlockSet, tile: Sequence[int]) -> Shape:
    """About how many nodes of the lowest level a tile touches along each axis."""
    counts = list(tile)
    for axis, blocks in over.along.items():
        nests = not blocks.listed and not (tile[axis] % blocks.size and blocks.size % tile[axis])
        counts[axis] = ceil_div(tile[axis], blocks.size) + (not nests)
    return tuple(counts)


def node_layout(manifest: Manifest, level: TreeLevel) -> tuple[Shape, Shape]:
    """Chunks and shards. A query takes few nodes along a set's axes, and long rows along others."""
    axes, (least, most) = level.over.axes, _CHUNK_NODES
    rows = [1 if axis in axes else n for axis, n in enumerate(with_room(manifest.shape))]
    if level.heights is None:  # Few requests fetch all of it, even after it has grown.
        chunks = _halved(rows, most)
        extent = _halved([rows[0] * (1 if 0 in axes else 64), *rows[1:]], _WHOLE_SHARD_NODES)
    else:
        extent = list(nodes_in(level.over, manifest.tile))
        chunks = list(map(min, rows, extent))
        # The rims of a set with more axes are thin along those.
        for axis in {a for over in manifest.sets if {*axes} < {*over.axes} for a in over.axes}:
            chunks[axis] = min(chunks[axis], manifest.source["chunks"][axis])
        chunks = [
            ceil_div(n, ceil_div(n, c)) for n, c in zip(rows, _halved(chunks, most), strict=True)
        ]
        while math.prod(chunks) < least and (short := [a for a in axes if chunks[a] < extent[a]]):
            axis = min(short, key=chunks.__getitem__)
            chunks[axis] = min(2 * chunks[axis], extent[axis])
    shards = (max(1, round(n / c)) * c for n, c in zip(extent, chunks, strict=True))
    return (1, *chunks), (len(manifest.stored_fields(axes)), *shards)


def record_layout(grid: Shape) -> tuple[Shape, Shape]:
    """For one number about each shard. Every query reads them, so they lie in few files."""
    (least, most), rest = _CHUNK_RECORDS, [max(1, n) for n in grid[1:]]
    chunks = tuple(_halved([max(grid[0], ceil_div(least, math.prod(rest))), *rest], most))
    return chunks, chunks


def _halved(shape: Sequence[int], most: int) -> list[int]:
    lengths = list(shape)
    while math.prod(lengths) > most:
        lengths[lengths.index(max(lengths))] = ceil_div(max(lengths), 2)
    return lengths
