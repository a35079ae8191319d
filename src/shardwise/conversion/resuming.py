"""What earlier runs wrote. With other memory or other cores, they cut their tasks otherwise."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shardwise.engine.journal import Journal
from shardwise.format.geometry import Box, Shape, grid_shape, ravel
from shardwise.format.selection import Indices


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
