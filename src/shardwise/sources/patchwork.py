"""Cells that a file stores as many pieces, such as frames, each of which is read by itself."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwise.copying.dataset import Cells
from shardwise.format.cached import cached_property
from shardwise.format.geometry import Box, Shape, box_shape, intersect, relative_to


@dataclass(frozen=True, eq=False)
class Patchwork:
    """Pieces that do not overlap, within the least shape that holds them. Between them are zeros.

    A piece with fewer axes than the whole has the last ones.
    """

    pieces: Sequence[Cells]
    starts: NDArray[np.int64]  # A row for each piece.

    @cached_property
    def _stops(self) -> NDArray[np.int64]:
        return self.starts + np.array([self._padded(p.shape) for p in self.pieces], np.int64)

    @cached_property
    def shape(self) -> Shape:
        return tuple(self._stops.max(axis=0).tolist())

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return np.result_type(*{piece.dtype for piece in self.pieces})

    @cached_property
    def chunks(self) -> Shape:
        return tuple(np.max([self._padded(p.chunks) for p in self.pieces], axis=0).tolist())

    @property
    def filled_cells(self) -> int:
        return sum(math.prod(piece.shape) for piece in self.pieces)

    def __getitem__(self, box: Box) -> NDArray[Any]:
        out = np.zeros(box_shape(box), self.dtype)
        lows = np.maximum(self.starts, [part.start for part in box])
        highs = np.minimum(self._stops, [part.stop for part in box])
        for number in np.flatnonzero((lows < highs).all(axis=1)).tolist():
            place = tuple(map(slice, self.starts[number].tolist(), self._stops[number].tolist()))
            piece, part = self.pieces[number], intersect(place, box)
            out[relative_to(part, box)] = piece[relative_to(part, place)[-len(piece.shape) :]]
        return out

    def _padded(self, lengths: Shape) -> Shape:
        return (*[1] * (self.starts.shape[1] - len(lengths)), *lengths)


@dataclass(frozen=True)
class Cropped:
    """A box of other cells."""

    cells: Cells
    box: Box

    @property
    def shape(self) -> Shape:
        return box_shape(self.box)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.cells.dtype

    @property
    def chunks(self) -> Shape:
        return tuple(map(min, self.cells.chunks, self.shape))

    def __getitem__(self, box: Box) -> Any:
        pairs = zip(box, self.box, strict=True)
        return self.cells[tuple(slice(p.start + at.start, p.stop + at.start) for p, at in pairs)]
