"""Cells that are made of others."""

import itertools
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwise.copying.dataset import Cells
from shardwise.format.geometry import Box, Shape, box_shape


class Joined:
    """Parts that follow each other along an axis."""

    def __init__(self, parts: Sequence[Cells], axis: int) -> None:
        self._parts, self._axis = parts, axis
        self._starts = [0, *itertools.accumulate(part.shape[axis] for part in parts)]
        first = parts[0]
        self.shape = (*first.shape[:axis], self._starts[-1], *first.shape[axis + 1 :])
        self.dtype = first.dtype
        self.chunks = tuple(map(max, zip(*(part.chunks for part in parts), strict=True)))

    def __getitem__(self, box: Box) -> NDArray[Any]:
        out, axis = np.empty(box_shape(box), self.dtype), self._axis
        at, end = box[axis].start, box[axis].stop
        while at < end:
            number = bisect_right(self._starts, at) - 1
            start, stop = self._starts[number], min(end, self._starts[number + 1])
            inner = (*box[:axis], slice(at - start, stop - start), *box[axis + 1 :])
            place = slice(at - box[axis].start, stop - box[axis].start)
            out[(*[slice(None)] * axis, place)] = self._parts[number][inner]
            at = stop
        return out


@dataclass(frozen=True)
class Arranged:
    """Cells with their axes in another order. Where `order` has None, a new axis has length 1."""

    cells: Cells
    order: tuple[int | None, ...]

    @property
    def shape(self) -> Shape:
        return tuple(1 if axis is None else self.cells.shape[axis] for axis in self.order)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.cells.dtype

    @property
    def chunks(self) -> Shape:
        return tuple(1 if axis is None else self.cells.chunks[axis] for axis in self.order)

    def __getitem__(self, box: Box) -> Any:
        old = [axis for axis in self.order if axis is not None]
        values = self.cells[tuple(box[self.order.index(axis)] for axis in range(len(old)))]
        index = tuple(None if axis is None else slice(None) for axis in self.order)
        return np.transpose(values, old)[index]
