"""Cells that are made of others."""

import itertools
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwise.copying.dataset import Cells
from shardwise.format.geometry import Box, Shape, box_shape, ceil_div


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
    """Cells with their axes in another order.

    Where `order` has None, a new axis has length 1. An axis that it lacks is read at `held`.
    """

    cells: Cells
    order: tuple[int | None, ...]
    held: int = 0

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
        parts = dict(zip(self.order, box, strict=True))
        axes = range(len(self.cells.shape))
        held = slice(self.held, self.held + 1)
        values = self.cells[tuple(parts.get(axis, held) for axis in axes)]
        kept = [axis for axis in self.order if axis is not None]
        values = np.transpose(values, [*kept, *(axis for axis in axes if axis not in parts)])
        index = tuple(None if axis is None else slice(None) for axis in self.order)
        return values[(*index, *[0] * (len(axes) - len(kept)))]


@dataclass(frozen=True)
class Repeated:
    """The same cells `count` times, along a new `axis`."""

    cells: Cells
    axis: int
    count: int

    @property
    def shape(self) -> Shape:
        return (*self.cells.shape[: self.axis], self.count, *self.cells.shape[self.axis :])

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.cells.dtype

    @property
    def chunks(self) -> Shape:
        return (*self.cells.chunks[: self.axis], 1, *self.cells.chunks[self.axis :])

    def __getitem__(self, box: Box) -> NDArray[Any]:
        values = np.asarray(self.cells[(*box[: self.axis], *box[self.axis + 1 :])], self.dtype)
        return np.broadcast_to(np.expand_dims(values, self.axis), box_shape(box))


@dataclass(frozen=True)
class Merged:
    """Cells in which `axis` and the one after it have become one."""

    cells: Cells
    axis: int

    @property
    def shape(self) -> Shape:
        return self._merged(self.cells.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.cells.dtype

    @property
    def chunks(self) -> Shape:
        """The inner axis is always read whole."""
        chunks, inner = self.cells.chunks, self.axis + 1
        return self._merged((*chunks[:inner], self.cells.shape[inner], *chunks[inner + 1 :]))

    def __getitem__(self, box: Box) -> Any:
        axis, inner = self.axis, self.cells.shape[self.axis + 1]
        outer = slice(box[axis].start // inner, ceil_div(box[axis].stop, inner))
        values = self.cells[(*box[:axis], outer, slice(0, inner), *box[axis + 1 :])]
        wanted = slice(box[axis].start - outer.start * inner, box[axis].stop - outer.start * inner)
        return values.reshape(self._merged(values.shape))[(*[slice(None)] * axis, wanted)]

    def _merged(self, lengths: Shape) -> Shape:
        axis = self.axis
        return (*lengths[:axis], lengths[axis] * lengths[axis + 1], *lengths[axis + 2 :])
