"""Write the steps of an append, shard by shard."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwise.copying.any_array import StoredCells
from shardwise.copying.block_size import run_of_chunks
from shardwise.copying.write_shard import encode_box
from shardwise.engine.commit import Cover, Encoded, commit_shard, kept_parts
from shardwise.engine.resize import with_length
from shardwise.engine.shards import Shard
from shardwise.engine.stored_array import StoredArray
from shardwise.format.geometry import Box, box_shape, split_box, whole_box
from shardwise.format.selection import Indices
from shardwise.jobs.shard_log import ShardLog
from shardwise.streams.plan_append import ArrayAppend


@dataclass(frozen=True)
class ShardSteps:
    """The steps that one shard gets. They are all new, or all stored ones."""

    append: ArrayAppend
    stored: StoredArray  # With its new length.
    box: Box
    steps: Indices  # Of the source, in the order of their places.
    block_nbytes: int

    def changes_values(self) -> bool:
        """This reads all of the steps, and so also finds any value that does not fit."""
        differs = False
        for box in self._blocks():
            old = StoredCells(self.stored)[box]
            new = self._laid_over(old.copy(), box)
            differs |= not np.array_equal(old, new, equal_nan=old.dtype.kind in "fcmM")
        return differs

    def write(self) -> None:
        [number] = self.stored.geometry.shards_touched(self.box)
        start = self.stored.geometry.shard_box(number)[self.append.axis].start
        cover = Cover.ALL if start >= self.append.length else Cover.PART
        commit_shard(self.stored, number, self._produce, cover)

    def _produce(self, old: Shard | None) -> Iterator[Encoded]:
        stored, axis, geometry = self.stored, self.append.axis, self.stored.geometry
        if (
            old
        ):  # Earlier chunks keep their place, where a reader with the old index looks for them.
            first = self.box[axis].start % geometry.shards[axis] // geometry.chunks[axis]
            slots = np.arange(geometry.slots).reshape(geometry.chunks_per_shard)
            yield kept_parts(old, slots.take(range(first), axis).ravel())
        for box in self._blocks():
            is_covered = len(self._within(box)) == box_shape(box)[axis]
            empty = np.empty(box_shape(box), stored.metadata.dtype)
            values = self._laid_over(empty if is_covered else StoredCells(stored)[box], box)
            yield from encode_box(stored, box, values, old)

    def _blocks(self) -> Iterator[Box]:
        """Whole chunks, as far as they lie in the box. Blocks start anew in each shard."""
        [number] = self.stored.geometry.shards_touched(self.box)
        corner = [part.start for part in self.stored.geometry.shard_box(number)]

        def moved(box: Box, sign: int) -> Box:
            pairs = zip(box, corner, strict=True)
            return tuple(slice(p.start + sign * at, p.stop + sign * at) for p, at in pairs)

        inner = split_box(moved(self.box, -1), run_of_chunks(self.stored, self.block_nbytes))
        return (box for block in inner if len(self._within(box := moved(block, 1))))

    def _within(self, box: Box) -> Indices:
        span = box[self.append.axis]
        first, end = np.searchsorted(self.append.places[self.steps], [span.start, span.stop])
        return self.steps[first:end]

    def _laid_over(self, values: NDArray[Any], box: Box) -> NDArray[Any]:
        """Steps that follow each other in both the source and the array are read together."""
        axis, places, steps = self.append.axis, self.append.places, self._within(box)
        breaks = np.flatnonzero((np.diff(steps) != 1) | (np.diff(places[steps]) != 1))
        for run in np.split(steps, breaks + 1):
            first, at = int(run[0]), int(places[run[0]]) - box[axis].start
            part = self.append.cells[_along(box, axis, first, first + len(run))]
            values[_along(whole_box(values.shape), axis, at, at + len(run))] = part
        return values


def shard_steps(append: ArrayAppend, block_nbytes: int, *, new: bool) -> Iterator[ShardSteps]:
    """For the new steps, or for the stored ones."""
    axis, places = append.axis, append.places
    stored = with_length(append.stored, axis, append.length + append.added)
    order = np.argsort(places)
    order = order[(places[order] >= append.length) == new]
    rows = places[order] // stored.geometry.shards[axis]
    for steps in np.split(order, np.flatnonzero(np.diff(rows)) + 1) if len(order) else ():
        span = int(places[steps[0]]), int(places[steps[-1]]) + 1
        row = _along(whole_box(stored.geometry.shape), axis, *span)
        for box in split_box(row, stored.geometry.shards):
            yield ShardSteps(append, stored, box, steps, block_nbytes)


def write_one(parts: Sequence[ShardSteps], number: int, log: ShardLog) -> None:
    """A task of the job."""
    log.check()
    parts[number].write()


def _along(box: Box, axis: int, start: int, stop: int) -> Box:
    return (*box[:axis], slice(start, stop), *box[axis + 1 :])
