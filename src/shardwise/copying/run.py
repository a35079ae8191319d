"""Carry out fills: the passes over each array, as tasks of a job."""

import functools
import itertools
import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from shardwise.copying.any_array import StoredCells, stored_behind
from shardwise.copying.dataset import Cells
from shardwise.copying.plan import Fill
from shardwise.copying.raw_chunks import repack_shard
from shardwise.copying.sparse import Occupancy
from shardwise.copying.staging import Hop, Route
from shardwise.copying.write_shard import copy_shard
from shardwise.engine.commit import Cover
from shardwise.engine.read import read
from shardwise.engine.requests import box_request
from shardwise.engine.small_files import has_small_files, read_small_files
from shardwise.engine.stored_array import StoredArray
from shardwise.format.geometry import (
    Box,
    Shape,
    block_box,
    box_shape,
    grid_shape,
    intersect,
    ravel,
    relative_to,
    split_box,
    unravel,
    whole_box,
)
from shardwise.format.metadata import new_array
from shardwise.format.selection import Indices
from shardwise.jobs.journal import digest
from shardwise.jobs.old import Job, Journal
from shardwise.stores.base import Store
from shardwise.stores.local.trees import remove_tree


class Cut(NamedTuple):
    """How a stage divides one of its arrays. A stage numbers their tasks one after another."""

    path: str
    task: Shape
    tasks: int


