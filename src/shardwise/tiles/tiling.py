"""Where overlapping tiles lie. Tiles form a grid, so each axis is worked out on its own."""

from __future__ import annotations

import copy
import functools
import math
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, overload

import numpy as np

from shardwise.array import stored_of
from shardwise.errors import ArgumentError, SelectionError
from shardwise.format.axes import Names, PerAxis, as_shape, per_axis, whole_number
from shardwise.format.cached import cached_property
from shardwise.format.geometry import (
    Box,
    Geometry,
    Shape,
    blocks_touched,
    ceil_div,
    intersect,
    relative_to,
    unravel,
    whole_box,
)
from shardwise.format.selection import Indices
from shardwise.opening import open_array
from shardwise.tiles.counts import check_rank

# The most tiles in a job or a writer, which keeps a byte for each, and the most to hold in a list.
MAX_TILES, _MAX_LISTED = 1 << 32, 1 << 27


@dataclass(frozen=True, slots=True)
class Tile:
    """`image[source]` is the tile, and its part `keep` belongs at `target` in the image."""

    coords: Shape  # In the grid of tiles.
    source: Box = field(hash=False)
    target: Box = field(hash=False)
    _shard_shape: Shape = field(repr=False, compare=False)

    @property
    def keep(self) -> Box:
        return relative_to(self.target, self.source)

    @property
    def shards(self) -> tuple[Shape, ...]:
        """The coordinates of the shards that `target` lies in."""
        return tuple(blocks_touched(self.target, self._shard_shape))

    def __str__(self) -> str:
        cells = ", ".join(f"{part.start}:{part.stop}" for part in self.source)
        return f"tile {self.coords} at [{cells}]"


@dataclass(frozen=True)
class AxisTiles:
    length: int
    size: int
    overlap: int
    shard: int

    @cached_property
    def stride(self) -> int:
        return self.size - self.overlap

    @cached_property
    def count(self) -> int:
        return self.length and 1 + max(0, ceil_div(self.length - self.size, self.stride))

    def start(self, number: int) -> int:
        """The last tile shifts inward."""
        return max(0, min(number * self.stride, self.length - self.size))

    def source(self, number: int) -> slice:
        start = self.start(number)
        return slice(start, start + self.size)

    def target(self, number: int) -> slice:
        seam = number * self.stride + self.overlap // 2
        last = number == self.count - 1
        return slice(seam if number else 0, self.length if last else seam + self.stride)

    def around(self, numbers: range) -> slice:
        """The cells that these tiles hold."""
        first, last = sorted((numbers[0], numbers[-1]))
        return slice(self.start(first), min(self.length, self.start(last) + self.size))

    def touching(self, part: slice) -> range:
        """The tiles whose source holds a cell of `part`."""
        return self._starting(part.start - self.size + 1, part.stop)

    def group(self, number: int) -> range:
        """The tiles that start in the same shard as this one."""
        first = self.start(number) // self.shard * self.shard
        return self._starting(first, first + self.shard)

    def groups(self, part: slice, step: int) -> Iterator[range]:
        """The tiles that touch `part`, by the shard that they start in. A `step` of -1 reverses."""
        numbers = self.touching(part)[::step]
        while numbers:
            group = self.group(numbers[0])[::step]
            count = abs(group.stop - numbers[0])
            yield numbers[:count]
            numbers = numbers[count:]

    def _starting(self, low: int, high: int) -> range:
        last = self.start(self.count - 1)
        ends = (
            self.count if at > last else max(0, ceil_div(at, self.stride)) for at in (low, high)
        )
        return range(*ends)


