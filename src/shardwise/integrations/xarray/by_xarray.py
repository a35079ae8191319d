"""Let xarray answer a labelled query, for an array that is no longer the stored one."""

import itertools
from collections.abc import Hashable
from typing import Any

import numpy as np
import xarray as xr

from shardwise.format.selection import Indices
from shardwise.integrations.xarray.labelled_query import Cut, LabelledQuery
from shardwise.stats.query.regions import Footprint
from shardwise.stats.reductions import Statistic

_MEMBER = "shardwise_member"


def by_xarray(query: LabelledQuery, statistic: Statistic) -> Any:
    if query.regions is None:
        return _in_groups(query, statistic, None)
    results = [_in_groups(query, statistic, footprint) for footprint in query.regions.each]
    return results[0] if query.regions.names is None else np.stack(results)


def _in_groups(query: LabelledQuery, statistic: Statistic, footprint: Footprint | None) -> Any:
    floats = query.frame.variable.astype(np.float64)
    cells, fractions = dict(query.cells), None
    if footprint:
        along = {floats.dims[a]: c for a, c in zip(footprint.axes, footprint.cells, strict=True)}
        inside = np.all([np.isin(c, cells.pop(d, c)) for d, c in along.items()], axis=0)
        floats = floats.isel({dim: xr.Variable(_MEMBER, c[inside]) for dim, c in along.items()})
        fractions = xr.DataArray(footprint.fractions[inside], dims=_MEMBER)
    groups = [
        _members(cut, cells.get(dim, np.arange(floats.sizes[dim])))
        for dim, cut in query.cuts.items()
    ]
    gone: set[Hashable] = {*query.reduced, *query.cuts, _MEMBER}
    results = []
    for members in itertools.product(*groups):
        chosen = xr.DataArray(floats.isel(cells | dict(zip(query.cuts, members, strict=True))))
        dims = [dim for dim in chosen.dims if dim in gone]
        if statistic in ("min", "max"):
            # NumPy has no extremes of nothing, and the mean of nothing is the NaN that we want.
            result = getattr(chosen, statistic if chosen.size else "mean")(dims)
        elif fractions is None:
            result = getattr(chosen, statistic)(dims)
        elif statistic == "count":
            result = (chosen.notnull() * fractions).sum(dims)
        else:
            result = getattr(chosen.weighted(fractions), statistic)(dims)
        results.append(result.compute())
    stacked = np.reshape([r.values for r in results], (*map(len, groups), *results[0].shape))
    whole = xr.Variable((*query.cuts, *results[0].dims), stacked)
    return whole.transpose(*(dim for dim in floats.dims if dim in whole.dims)).values


def _members(cut: Cut, cells: Indices) -> list[Indices]:
    if cut.edges is not None:
        return [cells[(a <= cells) & (cells < b)] for a, b in itertools.pairwise(cut.edges)]
    assert cut.numbers is not None
    return [cells[cut.numbers[cells] == n] for n in range(len(cut.labels))]
