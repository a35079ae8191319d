"""Let Dask compute its arrays together, so that the work they share is done once."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from shardwise.copying.any_array import dask_behind
from shardwise.copying.block_size import run_of_shards
from shardwise.copying.dataset import Cells
from shardwise.engine.requests import box_request
from shardwise.engine.stored_array import StoredArray
from shardwise.engine.write import write
from shardwise.format.dtypes import has_fixed_size
from shardwise.format.geometry import Box, Shape, grid_shape
from shardwise.jobs.cluster import Permit, connected, permitting
from shardwise.jobs.journal import Journal
from shardwise.jobs.runner import Job

# The most that Dask may have to hold to turn its own blocks into ours.
_RECHUNK_BYTES = 1 << 30
# A Dask task should be worth its overhead, however small the shards are.
_TASK_BYTES = 16 << 20
# A graph takes some kilobytes for each task.
_MOST_TASKS = 1 << 20


def suits_dask(target: StoredArray, cells: Cells) -> bool:
    """Whether Dask can cut `cells` into whole shards. Otherwise they are read by box."""
    if dask_behind(cells) is None or not cells.shape or target.store.is_session:
        return False
    shard = map(min, target.geometry.shards, cells.shape)
    held = math.prod(map(max, shard, cells.chunks)) * cells.dtype.itemsize
    own = math.prod(cells.chunks) * cells.dtype.itemsize
    tasks = math.prod(grid_shape(cells.shape, _block(target)))
    return held <= max(_RECHUNK_BYTES, 4 * own) and tasks <= _MOST_TASKS


def compute_into(pairs: Sequence[tuple[StoredArray, Cells]], job: Job, journal: Journal) -> None:
    """Run on the job's scheduler, or else on the one that Dask would choose."""
    import dask.array
    from dask.base import get_scheduler

    sources = [dask_behind(cells).rechunk(_block(target)) for target, cells in pairs]
    with nullcontext() if job.scheduler is None else connected(job.scheduler) as given:
        client = getattr(get_scheduler(scheduler=given), "__self__", None)
        with permitting(journal, client) as permit:
            sinks: list[Any] = [_Sink(target, permit) for target, _ in pairs]
            dask.array.store(sources, sinks, lock=False, scheduler=given)


def _block(target: StoredArray) -> Shape:
    return run_of_shards(target, _TASK_BYTES if has_fixed_size(target.metadata.dtype) else 0)


class _Sink:
    """Where Dask's tasks put their blocks. One that outlives a failed job writes nothing."""

    def __init__(self, target: StoredArray, permit: Permit) -> None:
        self._target, self._permit = target, permit

    def __setitem__(self, box: Box, values: Any) -> None:
        with self._permit.used():
            write(self._target, box_request(box), values)
