"""The statistics that users hold."""

import numbers
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from shardwise.errors import ArgumentError, CorruptDataError, ReadOnlyError, StoreError
from shardwise.format.selection import Indices
from shardwise.jobs.runner import Job
from shardwise.kernel import thread_count
from shardwise.stats.build.update import Update, update
from shardwise.stats.query.arguments import Axes, Bins, Question, ask
from shardwise.stats.query.plan import Explanation, Share, explain, plan
from shardwise.stats.query.scan import add_up, raw_steps
from shardwise.stats.query.snapshot import Currency, Snapshot, TreeSnapshot
from shardwise.stats.query.threshold_search import Bounds, search
from shardwise.stats.reductions import Fields, Statistic, Totals, fields_for, finish
from shardwise.stats.regions import Region, is_empty
from shardwise.text import Size, parse_size

T = TypeVar("T")

_ATTEMPTS = 5


class Stats:
    """Answers that equal NumPy's NaN-skipping functions of the CF-decoded `array[sel]`.

    `sel` is an index or a dict by axis, where a list of slices is their union. `axis` counts the
    array's own axes, and None means all. `bins={axis: edges}` gives one answer for each range
    between edges, which are indices of the array. `weighted` uses the weights of the build.
    """

    def __init__(self, snapshot: Snapshot, check: bool) -> None:
        self._snapshot, self._check = snapshot, check

    def __repr__(self) -> str:
        return f"<shardwise.Stats {str(self._snapshot.store)!r}: {self._snapshot.describe()}>"

    def sum(
        self, sel: Any = ..., axis: Axes = None, *, weighted: bool = False, bins: Bins = None
    ) -> Any:
        """The sum, which for integers is exact, or an error if it does not fit in 64 bits."""
        return self._answer("sum", sel, axis, weighted, bins)

    def mean(
        self, sel: Any = ..., axis: Axes = None, *, weighted: bool = False, bins: Bins = None
    ) -> Any:
        return self._answer("mean", sel, axis, weighted, bins)

    def count(
        self, sel: Any = ..., axis: Axes = None, *, weighted: bool = False, bins: Bins = None
    ) -> Any:
        """The number of cells that are not missing or, if `weighted`, the sum of their weights."""
        return self._answer("count", sel, axis, weighted, bins)

    def std(
        self, sel: Any = ..., axis: Axes = None, *, weighted: bool = False, bins: Bins = None
    ) -> Any:
        """The standard deviation of the population, as with NumPy's `ddof=0`."""
        return self._answer("std", sel, axis, weighted, bins)

    def min(
        self, sel: Any = ..., axis: Axes = None, *, weighted: bool = False, bins: Bins = None
    ) -> Any:
        """The least value, which no weight changes."""
        return self._answer("min", sel, axis, False, bins)

    def max(
        self, sel: Any = ..., axis: Axes = None, *, weighted: bool = False, bins: Bins = None
    ) -> Any:
        """The greatest value, which no weight changes."""
        return self._answer("max", sel, axis, False, bins)

    def explain(
        self,
        sel: Any = ...,
        axis: Axes = None,
        *,
        weighted: bool = False,
        bins: Bins = None,
        statistic: Statistic = "mean",
    ) -> Explanation:
        """Which stored sets a query would use and what it would read, without running it."""
        snapshot = self._current()
        region = _ask(snapshot, sel, axis, bins).region
        fields = fields_for(statistic, weighted, snapshot.decoding)
        shares, stale_shards = self._plan(snapshot, region, fields)
        if weighted:
            snapshot.weights(for_data=False)
        return explain(region, shares, fields, snapshot.data, stale_shards)

    def nonzero(
        self, sel: Any = ..., *, gt: float | None = None, lt: float | None = None
    ) -> tuple[Indices, ...]:
        """`np.nonzero` of `gt < value < lt` within `sel`, in the array's own indices."""
        bounds, given = Bounds(gt, lt), [bound for bound in (gt, lt) if bound is not None]
        if not given or not all(isinstance(bound, numbers.Real) for bound in given):
            raise ArgumentError(f"nonzero needs a number for gt or lt, not {gt!r} and {lt!r}.")

        def find(snapshot: Snapshot) -> tuple[tuple[Indices, ...], int]:
            region = _ask(snapshot, sel, (), None).region
            currency = Currency([], [region], 0)
            if any(summary.offers(bounds.fields) for summary in snapshot.summaries):
                currency = snapshot.currency(region, self._check)
            return search(snapshot, currency, bounds), currency.stale_shards

        return self._consistently(find, stacklevel=3)

    def update(
        self, *, memory: Size = "1GB", scheduler: Any = None, progress: bool | None = None
    ) -> Update:
        """Catch up with the array. Shards with a new version but the same bytes are only hashed."""
        snapshot = self._snapshot
        if not isinstance(snapshot, TreeSnapshot):
            raise ReadOnlyError(
                f"{snapshot.store} is a ZEP 5 group, which records nothing to update from. "
                "Use build_stats."
            )
        done = update(snapshot, Job(parse_size(memory, "memory"), scheduler, progress=progress))
        self._renew()
        return done

    def _answer(
        self, statistic: Statistic, sel: Any, axis: Axes, weighted: bool, bins: Bins
    ) -> Any:
        def compute(snapshot: Snapshot) -> tuple[Any, int]:
            data, decoding = snapshot.data, snapshot.decoding
            question = _ask(snapshot, sel, axis, bins)
            fields = fields_for(statistic, weighted, decoding)
            shares, stale_shards = self._plan(snapshot, question.region, fields)
            weights = None
            if weighted:
                weights = snapshot.weights(for_data=not all(share.summary for share in shares))
                if shares:
                    weights.check_reach([runs.stops[-1] for runs in question.region], data.store)
            steps = (
                step
                for region, summary in shares
                for step in (
                    summary.steps(region, fields)
                    if summary
                    else raw_steps(data, decoding, weights, region, fields)
                )
            )
            totals = Totals(question.shape, fields)
            add_up(totals, steps, max(thread_count(), 1 if data.store.has_files else 4))
            result = finish(totals.result(), statistic, weighted, decoding)
            return question.arrange(result), stale_shards

        return self._consistently(compute, stacklevel=4)

    def _plan(self, snapshot: Snapshot, region: Region, fields: Fields) -> tuple[list[Share], int]:
        data, summaries = snapshot.data, snapshot.summaries
        usable = [s for s in summaries if not any(region[axis].kept for axis in s.axes)]
        usable = [summary for summary in usable if summary.offers(fields)]
        if is_empty(region) or not usable:
            return plan(region, [], fields, data), 0
        fresh, stale, stale_shards = snapshot.currency(region, self._check)
        shares = [share for part in fresh for share in plan(part, usable, fields, data)]
        return shares + [Share(part) for part in stale], stale_shards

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
        return self._renew() if self._check else self._snapshot

    def _renew(self) -> Snapshot:
        snapshot = self._snapshot = self._snapshot.renewed()
        return snapshot


def _ask(snapshot: Snapshot, sel: Any, axis: Axes, bins: Bins) -> Question:
    data = snapshot.data
    return ask(sel, axis, bins, data.geometry.shape, data.metadata.dimension_names)


def snapshot_of(stats: Stats) -> Snapshot:
    """For the layers above this one."""
    return stats._snapshot
