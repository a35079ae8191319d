"""Do the unfinished shards of a `map_tiles` job, here or on a cluster.

On one machine all tiles form one stream, so the function sees each of them once. On a cluster a
task is a *region* of whole shards, and the tiles on its border are computed on both sides.
"""

import functools
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwise.engine.jobs import Job, progress_bar
from shardwise.engine.journal import Journal
from shardwise.format.geometry import Geometry, ceil_div
from shardwise.tiles.grid import Tile
from shardwise.tiles.pipeline import Pipeline, Results

# A region is at least this many tiles long, so that most of its tiles are its own.
_REGION_TILES = 3


class _ShardSet:
    """A byte for each shard, since there may be millions."""

    def __init__(self, members: NDArray[np.bool]) -> None:
        self.members = members

    def __contains__(self, shard: Any) -> bool:
        return bool(self.members[shard])


def run_here(
    pipeline: Pipeline,
    job: Job,
    journal: Journal,
    known: Mapping[Tile, NDArray[Any]],
    *,
    backward: bool,
) -> None:
    """`known` holds the function's result for the first tile, if that has been computed."""
    shards = _unfinished(pipeline, journal)
    tiles = functools.partial(pipeline.tiles_for, shards, backward=backward)
    total = len(pipeline.blend.grid)
    left = total if shards.members.all() else sum(1 for _ in tiles())

    with journal.saving(), progress_bar("tiles", total, job.progress) as advance:

        def results() -> Results:
            fresh = pipeline.model.results(itertools.dropwhile(known.__contains__, tiles()))
            for result in itertools.chain(known.items(), fresh):
                yield result
                advance(1)

        advance(total - left)
        pipeline.write(results(), shards, lambda n: journal.finish("shards", range(n, n + 1)))


def run_on_cluster(pipeline: Pipeline, job: Job, journal: Journal) -> None:
    task = functools.partial(_run_region, pipeline, _unfinished(pipeline, journal))
    job.run(journal, "regions", task, _regions(pipeline).shard_count, 1)


def _run_region(pipeline: Pipeline, unfinished: _ShardSet, region: int) -> None:
    box = _regions(pipeline).shard_box(region)
    shards = {n for n in pipeline.target.geometry.shards_touched(box) if n in unfinished}
    pipeline.write(pipeline.model.results(pipeline.tiles_for(shards, box)), shards)


def _regions(pipeline: Pipeline) -> Geometry:
    """The target as if regions were its shards."""
    geometry = pipeline.target.geometry
    lengths = tuple(
        axis.shard * ceil_div(1 if axis.size == 1 else _REGION_TILES * axis.size, axis.shard)
        for axis in pipeline.blend.grid.axes
    )
    return Geometry(geometry.shape, geometry.shards, lengths)


def _unfinished(pipeline: Pipeline, journal: Journal) -> _ShardSet:
    """A job may be begun on one machine and resumed on a cluster, or the other way around."""

    def flags(stage: str, geometry: Geometry) -> NDArray[np.bool]:
        unfinished = np.zeros(geometry.shard_count, bool)
        for span in journal.unfinished(stage, geometry.shard_count):
            unfinished[span.start : span.stop] = True
        return unfinished.reshape(geometry.shard_grid)

    geometry, regions = pipeline.target.geometry, _regions(pipeline)
    places = zip(geometry.shard_grid, regions.chunks_per_shard, strict=True)
    region_of_shard = np.ix_(*(np.arange(count) // size for count, size in places))
    both = flags("shards", geometry) & flags("regions", regions)[region_of_shard]
    return _ShardSet(both.ravel())
