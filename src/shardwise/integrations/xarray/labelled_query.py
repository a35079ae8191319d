"""From dates and coordinates to indices, and from a statistic back to a labelled array."""

import functools
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from shardwise.errors import ArgumentError
from shardwise.format.selection import Indices
from shardwise.integrations.xarray.labels import (
    is_latitude,
    is_longitude,
    plain,
    positions_of,
    select_labels,
)
from shardwise.stats.coordinates import matching_order
from shardwise.stats.query.polygons import DegreeGrid, features_of
from shardwise.stats.query.regions import (
    Footprint,
    Footprints,
    footprints,
    is_geometry,
    named_footprints,
    trace_mask,
)
from shardwise.stats.query.stats import Stats, snapshot_of
from shardwise.stats.reductions import Statistic

REGION = "region"


class Cut(NamedTuple):
    """A dimension whose cells merge into bins or groups."""

    name: Hashable  # Of the result's dimension.
    labels: Any
    edges: Indices | None = None  # Bins have these.
    numbers: Indices | None = None  # Groups have one for each cell, which is -1 outside them.
    order: slice = slice(None)  # From the order of the indices to that of the labels.


@dataclass(frozen=True)
class LabelledQuery:
    """A query of `frame`, of which only the dimensions, coordinates and attributes are used."""

    frame: xr.DataArray
    reduced: tuple[Hashable, ...]
    cells: dict[Hashable, Any]  # By dimension, one index or an array of them.
    cuts: dict[Hashable, Cut]
    regions: Footprints | None

    def by_index(self, stats: Stats) -> dict[str, Any]:
        """As `stats` takes it. Its array may have grown since the frame was opened."""
        shape = snapshot_of(stats).data.geometry.shape
        sizes, number = self.frame.sizes, self.frame.get_axis_num
        cuts = {number(dim): cut for dim, cut in self.cuts.items()}
        return {
            "sel": {number(d): self.cells.get(d, slice(n)) for d, n in sizes.items()},
            "axis": tuple(map(number, self.reduced)),
            "bins": {axis: cut.edges for axis, cut in cuts.items() if cut.edges is not None},
            "groupby": {
                axis: np.pad(cut.numbers, (0, shape[axis]), constant_values=-1)[: shape[axis]]
                for axis, cut in cuts.items()
                if cut.numbers is not None
            },
            "regions": self.regions,
        }

    def label(self, values: Any, statistic: Statistic) -> xr.DataArray:
        gone = {*self.reduced, *self.cuts}
        kept = {n: c.variable for n, c in self.frame.coords.items() if gone.isdisjoint(c.dims)}
        coords: dict[Hashable, Any] = {
            name: labels.isel(self.cells, missing_dims="ignore") for name, labels in kept.items()
        }
        dims = [
            self.cuts[dim].name if dim in self.cuts else dim
            for dim in self.frame.dims
            if dim in self.cuts or (dim not in gone and np.ndim(self.cells.get(dim, [])))
        ]
        if self.regions and self.regions.names is not None:
            dims.insert(0, REGION)
            coords[REGION] = (REGION, _as_labels(self.regions.names))
        if len(set(dims)) < len(dims):
            raise ArgumentError(f"The result would have the dimensions {dims}. Rename one.")
        for cut in self.cuts.values():
            values = values[(*[slice(None)] * dims.index(cut.name), cut.order)]
            coords[cut.name] = (cut.name, cut.labels)
        attributes = {} if statistic == "count" else self.frame.attrs
        return xr.DataArray(values, coords, dims, self.frame.name, attributes)


def labelled_query(
    frame: xr.DataArray,
    dim: Any,
    labels: Mapping[Any, Any],
    bins: Mapping[Any, Any] | None = None,
    regions: Any = None,
    groupby: Any = None,
) -> LabelledQuery:
    every = dim is None or dim is ...
    is_one = isinstance(dim, str) or not isinstance(dim, Iterable)
    reduced = frame.dims if every else (dim,) if is_one else tuple(dim)
    if not isinstance(bins, Mapping | None):
        raise ArgumentError(f'bins must be a dict such as {{"time": "MS"}}, not {bins!r:.80}.')
    for name in (*reduced, *labels, *(bins or {})):
        if name not in frame.dims:
            raise ArgumentError(f"There is no dimension {name!r}; the array has {frame.dims}.")
    indexers = [
        d for given in labels.values() if isinstance(given, xr.DataArray) for d in given.dims
    ]
    if len(set(indexers)) < len(indexers):
        raise ArgumentError(
            f"`sel` would pair up the labels of {list(labels)} as points, which statistics do not "
            "select. Give lists for their product, or a mask as regions."
        )
    cells = {name: select_labels(frame, name, label) for name, label in labels.items()}
    cuts = {}
    for name, rule in (bins or {}).items():
        cells |= {name: np.atleast_1d(cells[name])} if name in cells else {}
        cuts[name] = _bin(positions_of(frame, name), cells.get(name), rule)
    for keys in _group_keys(frame, groupby):
        if (name := keys.dims[0]) in cuts:
            raise ArgumentError(f"{name} has both bins and groupby. Give one of them.")
        cells |= {name: np.atleast_1d(cells[name])} if name in cells else {}
        chosen = cells.get(name, np.arange(len(keys)))
        if isinstance(groupby, Mapping) and keys.dtype.kind == "i":  # As by index.
            chosen = chosen[keys.values[chosen] >= 0]
        cuts[name] = _group(keys, chosen)
    traced = None if regions is None else _footprints(frame, reduced, regions)
    covered = [frame.dims[axis] for axis in traced.axes] if traced else []
    return LabelledQuery(
        frame, (*reduced, *(d for d in covered if d not in reduced)), cells, cuts, traced
    )


