"""How the axes of a function's other sources and of its results follow those of its image."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from numbers import Real
from typing import Any

import numpy as np

from shardwise.errors import ArgumentError
from shardwise.format.axes import Names, axis_number, is_sequence
from shardwise.format.geometry import Shape
from shardwise.tiles.tiling import TileGrid

Zoom = float | Sequence[float | None] | Mapping[Any, float | None]

ALLOWED = (
    "Only the axes that pass whole, which tile leaves out or gives as None, may differ: in their "
    "lengths, or by being all absent. One leading axis may be added."
)
_LARGEST_DENOMINATOR = 4096


@dataclass(frozen=True)
class ResultAxes:
    """An image's tiles, at the size that the function gives them."""

    grid: TileGrid
    zoom: tuple[Fraction, ...]

    @classmethod
    def of(cls, grid: TileGrid, zoom: Zoom, names: Names, where: str) -> "ResultAxes":
        factors = _factors(zoom, grid, names)

        def scaled(lengths: Shape, what: str) -> Shape:
            for axis, (length, factor) in enumerate(zip(lengths, factors, strict=True)):
                if length % factor.denominator:
                    raise ArgumentError(
                        f"A zoom of {factor} cuts a pixel of {where}: along axis {axis}, {what} is "
                        f"{length}, and must be a multiple of {factor.denominator}."
                    )
            return tuple(int(n * factor) for n, factor in zip(lengths, factors, strict=True))

        shape, tile = scaled(grid.shape, "the length"), scaled(grid.tile, "the tile")
        sizes = [None if whole else n for whole, n in zip(grid.whole_axes, tile, strict=True)]
        return cls(TileGrid(shape, sizes, scaled(grid.overlap, "the overlap"), None, None), factors)

    def leaders(self, rank: int) -> tuple[int | None, ...]:
        """The image's axis for each of an array that `fits`. None stands for an added one."""
        every = tuple(range(len(self.zoom)))
        tiled = tuple(axis for axis in every if not self.grid.whole_axes[axis])
        return {len(every): every, len(tiled): tiled}.get(rank, (None, *every))

    def fits(self, shape: Shape, expected: Shape) -> bool:
        """Whether a tile or a whole array of this shape goes with the grid's, `expected`."""
        leaders = self.leaders(len(shape))
        return len(leaders) == len(shape) and all(
            (n > 0 and self._is_free(leader)) or (leader is not None and n == expected[leader])
            for n, leader in zip(shape, leaders, strict=True)
        )

    def misplaced(self, own: Names, names: Names) -> list[int]:
        """The axes of the image, which has these `names`, that an array's `own` put elsewhere."""
        theirs, given = ([name and name.casefold() for name in n or ()] for n in (names, own))
        leaders = self.leaders(len(given))
        followed = [theirs[a] if theirs and a is not None else None for a in leaders]
        return [
            theirs.index(name)
            for name, expected in zip(given, followed, strict=False)
            if name and name != expected and name in followed
        ]

    def whole_shape(self, tile: Shape) -> Shape:
        """Of the array that such tiles make."""
        axes, whole = zip(tile, self.leaders(len(tile)), strict=True), self.grid.shape
        return tuple(
            n if a is None or (self._is_free(a) and whole[a]) else whole[a] for n, a in axes
        )

    def grid_of(
        self, shape: Shape, shards: Shape | None, leaders: Sequence[int | None] | None = None
    ) -> TileGrid:
        """The same tiles, with the same numbers, in an array that `fits`."""
        own, leaders = self.grid, self.leaders(len(shape)) if leaders is None else leaders
        tile = [None if a is None or own.whole_axes[a] else own.tile[a] for a in leaders]
        overlap = [0 if a is None else own.overlap[a] for a in leaders]
        return TileGrid(shape, tile, overlap, shards, None)

    def _is_free(self, axis: int | None) -> bool:
        return axis is None or (self.grid.whole_axes[axis] and self.zoom[axis] == 1)


def _factors(zoom: Zoom, grid: TileGrid, names: Names) -> tuple[Fraction, ...]:
    rank = len(grid.shape)
    given: list[Any]
    if isinstance(zoom, Mapping):
        by_number = {axis_number(axis, rank, names, "zoom"): n for axis, n in zoom.items()}
        given = [by_number.get(axis) for axis in range(rank)]
    elif is_sequence(zoom):
        if len(given := list(zoom)) != rank:
            raise ArgumentError(f"zoom: {zoom!r} has {len(given)} factors for {rank} axes.")
    else:
        axes = zip(grid.whole_axes, grid.tile, strict=True)
        given = [zoom if size > 1 and not whole else None for whole, size in axes]
        if _fraction(zoom, zoom) != 1 and all(factor is None for factor in given):
            raise ArgumentError(f"zoom={zoom!r} needs an axis that is tiled longer than 1.")
    return tuple(_fraction(1 if factor is None else factor, zoom) for factor in given)


def _fraction(factor: Any, zoom: Zoom) -> Fraction:
    factor = factor[()] if isinstance(factor, np.ndarray) else factor
    if isinstance(factor, Real) and 0 < float(factor) < math.inf:
        fraction = Fraction(float(factor)).limit_denominator(_LARGEST_DENOMINATOR)
        if math.isclose(fraction, factor, rel_tol=1e-7):
            return fraction
    raise ArgumentError(f"zoom is {zoom!r}; expected positive factors such as 2, 0.25 or 1 / 3.")
