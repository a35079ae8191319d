"""`DataArray.shardwise`: an array's stored statistics, by label."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import xarray as xr

from shardwise.errors import ArgumentError
from shardwise.integrations.xarray.by_xarray import by_xarray
from shardwise.integrations.xarray.labelled_query import labelled_query
from shardwise.sources.xarray.stored_original import stored_original
from shardwise.stats.query.arguments import check_weighted
from shardwise.stats.query.docstrings import shared_docstring
from shardwise.stats.query.open_stats import open_for_query
from shardwise.stats.query.plan import QueryCost
from shardwise.stats.query.stats import Stats
from shardwise.stats.reductions import Statistic

_DETACHED = (
    "This DataArray was sliced, loaded or changed after it was opened from Zarr, so the stored "
    "statistics do not describe it"
)
_ADVICE = 'Select within the call instead, as in .shardwise.mean("time", time=slice(a, b)).'

_documented = shared_docstring(
    """\
    dim: The dimensions to reduce. None means all.
    weighted: Use the weights of the build, or those given to the accessor. Not by default.
    bins: By dimension, a frequency such as "MS", or edges.
    regions: A mask or a polygon in degrees, whose dimensions are reduced. A dict of them, or
        the path of a GeoJSON file, adds a first dimension `region`.
    groupby: Such as "time.month", for one answer for each month of the year.
    """,
    """\
    >>> import xarray as xr
    >>> days = {"time": xr.date_range("2021-01-30", periods=4)}
    >>> _ = sw.write_dataset(xr.Dataset({"rain": ("time", [1.0, 3, 4, 8])}, days), "d.zarr")
    >>> _ = sw.build_stats("d.zarr/rain", over="time", block="MS")
    >>> rain = xr.open_dataset("d.zarr", engine="shardwise").rain
    """,
)
_LABELS = "**labels: What to select, by dimension, as in `sel`. A list of slices is their union."


def _method(
    statistic: Statistic, summary: str, arguments: str, result: str
) -> Callable[..., xr.DataArray]:
    """The method for one statistic. Its example calls it with `arguments`."""

    def answer(
        self: Accessor,
        /,
        dim: Any = None,
        *,
        weighted: bool | None = None,
        bins: Mapping[Any, Any] | None = None,
        regions: Any = None,
        groupby: Any = None,
        **labels: Any,
    ) -> xr.DataArray:
        check_weighted(weighted)
        query = labelled_query(self._array, dim, labels, bins, regions, groupby)
        has_weights = self._opening.get("weights") is not None
        if weighted is None and has_weights and statistic not in ("min", "max"):
            warnings.warn(
                f"This {statistic} is not weighted. To use the weights, add weighted=True.",
                stacklevel=2,
            )
        if stats := self._stats():
            values = getattr(stats, statistic)(**query.by_index(stats), weighted=bool(weighted))
        elif weighted:
            raise ArgumentError(f"{_DETACHED}, nor do their weights. {_ADVICE}")
        else:
            warnings.warn(f"{_DETACHED}, and xarray computes the answer. {_ADVICE}", stacklevel=2)
            values = by_xarray(query, statistic)
        return query.label(values, statistic)

    answer.__name__, answer.__qualname__ = statistic, f"Accessor.{statistic}"
    answer.__doc__ = summary
    call = f">>> rain.shardwise.{statistic}({arguments}).values"
    return _documented(call, result, also=_LABELS)(answer)


class Accessor:
    """`DataArray.shardwise`: statistics by label, from stored sums or else by a scan.

    Call it first to pass arguments to `open_stats`, as in `.shardwise(location=...).mean()`.

    Examples:
        >>> import xarray as xr
        >>> _ = sw.write_dataset(xr.Dataset({"rain": ("x", [1.0, 3.0])}), "d.zarr")
        >>> _ = sw.build_stats("d.zarr/rain", over="x", block=1, location="elsewhere.zarr")
        >>> rain = xr.open_dataset("d.zarr", engine="shardwise").rain
        >>> rain.shardwise(location="elsewhere.zarr").mean().item()
        2.0
    """

    def __init__(self, array: xr.DataArray, **opening: Any) -> None:
        self._array, self._opening = array, opening

    def __call__(self, **opening: Any) -> Accessor:
        return Accessor(self._array, **opening)

    sum = _method("sum", "The sum, which for integers is exact.", 'time="2021-02"', "array(12.)")
    mean = _method(
        "mean",
        "The mean of the cells that are not missing, or NaN if there are none.",
        'groupby="time.month"',
        "array([2., 6.])",
    )
    count = _method(
        "count",
        "The number of cells that are not missing, or the sum of their weights and fractions.",
        'time=slice("2021-01-31", None)',
        "array(3)",
    )
    std = _method(
        "std", "The standard deviation, with `ddof=0`.", 'bins={"time": "MS"}', "array([1., 2.])"
    )
    min = _method(
        "min",
        "The least value, which no weight changes. A region gives each cell it touches.",
        '"time"',
        "array(1.)",
    )
    max = _method(
        "max",
        "The greatest value, which no weight changes. A region gives each cell it touches.",
        "regions=rain.time.dt.day > 15",
        "array(3.)",
    )

    @_documented(
        '>>> rain.shardwise.explain(time="2021-02").stale_shards',
        "0",
        also=f'statistic: The one that the query asks for, such as "std".\n{_LABELS}',
    )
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
    ) -> QueryCost:
        """Which stored sets a query would use and what it would read, without running it."""
        query = labelled_query(self._array, dim, labels, bins, regions, groupby)
        if not (stats := self._stats()):
            raise ArgumentError(f"{_DETACHED}. {_ADVICE}")
        return stats.explain(**query.by_index(stats), weighted=weighted, statistic=statistic)

    def _stats(self) -> Stats | None:
        original = stored_original(self._array)
        return None if original is None else open_for_query(original, **self._opening)
