"""From dates and coordinates to indices, and from a statistic back to a labelled array."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from shardwise.errors import ArgumentError, SelectionError
from shardwise.format.selection import Indices
from shardwise.stats.reductions import Statistic

_LONGITUDE_UNITS = ("degrees_east", "degree_east", "degrees_e", "degree_e", "degreese", "degreee")
_TURN = 360


class Binning(NamedTuple):
    edges: Indices
    labels: Any
    order: slice = slice(None)  # From the order of the indices to that of the labels.


@dataclass(frozen=True)
class LabelledQuery:
    """A query of `frame`, of which only the dimensions, coordinates and attributes are used."""

    frame: xr.DataArray
    reduced: tuple[Hashable, ...]
    cells: dict[Hashable, Any]  # By dimension, one index or an array of them.
    bins: dict[Hashable, Binning]

    def by_index(self) -> dict[str, Any]:
        """As `Stats` takes it. The frame may be of a time before the array grew."""
        sizes, number = self.frame.sizes, self.frame.get_axis_num
        return {
            "sel": {number(d): self.cells.get(d, slice(n)) for d, n in sizes.items()},
            "axis": tuple(map(number, self.reduced)),
            "bins": {number(dim): binning.edges for dim, binning in self.bins.items()},
        }

    def label(self, values: Any, statistic: Statistic) -> xr.DataArray:
        selected = self.frame.isel(self.cells)
        dims = [d for d in selected.dims if d in self.bins or d not in self.reduced]
        gone = {*self.reduced, *self.bins}
        coords = {n: c.variable for n, c in selected.coords.items() if gone.isdisjoint(c.dims)}
        attributes = {} if statistic == "count" else self.frame.attrs
        result = xr.DataArray(values, coords, dims, self.frame.name, attributes)
        result = result.isel({dim: binning.order for dim, binning in self.bins.items()})
        return result.assign_coords({dim: binning.labels for dim, binning in self.bins.items()})


def labelled_query(
    frame: xr.DataArray, dim: Any, bins: Mapping[Any, Any] | None, labels: Mapping[Any, Any]
) -> LabelledQuery:
    every = dim is None or dim is ...
    reduced = frame.dims if every else (dim,) if isinstance(dim, str) else tuple(dim)
    for name in (*reduced, *labels, *(bins or {})):
        if name not in frame.dims:
            raise ArgumentError(f"There is no dimension {name!r}; the array has {frame.dims}.")
    cells = {name: _select(_positions(frame, name), label) for name, label in labels.items()}
    cells |= {name: np.atleast_1d(cells[name]) for name in bins or {} if name in cells}
    binned = {
        name: _bin(_positions(frame, name), cells.get(name), rule)
        for name, rule in (bins or {}).items()
    }
    return LabelledQuery(frame, reduced, cells, binned)


def _positions(frame: xr.DataArray, dim: Hashable) -> xr.DataArray:
    indices = np.arange(frame.sizes[dim])
    return xr.DataArray(indices, {dim: frame[dim].variable} if dim in frame.indexes else {}, [dim])


def _select(positions: xr.DataArray, label: Any) -> Any:
    [dim] = positions.dims
    spans = label if isinstance(label, list | tuple) and label else [label]
    try:
        if all(isinstance(span, slice) for span in spans):
            found = [_select_span(positions, span) for span in spans]
            return found[0] if len(found) == 1 else np.unique(np.concatenate(found))
        return positions.sel({dim: label}).values[()]
    except (KeyError, IndexError, TypeError, ValueError) as error:
        labels = positions[dim].to_index()
        reach = f"runs from {labels[0]} to {labels[-1]}" if len(labels) else "is empty"
        raise SelectionError(f"Cannot select {_spell(label)} on {dim}, which {reach}.") from error


def _spell(label: Any) -> str:
    if isinstance(label, list | tuple):
        return ", ".join(map(_spell, label))
    if not isinstance(label, slice):
        return str(_plain(label))
    start, stop = _plain(label.start), _plain(label.stop)
    return f"{'the start' if start is None else start} to {'the end' if stop is None else stop}"


def _select_span(positions: xr.DataArray, span: slice) -> Indices:
    """Numbers may come in either order, except that longitudes run eastward around the globe."""
    [dim] = positions.dims

    def between(start: Any, stop: Any) -> Indices:
        return positions.sel({dim: slice(start, stop)}).values

    start, stop, index = _plain(span.start), _plain(span.stop), positions.indexes.get(dim)
    if index is not None and index.dtype.kind in "iuf" and None not in (start, stop):
        if _is_longitude(positions[dim]):
            if index.is_monotonic_decreasing and start > stop:
                start, stop = stop, start
            return _eastward(index.values, start, stop)[:: span.step]
        start, stop = sorted((start, stop), reverse=not index.is_monotonic_increasing)
    found = between(start, stop)
    if not len(found) and not (len(between(start, None)) and len(between(None, stop))):
        raise KeyError(span)
    if not len(found) and index is not None and len(between(stop, start)):
        raise KeyError(span)  # Dates in the wrong order.
    return found[:: span.step]


def _plain(label: Any) -> Any:
    """A label may be taken from a coordinate, as in `slice(ds.lon[3], ds.lon.max())`."""
    return label.values[()] if isinstance(label, xr.DataArray) else label


def _is_longitude(coordinate: xr.DataArray) -> bool:
    units = str(coordinate.attrs.get("units", "")).lower()
    return units in _LONGITUDE_UNITS or str(coordinate.name).lower() in ("lon", "longitude")


def _eastward(longitudes: Any, west: float, east: float) -> Indices:
    east += _TURN * (east < west)
    inside = np.zeros(len(longitudes), bool)
    for turn in (-_TURN, 0, _TURN):
        inside |= (west + turn <= longitudes) & (longitudes <= east + turn)
    if not inside.any() and not longitudes.min() <= west <= longitudes.max():
        raise KeyError(west)
    return np.flatnonzero(inside)


def _bin(positions: xr.DataArray, cells: Indices | None, rule: Any) -> Binning:
    """By a frequency such as "MS", or by rising edges, each of which labels the bin it opens."""
    [dim] = positions.dims
    try:
        if isinstance(rule, str):
            chosen = positions if cells is None else positions[np.sort(cells)]
            groups = chosen.resample({dim: rule}).groups
            starts = [chosen.values[group][0] for group in groups.values()]
            return Binning(np.array([*starts, chosen.values[-1] + 1]), list(groups))
        edges, index = list(rule), positions[dim].to_index()
        labels = np.array(edges[:-1], index.dtype if index.dtype.kind == "M" else None)
        if index.is_monotonic_increasing:
            return Binning(np.array([index.slice_locs(start=edge)[0] for edge in edges]), labels)
        falling = [index.slice_locs(end=edge)[1] for edge in reversed(edges)]
        return Binning(np.array(falling), labels, slice(None, None, -1))
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise ArgumentError(f"bins: cannot cut {dim} by {rule!r:.80}: {error}") from error
