"""One array on its way from its old files to new shards."""

import math
from collections.abc import Callable, Iterator
from copy import copy as opened_anew
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from shardwise.copying.any_array import StoredCells
from shardwise.copying.passes import Pass
from shardwise.copying.plan import absent_means_same, plan_checked_pass
from shardwise.copying.raw_chunks import repack_shard, same_chunks
from shardwise.copying.sparse import Occupancy
from shardwise.engine.list_shards import Listing, current_stamps
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import CorruptDataError, StoreError
from shardwise.format.geometry import Box, split_box
from shardwise.format.selection import Indices
from shardwise.jobs.runner import Job
from shardwise.jobs.shard_log import ShardLog
from shardwise.stores.local.store import LocalStore
from shardwise.threads import stop_if_cancelled
from shardwise.tools.reshard.read_back import MovedChunks, drop_from_cache
from shardwise.tools.reshard.record import verified_name
from shardwise.tools.verify.compare import unequal_cells


@dataclass(frozen=True, eq=False)
class Rewrite:
    """It pickles. `files` are the old ones that some new shard still needs, in order."""

    path: str
    old: StoredArray
    files: Indices
    stamps: NDArray[np.uint64]
    copy: Pass
    workers: int

    @classmethod
    def of(
        cls, path: str, old: StoredArray, new: StoredArray, files: Listing, job: Job, text: int
    ) -> "Rewrite":
        cells, rank, held = StoredCells(old), len(old.geometry.shape), None
        route = plan_checked_pass(new, cells, job, text)
        if rank and absent_means_same(old, new):
            is_complete = len(files.shards) == old.geometry.shard_count
            held = Occupancy(old, None if is_complete else files.shards, (1,) * rank)
        is_raw = held is not None and same_chunks(old.metadata, new.metadata)
        copy = Pass(verified_name(path), new, cells, route.hops[0], held, None, is_raw)
        return cls(path, old, files.shards, files.stamps, copy, route.workers)

    def reading(self, old: StoredArray) -> "Rewrite":
        """The same with another handle on the old files, as when they have moved."""
        held = self.copy.occupancy and replace(self.copy.occupancy, source=old)
        copy = replace(self.copy, cells=StoredCells(old), occupancy=held)
        return replace(self, old=old, copy=copy)

    def run(self, task: int, log: ShardLog) -> None:
        """Shards count as finished only once they are synced, read back and compared."""
        # What an array learns of its files must end with the task: there may be 20,000 arrays.
        own = replace(self, copy=replace(self.copy, target=opened_anew(self.copy.target)))
        own.reading(opened_anew(self.old))._run(task, log)

    def _run(self, task: int, log: ShardLog) -> None:
        copy, geometry = self.copy, self.copy.target.geometry
        shards = list(geometry.shards_touched(box := copy.box(task)))
        if not (left := log.left(copy.name, shards)):
            return
        files = (
            Occupancy(self.old, self.files, (1,) * len(box)).shards_in(box) if box else self.files
        )
        # A cluster's task may outlive its run, and then reads files that the next one deletes.
        if copy.copies_bytes:
            is_proven = self._move_chunks(left[0], len(files), log.check)
        else:
            copy.write_shards(box, left, log.check)
            is_proven = False
        if not is_proven:
            for shard in left:
                drop_from_cache(copy.target, shard)
            for part in [box] if left == shards else map(geometry.shard_box, left):
                self._compare(part)
        self._check_unchanged(files)
        log.finish(copy.name, left, None)

    def _move_chunks(self, shard: int, file_count: int, check: Callable[[], None]) -> bool:
        """Write a shard, and tell whether the disk has every old chunk there, and it decodes.

        This reads the old files once. In any doubt, comparing the values finds the cause.
        """
        new, held, moved = self.copy.target, self.copy.occupancy, MovedChunks()
        assert held
        box, nbytes = new.geometry.shard_box(shard), math.prod(self.copy.hop.block)
        repack_shard(held, new, shard, nbytes * new.metadata.dtype.itemsize, check, moved.note)
        indexed = (len(coords) for _, _, coords in held.chunks_in(box))
        count = sum(indexed) if self.old.metadata.index else file_count
        try:
            for part in self._blocks(box):
                StoredCells(new)[part]
            return moved.count == count and moved.are_in(new, shard)
        except CorruptDataError:
            return False

    def _blocks(self, box: Box) -> Iterator[Box]:
        held, shape, block = self.copy.occupancy, self.old.geometry.shape, self.copy.hop.block
        for part in held.blocks(box, shape, block) if held else split_box(box, block):
            stop_if_cancelled()
            yield part

    def _compare(self, box: Box) -> None:
        new = self.copy.target
        for part in self._blocks(box):
            expected = np.asarray(self.copy.read(part), new.metadata.dtype)
            try:
                is_equal = not unequal_cells(StoredCells(new)[part], expected).any()
            except CorruptDataError:
                is_equal = False
            if not is_equal:
                key = new.metadata.shard_key(next(new.geometry.shards_touched(part)))
                raise StoreError(
                    f"{new.store}/{key} does not read back as it was written. The disk may be "
                    "failing, or another program may be writing there."
                )

    def _check_unchanged(self, files: Indices) -> None:
        """A file that vanished would have been copied, and compared, as the fill value."""
        store = self.old.store
        assert isinstance(store, LocalStore)
        keys = list(map(self.old.metadata.shard_key, files.tolist()))
        differs = current_stamps(store, keys) != self.stamps[self.files.searchsorted(files)]
        if differs.any():
            raise StoreError(
                f"{store}/{keys[differs.argmax()]} was changed or deleted while it was copied. "
                "Stop every program that has this data open."
            )
