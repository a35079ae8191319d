"""Labels as runs of equal cells, on which joining, counting and renumbering cost little."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwise.format.geometry import Shape
from shardwise.format.selection import Indices
from shardwise.kernel._runs import paint

# The most cells in a tile, so that a run's end and an object's number fit in 32 bits.
MAX_CELLS = (1 << 32) - 1


class LabelRuns(NamedTuple):
    """The cells of a box in C order. No run goes past the end of a row."""

    stops: NDArray[np.uint32]
    objects: NDArray[Any]

    @property
    def lengths(self) -> Indices:
        return np.asarray(np.diff(self.stops, prepend=0), np.int64)

    def painted(self, ids: NDArray[Any], shape: Shape) -> NDArray[Any]:
        """The box, where each object has its entry of `ids`."""
        cells, unsigned = np.empty(shape, ids.dtype), f"u{ids.itemsize}"
        paint(self.stops, self.objects, ids.view(unsigned), cells.ravel().view(unsigned))
        return cells


def renumbered(kept: LabelRuns, faces: list[LabelRuns]) -> tuple[int, int, list[LabelRuns]]:
    """Number a tile's objects from 1, those that keep a cell first. Also count those, and all."""
    parts = [kept, *faces]
    values = np.concatenate([np.zeros(1, kept.objects.dtype), *(runs.objects for runs in parts)])
    if values.max() > len(values):  # Too large to look up, and sorting is slower.
        values = np.unique(values, return_inverse=True)[1]
    values = values[1:].astype(np.intp)
    where = np.zeros(values.max(initial=0) + 1, np.uint8)
    where[values], where[values[: len(kept.objects)]], where[0] = 2, 1, 0
    inside, outside = np.flatnonzero(where == 1), np.flatnonzero(where == 2)
    numbers, total = np.zeros(len(where), np.uint32), len(inside) + len(outside)
    numbers[np.concatenate([inside, outside])] = np.arange(1, total + 1)
    objects = np.split(numbers[values], np.cumsum([len(runs.objects) for runs in parts]))
    return len(inside), total, list(map(LabelRuns, (runs.stops for runs in parts), objects))
