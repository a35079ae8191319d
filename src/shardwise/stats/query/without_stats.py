"""Answer by a scan where there are no statistics, and say once what a build would save."""

import warnings
from typing import Any

from shardwise.engine.stored_array import StoredArray
from shardwise.errors import ArgumentError
from shardwise.stats.build.design import design
from shardwise.stats.coordinates import weights_for
from shardwise.stats.format.manifest import KEEPABLE
from shardwise.stats.format.stats_group import StatsGroup
from shardwise.stats.query.node_tree import NodeTree
from shardwise.stats.query.plan import estimate, plan, raw_bytes
from shardwise.stats.query.snapshot import Currency, Snapshot
from shardwise.stats.reductions import Fields, Statistic, Weights
from shardwise.stats.runs import Region, is_empty
from shardwise.text import format_size

# The arrays that this process has advised about.
_advised: set[str] = set()


class BareSnapshot(Snapshot):
    """An array without statistics."""

    summaries = ()

    def __init__(self, data: StoredArray, weights: Any) -> None:
        super().__init__(data, data.store, {})
        if not data.geometry.shape:
            raise ArgumentError(f"{data.store} is a single value, and has no axis to reduce.")
        self._weights = weights_for(data, weights)

    def weights(self, *, for_data: bool) -> Weights:
        if not self._weights.factors:
            raise ArgumentError(
                f"{self.store} has no statistics, and so no weights. Give them as in "
                '.shardwise(weights={"lat": w}).mean(weighted=True), or by --weights "cos(lat)".'
            )
        return self._weights

    def currency(self, region: Region, check: bool) -> Currency:
        return Currency([region], [], 0)

    def describe(self) -> str:
        return "no stored sums"

    def advise(self, region: Region, statistic: Statistic, fields: Fields) -> None:
        axes = tuple(axis for axis, runs in enumerate(region) if not runs.kept and runs.size > 1)
        if str(self.store) in _advised or not axes or is_empty(region):
            return
        _advised.add(str(self.store))
        data, keep = self.data, statistic if statistic in KEEPABLE else "mean"
        manifest = design(data, axes, self._weights, keep=keep).manifest
        trees = [NodeTree(StatsGroup(data.store, manifest), over) for over in manifest.sets]
        after = estimate(plan(region, trees, fields, data), fields, data)
        names = data.metadata.dimension_names or [None] * len(region)
        over = ",".join(str(names[axis] or axis) for axis in axes)
        flags = f"--over {over}" + ("" if keep == "mean" else f" --keep {keep}")
        build = f"build_stats, or `shardwise stats build {flags}`,"
        before = raw_bytes(region, data)
        saving = "would save nothing on this query, whose range is too short or too fine"
        if after < before:
            size = format_size(sum(map(manifest.nbytes, manifest.sets)))
            saving = f"would store {size} and bring that down to about {format_size(after)}"
        warnings.warn(
            f"{self.store} has no statistics, so this answer is from a scan of "
            f"{format_size(before)}. {build} {saving}.",
            stacklevel=7,
        )
