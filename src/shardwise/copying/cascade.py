"""Write an array and its coarser levels in one pass, each level from values still in memory.

A task owns whole shards of all these levels. It writes those of the coarsest as any pass does, and
to get a block of them, it writes the finer shards beneath that block and coarsens what goes by.
"""

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwise.copying.any_array import stored_behind
from shardwise.copying.block_size import round_up, run_of_chunks
from shardwise.copying.passes import Pass, PassTasks
from shardwise.copying.plan import Fill
from shardwise.copying.staging import Hop
from shardwise.engine.write import broadcast, cast
from shardwise.format.geometry import Box, Shape, box_shape, ceil_div, relative_to, split_box
from shardwise.format.selection import Indices
from shardwise.jobs.cluster import thread_estimate
from shardwise.jobs.journal import Journal
from shardwise.jobs.runner import Job
from shardwise.jobs.shard_log import ShardLog
from shardwise.kernel import thread_count

# Each level makes tasks larger and fewer. With this many, all threads work nearly to the end.
_TASKS_PER_THREAD = 4
_READ_BACK_BYTES = 4 << 20

# Is shown each block of a level on its way to being stored.
_Watcher = Callable[[Box, NDArray[Any]], None]


def run_cascades(fills: Mapping[str, Fill], job: Job, journal: Journal, label: str) -> None:
    """Write the arrays whose levels can be written along with them, and those levels.

    The rest is left to `run_fills`, which reads a level's parent back.
    """
    coarser = {id(fill.parent): (name, fill) for name, fill in fills.items() if fill.parent}
    cascades = [
        _Cascade(Pass(name, fill.target, fill.cells, route.hops[0], None, None), route.workers)
        for name, fill in fills.items()
        if id(fill.target) in coarser and (route := fill.route) and _can_lead(fill)
    ]
    if not cascades:
        return

    def extended(cascade: _Cascade) -> _Cascade:
        level = coarser.get(id(cascade.last.target))
        return (level and _with_level(cascade, *level, job.memory)) or cascade

    threads = thread_count() if job.scheduler is None else thread_estimate(job.scheduler)
    fewest = min(_TASKS_PER_THREAD * threads, len(PassTasks(cascades)))
    while (longer := list(map(extended, cascades))) != cascades:
        if len(PassTasks(longer)) < fewest:
            break
        cascades = longer
    if tasks := PassTasks(cascades := [cascade for cascade in cascades if cascade.finer]):
        workers = min(cascade.workers for cascade in cascades)
        job.run(journal, tasks, len(tasks), min(workers, len(tasks)), label)


def _can_lead(fill: Fill) -> bool:
    """A Zarr source may be sparse, and a codec that is not the kernel's may change the values."""
    is_direct = fill.route is not None and len(fill.route.hops) == 1
    is_dense = not fill.parent and not stored_behind(fill.cells)
    return is_direct and is_dense and fill.target.store.has_files and bool(fill.target.kernel)


