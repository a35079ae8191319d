"""The statistics that users hold."""

from __future__ import annotations

import functools
import numbers
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from shardwise.engine.stored_array import StoredArray
from shardwise.errors import ArgumentError, CorruptDataError, ReadOnlyError, StoreError
from shardwise.format.selection import Indices
from shardwise.jobs.runner import Job
from shardwise.kernel import thread_count
from shardwise.stats.build.update import Update, update
from shardwise.stats.query.arguments import Axes, Bins, Question, ask, axis_numbers, check_weighted
from shardwise.stats.query.docstrings import shared_docstring
from shardwise.stats.query.plan import Portion, QueryCost, explain, plan, usable
from shardwise.stats.query.regions import Footprints, RegionScan, footprints, trace_mask
from shardwise.stats.query.scan import add_up, raw_steps
from shardwise.stats.query.snapshot import Currency, Snapshot, TreeSnapshot
from shardwise.stats.query.threshold_search import Bounds, search
from shardwise.stats.query.typical_costs import typical_costs
from shardwise.stats.reductions import Fields, Statistic, Totals, Weights, fields_for, finish
from shardwise.stats.runs import Region, is_empty
from shardwise.text import Size, parse_size

T = TypeVar("T")

_ATTEMPTS = 5

_documented = shared_docstring(
    """\
    sel: An index, or a dict by axis, where a list of slices is their union.
    axis: The axes to reduce, among the array's own. None means all.
    weighted: Use the weights of the build.
    bins: `{axis: edges}` gives one answer for each range between edges, which are indices.
    regions: A boolean mask or a mask of fractions, whose axes are reduced. A dict of masks
        adds a first axis, with one answer for each.
    groupby: `{axis: numbers}`, with a number for each step, gives one answer for each number
        that occurs, in rising order. Steps with a negative number are left out.
    """,
    """\
    >>> array = sw.create_array("a.zarr", data=np.array([[1, 2], [3, np.nan], [5, 6]]))
    >>> stats = sw.build_stats(array, over=0, block=2)
    """,
)


class _Query(NamedTuple):
    sel: Any
    axis: Axes
    weighted: bool
    bins: Bins
    regions: Any
    groupby: Any

    def parse(self, data: StoredArray) -> tuple[Question, Footprints | None]:
        shape, names, regions = data.geometry.shape, data.metadata.dimension_names, self.regions
        check_weighted(self.weighted)
        if regions is not None and not isinstance(regions, Footprints):
            reduced = (
                () if self.axis is None else axis_numbers(self.axis, len(shape), names, "axis")
            )
            regions = footprints(regions, functools.partial(trace_mask, shape, names, reduced))
        covered = regions.axes if regions else ()
        return ask(data, self.sel, self.axis, self.bins, self.groupby, covered), regions


