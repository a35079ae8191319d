"""Where chunks and shards lie.

Shards are numbered in C order, and so are the *slots* for chunks within a shard. A chunk's *key*
is its shard's number times the slots in a shard, plus its slot.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shardwise.format.cached import cached_property

Shape = tuple[int, ...]
Box = tuple[slice, ...]


def ceil_div(length: int, size: int) -> int:
    return -(-length // size)


def grid_shape(shape: Sequence[int], block: Sequence[int]) -> Shape:
    """How many blocks it takes to cover each axis."""
    return tuple(map(ceil_div, shape, block))


def whole_box(shape: Sequence[int]) -> Box:
    return tuple(slice(0, length) for length in shape)


def box_shape(box: Box) -> Shape:
    return tuple(max(0, part.stop - part.start) for part in box)


def intersect(one: Box, other: Box) -> Box:
    return tuple(
        slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(one, other, strict=True)
    )


def relative_to(box: Box, outer: Box) -> Box:
    """The place of `box` in an array that holds `outer`."""
    return tuple(
        slice(a.start - b.start, a.stop - b.start) for a, b in zip(box, outer, strict=True)
    )


def block_box(coords: Sequence[int], block: Sequence[int]) -> Box:
    return tuple(slice(n * size, (n + 1) * size) for n, size in zip(coords, block, strict=True))


def blocks_touched(box: Box, block: Sequence[int]) -> Iterator[Shape]:
    """The coordinates of the blocks, in a grid from the origin, that hold a cell of `box`."""
    return itertools.product(
        *(
            range(part.start // size, ceil_div(part.stop, size) if part.stop > part.start else 0)
            for part, size in zip(box, block, strict=True)
        )
    )


def split_box(box: Box, block: Sequence[int]) -> Iterator[Box]:
    """Cut a box along a grid of blocks."""
    return (intersect(box, block_box(coords, block)) for coords in blocks_touched(box, block))


def unravel(number: int, shape: Sequence[int]) -> Shape:
    coords = []
    for length in reversed(shape):
        number, coord = divmod(number, length)
        coords.append(coord)
    return tuple(reversed(coords))


def ravel(coords: Sequence[int], shape: Sequence[int]) -> int:
    number = 0
    for coord, length in zip(coords, shape, strict=True):
        number = number * length + coord
    return number


def c_strides(shape: Sequence[int], unit: int = 1) -> Shape:
    return tuple(unit * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True)
class Geometry:
    """An unsharded array has `shards` equal to `chunks`."""

    shape: Shape
    chunks: Shape
    shards: Shape

    @cached_property
    def chunks_per_shard(self) -> Shape:
        return grid_shape(self.shards, self.chunks)

    @cached_property
    def slots(self) -> int:
        return math.prod(self.chunks_per_shard)

    @cached_property
    def chunk_grid(self) -> Shape:
        return grid_shape(self.shape, self.chunks)

    @cached_property
    def shard_grid(self) -> Shape:
        return grid_shape(self.shape, self.shards)

    @property
    def shard_count(self) -> int:
        return math.prod(self.shard_grid)

    @cached_property
    def shard_keys(self) -> Shape:
        """How much a chunk's key grows from one shard to the next, along each axis."""
        return c_strides(self.shard_grid, self.slots)

    @cached_property
    def slot_keys(self) -> Shape:
        return c_strides(self.chunks_per_shard)

    def strides(self, order: Sequence[int], itemsize: int) -> Shape:
        """The strides of a decoded chunk whose axes are stored in `order`."""
        stored = c_strides([self.chunks[axis] for axis in order], itemsize)
        return tuple(stored[order.index(axis)] for axis in range(len(order)))

    def shard_box(self, shard: int) -> Box:
        """The shard's cells that lie in the array."""
        box = block_box(unravel(shard, self.shard_grid), self.shards)
        return intersect(box, whole_box(self.shape))

    def chunk_box(self, coords: Sequence[int]) -> Box:
        """The chunk's cells that lie in the array."""
        return intersect(block_box(coords, self.chunks), whole_box(self.shape))

    def shards_touched(self, box: Box) -> Iterator[int]:
        return (ravel(coords, self.shard_grid) for coords in blocks_touched(box, self.shards))

    def chunk_key(self, coords: Sequence[int]) -> int:
        steps = zip(coords, self.chunks_per_shard, self.shard_keys, self.slot_keys, strict=True)
        return sum(n // per * shard + n % per * slot for n, per, shard, slot in steps)

    def chunk_coords(self, keys: ArrayLike) -> NDArray[np.int64]:
        """The coordinates of one key, or a row of them for each of many."""
        grid, counts = np.array([self.shard_grid, self.chunks_per_shard], np.int64)
        shard_keys, slot_keys = np.array([self.shard_keys, self.slot_keys], np.int64)
        column = np.asarray(keys, np.int64)[..., None]
        return np.asarray(column // shard_keys % grid * counts + column // slot_keys % counts)
