"""How many cells one task sums, and how many tasks fit in memory."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from shardwise.engine.stored_array import StoredArray
from shardwise.errors import ArgumentError
from shardwise.format.geometry import Shape, ceil_div
from shardwise.kernel import thread_count
from shardwise.stats.format.manifest import Manifest
from shardwise.stats.format.node_layout import nodes_in, with_room
from shardwise.stats.query.scan import THICK_PIECE_CELLS, piece_cells
from shardwise.text import format_size

# A tile is one task. It is worth its files, yet little is lost when a job is interrupted.
_TILE_DATA_BYTES = (32 << 20, 4 << 30)
_TILE_NODE_BYTES = 64 << 20
# A cell as it is stored, decoded, masked and weighted.
_BYTES_PER_CELL = 32


class Allowance(NamedTuple):
    workers: int
    piece_cells: int  # The most that a piece of the data may grow to.
    holds_shards: bool  # Whether a shard from a server can be kept until it is hashed and summed.


def choose_tile(manifest: Manifest, memory: int) -> Shape:
    """Whole shards wherever their nodes fit in memory, so that no two tasks read the same one."""
    shards, chunks = manifest.source["shards"], manifest.source["chunks"]
    room, axes = with_room(manifest.shape), range(len(manifest.shape))
    node_bytes = min(_TILE_NODE_BYTES, memory // (8 * thread_count()))
    least, most = _TILE_DATA_BYTES
    share = manifest.data_nbytes(manifest.shape) // max(8, 2 * thread_count())

    def resized(tile: Shape, axis: int, length: int) -> Shape:
        unit = next(n for n in (shards[axis], chunks[axis], 1) if n == 1 or 2 * length > n + 1)
        return (*tile[:axis], ceil_div(length, unit) * unit, *tile[axis + 1 :])

    def waste(tile: Shape) -> tuple[bool, bool, float]:
        per_cell = _node_bytes(manifest, tile) / math.prod(map(min, tile, room))
        return splits(manifest, tile, chunks), splits(manifest, tile, shards), per_cell

    # A tile that is shorter than a block stores more sums than it needs to.
    tile: Shape = tuple(shards)
    for axis in axes:
        longest = max((s.along[axis].size for s in manifest.sets if axis in s.axes), default=1)
        while tile[axis] < min(longest, room[axis]) and 2 * manifest.data_nbytes(tile) <= most:
            tile = resized(tile, axis, 2 * tile[axis])
    while (nbytes := _node_bytes(manifest, tile)) > node_bytes:
        halves = [resized(tile, a, ceil_div(min(tile[a], room[a]), 2)) for a in axes]
        if not (smaller := [half for half in halves if _node_bytes(manifest, half) < nbytes]):
            break
        tile = min(smaller, key=waste)
    while short := [a for a in reversed(axes) if tile[a] < room[a] and tile[a] % shards[a] == 0]:
        axis = min(short, key=tile.__getitem__)
        larger = resized(tile, axis, min(2 * tile[axis], room[axis]))
        too_long = manifest.data_nbytes(larger) > min(max(share, least), most)
        if too_long or _node_bytes(manifest, larger) > node_bytes:
            break
        tile = larger
    return tile


def splits(manifest: Manifest, tile: Shape, unit: Sequence[int]) -> bool:
    """Whether two tiles share a chunk or a shard of that shape."""
    spans = zip(tile, unit, manifest.shape, strict=True)
    return any(n % size and n < length for n, size, length in spans)


def _node_bytes(manifest: Manifest, tile: Shape) -> int:
    return sum(
        manifest.node_nbytes(over.axes)
        * math.prod(map(min, nodes_in(over, tile), over.lowest.node_counts(manifest.shape)))
        for over in manifest.sets
    )


def allowance(data: StoredArray, manifest: Manifest, tile: Shape, memory: int) -> Allowance:
    """A task holds its nodes about three times over, and one piece of the data."""
    room = memory // (4 * _BYTES_PER_CELL * thread_count())
    cells = max(piece_cells(data.store), min(THICK_PIECE_CELLS, room))
    piece = max(cells, math.prod(map(min, tile, data.geometry.chunks)))
    nodes = max(_node_bytes(manifest, tile), _node_bytes(manifest, manifest.tile))
    need = 3 * nodes + _BYTES_PER_CELL * piece + data.metadata.chunk_nbytes
    if need > memory:
        raise ArgumentError(
            f"The statistics of {data.store} need {format_size(need)} of memory, "
            f"and {format_size(memory)} are allowed."
        )
    holds = not data.store.has_files and need + data.shard_nbytes <= memory
    # While one task waits for a server, another can use its core.
    threads = thread_count() * (1 if data.store.has_files else 2)
    return Allowance(min(threads, memory // (need + holds * data.shard_nbytes)), cells, holds)
