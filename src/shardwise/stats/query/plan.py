"""Split a region into parts that stored sums answer and rims that are read raw."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from shardwise.engine.stored_array import StoredArray
from shardwise.format.selection import Indices
from shardwise.stats.format.manifest import AxisSet
from shardwise.stats.query.scan import Step
from shardwise.stats.reductions import Fields
from shardwise.stats.regions import Region, Runs, count_chunks, is_empty
from shardwise.text import format_size


class Summary(Protocol):
    """Stored sums over one set of axes."""

    @property
    def axes(self) -> AxisSet: ...

    def offers(self, fields: Fields) -> bool: ...

    def inner(self, axis: int, runs: Runs) -> tuple[Indices, Indices]:
        """The starts and stops of the whole blocks in each run, of which there may be none."""

    def nbytes(self, region: Region, fields: Fields) -> int: ...

    def steps(self, region: Region, fields: Fields) -> Iterator[Step]: ...


class Share(NamedTuple):
    region: Region
    summary: Summary | None = None  # None reads the data itself.


@dataclass(frozen=True)
class Explanation:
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


def plan(
    region: Region, summaries: Sequence[Summary], fields: Fields, data: StoredArray
) -> list[Share]:
    """Take the set that leaves the least to read, and let the others try its rims."""
    if is_empty(region):
        return []
    options = []
    for summary in summaries:
        inner, rims = _split(region, summary)
        # Rims that touch as many chunks as the whole region save nothing.
        if (raw := sum(raw_bytes(rim, data) for rim in rims)) < raw_bytes(region, data):
            options.append((raw, Share(inner, summary), rims))
    if not options:
        return [Share(region)]
    if len(options) > 1:
        options.sort(key=lambda option: option[0] + stats_bytes(option[1], fields))
    _, best, rims = options[0]
    others = [summary for summary in summaries if summary is not best.summary]
    return [best, *(share for rim in rims for share in plan(rim, others, fields, data))]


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


def stats_bytes(share: Share, fields: Fields) -> int:
    return share.summary.nbytes(share.region, fields) if share.summary else 0


def explain(
    region: Region, shares: list[Share], fields: Fields, data: StoredArray, stale_shards: int
) -> Explanation:
    names = data.metadata.dimension_names or [None] * len(region)
    sets = dict.fromkeys(share.summary.axes for share in shares if share.summary)
    return Explanation(
        tuple(tuple(names[axis] or axis for axis in axes) for axes in sets),
        sum(stats_bytes(share, fields) for share in shares),
        sum(raw_bytes(share.region, data) for share in shares if not share.summary),
        raw_bytes(region, data),
        stale_shards,
    )
