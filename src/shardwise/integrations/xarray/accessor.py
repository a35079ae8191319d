"""`DataArray.shardwise`: an array's stored statistics, by label."""

import functools
import warnings
from collections.abc import Mapping
from typing import Any

import xarray as xr

from shardwise.errors import ArgumentError
from shardwise.integrations.xarray.by_xarray import by_xarray
from shardwise.integrations.xarray.labelled_query import labelled_query
from shardwise.sources.xarray.stored_original import stored_original
from shardwise.stats.query.open_stats import open_for_query
from shardwise.stats.query.plan import Explanation
from shardwise.stats.query.stats import Stats
from shardwise.stats.reductions import Statistic

_DETACHED = (
    "This DataArray was sliced, loaded or changed after it was opened from Zarr, so the stored "
    "statistics do not describe it"
)
_ADVICE = 'Select within the call instead, as in .shardwise.mean("time", time=slice(a, b)).'


class Accessor:
    """Each statistic takes the arguments below, and labels by dimension as `sel` does.

    A list of slices is their union. An array without statistics is scanned.
    Call the accessor first to pass arguments to `open_stats`: `.shardwise(location=...).mean()`.

    Args:
        dim: The dimensions to reduce. None means all.
        weighted: Use the weights of the build, or those given to the accessor.
        bins: By dimension, a frequency such as "MS", or edges.
        regions: A mask or a polygon in degrees, whose dimensions are reduced. A dict of them, or
            the path of a GeoJSON file, adds a first dimension `region`.
        groupby: Such as "time.month", for one answer for each month of the year.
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
        regions: Any = None,
        groupby: Any = None,
        **labels: Any,
    ) -> xr.DataArray:
        query = labelled_query(self._array, dim, labels, bins, regions, groupby)
        if stats := self._stats():
            values = getattr(stats, statistic)(**query.by_index(stats), weighted=weighted)
        elif weighted:
            raise ArgumentError(f"{_DETACHED}, nor do their weights. {_ADVICE}")
        else:
            warnings.warn(f"{_DETACHED}, and xarray computes the answer. {_ADVICE}", stacklevel=2)
            values = by_xarray(query, statistic)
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
        regions: Any = None,
        groupby: Any = None,
        statistic: Statistic = "mean",
        **labels: Any,
    ) -> Explanation:
        query = labelled_query(self._array, dim, labels, bins, regions, groupby)
        if not (stats := self._stats()):
            raise ArgumentError(f"{_DETACHED}. {_ADVICE}")
        return stats.explain(**query.by_index(stats), weighted=weighted, statistic=statistic)

    def _stats(self) -> Stats | None:
        original = stored_original(self._array)
        return None if original is None else open_for_query(original, **self._opening)
