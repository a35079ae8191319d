"""Join the objects of neighbouring tiles, and give each an id.

An object of one tile is a *part*. The parts that keep a cell are numbered tile by tile, and the
others after them. An object is known by its first part, which *absorbs* the rest. So only parts
on borders are ever listed, and the ids depend on nothing but the tiles' labels.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwise.format.geometry import box_shape, c_strides
from shardwise.format.selection import Indices
from shardwise.kernel._runs import matches
from shardwise.threads import batched, map_all, prefetched
from shardwise.tiles.blending import Patch
from shardwise.tiles.segment.scratch import Sections, joined_axes

_ROWS_AT_ONCE = 4096


@dataclass(frozen=True, eq=False)
class Numbering:
    sections: Sections
    firsts: Indices  # The first part of each row that keeps a cell, and then their count.
    absorbed: Indices  # In order, and only those that keep a cell.
    absorbers: Indices

    @classmethod
    def of(cls, sections: Sections, match: float) -> "Numbering":
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import connected_components

        firsts = np.cumsum([0, *sections.kept.tolist()])
        parts, ends = np.unique(_joins(sections, firsts, match).ravel(), return_inverse=True)
        edges = np.ones(len(ends) // 2, bool), tuple(ends.reshape(2, -1))
        _, objects = connected_components(coo_array(edges, shape=(len(parts),) * 2), directed=False)
        absorbers = parts[np.unique(objects, return_index=True)[1][objects]]
        is_absorbed = (absorbers != parts) & (parts < firsts[-1])
        return cls(sections, firsts, parts[is_absorbed], absorbers[is_absorbed])

    @property
    def count(self) -> int:
        return int(self.firsts[-1]) - len(self.absorbed)

    @property
    def live(self) -> Indices:
        """The numbers of the tiles that keep a cell of some object."""
        return np.extract(self.sections.kept, self.sections.numbers)

    def absorbed_in(self, row: int) -> tuple[Indices, Indices]:
        """The places among a row's parts of those that are absorbed, and their absorbers."""
        own = slice(*self.absorbed.searchsorted(self.firsts[row : row + 2]))
        return self.absorbed[own] - self.firsts[row], self.absorbers[own]

    def ids(self, row: int) -> Indices:
        """Of a row's parts."""
        parts = np.arange(self.firsts[row], self.firsts[row + 1])
        places, absorbers = self.absorbed_in(row)
        parts[places] = absorbers
        return np.asarray(parts - self.absorbed.searchsorted(parts) + 1)

    def pieces(
        self, dtype: np.dtype[Any], ahead: int, numbers: Iterable[int]
    ) -> Iterator[list[Patch] | None]:
        """The second pass: the cells that each of these tiles keeps, with their ids."""

        def paint(number: int) -> list[Patch]:
            tile, row = self.sections.scratch.grid.numbered(number), self.sections.row_of(number)
            shape = box_shape(tile.target)
            cells: NDArray[Any] = np.broadcast_to(np.zeros((), dtype), shape)
            if row is not None and self.sections.holds(row, 0):
                ids = np.append(0, self.ids(row)).astype(dtype)
                cells = self.sections.runs(row).painted(ids, shape)
            return [Patch(tile.target, cells, tile.coords)]

        return prefetched(paint, numbers, ahead)


def _joins(sections: Sections, firsts: Indices, match: float) -> Indices:
    """Two rows, with a pair of parts in each column."""
    grid, kept = sections.scratch.grid, sections.kept
    others = firsts[-1] + np.cumsum([0, *(sections.total - kept).tolist()])
    steps = [c_strides(grid.counts)[axis] for axis in joined_axes(grid)]

    def parts(row: int, objects: Indices) -> Indices:
        first = np.where(objects <= kept[row], firsts[row], others[row] - kept[row])
        return np.asarray(first + objects - 1)

    def with_later_tiles(row: int) -> list[Indices]:
        found = []
        for n, step in enumerate(steps):
            before, after = 1 + 2 * n, 2 + 2 * n
            later = sections.row_of(int(sections.numbers[row]) + step)
            if sections.holds(row, after) and later is not None and sections.holds(later, before):
                pairs = matches(sections.runs(row, after), sections.runs(later, before), match)
                found.append(np.stack([parts(row, pairs[0]), parts(later, pairs[1])]))
        return found

    joins = [none := np.zeros((2, 0), np.int64)]
    for rows in batched(map(int, np.flatnonzero(sections.total)), _ROWS_AT_ONCE):
        found = map_all(with_later_tiles, rows, sections.scratch.store.concurrency)
        joins.append(np.hstack([none, *(pairs for each in found for pairs in each)]))
    return np.hstack(joins)
