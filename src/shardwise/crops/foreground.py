"""Crops that hold a labelled cell. A count for each chunk is enough to draw such cells evenly."""

import copy
import math
from collections.abc import Iterator, Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwise.array import stored_of
from shardwise.copying.sparse import Occupancy
from shardwise.crops.image import CropSource
from shardwise.crops.pool import Draw, Pool
from shardwise.engine.read import read
from shardwise.engine.requests import boxes_request
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import ArgumentError
from shardwise.format.geometry import whole_box
from shardwise.format.selection import Indices
from shardwise.jobs.runner import progress_bar
from shardwise.text import first_of
from shardwise.threads import map_all, run_all

_READ_BYTES = 8 << 20

# The share of crops for each value of the labels. None stands for any value but 0.
Shares = dict[int | None, float]


def parse_shares(foreground: float | Mapping[int, float]) -> Shares:
    by_value = isinstance(foreground, Mapping)
    shares: dict[Any, Any] = (
        {**foreground} if isinstance(foreground, Mapping) else {None: foreground}
    )
    if by_value and not all(isinstance(value, Integral) for value in shares):
        raise ArgumentError(f"foreground is {foreground!r}; its keys must be whole numbers.")
    are_shares = all(isinstance(share, Real) and float(share) >= 0 for share in shares.values())
    if not are_shares or math.fsum(shares.values()) > 1 + 1e-9:
        raise ArgumentError(
            f"foreground is {foreground!r}; expected a share from 0 to 1, or shares by value that "
            "add up to at most 1."
        )
    return {value: float(share) for value, share in shares.items() if share}


class _Census(NamedTuple):
    """The chunks of one source's labels that hold a wanted value within its window."""

    chunks: Indices  # Their coordinates.
    running: Indices  # How many cells of each value they hold, summed from the first chunk on.


class Foreground:
    """Making one reads the stored chunks of all labels."""

    def __init__(self, pool: Pool, shares: Shares) -> None:
        if not pool.is_paired:
            raise ArgumentError(
                "foreground needs labels: pass (image, labels), or an OME-Zarr image and labels=."
            )
        if (first := _labels(pool.sources[0])).metadata.dtype.kind not in "biu":
            raise ArgumentError(
                f"foreground needs labels of whole numbers, and {first.store} holds "
                f"{first.metadata.dtype}. In a tuple, the labels come last."
            )
        self._values, self._edges = list(shares), np.cumsum(list(shares.values()))
        chunks = map_all(self._stored_chunks, pool.sources, pool.concurrency)
        with progress_bar("label chunks", sum(map(len, chunks)), None) as advance:

            def scan(number: int) -> _Census:
                counts = [np.zeros((0, len(shares)), np.int64)]
                for _, _, cells in _read(pool.sources[number], chunks[number]):
                    counts.append(self._count(cells)[None])
                    advance(1)
                return _census(chunks[number], np.concatenate(counts))

            self._take(pool, map_all(scan, range(len(chunks)), pool.concurrency))

    def within(self, side: Pool) -> "Foreground":
        """For one side of a split, which reads only the chunks that it cuts through."""
        places = {number: place for place, number in enumerate(self._pool.numbers)}

        def recount(place: int) -> _Census:
            source, before = side.sources[place], places[side.numbers[place]]
            chunks, running = self._censuses[before]
            counts = np.diff(running, axis=0, prepend=0)
            old, new = (_sizes(each, chunks) for each in (self._pool.sources[before], source))
            counts[new == 0] = 0
            cut = np.flatnonzero((new > 0) & (new < old))
            for row, _, cells in _read(source, chunks[cut]):
                counts[cut[row]] = self._count(cells)
            return _census(chunks, counts)

        narrowed = copy.copy(self)
        narrowed._take(side, map_all(recount, range(len(side.sources)), side.concurrency))
        return narrowed

    def draw(self, rng: np.random.Generator, count: int) -> Draw:
        """Uniform crops, of which each value's share is moved onto a cell of that value."""
        pool = self._pool
        picks, offsets = pool.draw(rng, count)
        kinds = self._edges.searchsorted(rng.random(count), "right")
        rows = np.flatnonzero(kinds < len(self._values))
        ranks = rng.integers(0, self._running[-1, kinds[rows]])
        picks[rows], ranks = _find(self._running, kinds[rows], ranks)
        lows, highs = np.zeros_like(offsets), np.zeros_like(offsets)

        def locate(number: int) -> None:
            source, own = pool.sources[number], picks[rows] == number
            cells = self._cells(number, kinds[rows[own]], ranks[own])
            lows[rows[own]], highs[rows[own]] = _offsets_holding(source, cells)

        run_all(locate, np.unique(picks[rows]).tolist(), pool.concurrency)
        offsets[rows] = rng.integers(lows[rows], highs[rows])
        return picks, offsets

    def _take(self, pool: Pool, censuses: list[_Census]) -> None:
        self._pool, self._censuses = pool, censuses
        self._running = np.cumsum([each.running[-1:].sum(axis=0) for each in censuses], axis=0)
        for value, total in zip(self._values, self._running[-1], strict=True):
            if not total:
                raise ArgumentError(
                    f"The labels {first_of(list(map(_describe, pool.sources)))} hold no "
                    f"{'foreground' if value is None else f'value {value}'} to place crops on."
                )

    def _stored_chunks(self, source: CropSource) -> Indices:
        labels = _labels(source)
        geometry, rank = labels.geometry, len(labels.geometry.shape)
        if self._count(labels.metadata.fill).any():  # Then the absent ones count too.
            return np.indices(geometry.chunk_grid).reshape(rank, -1).T
        found = Occupancy.of(labels).chunks_in(whole_box(geometry.shape))
        return np.concatenate([np.zeros((0, rank), np.int64), *(chunks for _, _, chunks in found)])

    def _count(self, cells: NDArray[Any]) -> Indices:
        return np.array([np.count_nonzero(_wanted(cells, value)) for value in self._values])

    def _cells(self, number: int, kinds: Indices, ranks: Indices) -> Indices:
        """For each row, the coordinates of the cell of that rank among those of its value."""
        source, (chunks, running) = self._pool.sources[number], self._censuses[number]
        chosen, ranks = _find(running, kinds, ranks)
        found = np.empty_like(chunks[chosen])
        for row, corner, cells in _read(source, chunks[chosen]):
            places = np.flatnonzero(_wanted(cells, self._values[kinds[row]]))
            if ranks[row] >= len(places):
                raise ArgumentError(
                    f"The labels {_describe(source)} have changed since the loader counted them. "
                    "Make a new loader."
                )
            found[row] = corner + np.unravel_index(places[ranks[row]], cells.shape)
        return found


