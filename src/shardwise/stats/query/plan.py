"""Split a region into parts that stored sums answer and rims that are read raw."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from shardwise.engine.stored_array import StoredArray
from shardwise.format.selection import Indices
from shardwise.stats.format.blocks import AxisSet
from shardwise.stats.query.scan import Step
from shardwise.stats.reductions import Fields
from shardwise.stats.runs import Region, Runs, count_chunks, is_empty
from shardwise.text import format_size

# With more sets than this, trying each order of them would take longer than it saves.
_COMPARED_SETS = 4


class Summary(Protocol):
    """Stored sums over one set of axes."""

    @property
    def axes(self) -> AxisSet: ...

    def offers(self, fields: Fields) -> bool: ...

    def inner(self, axis: int, runs: Runs) -> tuple[Indices, Indices]:
        """The starts and stops of the whole blocks in each run, of which there may be none."""

    def count_sums(self, region: Region) -> int:
        """Of one field. Unlike `nbytes`, this asks the store nothing."""

    def nbytes(self, region: Region, fields: Fields) -> int: ...

    def steps(self, region: Region, fields: Fields) -> Iterator[Step]: ...


class Portion(NamedTuple):
    region: Region
    summary: Summary | None = None  # None reads the data itself.


@dataclass(frozen=True)
class QueryCost:
    """What a query reads. Bytes are those of whole chunks, uncompressed."""

    over: tuple[tuple[str | int, ...], ...]  # The stored sets of axes that it uses.
    stats_bytes: int
    data_bytes: int
    scan_bytes: int  # What it would read without statistics.
    stale_shards: int

    @property
    def bytes_read(self) -> int:
        return self.stats_bytes + self.data_bytes

    def __str__(self) -> str:
        stale = f" Shards that have changed: {self.stale_shards:,}." if self.stale_shards else ""
        if not self.over:
            return f"A scan of {format_size(self.data_bytes)}: no stored set of axes helps.{stale}"
        sets = " and ".join(f"({', '.join(map(str, axes))})" for axes in self.over)
        return (
            f"{format_size(self.stats_bytes)} of statistics over {sets} and "
            f"{format_size(self.data_bytes)} of data, where a scan would read "
            f"{format_size(self.scan_bytes)}.{stale}"
        )


def usable(region: Region, summaries: Sequence[Summary], fields: Fields) -> list[Summary]:
    """The sets that have these fields, and none of whose axes is kept."""
    return [s for s in summaries if not any(region[a].kept for a in s.axes) and s.offers(fields)]


def plan(
    region: Region, summaries: Sequence[Summary], fields: Fields, data: StoredArray
) -> list[Portion]:
    """Take the set that leaves the least to read once the others have tried its rims."""
    if is_empty(region):
        return []
    options = []
    for summary in summaries:
        inner, rims = _split(region, summary)
        # Rims that touch as many chunks as the whole region save nothing.
        if (raw := sum(raw_bytes(rim, data) for rim in rims)) < raw_bytes(region, data):
            options.append((raw, Portion(inner, summary), rims))

    def completed(first: Portion, rims: list[Region]) -> list[Portion]:
        others = [summary for summary in summaries if summary is not first.summary]
        return [first, *(portion for rim in rims for portion in plan(rim, others, fields, data))]

    if len(options) < 2:
        return completed(*options[0][1:]) if options else [Portion(region)]
    ranked = [(estimate([first], fields, data), raw, first, rims) for raw, first, rims in options]
    ranked.sort(key=lambda option: option[0] + option[1])
    best, least = [], math.inf
    for stored, _, first, rims in ranked[: None if len(summaries) <= _COMPARED_SETS else 1]:
        if (
            stored < least
            and (cost := estimate(portions := completed(first, rims), fields, data)) < least
        ):
            best, least = portions, cost
    return best


def estimate(portions: list[Portion], fields: Fields, data: StoredArray) -> int:
    """The bytes that a plan reads, leaving aside that sums too come in whole chunks."""
    return sum(
        8 * len(fields) * summary.count_sums(region) if summary else raw_bytes(region, data)
        for region, summary in portions
    )


def _split(region: Region, summary: Summary) -> tuple[Region, list[Region]]:
    rims = []
    for axis in summary.axes:
        runs = region[axis]
        starts, stops = summary.inner(axis, runs)
        rims.append((*region[:axis], runs.without(starts, stops), *region[axis + 1 :]))
        region = (*region[:axis], Runs.of(starts, stops, runs.places, False), *region[axis + 1 :])
    return region, [rim for rim in rims if not is_empty(rim)]


def raw_bytes(region: Region, data: StoredArray) -> int:
    return count_chunks(region, data.geometry.chunks) * data.metadata.chunk_nbytes


def stats_bytes(portion: Portion, fields: Fields) -> int:
    return portion.summary.nbytes(portion.region, fields) if portion.summary else 0


def explain(
    region: Region, portions: list[Portion], fields: Fields, data: StoredArray, stale_shards: int
) -> QueryCost:
    names = data.metadata.dimension_names or [None] * len(region)
    sets = dict.fromkeys(portion.summary.axes for portion in portions if portion.summary)
    return QueryCost(
        tuple(tuple(names[axis] or axis for axis in axes) for axes in sets),
        sum(stats_bytes(portion, fields) for portion in portions),
        sum(raw_bytes(portion.region, data) for portion in portions if not portion.summary),
        raw_bytes(region, data),
        stale_shards,
    )
