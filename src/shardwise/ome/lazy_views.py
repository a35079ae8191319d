"""Lazy arrays that are made of stored ones. They take integers and slices, as viewers send."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from shardwise.array import Array
from shardwise.copying.dataset import Cells
from shardwise.errors import ArgumentError
from shardwise.format.geometry import Shape
from shardwise.format.selection import select_ranges
from shardwise.threads import run_all

Ranges = tuple[range, ...]  # Ascending, along each axis.

# Fields are many and small, so the time goes in waiting for storage.
OPENING_THREADS = 16


class View(ABC):
    def __init__(self, shape: Shape, dtype: np.dtype[Any]) -> None:
        self.shape, self.dtype = shape, dtype
        self.ndim, self.size = len(shape), math.prod(shape)

    def __repr__(self) -> str:
        return f"<shardwise {type(self).__name__.lower()} shape={self.shape} dtype={self.dtype}>"

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ArgumentError("A stored array cannot become a NumPy array without a copy.")
        return np.asarray(self[...], dtype)

    def __getitem__(self, key: Any) -> Any:
        ranges, selection = select_ranges(key, self.shape)
        order = tuple(slice(None, None, 1 if along.step > 0 else -1) for along in ranges)
        cells = tuple(along[way] for along, way in zip(ranges, order, strict=True))
        values = self._read(cells)[order].reshape(selection.shape)
        return values[()] if selection.is_scalar else values

    @abstractmethod
    def _read(self, cells: Ranges) -> NDArray[Any]: ...


class Broadcast(View):
    """Cells that take slices with steps, repeated along their axes of length 1 to fill `shape`."""

    def __init__(self, cells: Cells, shape: Shape) -> None:
        super().__init__(shape, cells.dtype)
        self._cells = cells

    def _read(self, cells: Ranges) -> NDArray[Any]:
        lengths = zip(cells, self._cells.shape, strict=True)
        values = self._cells[tuple(slice(0, 1) if n == 1 else _as_slice(c) for c, n in lengths)]
        shape = tuple(map(len, cells))
        return np.asarray(values) if values.shape == shape else np.broadcast_to(values, shape)


class Mosaic(View):
    """Tiles side by side along the last two axes, with zeros between them.

    Tile `n` has its corner at `corners[n]` and reaches at most `room` from there. `open_tile` is
    called only when the tile is in view, and gives None if it is missing.
    """

    def __init__(
        self,
        shape: Shape,
        dtype: np.dtype[Any],
        corners: NDArray[np.int64],
        room: Shape,
        open_tile: Callable[[int], Array | None],
    ) -> None:
        super().__init__(shape, dtype)
        self._corners, self._room, self._open_tile = corners, room, open_tile

    def _read(self, cells: Ranges) -> NDArray[Any]:
        out = np.zeros(tuple(map(len, cells)), self.dtype)
        if not out.size:
            return out

        def paste(n: int) -> None:
            if (tile := self._open_tile(n)) is None:
                return
            corner = (*[0] * (self.ndim - 2), *self._corners[n].tolist())
            places, parts = zip(*map(_overlap, cells, corner, tile.shape), strict=True)
            out[places] = tile[parts]

        first, last = ([along[end] for along in cells[-2:]] for end in (0, -1))
        in_view = ((self._corners <= last) & (self._corners + self._room > first)).all(axis=1)
        run_all(paste, np.flatnonzero(in_view).tolist(), OPENING_THREADS)
        return out


def _as_slice(cells: range, origin: int = 0) -> slice:
    return slice(cells[0] - origin, cells[-1] + 1 - origin, cells.step) if cells else slice(0, 0)


def _overlap(cells: range, start: int, length: int) -> tuple[slice, slice]:
    """Which of `cells` lie in a tile, and where in the tile they are."""
    place = slice(*(len(range(cells.start, end, cells.step)) for end in (start, start + length)))
    return place, _as_slice(cells[place], start)