class Stats:
    """Answers that equal NumPy's NaN-skipping functions of the CF-decoded `array[sel]`.

    `build_stats` and `open_stats` return it. Printing it tells what typical queries cost.

    Examples:
        >>> array = sw.create_array("a.zarr", data=np.arange(600.0).reshape(300, 2), chunks=(10, 2))
        >>> sw.build_stats(array, over=0, block=20).mean(np.s_[15:285], axis=0)
        array([299., 300.])
    """

    def __init__(self, snapshot: Snapshot, check: bool, *, is_new: bool = False) -> None:
        """A snapshot that `is_new` serves the first query as it is."""
        self._snapshot, self._check, self._is_new = snapshot, check, is_new

    def __repr__(self) -> str:
        return f"<shardwise.Stats {str(self._snapshot.store)!r}: {self._snapshot.describe()}>"

    def __str__(self) -> str:
        snapshot = self._snapshot
        costs = typical_costs(snapshot) if isinstance(snapshot, TreeSnapshot) else ""
        return f"{snapshot.store}\n{snapshot.describe()}\n\n{costs}".rstrip()

    @_documented(">>> stats.sum(axis=0)", "array([9., 8.])")
    def sum(
        self,
        sel: Any = ...,
        axis: Axes = None,
        *,
        weighted: bool = False,
        bins: Bins = None,
        regions: Any = None,
        groupby: Any = None,
    ) -> Any:
        """The sum, which for integers is exact, or an error if it does not fit in 64 bits."""
        return self._answer("sum", _Query(sel, axis, weighted, bins, regions, groupby))

    @_documented(">>> stats.mean(np.s_[1:], axis=0)", "array([4., 6.])")
    def mean(
        self,
        sel: Any = ...,
        axis: Axes = None,
        *,
        weighted: bool = False,
        bins: Bins = None,
        regions: Any = None,
        groupby: Any = None,
    ) -> Any:
        """The mean of the cells that are not missing, or NaN if there are none."""
        return self._answer("mean", _Query(sel, axis, weighted, bins, regions, groupby))

    @_documented(">>> stats.count(bins={0: [0, 2, 3]})", "array([3, 2])")
    def count(
        self,
        sel: Any = ...,
        axis: Axes = None,
        *,
        weighted: bool = False,
        bins: Bins = None,
        regions: Any = None,
        groupby: Any = None,
    ) -> Any:
        """The number of cells that are not missing, or the sum of their weights and fractions."""
        return self._answer("count", _Query(sel, axis, weighted, bins, regions, groupby))

    @_documented(">>> stats.std(np.s_[::2], axis=0)", "array([2., 2.])")
    def std(
        self,
        sel: Any = ...,
        axis: Axes = None,
        *,
        weighted: bool = False,
        bins: Bins = None,
        regions: Any = None,
        groupby: Any = None,
    ) -> Any:
        """The standard deviation of the population, as with NumPy's `ddof=0`."""
        return self._answer("std", _Query(sel, axis, weighted, bins, regions, groupby))

    @_documented(">>> stats.min(groupby={0: [0, 1, 0]})", "array([1., 3.])")
    def min(
        self,
        sel: Any = ...,
        axis: Axes = None,
        *,
        weighted: bool = False,
        bins: Bins = None,
        regions: Any = None,
        groupby: Any = None,
    ) -> Any:
        """The least value, which no weight changes. A region gives each cell it touches."""
        return self._answer("min", _Query(sel, axis, False, bins, regions, groupby))

    @_documented(">>> stats.max(axis=1, regions=np.array([True, False]))", "array([1., 3., 5.])")
    def max(
        self,
        sel: Any = ...,
        axis: Axes = None,
        *,
        weighted: bool = False,
        bins: Bins = None,
        regions: Any = None,
        groupby: Any = None,
    ) -> Any:
        """The greatest value, which no weight changes. A region gives each cell it touches."""
        return self._answer("max", _Query(sel, axis, False, bins, regions, groupby))

    @_documented(
        ">>> stats.explain(axis=0).over",
        "((0,),)",
        also='statistic: The one that the query asks for, such as "std".',
    )
    def explain(
        self,
        sel: Any = ...,
        axis: Axes = None,
        *,
        weighted: bool = False,
        bins: Bins = None,
        regions: Any = None,
        groupby: Any = None,
        statistic: Statistic = "mean",
    ) -> QueryCost:
        """Which stored sets a query would use and what it would read, without running it."""
        snapshot = self._current()
        question, traced = _Query(sel, axis, weighted, bins, regions, groupby).parse(snapshot.data)
        fields = fields_for(statistic, weighted, snapshot.decoding)
        if weighted:
            snapshot.weights(for_data=False)
        if traced:
            nbytes = RegionScan(snapshot.data, question.region, traced).nbytes
            return QueryCost((), 0, nbytes, nbytes, 0)
        portions, stale_shards = self._plan(snapshot, question.region, fields)
        return explain(question.region, portions, fields, snapshot.data, stale_shards)

    def nonzero(
        self, sel: Any = ..., *, gt: float | None = None, lt: float | None = None
    ) -> tuple[Indices, ...]:
        """`np.nonzero` of `gt < value < lt` within `sel`, in the array's own indices.

        Where the minima and maxima were kept, it skips the blocks that can hold no such value.

        Args:
            sel: An index, or a dict by axis, where a list of slices is their union.
            gt: Find the values above this.
            lt: Find the values below this.

        Examples:
            >>> array = sw.create_array("a.zarr", data=np.arange(900.0), chunks=(10,))
            >>> sw.build_stats(array, over=0, keep="max", block=100).nonzero(gt=897)
            (array([898, 899]),)
        """
        bounds, given = Bounds(gt, lt), [bound for bound in (gt, lt) if bound is not None]
        if not given or not all(isinstance(bound, numbers.Real) for bound in given):
            raise ArgumentError(f"nonzero needs a number for gt or lt, not {gt!r} and {lt!r}.")

        def find(snapshot: Snapshot) -> tuple[tuple[Indices, ...], int]:
            region = ask(snapshot.data, sel, ()).region
            currency = Currency([], [region], 0)
            if any(summary.offers(bounds.fields) for summary in snapshot.summaries):
                currency = snapshot.currency(region, self._check)
            return search(snapshot, currency, bounds), currency.stale_shards

        return self._consistently(find, stacklevel=3)

    def update(
        self, *, memory: Size = "1GB", scheduler: Any = None, progress: bool | None = None
    ) -> Update:
        """Catch up with the array. Shards with a new version but the same bytes are only hashed.

        Args:
            memory: The memory to use.
            scheduler: A Dask client, or its scheduler's address.
            progress: Show a bar; by default, on a terminal.

        Examples:
            >>> array = sw.create_array("a.zarr", data=np.ones(900), chunks=(10,), shards=(300,))
            >>> stats = sw.build_stats(array, over=0, block=100)
            >>> array[5] = 2
            >>> print(stats.update())
            Shards hashed: 1. Shards summed again: 1.
        """
        snapshot = self._snapshot
        if not isinstance(snapshot, TreeSnapshot):
            raise ReadOnlyError(
                f"{snapshot.store} is a ZEP 5 group, which records nothing to update from. "
                "Use build_stats."
            )
        done = update(snapshot, Job(parse_size(memory, "memory"), scheduler, progress=progress))
        self._renew()
        return done

    def _answer(self, statistic: Statistic, query: _Query) -> Any:
        def compute(snapshot: Snapshot) -> tuple[Any, int]:
            question, regions = query.parse(snapshot.data)
            if regions:
                return _scan_regions(snapshot, statistic, query.weighted, question, regions), 0
            data, decoding = snapshot.data, snapshot.decoding
            fields = fields_for(statistic, query.weighted, decoding)
            portions, stale_shards = self._plan(snapshot, question.region, fields)
            reads_data = not all(portion.summary for portion in portions)
            weights = _weights(snapshot, question.region, reads_data) if query.weighted else None
            snapshot.advise(question.region, statistic, fields)
            steps = (
                step
                for region, summary in reversed(portions)  # The raw rims take longest.
                for step in (
                    summary.steps(region, fields)
                    if summary
                    else raw_steps(data, decoding, weights, region, fields)
                )
            )
            totals = Totals(question.shape, fields)
            add_up(totals, steps, _workers(data))
            result = finish(totals.result(), statistic, query.weighted, decoding)
            return question.arrange(result), stale_shards

        return self._consistently(compute, stacklevel=4)

    def _plan(
        self, snapshot: Snapshot, region: Region, fields: Fields
    ) -> tuple[list[Portion], int]:
        data, summaries = snapshot.data, usable(region, snapshot.summaries, fields)
        if is_empty(region) or not summaries:
            return plan(region, [], fields, data), 0
        fresh, stale, stale_shards = snapshot.currency(region, self._check)
        portions = [portion for part in fresh for portion in plan(part, summaries, fields, data)]
        return portions + [Portion(part) for part in stale], stale_shards

    def _consistently(self, compute: Callable[[Snapshot], tuple[T, int]], stacklevel: int) -> T:
        """Start again if an update or a build changed the statistics meanwhile."""
        for _ in range(_ATTEMPTS):
            snapshot = self._current()
            try:
                result, stale_shards = compute(snapshot)
            except (CorruptDataError, StoreError):
                if self._check and not snapshot.is_current():
                    continue
                raise
            if self._check and not snapshot.is_current():
                continue
            if stale_shards:
                warnings.warn(
                    f"{snapshot.data.store} has changed since its statistics were built, so "
                    f"{stale_shards:,} of its shards were read raw. The answer is right; "
                    "stats.update() or `shardwise stats update` makes it fast again.",
                    stacklevel=stacklevel,
                )
            return result
        raise StoreError(f"{snapshot.store} was updated during each of {_ATTEMPTS} queries.")

    def _current(self) -> Snapshot:
        is_new, self._is_new = self._is_new, False
        return self._renew() if self._check and not is_new else self._snapshot

    def _renew(self) -> Snapshot:
        snapshot = self._snapshot = self._snapshot.renewed()
        return snapshot