@dataclass(frozen=True, eq=False)
class Progress:
    """How far one run came with one array."""

    task: Shape
    left: Indices  # The unfinished boxes of shape `task`, in order.

    def covers(self, shard: Box, shape: Shape) -> bool:
        """Whether the shard was written, or has nothing to hold. It lies in exactly one task."""
        coords = [part.start // length for part, length in zip(shard, self.task, strict=True)]
        number = ravel(coords, grid_shape(shape, self.task))
        at = self.left.searchsorted(number)
        return bool(at == len(self.left) or self.left[at] != number)


def recorded_cuts(journal: Journal) -> Iterator[tuple[Cut, Indices]]:
    """Each with the places of its unfinished tasks among the array's."""
    for stage, described in journal.stages.items():
        cuts = [Cut(path, tuple(task), tasks) for path, task, tasks in described]
        ends = np.cumsum([cut.tasks for cut in cuts])
        is_left = np.zeros(ends[-1], bool)
        for span in journal.unfinished(stage, len(is_left)):
            is_left[span.start : span.stop] = True
        yield from zip(cuts, map(np.flatnonzero, np.split(is_left, ends[:-1])), strict=True)


# Temporary arrays lie beside the journal, where every worker and a resumed job find them.
SCRATCH = ".shardwise-scratch"

_TEMPORARY_COMPRESSORS = "blosc-lz4,crc32c"


def run_fills(fills: Sequence[Fill], job: Job, journal: Journal, label: str) -> None:
    """Write the shards of arrays that hold none yet and do not depend on each other."""
    routes = [(f, f.route) for f in fills if f.route and not _was_staged(f, journal)]
    earlier = _earlier_progress(routes, journal)
    for fill in fills:
        if _was_staged(fill, journal):  # An earlier run may have ended before it cleared up.
            _remove_scratch(fill, journal)
    for workers in sorted({route.workers for _, route in routes}):
        direct = [(f, r) for f, r in routes if r.workers == workers and len(r.hops) == 1]
        passes = [
            replace(_first_pass(f, f.target, r.hops[0]), earlier=earlier[_path(f.target, journal)])
            for f, r in direct
        ]
        if tasks := _Tasks(passes):
            cuts = tasks.cuts(journal)
            journal.stages[stage := digest(cuts)] = cuts
            job.run(journal, stage, tasks, len(tasks), workers, label)
    for fill, route in routes:
        progress = earlier[_path(fill.target, journal)]
        if len(route.hops) > 1 and all(len(each.left) for each in progress):
            _run_staged(fill, route, progress, job, journal, label)


def _earlier_progress(
    routes: Sequence[tuple[Fill, Route]], journal: Journal
) -> dict[str, list[Progress]]:
    by_path = {_path(fill.target, journal): (fill, route) for fill, route in routes}
    progress: dict[str, list[Progress]] = {path: [] for path in by_path}
    for cut, places in recorded_cuts(journal):
        if cut.path in by_path:
            fill, route = by_path[cut.path]
            then = replace(_first_pass(fill, fill.target, route.hops[0]), task=cut.task)
            numbers = then.numbers()
            if len(numbers) == cut.tasks:
                left = places if isinstance(numbers, range) else numbers[places]
                progress[cut.path].append(Progress(cut.task, left))
    return progress


def _factors(cells: Any) -> Shape:
    return box_shape(cells.parent_box(whole_box([1] * len(cells.shape))))


@dataclass(frozen=True)
class _Pass:
    """The tasks that write one array. Each owns a box of shape `task`: whole shards."""

    target: StoredArray
    read: Callable[[Box], Any]
    block: Shape
    task: Shape
    occupancy: Occupancy | None
    copies_bytes: bool = False
    earlier: Sequence[Progress] = ()

    def numbers(self) -> range | Indices:
        shape = self.target.geometry.shape
        if self.occupancy:
            return self.occupancy.tasks(shape, self.task)
        return range(math.prod(grid_shape(shape, self.task)))

    def write(self, number: int) -> None:
        shape = self.target.geometry.shape
        box = block_box(unravel(number, grid_shape(shape, self.task)), self.task)
        if not (shards := self._unwritten(intersect(box, whole_box(shape)))):
            return
        if self.occupancy and self.copies_bytes:
            nbytes = math.prod(self.block) * self.target.metadata.dtype.itemsize
            repack_shard(self.occupancy, self.target, number, nbytes)
        elif self.task == self.target.geometry.shards:
            blocks = self._blocks(intersect(box, whole_box(shape)))
            copy_shard(self.target, number, self.read, blocks, Cover.ALL)
        else:
            self._write_shards(intersect(box, whole_box(shape)), shards)
        if self.occupancy:
            self.occupancy.check_reachable()

    def _unwritten(self, box: Box) -> list[int]:
        geometry = self.target.geometry
        return [
            number
            for number in geometry.shards_touched(box)
            if not any(p.covers(geometry.shard_box(number), geometry.shape) for p in self.earlier)
        ]

    def _blocks(self, box: Box) -> Shape | list[Box]:
        if self.occupancy:
            return self.occupancy.blocks(box, self.target.geometry.shape, self.block)
        return self.block

    def _write_shards(self, box: Box, shards: list[int]) -> None:
        values, geometry = self.read(box), self.target.geometry

        def part(inner: Box) -> Any:
            return values[relative_to(inner, box)]

        for number in shards:
            copy_shard(self.target, number, part, geometry.shards, Cover.ALL)


class _Tasks:
    """The tasks of several arrays under one numbering, so that small arrays run side by side."""

    def __init__(self, passes: Sequence[_Pass]) -> None:
        self._passes, self._numbers = passes, [each.numbers() for each in passes]
        self._starts = [0, *itertools.accumulate(map(len, self._numbers))]

    def __len__(self) -> int:
        return self._starts[-1]

    def cuts(self, journal: Journal) -> list[Cut]:
        return [
            Cut(_path(each.target, journal), each.task, len(numbers))
            for each, numbers in zip(self._passes, self._numbers, strict=True)
        ]

    def __call__(self, task: int) -> None:
        _keep_freed_buffers()
        at = bisect_right(self._starts, task) - 1
        self._passes[at].write(int(self._numbers[at][task - self._starts[at]]))


@functools.cache
def _keep_freed_buffers() -> None:
    """glibc hands freed memory back to the system until it has seen a larger buffer freed.

    Each block would then start on fresh pages, which takes a quarter of a conversion's time.
    """
    np.empty(16 << 20, np.uint8)


def _first_pass(fill: Fill, target: StoredArray, hop: Hop) -> _Pass:
    occupancy, read = fill.occupancy, _reader(fill.cells, hop)
    if fill.parent:
        occupancy = Occupancy.of(fill.parent, _factors(fill.cells))
    if fill.copies_bytes and target is fill.target:
        return _Pass(target, read, hop.block, target.geometry.shards, occupancy, True)
    return _Pass(target, read, hop.block, hop.copy.task(hop.block), occupancy)


def _reader(cells: Cells, hop: Hop) -> Callable[[Box], Any]:
    source = stored_behind(cells)
    if source and has_small_files(source):
        return functools.partial(read_small_files, source)
    if source and not hop.copy.in_parallel:
        return functools.partial(_read_chunk_by_chunk, source)
    return cells.__getitem__


def _read_chunk_by_chunk(source: StoredArray, box: Box) -> Any:
    values = np.empty(box_shape(box), source.metadata.dtype)
    for part in split_box(box, source.geometry.chunks):
        read(source, box_request(part), values[relative_to(part, box)])
    return values


def _path(target: StoredArray, journal: Journal) -> str:
    return str(target.store).removeprefix(str(journal.store))


def _was_staged(fill: Fill, journal: Journal) -> bool:
    return not journal.unfinished(f"staged {_path(fill.target, journal)}", 1)


def _run_staged(
    fill: Fill, route: Route, earlier: list[Progress], job: Job, journal: Journal, label: str
) -> None:
    path = _path(fill.target, journal)
    cuts = [(hop.copy.target.chunks, hop.copy.target.shards, hop.block) for hop in route.hops]
    name = f"{digest(path)}/{digest(cuts)}"
    scratch = journal.store.child(f"{SCRATCH}/{name}")
    for n, each in enumerate(_staged_passes(fill, route, scratch), 1):
        if tasks := _Tasks([replace(each, earlier=earlier if n == len(cuts) else ())]):
            step = f"{label}, pass {n} of {len(cuts)}"
            job.run(journal, f"{name}/{n}", tasks, len(tasks), route.workers, step)
    # A resumed job must not look for the temporary arrays once they are gone.
    journal.finish(f"staged {path}", range(1))
    journal.save()
    _remove_scratch(fill, journal)


def _remove_scratch(fill: Fill, journal: Journal) -> None:
    scratch = journal.store.child(SCRATCH)
    remove_tree(scratch.child(digest(_path(fill.target, journal))))
    if not scratch.names():
        remove_tree(scratch)


def _staged_passes(fill: Fill, route: Route, scratch: Store) -> Iterator[_Pass]:
    """Each pass is made once the one before has run, to see which shards that one wrote."""
    final = fill.target.metadata
    arrays = [
        StoredArray(
            scratch.child(str(n)),
            new_array(
                final.geometry.shape,
                final.dtype,
                hop.copy.target.chunks,
                hop.copy.target.shards,
                _TEMPORARY_COMPRESSORS,
                final.fill[()],
            ),
        )
        for n, hop in enumerate(route.hops[:-1])
    ]
    yield _first_pass(fill, arrays[0], route.hops[0])
    for source, target, hop in zip(arrays, [*arrays[1:], fill.target], route.hops[1:], strict=True):
        yield _Pass(
            target,
            StoredCells(source).__getitem__,
            hop.block,
            hop.copy.task(hop.block),
            Occupancy.of(source),
        )
