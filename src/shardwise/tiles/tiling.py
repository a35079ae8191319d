"""The tiles of an image, as users hold them."""

import copy
import operator
from collections.abc import Iterator, Sequence
from typing import Any, overload

import numpy as np

from shardwise.array import stored_of
from shardwise.errors import ArgumentError, SelectionError
from shardwise.format.axes import PerAxis, as_shape
from shardwise.format.geometry import Geometry, Shape
from shardwise.opening import open_array
from shardwise.tiles.grid import Tile, TileGrid


class Tiling(Sequence[Tile]):
    """Overlapping tiles of one shape, whose `target` boxes cover an image exactly once.

    Given a stored array rather than a shape, the tiles come shard by shard. An axis that `tile`
    leaves out passes whole. `overlap` counts the cells that neighbours share.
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
        return self._grid.tiles() if self._chosen is None else map(self._grid.at, self._chosen)

    @overload
    def __getitem__(self, index: int) -> Tile: ...
    @overload
    def __getitem__(self, index: slice) -> list[Tile]: ...
    def __getitem__(self, index: int | slice) -> Tile | list[Tile]:
        if isinstance(index, slice):
            return [self[number] for number in range(len(self))[index]]
        if not -len(self) <= index < len(self):
            raise SelectionError(f"There is no tile {index} among {len(self)}.")
        if self._chosen is None:
            return self._grid.nth(operator.index(index) % len(self))
        return self._grid.at(self._chosen[index])

    def partition(self, rank: int, world_size: int) -> "Tiling":
        """The tiles that one of `world_size` processes needs for its share of whole shards.

        Tiles on a border repeat, and a `TileWriter` with this tiling writes only its own shards.
        """
        check_rank(rank, world_size)
        if (geometry := self._geometry) is None:
            raise ArgumentError("partition needs shards: make the Tiling from the target array.")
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


def check_rank(rank: int, world_size: int) -> None:
    if check_count(rank, "rank", least=0) >= check_count(world_size, "world_size"):
        raise ArgumentError(f"rank is {rank}, but must be less than world_size, {world_size}.")


def check_count(value: Any, what: str, least: int = 1) -> int:
    if not isinstance(value, int | np.integer) or value < least:
        raise ArgumentError(f"{what} is {value!r}; expected a whole number of at least {least}.")
    return int(value)
