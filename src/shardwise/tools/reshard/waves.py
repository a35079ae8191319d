"""The order of the work, and the room that it takes.

Tasks run in waves. After each, the old files that no later task needs are deleted.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwise.format.geometry import Shape, c_strides, grid_shape
from shardwise.format.selection import Indices
from shardwise.tools.reshard.rewrite import Rewrite

# What a file system may add to each file, and the share by which waves may outgrow their estimate.
BLOCK_BYTES = 4096
_MARGIN = 0.25


class Course(NamedTuple):
    """The tasks of one array, in the order in which they run."""

    rewrite: Rewrite
    tasks: Indices
    written: NDArray[np.float64]  # The bytes that each task adds.
    freed: NDArray[np.float64]  # And those of the old files that it is the last to need.
    files: Indices  # The old ones, in the order of
    last_tasks: Indices  # the places in `tasks` after which they can go; -1 if none needs them.


class Share(NamedTuple):
    """What a wave does of one array."""

    rewrite: Rewrite
    tasks: Indices
    replaced: Indices


def plan_course(rewrite: Rewrite, sizes: Indices, growth: float, frees_room: bool) -> Course:
    """`sizes` are those of the old files. All of a file's new bytes count for its first task."""
    old, new, task = rewrite.old.geometry, rewrite.copy.target, rewrite.copy.task
    grid = grid_shape(old.shape, task)
    span = tuple(map(min, grid_shape(old.shards, task), grid))
    tasks = np.asarray(rewrite.copy.numbers(), np.int64)
    ranks = _ranks(_coords(tasks, grid), grid, span)
    order = ranks.argsort()
    tasks, ranks = tasks[order], ranks[order]

    shards, shape, step = (np.array(n, np.int64) for n in (old.shards, old.shape, task))
    low = _coords(rewrite.files, old.shard_grid) * shards
    high = np.minimum(low + shards, shape) - 1
    first = ranks.searchsorted(_ranks(low // step, grid, span))
    last = ranks.searchsorted(_ranks(high // step, grid, span), "right") - 1

    count, index = len(tasks), new.metadata.index
    per_shard = BLOCK_BYTES + (index.nbytes if index else 0)
    overhead = per_shard * math.prod(grid_shape(task, new.geometry.shards))
    written = np.bincount(first, sizes * growth, count)[:count].astype(float) + overhead
    freed = np.bincount(last + 1, sizes * float(frees_room), count + 1)[1:].astype(float)
    order = last.argsort(kind="stable")
    return Course(rewrite, tasks, written, freed, rewrite.files[order], last[order])


def _coords(numbers: Indices, grid: Shape) -> Indices:
    return numbers[:, None] // np.array(c_strides(grid), np.int64) % np.array(grid, np.int64)


def _ranks(coords: Indices, grid: Shape, span: Shape) -> Indices:
    """C order, but the `span` of tasks under one old file comes together, so that it can go soon.

    A rank grows along every axis, so no task of a box comes after the one at its far corner.
    """
    outer, inner = np.divmod(coords, np.array(span, np.int64))
    strides = np.array(c_strides(grid_shape(grid, span), math.prod(span)), np.int64)
    ranks: Indices = outer @ strides + inner @ np.array(c_strides(span), np.int64)
    return ranks


class Schedule:
    def __init__(
        self, courses: Sequence[Course], size: int, depth: int, least: int, room: float
    ) -> None:
        """A wave has `size` tasks of the largest kind, and `depth` waves take room at a time.

        Waves are fewer and larger to have `least` bytes, and fewer or smaller to fit in `room`.
        """
        self.courses = courses
        written = np.concatenate([[0.0], *(course.written for course in courses)]).cumsum()
        freed = np.concatenate([[0.0], *(course.freed for course in courses)]).cumsum()
        largest = max((float(c.written.mean()) for c in courses if len(c.tasks)), default=0)
        self.count, limit = len(written) - 1, max(least, (size + 0.1) * largest, 1)
        self.depth = max(2, round(depth * size * largest / limit))
        while True:
            self._cuts = cuts = [0]
            while (at := cuts[-1]) < self.count:
                cuts.append(max(at + 1, written.searchsorted(written[at] + limit, "right") - 1))
            ends = written[cuts[1:]]
            # Before each wave begins, the waves up to `depth` before it have freed their room.
            deleted, settled = (
                ([0] * (lag - 1) + cuts)[: len(ends)] for lag in (self.depth, -(-self.depth // 2))
            )
            peaks = ends - freed[deleted] + _MARGIN * (ends - written[settled])
            self.peak = float(peaks.max(initial=0))
            if self.peak <= room or (self.depth == 1 and len(ends) == self.count) or limit < 1:
                return
            limit, self.depth = limit if self.depth > 1 else limit / 2, max(1, self.depth // 2)

    def __iter__(self) -> Iterator[list[Share]]:
        wave: list[Share] = []
        start, cuts = 0, np.array(self._cuts[1:], np.int64)
        for rewrite, tasks, _, _, files, last_tasks in self.courses:
            stop = start + len(tasks)
            ends = cuts[slice(*cuts.searchsorted([start, stop], "right"))] - start
            edges = [0, *ends.tolist(), len(tasks)]
            stops = last_tasks.searchsorted(edges[1:]).tolist()
            spans = zip(itertools.pairwise(edges), itertools.pairwise([0, *stops]), strict=True)
            for n, (task_span, file_span) in enumerate(spans):
                share = Share(rewrite, tasks[slice(*task_span)], np.sort(files[slice(*file_span)]))
                wave += [share] if len(share.tasks) or len(share.replaced) else []
                if n < len(ends):
                    yield wave
                    wave = []
            start = stop
        if wave:
            yield wave
