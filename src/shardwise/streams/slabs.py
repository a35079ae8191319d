"""Regroup an image's planes, as they arrive, into boxes of whole blocks."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwise.format.geometry import Box, Shape, box_shape, unravel, whole_box

Slab = tuple[Box, NDArray[Any]]


class Slabs:
    """A slab is a run of planes that cuts no `block`. At most the shortest such run is held."""

    def __init__(self, shape: Shape, block: Shape, dtype: np.dtype[Any]) -> None:
        self._shape, self._dtype, leading = shape, dtype, range(len(shape) - 2)
        self._axis = next((n for n in leading if min(block[n], shape[n]) > 1), leading[-1])
        self._depth = block[self._axis]
        self._row = math.prod(shape[self._axis + 1 : -2])  # Planes for each index along that axis.
        self._start = self._count = 0  # Of the planes that are held.
        self._held = np.empty(0, dtype)

    def start_before(self, step: int) -> int:
        """Start again with the slab that `step` falls in, and return that slab's first step."""
        first = step - step % self._depth if self._axis == 0 else step
        self._start, self._count = first * math.prod(self._shape[1:-2]), 0
        return first

    def add(self, planes: NDArray[Any]) -> Iterator[Slab]:
        """The slabs that are complete now. They may be views of `planes`, and never change."""
        while len(planes):
            room = self._shape[self._axis] - self._start // self._row % self._shape[self._axis]
            least = min(self._depth, room) * self._row
            if not self._count and len(planes) >= least:
                rows = min(len(planes) // self._row, room)
                taken = (rows if rows == room else rows - rows % self._depth) * self._row
                whole = planes[:taken]
            else:
                if not self._count:
                    self._held = np.empty((least, *self._shape[-2:]), self._dtype)
                taken, whole = min(len(planes), least - self._count), self._held
                whole[self._count : self._count + taken] = planes[:taken]
                self._count += taken
                if self._count < least:
                    return
            slab, planes = self._slab(whole), planes[taken:]
            self._start, self._count = self._start + len(whole), 0
            yield slab

    def unfinished(self) -> Iterator[Slab]:
        """The whole steps that are held, if any."""
        if self._axis == 0 and self._count >= self._row:
            yield self._slab(self._held[: self._count - self._count % self._row])

    def _slab(self, planes: NDArray[Any]) -> Slab:
        *outer, first = unravel(self._start // self._row, self._shape[: self._axis + 1])
        box = (
            *(slice(at, at + 1) for at in outer),
            slice(first, first + len(planes) // self._row),
            *whole_box(self._shape[self._axis + 1 :]),
        )
        return box, planes.reshape(box_shape(box))
