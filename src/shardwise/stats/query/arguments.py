"""A query's `sel`, `axis`, `bins` and `groupby`, as a region and the form of its result."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shardwise.engine.stored_array import StoredArray
from shardwise.errors import ArgumentError, SelectionError
from shardwise.format.axes import Axis, Names, axis_number
from shardwise.format.geometry import Shape
from shardwise.format.selection import Indices, Points, Stretch, select
from shardwise.stats.runs import Region, Runs

Axes = Axis | Sequence[Axis] | None
Bins = Mapping[Any, ArrayLike] | None


class _Along(NamedTuple):
    """The ranges of the cells that are selected on one axis."""

    starts: Indices
    stops: Indices
    order: Indices | slice | None = None  # Puts them in the order that was asked for.
    is_single: bool = False


class _Cuts(NamedTuple):
    """The cells between two edges merge into one place, unless that is negative."""

    edges: Indices
    places: Indices
    count_places: int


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


def ask(
    data: StoredArray,
    sel: Any = ...,
    axis: Axes = None,
    bins: Bins = None,
    groupby: Any = None,
    covered: Sequence[int] = (),
) -> Question:
    """The axes that are `covered` by regions are reduced, whatever `axis` says."""
    shape, names = data.geometry.shape, data.metadata.dimension_names
    rank = len(shape)
    reduced = tuple(range(rank)) if axis is None else axis_numbers(axis, rank, names, "axis")
    cuts = {
        n: _bins(edges, shape[n])
        for n, edges in by_axis({} if bins is None else bins, rank, names, "bins").items()
    }
    if isinstance(groupby, str):
        raise ArgumentError(
            f"groupby: {groupby!r} needs labels, as in DataArray.shardwise.mean(groupby=...). "
            'By index, give a group number for each step, as in {"time": months}.'
        )
    for n, numbers in by_axis({} if groupby is None else groupby, rank, names, "groupby").items():
        if n in cuts:
            raise ArgumentError(f"Axis {n} has both bins and groupby. Give one of them.")
        cuts[n] = _groups(numbers, shape[n])
    if both := cuts.keys() & set(covered):
        raise ArgumentError(f"Axis {min(both)} lies under regions, and can have no bins or groups.")
    region, lengths, dropped = [], [], []
    orders: dict[int, Indices | slice] = {}
    for n, (starts, stops, order, is_single) in enumerate(_selected(sel, shape, names)):
        if n in cuts or n in reduced or n in covered or is_single:
            runs, length = Runs.of(starts, stops, np.zeros_like(starts), False), 1
            if isinstance(order, np.ndarray) and len(order) > runs.size:
                raise SelectionError(f"An index is listed twice for axis {n}, which is reduced.")
            if n in cuts:
                runs, length = _cut(runs, cuts[n]), cuts[n].count_places
            else:
                dropped.append(n)
        else:
            runs = Runs.of(starts, stops, (stops - starts).cumsum() - (stops - starts), True)
            length = runs.size
            orders |= {} if order is None else {n: order}
        region.append(runs)
        lengths.append(length)
    return Question(tuple(region), tuple(lengths), tuple(dropped), orders)


def check_weighted(weighted: Any) -> None:
    if np.ndim(weighted) or isinstance(weighted, Mapping):
        raise ArgumentError(
            "weighted is True or False. The weights themselves go to build_stats or, without a "
            "build, to the accessor: .shardwise(weights=w).mean(weighted=True)."
        )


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


def _selected(sel: Any, shape: Shape, names: Names) -> list[_Along]:
    """`select` parses the index, with a whole axis standing in for each union."""
    items = list(sel) if isinstance(sel, tuple) else [sel]
    if isinstance(sel, Mapping):
        given = by_axis(sel, len(shape), names, "sel")
        items = [given.get(axis, slice(None)) for axis in range(len(shape))]
    for n, item in enumerate(items):
        if item is None or isinstance(item, bool) or getattr(item, "ndim", 0) > 1:
            raise SelectionError(
                f"Cannot index axis {n} with {item!r:.80}. "
                "Give an index, a slice, or a list of either."
            )
    key = tuple(slice(None) if _is_union(item) else item for item in items)
    factors = select(key, shape, "outer").factors
    if not isinstance(sel, Mapping) and sum(isinstance(f, Points) for f in factors) > 1:
        raise SelectionError(
            "NumPy would pair up the lists in this index. For their product, give a dict by axis."
        )
    found = list(map(_along, factors))
    for n, item in enumerate(items):
        if _is_union(item):
            axis = n - len(items) if any(other is ... for other in items[:n]) else n
            parts = [_along(select(part, (shape[axis],)).factors[0])[:2] for part in item]
            found[axis] = _Along(*_union(*np.hstack(parts)))
    return found


def _is_union(item: Any) -> bool:
    return isinstance(item, list | tuple) and bool(item) and all(isinstance(i, slice) for i in item)


def _along(factor: Stretch | Points) -> _Along:
    if isinstance(factor, Points):
        cells = factor.coords[0]
        if (cells[1:] > cells[:-1]).all():
            return _Along(*_union(cells, cells + 1))
        cells, order = np.unique(cells, return_inverse=True)
        return _Along(*_union(cells, cells + 1), order)
    span = factor.cells if factor.cells.step > 0 else factor.cells[::-1]
    starts = (
        np.arange(span.start, span.stop, span.step) if span.step > 1 else np.array([span.start])
    )
    stops = starts + (1 if span.step > 1 else len(span))
    reverse = None if factor.cells.step > 0 else slice(None, None, -1)
    return _Along(starts, stops, reverse, is_single=factor.dim is None)


def _union(starts: Indices, stops: Indices) -> tuple[Indices, Indices]:
    starts, stops = np.sort(starts), np.sort(stops)
    begins = np.ones(len(starts), bool)
    begins[1:] = starts[1:] > stops[:-1]
    return starts[begins], stops[np.roll(begins, -1)]


def _bins(given: ArrayLike, length: int) -> _Cuts:
    edges = np.asarray(given)
    if edges.ndim != 1 or len(edges) < 2 or edges.dtype.kind not in "iu":
        raise ArgumentError(f"bins: the edges {given!r:.80} are not two or more indices.")
    if edges[0] < 0 or (edges[1:] < edges[:-1]).any():
        raise ArgumentError(f"bins: the edges {given!r:.80} must rise, from 0 or above.")
    return _Cuts(
        np.minimum(edges.astype(np.int64), length), np.arange(len(edges) - 1), len(edges) - 1
    )


def _groups(given: ArrayLike, length: int) -> _Cuts:
    """The numbers that occur get places in rising order. A negative one is no group."""
    numbers = np.asarray(given)
    if numbers.shape != (length,) or (numbers.dtype.kind not in "iub" and length):
        raise ArgumentError(
            f"groupby: expected a whole number for each of {length} steps, and got "
            f"{numbers.dtype} of shape {numbers.shape}."
        )
    starts = np.flatnonzero(np.concatenate([[True], numbers[1:] != numbers[:-1]])[:length])
    groups, places = np.unique(numbers[starts], return_inverse=True)
    negative = int((groups < 0).sum())
    return _Cuts(np.append(starts, length), places - negative, len(groups) - negative)


def _cut(runs: Runs, by: _Cuts) -> Runs:
    cuts = np.unique(np.concatenate([runs.starts, runs.stops, by.edges]))
    starts, stops = cuts[:-1], cuts[1:]
    selected = runs.starts.searchsorted(starts, "right") > runs.stops.searchsorted(starts, "right")
    places = np.concatenate([[-1], by.places, [-1]])[by.edges.searchsorted(starts, "right")]
    selected &= places >= 0
    return Runs.of(starts[selected], stops[selected], places[selected], False)