@dataclass(frozen=True, eq=False)
class _Cascade:
    """The pass over one level, and those over the `finer` levels that feed it."""

    last: Pass
    workers: int
    finer: "_Cascade | None" = None
    factors: Shape = ()

    def numbers(self) -> range | Indices:
        return self.last.numbers()

    def write(self, number: int, log: ShardLog) -> None:
        self._write(self.last.box(number), log, None)

    def memory(self, workers: int, held: int = 0) -> int:
        """While a level is written, a task holds a block of each coarser one."""
        copy, block = self.last.hop
        if self.finer:
            return self.finer.memory(workers, held + copy.nbytes(block) + copy.fixed_bytes)
        return replace(copy, fixed_bytes=copy.fixed_bytes + held).memory(block, workers)

    def _write(self, task: Box, log: ShardLog, watch: _Watcher | None) -> bool:
        """Whether `watch` has seen all of the task, of which an earlier run may have done some."""
        last = self.last
        shards = list(last.target.geometry.shards_touched(task))
        is_new = len(log.left(last.name, shards)) == len(shards)

        def read(box: Box) -> NDArray[Any]:
            values = self._coarsened(box, log) if self.finer else last.read(box)
            values = broadcast(cast(values, last.target.metadata.dtype), box_shape(box))
            if watch and is_new:
                watch(box, values)
            return values

        last.write_shards(task, log.pending(last.name, shards, None), read=read)
        return is_new

    def _coarsened(self, box: Box, log: ShardLog) -> NDArray[Any]:
        """Write the finer tasks beneath `box`. What could not be seen of them is read back."""
        assert self.finer
        cells: Any = self.last.cells
        out, unseen = np.empty(box_shape(box), cells.dtype), list[Box]()

        def watch(block: Box, values: NDArray[Any]) -> None:
            whole, *cut = _cells_over(block, self.factors, cells.parent.shape)
            unseen.extend(cut)
            if all(box_shape(whole)):
                fine = values[relative_to(cells.parent_box(whole), block)]
                out[relative_to(whole, box)] = cells.of(fine)

        for task in split_box(cells.parent_box(box), self.finer.last.task):
            if not self.finer._write(task, log, watch):
                unseen.extend(_cells_over(task, self.factors, cells.parent.shape))
        piece = run_of_chunks(self.last.target, _READ_BACK_BYTES)
        for part in (part for region in unseen for part in split_box(region, piece)):
            out[relative_to(part, box)] = cells[part]
        return out


def _cells_over(fine: Box, factors: Shape, shape: Shape) -> Iterator[Box]:
    """The coarse cells that begin in `fine`: first those that also end there, then the others."""
    spans = list(zip(fine, factors, shape, strict=True))
    begun = [slice(ceil_div(part.start, f), ceil_div(part.stop, f)) for part, f, _ in spans]
    ends = [ceil_div(n, f) if part.stop == n else part.stop // f for part, f, n in spans]
    whole = [slice(cells.start, max(cells.start, e)) for cells, e in zip(begun, ends, strict=True)]
    yield tuple(whole)
    for axis, cells in enumerate(begun):
        if whole[axis].stop < cells.stop:
            yield (*whole[:axis], slice(whole[axis].stop, cells.stop), *begun[axis + 1 :])


def _with_level(finer: _Cascade, name: str, fill: Fill, memory: int) -> _Cascade | None:
    """None if the budget has no room for a block that lies over whole finer tasks."""
    if not fill.route:
        return None
    geometry, factors = fill.target.geometry, fill.factors
    finer = replace(finer, last=_in_whole_cells(finer.last, factors))
    spans = zip(finer.last.task, factors, finer.last.target.geometry.shape, strict=True)
    over = tuple(ceil_div(n, f) if task >= n else task // math.gcd(task, f) for task, f, n in spans)
    block = _common(over, geometry.chunks, geometry.shape)
    if _common(block, geometry.shards, geometry.shape) != geometry.shards:
        block = _common(block, geometry.shards, geometry.shape)
    level = Pass(name, fill.target, fill.cells, Hop(fill.route.hops[-1].copy, block), None, None)
    # Threads beyond those that have a core only hide waiting, and half of them may go.
    for workers in (finer.workers, max(finer.workers // 2, min(finer.workers, thread_count()))):
        if (cascade := _Cascade(level, workers, finer, factors)).memory(workers) <= memory:
            return cascade
    return None


def _common(lengths: Shape, unit: Shape, shape: Shape) -> Shape:
    """The least multiple of `unit` whose borders within `shape` are also those of `lengths`."""
    return tuple(
        min(math.lcm(length, step), round_up(n, step))
        for length, step, n in zip(lengths, unit, shape, strict=True)
    )


def _in_whole_cells(each: Pass, factors: Shape) -> Pass:
    """With blocks that cut no coarse cell in two, but where a shard cuts only some."""
    block = tuple(map(min, map(math.lcm, each.hop.block, factors), each.task))
    if any(map(operator.lt, each.task, factors)):
        spans = zip(each.task, factors, strict=True)
        block = tuple(math.lcm(n, f) if n < f else n for n, f in spans)
    return replace(each, hop=each.hop._replace(block=block))