def _scan_regions(
    snapshot: Snapshot,
    statistic: Statistic,
    weighted: bool,
    question: Question,
    regions: Footprints,
) -> Any:
    data, decoding, first = snapshot.data, snapshot.decoding, regions.axes[0]
    fields = fields_for(statistic, True, decoding)
    weights = _weights(snapshot, question.region, reads_data=True) if weighted else None
    totals = Totals(
        (*question.shape[:first], len(regions.each), *question.shape[first + 1 :]), fields
    )
    steps = RegionScan(data, question.region, regions).steps(decoding, weights, fields)
    add_up(totals, steps, _workers(data))
    results = np.split(finish(totals.result(), statistic, True, decoding), len(regions.each), first)
    arranged = list(map(question.arrange, results))
    return arranged[0] if regions.names is None else np.stack(arranged)


def _weights(snapshot: Snapshot, region: Region, reads_data: bool) -> Weights:
    weights = snapshot.weights(for_data=reads_data)
    if not is_empty(region):
        weights.check_reach([runs.stops[-1] for runs in region], snapshot.data.store)
    return weights


def _workers(data: StoredArray) -> int:
    return max(thread_count(), 1 if data.store.has_files else 4)


def snapshot_of(stats: Stats) -> Snapshot:
    """For the layers above this one."""
    return stats._snapshot