def _as_labels(names: list[Any]) -> Any:
    """NumPy would turn numbers among text into text, and tuples into rows."""
    is_uniform = len({*map(type, names)}) == 1 and np.isscalar(names[0])
    return np.array(names) if is_uniform else np.fromiter(names, object)


def _footprints(frame: xr.DataArray, reduced: tuple[Hashable, ...], regions: Any) -> Footprints:
    grid = functools.cache(lambda: _grid(frame))
    axes, names = tuple(map(frame.get_axis_num, reduced)), list(map(str, frame.dims))

    def trace(region: Any, what: str) -> Footprint:
        if is_geometry(region):
            return grid().trace(region, what)
        if isinstance(region, xr.DataArray):
            region = _aligned(region, frame, f"{what}: the mask")
        return trace_mask(frame.shape, names, axes, region, what)

    if (features := features_of(regions)) is None:
        return footprints(regions, trace)
    return named_footprints(features, lambda feature, what: grid().trace(feature, what))


def _grid(frame: xr.DataArray) -> DegreeGrid:
    labelled = [frame[dim] for dim in frame.dims if dim in frame.indexes]
    labelled = [c for c in labelled if str(c.attrs.get("units", "deg")).lower().startswith("deg")]
    lat, lon = (next(filter(test, labelled), None) for test in (is_latitude, is_longitude))
    if lat is None or lon is None:
        raise ArgumentError(
            "regions: a polygon needs dimensions of latitude and longitude in degrees, and the "
            f"array has {frame.dims}. Give a mask instead."
        )
    return DegreeGrid(lat, lon, (frame.get_axis_num(lat.name), frame.get_axis_num(lon.name)))


def _aligned(given: xr.DataArray, frame: xr.DataArray, what: str) -> xr.DataArray:
    """A mask, or the keys of groups, may have the frame's labels in another order."""
    for dim in given.dims:
        if dim in given.indexes and dim in frame.indexes and given.sizes[dim] == frame.sizes[dim]:
            if (order := matching_order(given[dim].values, frame[dim].values)) is None:
                raise ArgumentError(f"{what} has other labels on {dim} than the array.")
            given = given.isel({dim: order})
    return given


def _group_keys(frame: xr.DataArray, groupby: Any) -> list[xr.DataArray]:
    """For each grouped dimension, what its steps are grouped by."""
    if groupby is None:
        return []
    try:
        if isinstance(groupby, Mapping):
            found = [xr.DataArray(np.asarray(n), dims=[d], name=d) for d, n in groupby.items()]
        else:
            found = [frame[groupby] if isinstance(groupby, str) else groupby]
        fits = all(keys.shape == (frame.sizes[keys.dims[0]],) for keys in found)
    except (AttributeError, LookupError, TypeError, ValueError):
        fits = False
    if fits:
        is_given = isinstance(groupby, xr.DataArray)
        return [_aligned(groupby, frame, "groupby")] if is_given else found
    raise ArgumentError(
        f"groupby: {groupby!r:.80} does not name a group for each step of one of {frame.dims}. "
        'Dates have "time.month", "time.season", "time.dayofyear" and "time.hour", among others.'
    )


def _group(keys: xr.DataArray, cells: Indices) -> Cut:
    """As in xarray, the groups are those of the selected steps, sorted."""
    import pandas as pd

    numbers = np.full(len(keys), -1)
    numbers[cells], labels = pd.factorize(keys.values[cells], sort=True)
    return Cut("group" if keys.name is None else keys.name, labels, numbers=numbers)


def _bin(positions: xr.DataArray, cells: Indices | None, rule: Any) -> Cut:
    """By a frequency such as "MS", or by rising edges, each of which labels the bin it opens."""
    [dim] = positions.dims
    try:
        if isinstance(rule, str):
            chosen = positions if cells is None else positions[np.sort(cells)]
            groups = chosen.resample({dim: rule}).groups
            starts = [chosen.values[group][0] for group in groups.values()]
            return Cut(dim, list(groups), np.array([*starts, chosen.values[-1] + 1]))
        index = positions[dim].to_index()
        edges = [plain(edge, index) for edge in rule]
        if index.dtype.kind in "iuf" and edges != sorted(edges):
            raise ValueError("the edges must rise.")
        labels = np.array(edges[:-1], index.dtype if index.dtype.kind == "M" else None)
        if index.is_monotonic_increasing:
            return Cut(dim, labels, np.array([index.slice_locs(start=edge)[0] for edge in edges]))
        falling = [index.slice_locs(end=edge)[1] for edge in reversed(edges)]
        return Cut(dim, labels, np.array(falling), order=slice(None, None, -1))
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise ArgumentError(f"bins: cannot cut {dim} by {rule!r:.80}: {error}") from error
