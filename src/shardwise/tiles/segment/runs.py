"""Labels as runs of equal cells, on which joining, counting and renumbering cost little."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwise.format.selection import Indices

# The most cells in a tile, so that a run's end and an object's number fit in 32 bits.
MAX_CELLS = (1 << 32) - 1


class LabelRuns(NamedTuple):
    """The cells of a box in C order. No run goes past the end of a row."""

    stops: NDArray[np.uint32]
    objects: NDArray[Any]

    @classmethod
    def of(cls, cells: NDArray[Any]) -> "LabelRuns":
        is_last = np.empty(cells.shape, bool)
        np.not_equal(cells[..., 1:], cells[..., :-1], out=is_last[..., :-1])
        is_last[..., -1:] = True
        lasts = np.flatnonzero(is_last)
        return cls((lasts + 1).astype(np.uint32), cells.ravel()[lasts])

    @property
    def lengths(self) -> Indices:
        return np.asarray(np.diff(self.stops, prepend=0), np.int64)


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


def matches(one: LabelRuns, other: LabelRuns, match: float) -> tuple[Indices, Indices]:
    """The pairs of objects, in two labellings of a box, whose intersection over union is above."""
    stops = np.sort(np.concatenate([one.stops, other.stops]), kind="stable")  # Some twice.
    lengths = np.diff(stops, prepend=0)
    ours, theirs = (runs.objects[runs.stops.searchsorted(stops)] for runs in (one, other))
    both = (ours > 0) & (theirs > 0)
    pairs, places = np.unique(
        ours[both].astype(np.uint64) << 32 | theirs[both], return_inverse=True
    )
    first, second = (pairs >> 32).astype(np.int64), (pairs & 0xFFFFFFFF).astype(np.int64)
    shared = np.bincount(places, lengths[both])
    union = np.bincount(ours, lengths)[first] + np.bincount(theirs, lengths)[second] - shared
    is_match = shared / union > match
    return first[is_match], second[is_match]