def _labels(source: CropSource) -> StoredArray:
    return stored_of(source.members[-1].array)


def _describe(source: CropSource) -> str:
    labels, window = _labels(source), source.members[-1].box(source.window)
    cells = ", ".join(f"{part.start}:{part.stop}" for part in window)
    return f"{labels.store}" + ("" if window == whole_box(labels.geometry.shape) else f"[{cells}]")


def _wanted(cells: NDArray[Any], value: int | None) -> Any:
    return cells != 0 if value is None else cells == value


def _census(chunks: Indices, counts: Indices) -> _Census:
    kept = counts.any(axis=1)
    return _Census(chunks[kept], counts[kept].cumsum(axis=0))


def _find(running: Indices, kinds: Indices, ranks: Indices) -> tuple[Indices, Indices]:
    """The row of `running` that holds each ranked cell, and the cell's rank within that row."""
    rows = np.zeros_like(ranks)
    for kind in set(kinds.tolist()):
        rows[kinds == kind] = running[:, kind].searchsorted(ranks[kinds == kind], "right")
    return rows, ranks - np.where(rows > 0, running[rows - 1, kinds], 0)


def _ends(source: CropSource, chunks: Indices) -> tuple[Indices, Indices]:
    """Of each chunk's cells within the window."""
    size, window = _labels(source).geometry.chunks, source.members[-1].box(source.window)
    starts = np.maximum(chunks * size, [part.start for part in window])
    return starts, np.minimum((chunks + 1) * size, [part.stop for part in window])


def _sizes(source: CropSource, chunks: Indices) -> Any:
    starts, stops = _ends(source, chunks)
    return np.maximum(0, stops - starts).prod(axis=1)


def _read(source: CropSource, chunks: Indices) -> Iterator[tuple[int, Indices, NDArray[Any]]]:
    """For each chunk its row, and the corner and the values of its cells within the window."""
    labels = _labels(source)
    step = max(1, _READ_BYTES // labels.metadata.chunk_nbytes)
    for at in range(0, len(chunks), step):
        starts, stops = _ends(source, chunks[at : at + step])
        places = np.column_stack([np.arange(len(starts)), np.zeros_like(starts)])
        shape = (len(starts), *labels.geometry.chunks)
        stack = read(labels, boxes_request(starts, stops, places, shape))
        for row, lengths in enumerate((stops - starts).tolist()):
            yield at + row, starts[row], stack[row][whole_box(lengths)]


def _offsets_holding(source: CropSource, cells: Indices) -> tuple[Indices, Indices]:
    """The ranges of the allowed offsets whose crops hold these cells of the labels."""
    lows = np.zeros((len(cells), len(source.room)), np.int64)
    highs = lows + source.room
    for axis, leader in enumerate(source.members[-1].follows):
        if leader is not None:
            after = cells[:, axis] - source.first_origin[leader] + 1
            lows[:, leader] = np.maximum(0, after - source.crop[leader])
            highs[:, leader] = np.minimum(after, source.room[leader])
    return lows, highs
