"""`DataArray.shardwise`: an array's stored statistics, by label."""

import functools
import itertools
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from shardwise.errors import ArgumentError
from shardwise.integrations.xarray.labelled_query import LabelledQuery, labelled_query
from shardwise.sources.xarray.stored_original import stored_original
from shardwise.stats.query.open_stats import open_stats
from shardwise.stats.query.plan import Explanation
from shardwise.stats.query.stats import Stats
from shardwise.stats.reductions import Statistic

_DETACHED = (
    "This DataArray was sliced, loaded or changed after it was opened from Zarr, so the stored "
    "statistics do not describe it"
)
_ADVICE = 'Select within the call instead, as in .shardwise.mean("time", time=slice(a, b)).'


class Accessor:
    """Each statistic takes `dim`, `weighted`, `bins`, and labels by dimension as `sel` does.

    A list of slices is their union. `bins` gives a dimension a frequency such as "MS", or edges.
    Call the accessor first to pass arguments to `open_stats`: `.shardwise(location=...).mean()`.
    """

    def __init__(self, array: xr.DataArray, **opening: Any) -> None:
        self._array, self._opening = array, opening

    def __call__(self, **opening: Any) -> "Accessor":
        return Accessor(self._array, **opening)

    def _answer(
        self,
        statistic: Statistic,
        /,
        dim: Any = None,
        *,
        weighted: bool = False,
        bins: Mapping[Any, Any] | None = None,
        **labels: Any,
    ) -> xr.DataArray:
        query = labelled_query(self._array, dim, bins, labels)
        if stats := self._stats():
            values = getattr(stats, statistic)(**query.by_index(), weighted=weighted)
        elif weighted:
            raise ArgumentError(f"{_DETACHED}, nor do their weights. {_ADVICE}")
        else:
            warnings.warn(f"{_DETACHED}, and xarray computes the answer. {_ADVICE}", stacklevel=2)
            values = _by_xarray(query, statistic)
        return query.label(values, statistic)

    sum = functools.partialmethod(_answer, "sum")
    mean = functools.partialmethod(_answer, "mean")
    count = functools.partialmethod(_answer, "count")
    std = functools.partialmethod(_answer, "std")
    min = functools.partialmethod(_answer, "min")
    max = functools.partialmethod(_answer, "max")

    def explain(
        self,
        dim: Any = None,
        *,
        weighted: bool = False,
        bins: Mapping[Any, Any] | None = None,
        statistic: Statistic = "mean",
        **labels: Any,
    ) -> Explanation:
        query = labelled_query(self._array, dim, bins, labels)
        if not (stats := self._stats()):
            raise ArgumentError(f"{_DETACHED}. {_ADVICE}")
        return stats.explain(**query.by_index(), weighted=weighted, statistic=statistic)

    def _stats(self) -> Stats | None:
        original = stored_original(self._array)
        return None if original is None else open_stats(original, **self._opening)


def _by_xarray(query: LabelledQuery, statistic: Statistic) -> Any:
    floats = query.frame.variable.astype(np.float64)
    spans = [itertools.pairwise(binning.edges) for binning in query.bins.values()]
    results = []
    for bounds in itertools.product(*spans):
        cells = dict(query.cells)
        for dim, (start, stop) in zip(query.bins, bounds, strict=True):
            along = cells.get(dim, np.arange(floats.sizes[dim]))
            cells[dim] = along[(start <= along) & (along < stop)]
        chosen = floats.isel(cells)
        dims = [dim for dim in chosen.dims if dim in query.reduced or dim in query.bins]
        # NumPy has no extremes of nothing, and the mean of nothing is the NaN that we want.
        name = "mean" if statistic in ("min", "max") and not chosen.size else statistic
        results.append(getattr(chosen, name)(dims).compute())
    counts = [len(binning.edges) - 1 for binning in query.bins.values()]
    stacked = np.reshape([result.values for result in results], (*counts, *results[0].shape))
    whole = xr.Variable((*query.bins, *results[0].dims), stacked)
    return whole.transpose(*(dim for dim in floats.dims if dim in whole.dims)).values
