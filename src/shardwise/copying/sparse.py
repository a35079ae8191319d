"""Where a Zarr source holds chunks, so that the absent ones cost nothing."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from shardwise.engine.list_shards import list_array
from shardwise.engine.shard_reader import find_shards
from shardwise.engine.shards import Shard
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import ArgumentError
from shardwise.format.geometry import (
    Box,
    Shape,
    block_box,
    c_strides,
    grid_shape,
    intersect,
    split_box,
    unravel,
    whole_box,
)
from shardwise.format.selection import Indices
from shardwise.format.shard_index import ABSENT
from shardwise.jobs.source import Source

# The driver reads the indexes of source shards that each span more tasks than this.
_TASKS_PER_SHARD = 64
_MOST_NUMBERS = 1 << 24


@dataclass(frozen=True, eq=False)
class Occupancy:
    """Boxes and blocks are those of the target, where a cell stands for `factors` source cells."""

    source: StoredArray
    shards: Indices | None  # The stored ones, in order. None if any may be there.
    factors: Shape
    fingerprint: int = 0  # Changes when a stored shard does.
    witness: str | None = None  # The key of any stored shard.
    others: tuple[str, ...] = ()  # The keys that are no shards.

    @classmethod
    def of(cls, source: StoredArray, factors: Shape | None = None) -> "Occupancy":
        factors = factors or (1,) * len(source.geometry.shape)
        if not source.store.can_list:
            return cls(source, None, factors)
        listing = list_array(source)
        shards, fingerprint, others = listing.shards, listing.fingerprint, listing.others
        witness = source.metadata.shard_key(int(shards[0])) if len(shards) else None
        is_complete = len(shards) == source.geometry.shard_count
        return cls(
            source, None if is_complete else shards, factors, fingerprint, witness, tuple(others)
        )

    @property
    def origin(self) -> Source:
        """What tells a job that the source has gone away or changed."""
        source, fill = self.source, str(self.source.metadata.fill)
        if not source.store.can_list:
            return Source.unlisted(source)
        return Source(source.store, self.witness, f"{self.fingerprint} {fill}")

    def tasks(self, shape: Shape, task: Shape) -> range | Indices:
        """The numbers of the boxes of shape `task` that may hold something."""
        geometry, whole = self.source.geometry, whole_box(shape)
        count = math.prod(grid_shape(shape, task))
        if geometry.slots > 1 and count > _TASKS_PER_SHARD * geometry.shard_count:
            return self._blocks_by_chunk(whole, shape, task)
        if self.shards is None:
            return range(count)
        corners = _coords(self.shards, geometry.shard_grid) * geometry.shards
        return self._cover(corners, geometry.shards, whole, shape, task)

    def blocks(self, box: Box, shape: Shape, block: Shape) -> list[Box]:
        """The parts of `box`, on a grid of blocks, that may hold something."""
        geometry, grid = self.source.geometry, grid_shape(shape, block)
        if geometry.slots > 1:
            numbers = self._blocks_by_chunk(box, shape, block)
        elif self.shards is None:
            return list(split_box(box, block))
        else:
            corners = _coords(self.shards_in(box), geometry.shard_grid) * geometry.shards
            numbers = self._cover(corners, geometry.shards, box, shape, block)
        return [intersect(box, block_box(unravel(n, grid), block)) for n in numbers.tolist()]

    def shards_in(self, box: Box) -> Indices:
        """The source's shards under `box` that may be stored."""
        grid = self.source.geometry.shard_grid
        low, high = _span(self._in_source(box), self.source.geometry.shards)
        if self.shards is not None and len(self.shards) <= math.prod((high - low).tolist()):
            coords = _coords(self.shards, grid)
            return self.shards[((low <= coords) & (coords < high)).all(axis=1)]
        numbers = numbers_within(low[None], high[None], grid)
        if self.shards is None:
            return numbers
        nearest = self.shards.take(self.shards.searchsorted(numbers), mode="clip")
        return np.extract(nearest == numbers, numbers)

    def holds(self, box: Box) -> bool:
        """Whether any chunk under `box` is stored."""
        if self.source.geometry.slots == 1 and self.shards is not None:
            return bool(len(self.shards_in(box)))
        return any(len(coords) for _, _, coords in self.chunks_in(box))

    def chunks_in(self, box: Box) -> Iterator[tuple[int, Shard, Indices]]:
        """Each stored shard under `box`, with the coordinates of its stored chunks there."""
        geometry = self.source.geometry
        low, high = _span(self._in_source(box), geometry.chunks)
        for number, shard in find_shards(self.source, self.shards_in(box).tolist()):
            origin = np.multiply(unravel(number, geometry.shard_grid), geometry.chunks_per_shard)
            first = np.maximum(low, origin)
            part = map(slice, first - origin, high - origin)
            offsets = shard.index[:, 0].reshape(geometry.chunks_per_shard)[tuple(part)]
            yield number, shard, first + np.argwhere(offsets != ABSENT)

    def _blocks_by_chunk(self, box: Box, shape: Shape, block: Shape) -> Indices:
        chunks = self.source.geometry.chunks
        found = [
            self._cover(coords * chunks, chunks, box, shape, block)
            for _, _, coords in self.chunks_in(box)
        ]
        return np.unique(np.concatenate([np.zeros(0, np.int64), *found]))

    def _cover(
        self, corners: Indices, size: Shape, box: Box, shape: Shape, block: Shape
    ) -> Indices:
        """The numbers of the blocks within `box` that lie over the source's boxes at `corners`."""
        first, last = _span(box, block)
        scaled = np.multiply(block, self.factors)
        low = np.maximum(corners // scaled, first)
        high = np.minimum(-(-(corners + size) // scaled), last)
        return np.unique(numbers_within(low, high, grid_shape(shape, block)))

    def _in_source(self, box: Box) -> Box:
        scaled = (slice(b.start * f, b.stop * f) for b, f in zip(box, self.factors, strict=True))
        return intersect(tuple(scaled), whole_box(self.source.geometry.shape))


def _span(box: Box, block: Shape) -> tuple[Indices, Indices]:
    """The coordinates of the first block that `box` touches, and those after the last."""
    starts, stops = np.array([(part.start, part.stop) for part in box], np.int64).T
    return starts // block, -(-stops // block)


def _coords(numbers: Indices, grid: Shape) -> Indices:
    return numbers[:, None] // np.array(c_strides(grid), np.int64) % grid


def numbers_within(low: Indices, high: Indices, grid: Shape) -> Indices:
    """The numbers of a grid's cells within each row's box."""
    total = np.maximum(0, high - low).prod(axis=1, dtype=float).sum()
    if total > max(_MOST_NUMBERS, 16 * len(low)):
        raise ArgumentError(
            f"The plan for this source has {total:,.0f} parts, which is too many for memory. "
            "Choose larger chunks or shards."
        )
    numbers, rows = np.zeros(len(low), np.int64), np.arange(len(low))
    for axis, length in enumerate(grid):
        counts = np.maximum(0, high[rows, axis] - low[rows, axis])
        steps = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
        rows = rows.repeat(counts)
        numbers = numbers.repeat(counts) * length + low[rows, axis] + steps
    return numbers
