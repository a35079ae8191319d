"""A query's `sel`, `axis` and `bins`, as a region and the form of its result."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shardwise.errors import ArgumentError, SelectionError
from shardwise.format.axes import Axis, Names, axis_number
from shardwise.format.geometry import Shape
from shardwise.format.selection import Indices, Stretch, select
from shardwise.stats.regions import Region, Runs

Axes = Axis | Sequence[Axis] | None
Bins = Mapping[Any, ArrayLike] | None


@dataclass(frozen=True)
class Question:
    """Totals of `shape` have one axis for each of the array's, with its cells in rising order."""

    region: Region
    shape: Shape
    dropped: tuple[int, ...]
    orders: dict[int, Indices | slice]  # For kept axes that were asked for in another order.

    def arrange(self, totals: NDArray[Any]) -> Any:
        for axis, order in self.orders.items():
            totals = totals[(*[slice(None)] * axis, order)]
        return totals.squeeze(self.dropped)[()]


def ask(sel: Any, axis: Axes, bins: Bins, shape: Shape, names: Names) -> Question:
    rank = len(shape)
    reduced = tuple(range(rank)) if axis is None else axis_numbers(axis, rank, names, "axis")
    binned = by_axis(bins or {}, rank, names, "bins")
    region, lengths, dropped = [], [], []
    orders: dict[int, Indices | slice] = {}
    for n, item in enumerate(_items(sel, rank, names)):
        starts, stops, order = _ranges(item, n, shape)
        is_single = not isinstance(item, slice) and not _is_list(item)
        if n in binned or n in reduced or is_single:
            runs = Runs.of(starts, stops, np.zeros_like(starts), False)
            if isinstance(order, np.ndarray) and len(order) > runs.size:
                raise SelectionError(f"An index is listed twice for axis {n}, which is reduced.")
            runs, length = _in_bins(runs, binned[n], shape[n]) if n in binned else (runs, 1)
            dropped += [] if n in binned else [n]
        else:
            runs = Runs.of(starts, stops, (stops - starts).cumsum() - (stops - starts), True)
            length = runs.size
            orders |= {} if order is None else {n: order}
        region.append(runs)
        lengths.append(length)
    return Question(tuple(region), tuple(lengths), tuple(dropped), orders)


def axis_numbers(axes: Any, rank: int, names: Names, what: str) -> tuple[int, ...]:
    axes = axes.tolist() if isinstance(axes, np.ndarray) else axes
    given = axes if isinstance(axes, list | tuple | set | range) else [axes]
    numbers = tuple(axis_number(axis, rank, names, what) for axis in given)
    if len(set(numbers)) < len(numbers):
        raise ArgumentError(f"{what}: {axes!r} names one axis twice.")
    return numbers


def by_axis(given: Any, rank: int, names: Names, what: str) -> dict[int, Any]:
    if not isinstance(given, Mapping):
        raise ArgumentError(f"{what} must be a dict by axis, not a {type(given).__name__}.")
    return dict(zip(axis_numbers(list(given), rank, names, what), given.values(), strict=True))


def _items(sel: Any, rank: int, names: Names) -> list[Any]:
    if isinstance(sel, Mapping):
        given = by_axis(sel, rank, names, "sel")
        return [given.get(axis, slice(None)) for axis in range(rank)]
    items = list(sel) if isinstance(sel, tuple) else [sel]
    at = next((n for n, item in enumerate(items) if item is ...), len(items))
    del items[at : at + 1]
    if len(items) > rank:
        raise SelectionError(f"Too many indices: {len(items)} for an array of {rank} axes.")
    if sum(_is_list(item) and not _is_union(item) for item in items) > 1:
        raise SelectionError(
            "NumPy would pair up the lists in this index. For their product, give a dict by axis."
        )
    return [*items[:at], *[slice(None)] * (rank - len(items)), *items[at:]]


def _is_list(item: Any) -> bool:
    return isinstance(item, list | tuple) or np.ndim(item) > 0


def _is_union(item: Any) -> bool:
    return isinstance(item, list | tuple) and bool(item) and all(isinstance(i, slice) for i in item)


def _ranges(item: Any, axis: int, shape: Shape) -> tuple[Indices, Indices, Indices | slice | None]:
    """The starts and stops of the selected cells, and how to put them in the order asked for."""
    if _is_union(item):
        starts, stops = np.hstack([_ranges(part, axis, shape)[:2] for part in item])
        return *_union(starts, stops), None
    if item is None or item is ... or isinstance(item, bool) or getattr(item, "ndim", 0) > 1:
        raise SelectionError(
            f"Cannot index axis {axis} with {item!r:.80}. "
            "Give an index, a slice, or a list of either."
        )
    factor = select((*[slice(None)] * axis, item), shape, "outer").factors[axis]
    if not isinstance(factor, Stretch):
        cells, order = np.unique(factor.coords[0], return_inverse=True)
        return *_union(cells, cells + 1), order
    span = factor.cells if factor.cells.step > 0 else factor.cells[::-1]
    starts = (
        np.arange(span.start, span.stop, span.step) if span.step > 1 else np.array([span.start])
    )
    stops = starts + (1 if span.step > 1 else len(span))
    return starts, stops, None if factor.cells.step > 0 else slice(None, None, -1)


def _union(starts: Indices, stops: Indices) -> tuple[Indices, Indices]:
    starts, stops = np.sort(starts), np.sort(stops)
    begins = np.ones(len(starts), bool)
    begins[1:] = starts[1:] > stops[:-1]
    return starts[begins], stops[np.roll(begins, -1)]


def _in_bins(runs: Runs, given: ArrayLike, length: int) -> tuple[Runs, int]:
    edges = np.asarray(given)
    if edges.ndim != 1 or len(edges) < 2 or edges.dtype.kind not in "iu":
        raise ArgumentError(f"bins: the edges {given!r:.80} are not two or more indices.")
    if edges[0] < 0 or (edges[1:] < edges[:-1]).any():
        raise ArgumentError(f"bins: the edges {given!r:.80} must rise, from 0 or above.")
    edges = np.minimum(edges.astype(np.int64), length)
    cuts = np.unique(np.concatenate([runs.starts, runs.stops, edges]))
    starts, stops = cuts[:-1], cuts[1:]
    selected = runs.starts.searchsorted(starts, "right") > runs.stops.searchsorted(starts, "right")
    selected &= (edges[0] <= starts) & (starts < edges[-1])
    places = edges.searchsorted(starts, "right") - 1
    return Runs.of(starts[selected], stops[selected], places[selected], False), len(edges) - 1