class TileGrid:
    """Tiles are ordered by the shard that they start in, so no shard waits for a later one's."""

    def __init__(
        self, shape: Shape, tile: PerAxis, overlap: PerAxis, shards: Shape | None, names: Names
    ) -> None:
        given = per_axis(tile, len(shape), names, "tile")
        self.shape = shape
        self.whole_axes = tuple(size is None for size in given)
        self.tile = tuple(size or max(1, n) for size, n in zip(given, shape, strict=True))
        self.overlap = self._overlap(overlap, names)
        self.shards = shards or tuple(max(1, n) for n in shape)
        self.axes = tuple(map(AxisTiles, shape, self.tile, self.overlap, self.shards))
        self.counts = tuple(axis.count for axis in self.axes)
        self.check_size(sys.maxsize)

    def __len__(self) -> int:
        return math.prod(self.counts)

    def check_size(self, most: int, count: int | None = None) -> None:
        """Refuse more than `most` tiles, be it all of them or a `count` of them."""
        if (count := math.prod(self.counts) if count is None else count) > most:
            raise ArgumentError(
                f"Tiles of {self.tile} with an overlap of {self.overlap} cut {self.shape} into too "
                f"many for memory: {count:,}, where the limit is {most:,}. Use larger tiles."
            )

    def at(self, coords: Shape) -> Tile:
        source = tuple(map(AxisTiles.source, self.axes, coords))
        return Tile(coords, source, tuple(map(AxisTiles.target, self.axes, coords)), self.shards)

    def numbered(self, number: int) -> Tile:
        """The tile at this place in C order, which unlike `nth` does not depend on shards."""
        return self.at(unravel(number, self.counts))

    def origins(self, numbers: Sequence[int]) -> Indices:
        """The first cells of these `numbered` tiles."""
        coords = (unravel(number, self.counts) for number in numbers)
        return np.array([list(map(AxisTiles.start, self.axes, at)) for at in coords], np.int64)

    def touching(self, starts: Indices, stops: Indices) -> tuple[Indices, Indices]:
        """`AxisTiles.touching` for a box in each row: the first tiles, and those after the last."""
        strides = np.subtract(self.tile, self.overlap)
        last = np.maximum(0, np.subtract(self.shape, self.tile))
        low, high = (
            np.where(at > last, self.counts, np.maximum(0, -(-at // strides)))
            for at in (starts - self.tile + 1, stops)
        )
        return low, high

    def nth(self, number: int) -> Tile:
        """The tile at this place in the order."""
        groups, step = [], len(self)
        for axis in self.axes:
            step //= axis.count
            groups.append(group := axis.group(number // step))
            number -= group.start * step
            step *= len(group)
        within = unravel(number, [len(group) for group in groups])
        return self.at(tuple(group[n] for group, n in zip(groups, within, strict=True)))

    def order(
        self,
        box: Box | None = None,
        *,
        backward: bool = False,
        is_wanted: Callable[[Box], bool] | None = None,
    ) -> Iterator[Shape]:
        """In order, the coordinates of the tiles whose source holds a cell of `box`.

        Those that start in one shard are passed over unless the box around them `is_wanted`.
        """
        groups = [
            functools.partial(axis.groups, part, -1 if backward else 1)
            for axis, part in zip(self.axes, box or whole_box(self.shape), strict=True)
        ]
        for ranges in _product(groups):
            if not is_wanted or is_wanted(tuple(map(AxisTiles.around, self.axes, ranges))):
                yield from _product([numbers.__iter__ for numbers in ranges])

    def inside(self, tile: Tile) -> Box:
        """The tile's source without its padding."""
        return intersect(tile.source, whole_box(self.shape))

    def _overlap(self, overlap: PerAxis, names: Names) -> Shape:
        given = per_axis(overlap, len(self.shape), names, "overlap", least=0)
        one_number = whole_number(overlap) is not None
        shared = []
        for axis, (cells, size) in enumerate(zip(given, self.tile, strict=True)):
            alone = size >= self.shape[axis]
            if not cells or self.whole_axes[axis] or (one_number and (size == 1 or alone)):
                cells = 0
            if cells >= size:
                raise ArgumentError(
                    f"The overlap of {cells} along axis {axis} must be less than the {size} of "
                    f"the tile {self.tile}. To overlap only some axes, give a length for each."
                )
            shared.append(cells)
        return tuple(shared)


def _product(axes: Sequence[Callable[[], Iterable[Any]]]) -> Iterator[tuple[Any, ...]]:
    """Unlike `itertools.product`, this holds no axis in memory. Each is made anew by a call."""
    if not axes:
        yield ()
        return
    for outer in _product(axes[:-1]):
        for item in axes[-1]():
            yield (*outer, item)


class Tiling(Sequence[Tile]):
    """A sequence of overlapping tiles of one shape, which together cover an image.

    `image[tile.source]` is a tile, and its part `tile.keep` belongs at `tile.target`. The targets
    cover the image exactly once.

    Args:
        array_or_shape: The image or its shape. The tiles of a stored array come shard by shard.
        tile: The shape of a tile, as a tuple or by axis. An axis that is left out passes whole.
        overlap: How many pixels neighbours share, for all axes or by axis.

    Examples:
        >>> [(tile.source, tile.target) for tile in sw.Tiling((6,), tile=4, overlap=2)][1]
        ((slice(2, 6, None),), (slice(3, 6, None),))
    """

    def __init__(self, array_or_shape: Any, tile: PerAxis, overlap: PerAxis = 0) -> None:
        self._geometry: Geometry | None = None
        if isinstance(array_or_shape, np.ndarray):
            array_or_shape = array_or_shape.shape
        if isinstance(array_or_shape, tuple | list | int):
            self._grid = TileGrid(as_shape(array_or_shape), tile, overlap, None, None)
        else:
            array = open_array(array_or_shape)
            self._geometry = geometry = stored_of(array).geometry
            self._grid = TileGrid(
                geometry.shape, tile, overlap, geometry.shards, array.dimension_names
            )
        # A partition's shards, and the coordinates of its tiles.
        self._owned: range | None = None
        self._chosen: list[Shape] | None = None

    def __repr__(self) -> str:
        return (
            f"<shardwise.Tiling of {self._grid.shape}: {len(self):,} tiles of {self.tile}, "
            f"overlap {self._grid.overlap}>"
        )

    @property
    def tile(self) -> Shape:
        """The shape of every tile."""
        return self._grid.tile

    def __len__(self) -> int:
        return len(self._grid if self._chosen is None else self._chosen)

    def __iter__(self) -> Iterator[Tile]:
        return map(self._grid.at, self._grid.order() if self._chosen is None else self._chosen)

    @overload
    def __getitem__(self, index: int) -> Tile: ...
    @overload
    def __getitem__(self, index: slice) -> list[Tile]: ...
    def __getitem__(self, index: int | slice) -> Tile | list[Tile]:
        if isinstance(index, slice):
            self._grid.check_size(_MAX_LISTED, len(numbers := range(len(self))[index]))
            return [self[number] for number in numbers]
        if not -len(self) <= index < len(self):
            raise SelectionError(f"There is no tile {index} among {len(self)}.")
        if self._chosen is None:
            return self._grid.nth(operator.index(index) % len(self))
        return self._grid.at(self._chosen[index])

    def partition(self, rank: int, world_size: int) -> Tiling:
        """Give one of several processes the tiles that its share of whole shards needs.

        Tiles on a border repeat, and a `TileWriter` with this tiling writes only its own shards.

        Args:
            rank: The number of this process, from 0.
            world_size: How many processes there are.

        Examples:
            >>> array = sw.create_array("out.zarr", shape=8, dtype="uint8", chunks=2, shards=4)
            >>> [tile.target for tile in sw.Tiling(array, tile=2).partition(1, 2)]
            [(slice(4, 6, None),), (slice(6, 8, None),)]
        """
        check_rank(rank, world_size)
        if (geometry := self._geometry) is None:
            raise ArgumentError("partition needs shards: make the Tiling from the target array.")
        self._grid.check_size(_MAX_LISTED)
        shards = range(geometry.shard_count) if self._owned is None else self._owned
        part = copy.copy(self)
        part._owned = owned = shards[
            len(shards) * rank // world_size : len(shards) * (rank + 1) // world_size
        ]
        part._chosen = [
            tile.coords
            for tile in self
            if any(shard in owned for shard in geometry.shards_touched(self._grid.inside(tile)))
        ]
        return part


def grid_for(tiling: Tiling, geometry: Geometry) -> tuple[TileGrid, range | None]:
    """The tiling's grid, and the shards that it may write in an array of this geometry."""
    if not isinstance(tiling, Tiling):
        raise ArgumentError(f"tiling must be a shardwise.Tiling, not a {type(tiling).__name__}.")
    grid, owned = tiling._grid, tiling._owned
    if grid.shape != geometry.shape:
        raise ArgumentError(
            f"The tiling covers shape {grid.shape}, but the array has shape {geometry.shape}."
        )
    if owned is not None and grid.shards != geometry.shards:
        raise ArgumentError(
            f"The tiling was partitioned by shards of {grid.shards}, but the array's are "
            f"{geometry.shards}. Make the Tiling from the array that is written."
        )
    return grid, owned
