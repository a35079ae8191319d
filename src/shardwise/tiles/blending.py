"""How the tiles that share a cell decide its value."""

import functools
import math
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from shardwise.engine.write import cast
from shardwise.errors import ArgumentError
from shardwise.format.geometry import Box, Shape, box_shape, intersect, relative_to
from shardwise.tiles.tiling import AxisTiles, Tile, TileGrid


def as_numpy(values: Any) -> NDArray[Any]:
    """Also takes a PyTorch tensor on any device, with or without a gradient."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        if str(values.dtype) == "torch.bfloat16":  # NumPy has no such type.
            values = values.float()
    return np.asarray(values)


def part_of(values: NDArray[Any], holding: Box, box: Box) -> NDArray[Any]:
    """A view of `box` in values that fill `holding`, and an array even if it has no axes."""
    return values[relative_to(box, holding)] if box else values


def rounded(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """The nearest values of `dtype`, where a plain cast would truncate and wrap around."""
    if dtype.kind not in "iub" or values.dtype.kind not in "iuf" or values.dtype == dtype:
        return cast(values, dtype)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if values.dtype.kind != "f":
        own = np.iinfo(values.dtype)
        return np.asarray(values.clip(max(low, own.min), min(high, own.max)), dtype)
    whole = np.rint(values, dtype=np.float64)
    if float(high) == high:
        return np.asarray(whole.clip(low, high), dtype)
    # The largest 64-bit integers have no float of their own.
    below = np.asarray(whole.clip(low, np.nextafter(float(high), 0)), dtype)
    return np.where(whole >= float(high), dtype.type(high), below)


BlendName = Literal["crop", "mean", "linear", "gaussian", "max"]

_GAUSSIAN_SIGMAS_PER_TILE = 8


class Patch(NamedTuple):
    """Values for a box of the array, and the coordinates of the tile that they come from."""

    box: Box
    values: NDArray[Any]
    tile: Shape = ()


def check_blend(name: BlendName) -> None:
    if name not in get_args(BlendName):
        raise ArgumentError(f"blend is {name!r}; expected one of {get_args(BlendName)}.")


class Blend:
    def __init__(self, name: BlendName, grid: TileGrid, dtype: np.dtype[Any]) -> None:
        if name != "crop" and dtype.kind not in "biufc":
            raise ArgumentError(f"Values of type {dtype} cannot be blended; use blend='crop'.")
        self.name, self.grid, self._dtype = name, grid, dtype

    @property
    def mixes(self) -> bool:
        """Whether a cell needs every tile that holds it, rather than one."""
        return self.name != "crop"

    def reach(self, tile: Tile) -> Box:
        """The cells that the tile has a say in."""
        return self.grid.inside(tile) if self.mixes else tile.target

    def piece(self, tile: Tile, values: NDArray[Any]) -> Patch:
        """Check a tile's values, which may come with or without their padding."""
        if values.shape != self.grid.tile and values.shape != box_shape(self.grid.inside(tile)):
            raise ArgumentError(
                f"The values for {tile} have shape {values.shape}, not {self.grid.tile}."
            )
        box, kinds = self.reach(tile), values.dtype.kind + self._dtype.kind
        values = part_of(values, tile.source, box)
        if kinds[1] in "biufc" and kinds[0] not in "biuf" and kinds != "cc":
            raise ArgumentError(f"{self._dtype} cannot hold the {values.dtype} values of {tile}.")
        if kinds in ("fi", "fu", "fb") and np.isnan(values).any():
            raise ArgumentError(f"{self._dtype} cannot hold the NaN in the values of {tile}.")
        # Rounding keeps order, so the largest rounded value is the largest value, rounded.
        if self.name in ("crop", "max"):
            values = rounded(values, self._dtype)
        return Patch(box, values, tile.coords)

    def tiles_in(self, box: Box) -> int:
        return math.prod(map(len, map(AxisTiles.touching, self.grid.axes, box)))

    def mix(self, box: Box, pieces: Iterable[Patch]) -> NDArray[Any]:
        """The box's cells, from the pieces of all its tiles, whose boxes count from its corner."""
        # Sums in one order have the same bits, however the tiles arrived.
        ordered = sorted(pieces, key=lambda piece: piece.tile)
        return self._largest(box, ordered) if self.name == "max" else self._average(box, ordered)

    def _largest(self, box: Box, pieces: list[Patch]) -> NDArray[Any]:
        cells = np.empty(box_shape(box), self._dtype)
        for piece in pieces:
            cells[piece.box] = piece.values
        for piece in pieces:
            cells[piece.box] = np.maximum(cells[piece.box], piece.values)
        return cells

    def _average(self, box: Box, pieces: list[Patch]) -> NDArray[Any]:
        # Adding to -0.0 changes nothing, not even a zero's sign.
        total = np.full(box_shape(box), -0.0, np.result_type(self._dtype, np.float64))
        for piece in pieces:
            shares = [
                _shares(self.name, axis, number, whole.start + part.start, whole.start + part.stop)
                for axis, number, whole, part in zip(
                    self.grid.axes, piece.tile, box, piece.box, strict=True
                )
            ]
            weights = functools.reduce(np.multiply.outer, shares, np.ones(()))
            with np.errstate(invalid="ignore"):
                total[piece.box] += weights * piece.values
        if self._dtype.kind in "biu" and np.isnan(total).any():
            raise ArgumentError(
                f"{self._dtype} cannot hold the mean of inf and -inf, which two of the tiles "
                f"{[piece.tile for piece in pieces]} give to one pixel."
            )
        return rounded(total, self._dtype)


@functools.lru_cache(1024)
def _shares(name: BlendName, axis: AxisTiles, number: int, start: int, stop: int) -> NDArray[Any]:
    """A tile's share of each of these cells. Over all tiles, the shares of a cell add up to 1.

    Windows are products over the axes, and so are their sums: no array of weights is ever kept.
    """
    window, cells = _window(name, axis), (slice(start, stop),)
    total = np.zeros(stop - start)
    for other in axis.touching(*cells):
        source = (axis.source(other),)
        shared = intersect(source, cells)
        total[relative_to(shared, cells)] += window[relative_to(shared, source)]
    return np.asarray(part_of(window, (axis.source(number),), cells) / total)


def _window(name: BlendName, axis: AxisTiles) -> NDArray[Any]:
    """A tile's weights along one axis. None is zero, since an edge has only one tile."""
    centres = np.arange(axis.size) + 0.5
    if name == "linear":
        return np.asarray(np.minimum(centres, centres[::-1]).clip(max=max(1, axis.overlap)))
    if name == "gaussian":
        return np.exp(-0.5 * ((centres / axis.size - 0.5) * _GAUSSIAN_SIGMAS_PER_TILE) ** 2)
    return np.ones(axis.size)
