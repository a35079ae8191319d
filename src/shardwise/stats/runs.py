"""The cells of a query as runs along each axis, and their places in its result."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shardwise.engine.read import read
from shardwise.engine.requests import Request, box_request, boxes_request, selection_request
from shardwise.engine.stored_array import StoredArray
from shardwise.format.cached import cached_property
from shardwise.format.geometry import Box, Shape, box_shape, ceil_div, intersect
from shardwise.format.selection import Indices, select

AxisIndex = slice | Indices

_THICK = 16
_FEW = 8


class AxisPart(NamedTuple):
    """The share of one axis in a piece that is read at once."""

    cells: AxisIndex
    edges: Indices | None  # Of the groups among those cells. None if each cell stays apart.
    places: AxisIndex


@dataclass(frozen=True, eq=False)
class Runs:
    """Ranges of cells, in rising order and without overlap.

    All cells of a run merge into its place or, on an axis that is `kept`, follow on from it.
    """

    starts: Indices
    stops: Indices
    places: Indices
    kept: bool

    @classmethod
    def of(cls, starts: ArrayLike, stops: ArrayLike, places: ArrayLike, kept: bool) -> "Runs":
        """Empty runs are dropped."""
        low, high, at = (np.asarray(column, np.int64) for column in (starts, stops, places))
        real = low < high
        return cls(low[real], high[real], at[real], kept)

    @classmethod
    def blocks(cls, span: slice, size: int | None) -> "Runs":
        """A span in groups of `size` from its start, or kept if that is None."""
        if size is None:
            return cls.of([span.start], [span.stop], [0], True)
        starts = np.arange(span.start, span.stop, size)
        return cls(starts, np.minimum(starts + size, span.stop), np.arange(len(starts)), False)

    @classmethod
    def between(cls, edges: Indices) -> "Runs":
        """The ranges between edges, each of which merges into a place of its own."""
        return cls(edges[:-1], edges[1:], np.arange(len(edges) - 1), False)

    @cached_property
    def size(self) -> int:
        return int((self.stops - self.starts).sum())

    def clip(self, span: slice) -> "Runs":
        some = slice(
            self.stops.searchsorted(span.start, "right"), self.starts.searchsorted(span.stop)
        )
        starts = np.maximum(self.starts[some], span.start)
        places = self.places[some] + (starts - self.starts[some] if self.kept else 0)
        return Runs.of(starts, np.minimum(self.stops[some], span.stop), places, self.kept)

    def without(self, starts: Indices, stops: Indices) -> "Runs":
        """What is left of each merging run when a range within it, if not empty, is taken out."""
        real = starts < stops
        starts, stops = np.where(real, starts, self.stops), np.where(real, stops, self.stops)
        low = np.column_stack([self.starts, stops]).ravel()
        high = np.column_stack([starts, self.stops]).ravel()
        return Runs.of(low, high, self.places.repeat(2), False)

    def touched(self, size: int) -> Indices:
        """The numbers of the blocks of `size` cells that hold any of these."""
        if lone := self._lone_blocks(size):
            return np.arange(lone.start, lone.stop)
        return _expand(*self._touched_ranges(size))

    def count_touched(self, size: int) -> int:
        if lone := self._lone_blocks(size):
            return len(lone)
        firsts, ends = self._touched_ranges(size)
        return int((ends - firsts).sum())

    def _lone_blocks(self, size: int) -> range | None:
        """Most axes have one run, for which each call to NumPy costs more than all of this."""
        if len(self.starts) != 1:
            return None
        return range(self.starts.item() // size, ceil_div(self.stops.item(), size))

    def _touched_ranges(self, size: int) -> tuple[Indices, Indices]:
        firsts, ends = self.starts // size, -(-self.stops // size)
        firsts[1:] = np.maximum(firsts[1:], ends[:-1])
        return firsts, ends

    def parts(self, size: int) -> list[AxisPart]:
        """One for each block of `size` cells that holds any of these."""
        if len(blocks := self.touched(size).tolist()) == 1:
            return [self.part]
        return [self.clip(slice(n * size, (n + 1) * size)).part for n in blocks]

    @cached_property
    def part(self) -> AxisPart:
        starts, stops, places = self.starts, self.stops, self.places
        if self.kept:
            return AxisPart(_index(starts, stops), None, _index(places, places + stops - starts))
        if len(places) == 1:
            edges = np.array([0, stops[0] - starts[0]])
            return AxisPart(_index(starts, stops), edges, _index(places, places + 1))
        if (places[1:] < places[:-1]).any():  # Cells are read so that each group lies together.
            order = places.argsort(kind="stable")
            starts, stops, places = starts[order], stops[order], places[order]
        lasts = np.concatenate([places[1:] != places[:-1], [True]])
        edges = np.concatenate([[0], (stops - starts).cumsum()[lasts]])
        return AxisPart(_index(starts, stops), edges, _index(places[lasts], places[lasts] + 1))


Region = tuple[Runs, ...]
Piece = tuple[AxisPart, ...]


def _expand(starts: Indices, stops: Indices) -> Indices:
    lengths = stops - starts
    shifts: Indices = (stops - lengths.cumsum()).repeat(lengths)
    return np.arange(len(shifts)) + shifts


def _index(starts: Indices, stops: Indices) -> AxisIndex:
    if len(starts) == 1 or (starts[1:] == stops[:-1]).all():
        return slice(int(starts[0]), int(stops[-1]))
    return _expand(starts, stops)


def listed(index: AxisIndex) -> Indices:
    return np.arange(index.start, index.stop) if isinstance(index, slice) else index


def outer(indexes: Sequence[AxisIndex]) -> tuple[Any, ...]:
    """A NumPy index for the product of one index per axis."""
    if sum(not isinstance(index, slice) for index in indexes) < 2:
        return tuple(indexes)
    return np.ix_(*map(listed, indexes))


def read_outer(
    stored: StoredArray, indexes: Sequence[AxisIndex], outermost: Sequence[int] = ()
) -> NDArray[Any]:
    """The product of one index per axis. In memory, the axes `outermost` come first."""
    if len(box := [index for index in indexes if isinstance(index, slice)]) == len(indexes):
        request = box_request(tuple(box))
    elif len(box) == len(indexes) - 1 and all(
        isinstance(i, slice) or len(i) <= _FEW for i in indexes
    ):
        request = _slices_request(indexes)
    else:
        request = selection_request(select(tuple(indexes), stored.geometry.shape, "outer"))
    if not outermost:
        return read(stored, request)
    order = [*outermost, *(axis for axis in range(len(indexes)) if axis not in outermost)]
    out = np.empty([request.shape[axis] for axis in order], stored.metadata.dtype)
    return read(stored, request, out.transpose(np.argsort(order)))


def _slices_request(indexes: Sequence[AxisIndex]) -> Request:
    """A box for each cell of the one axis that is listed, which is quick to plan for a few."""
    [axis] = [n for n, index in enumerate(indexes) if not isinstance(index, slice)]
    cells = listed(indexes[axis])
    box = [index if isinstance(index, slice) else slice(0, len(cells)) for index in indexes]
    rows = [[part.start for part in box], [part.stop for part in box], [0] * len(box)]
    starts, stops, places = np.array(rows)[:, None].repeat(len(cells), 1)
    starts[:, axis], stops[:, axis], places[:, axis] = cells, cells + 1, range(len(cells))
    return boxes_request(starts, stops, places, box_shape(tuple(box)))


def clip(region: Region, box: Box) -> Region:
    return tuple(runs.clip(span) for runs, span in zip(region, box, strict=True))


def is_empty(region: Region) -> bool:
    return not all(len(runs.starts) for runs in region)


def count_chunks(region: Region, chunks: Shape) -> int:
    return math.prod(map(Runs.count_touched, region, chunks))


def piece_shape(region: Region, chunks: Shape, cells: int, most: int = 0) -> Shape:
    """Whole chunks, at least one, that hold about `cells` of the region. Last axes fill first.

    Before that, a piece grows up to `most` cells along the merging axes on which it is thin.
    Its sums would otherwise be larger than its cells.
    """
    units = list(chunks)
    for axis, runs in enumerate(region):
        thin = 0 if runs.kept else min(_THICK, runs.size)
        while units[axis] < thin and 2 * math.prod(units) <= most:
            units[axis] *= 2
    count, shape = max(1, cells // math.prod(units)), list(units)
    for axis in reversed(range(len(region))):
        touched = region[axis].count_touched(units[axis])
        shape[axis] *= count if count < touched else int(region[axis].stops[-1]) // units[axis] + 1
        count = max(1, count // touched)
    return tuple(shape)


def pieces(region: Region, shape: Shape) -> Iterator[Piece]:
    """The region cut along a grid."""
    return itertools.product(*map(Runs.parts, region, shape))


def boxes_of(mask: NDArray[np.bool_]) -> Iterator[Box]:
    """A few boxes that hold each true cell once, and no other."""
    if not mask.any():
        return
    if not mask.ndim:
        yield ()
        return
    rows = mask.reshape(len(mask), -1)
    changes = np.flatnonzero((rows[1:] != rows[:-1]).any(axis=1)) + 1
    for start, stop in itertools.pairwise([0, *changes.tolist(), len(mask)]):
        yield from ((slice(start, stop), *rest) for rest in boxes_of(mask[start]))


def blocks_of(box: Box, size: Shape) -> Box:
    """In a grid of equal blocks, those that hold a cell of the box."""
    spans = zip(box, size, strict=True)
    return tuple(slice(part.start // n, ceil_div(part.stop, n)) for part, n in spans)


def cells_of(blocks: Box, size: Shape) -> Box:
    return tuple(slice(p.start * n, p.stop * n) for p, n in zip(blocks, size, strict=True))


def cells_where(mask: NDArray[np.bool_], box: Box, size: Shape) -> Iterator[Box]:
    """The parts of a box in the true blocks of `mask`, which has one for each that it touches."""
    blocks = blocks_of(box, size)
    for found in boxes_of(mask):
        spans = zip(found, blocks, strict=True)
        among = tuple(slice(b.start + p.start, b.start + p.stop) for p, b in spans)
        yield intersect(box, cells_of(among, size))
