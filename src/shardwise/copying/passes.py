"""One pass over arrays, as the numbered tasks of a job."""

import functools
import itertools
import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from shardwise.copying.any_array import stored_behind
from shardwise.copying.block_size import choose_block
from shardwise.copying.dataset import Cells
from shardwise.copying.raw_chunks import repack_shard
from shardwise.copying.sparse import Occupancy
from shardwise.copying.staging import Hop
from shardwise.copying.write_shard import copy_shard
from shardwise.engine.commit import Cover
from shardwise.engine.read import read
from shardwise.engine.requests import box_request
from shardwise.engine.stored_array import StoredArray
from shardwise.format.geometry import (
    Box,
    Shape,
    block_box,
    box_shape,
    grid_shape,
    intersect,
    relative_to,
    split_box,
    unravel,
    whole_box,
)
from shardwise.format.selection import Indices
from shardwise.jobs.shard_log import ShardLog
from shardwise.jobs.source import Source


@dataclass(frozen=True, slots=True)
class Pass:
    """The tasks that write one array. Each owns a box of whole shards."""

    name: str  # In the job's log.
    target: StoredArray
    cells: Cells
    hop: Hop
    occupancy: Occupancy | None
    source: Source | None
    copies_bytes: bool = False

    @property
    def task(self) -> Shape:
        shards = self.target.geometry.shards
        return shards if self.copies_bytes else self.hop.copy.task(self.hop.block)

    def numbers(self) -> range | Indices:
        """The tasks that may have something to write."""
        shape = self.target.geometry.shape
        if self.occupancy:
            return self.occupancy.tasks(shape, self.task)
        return range(math.prod(grid_shape(shape, self.task)))

    def among(self, workers: int, memory: int) -> "Pass":
        """Fewer workers than were planned for keep as many requests in flight by larger batches."""
        block = self.copies_bytes and choose_block(self.hop.copy, memory, workers)
        return replace(self, hop=self.hop._replace(block=block)) if block else self

    def write(self, number: int, log: ShardLog) -> None:
        shards = self.target.geometry.shards_touched(box := self.box(number))
        self.write_shards(box, log.pending(self.name, shards, self.source))

    def box(self, number: int) -> Box:
        shape, task = self.target.geometry.shape, self.task
        return intersect(
            block_box(unravel(number, grid_shape(shape, task)), task), whole_box(shape)
        )

    def write_shards(
        self,
        box: Box,
        shards: Iterable[int],
        check: Callable[[], None] = lambda: None,
        read: Callable[[Box], Any] | None = None,
    ) -> None:
        """Some shards of the task that owns `box`. `check` and `read` are as for `copy_shard`."""
        geometry, task, block = self.target.geometry, self.task, self.hop.block
        values, read = None, read or self.read
        _keep_freed_buffers()
        for shard in shards:
            if self.occupancy and self.copies_bytes:
                nbytes = math.prod(block) * self.target.metadata.dtype.itemsize
                repack_shard(self.occupancy, self.target, shard, nbytes, check)
            elif task == geometry.shards:
                held = self.occupancy
                blocks = held.blocks(box, geometry.shape, block) if held else block
                copy_shard(self.target, shard, read, blocks, Cover.ALL, check)
            else:
                values = read(box) if values is None else values
                parts = _parts_of(values, box)
                copy_shard(self.target, shard, parts, geometry.shards, Cover.ALL, check)

    def read(self, box: Box) -> Any:
        source = stored_behind(self.cells)
        if source and not self.hop.copy.in_parallel and not _has_small_chunks(source):
            return _read_chunk_by_chunk(source, box)
        return self.cells[box]


class Numbered(Protocol):
    """A `Pass`, or other work on one array in numbered tasks."""

    def numbers(self) -> range | Indices: ...

    def write(self, number: int, log: ShardLog) -> None: ...


class PassTasks:
    """The tasks of several passes under one numbering, so that small arrays run side by side."""

    def __init__(self, passes: Sequence[Numbered]) -> None:
        self._passes, self._numbers = passes, [each.numbers() for each in passes]
        self._starts = [0, *itertools.accumulate(map(len, self._numbers))]

    def __len__(self) -> int:
        return self._starts[-1]

    def __call__(self, task: int, log: ShardLog) -> None:
        at = bisect_right(self._starts, task) - 1
        self._passes[at].write(int(self._numbers[at][task - self._starts[at]]), log)


@functools.cache
def _keep_freed_buffers() -> None:
    """glibc hands freed memory back to the system until it has seen a larger buffer freed.

    Each block would then start on fresh pages, which takes a quarter of a conversion's time.
    """
    np.empty(16 << 20, np.uint8)


def _parts_of(values: Any, box: Box) -> Callable[[Box], Any]:
    return lambda inner: values[relative_to(inner, box)]


def _has_small_chunks(source: StoredArray) -> bool:
    """Whether the kernel reads them in buffers that its threads have anyway."""
    nbytes = source.metadata.chunk_nbytes
    return source.store.has_files and source.kernel is not None and nbytes <= 512 << 10


def _read_chunk_by_chunk(source: StoredArray, box: Box) -> Any:
    values = np.empty(box_shape(box), source.metadata.dtype)
    for part in split_box(box, source.geometry.chunks):
        read(source, box_request(part), values[relative_to(part, box)])
    return values
