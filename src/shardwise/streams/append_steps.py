"""Keep a dataset current: add its new steps, and revise those that it has.

New steps are written beyond the shapes, where no reader looks. Then come the revisions, the
shapes, and the consolidated metadata. The journal lets the next call finish what a kill left.
"""

import functools
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from shardwise.array import Array
from shardwise.copying.copier import DatasetCopy, plan_copy
from shardwise.copying.dataset import Dataset
from shardwise.engine.resize import erase_beyond, set_shape, with_length
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import ArgumentError, ExistsError, ShardwiseError
from shardwise.format.compressors import Compressors
from shardwise.format.documents import is_array
from shardwise.jobs.journal import Journal, Settings, check_idle
from shardwise.jobs.runner import Job
from shardwise.jobs.source import Source
from shardwise.jobs.target import SCRATCH, Target, check_apart
from shardwise.kernel import thread_count
from shardwise.nodes.changes import renewing_once
from shardwise.nodes.consolidated import steps_to
from shardwise.nodes.documents import APPEND, find_node, has_journal_of, is_unfinished, read_node
from shardwise.nodes.walk import walk_members
from shardwise.stats.format import manifest
from shardwise.stats.format.stats_group import SUFFIX
from shardwise.stats.query.open_stats import open_stats
from shardwise.stats.zep5 import read as zep5
from shardwise.stores.base import Store
from shardwise.stores.local.trees import remove_tree
from shardwise.streams.growing_axis import for_new_dataset, with_axis
from shardwise.streams.plan_append import ArrayAppend, plan_append
from shardwise.streams.write_steps import ShardSteps, shard_steps, write_one
from shardwise.text import counted
from shardwise.threads import map_all, run_all

# A block is in memory as read, as float64 while it is packed anew, and as it is stored.
_COPIES_OF_A_BLOCK = 24
_MAX_BLOCK_BYTES = 32 << 20

# By array: the axis that grows, its new length, and the steps that it gains.
_Ends = Mapping[str, tuple[int, int, int]]


class StepCounts(NamedTuple):
    added: int
    revised: int


def plan_growth(
    dataset: Dataset, store: Store, dim: Any, job: Job, compressors: Compressors, **layout: Any
) -> "DatasetCopy | DatasetAppend":
    """The copy that creates the dataset or, if there is one, the append. Nothing is written."""
    if not isinstance(dim, str):
        raise ArgumentError(f"append_dim is {dim!r}; expected the name of a dimension.")
    if job.overwrite:
        raise ArgumentError(
            "append_dim adds to a dataset, and overwrite would delete it. Give one."
        )
    dataset = with_axis(dataset, dim)
    check_apart(store, dataset.places)
    store.check_writable()
    check_idle(store)
    if (root := find_node(store)) is None:
        job = replace(job, resume=None)
        target, dataset = _NewDataset(store, job, dataset.places), for_new_dataset(dataset, dim)
        return plan_copy(dataset, target, job, compressors, grows=dim, **layout)
    if is_array(root):
        raise ArgumentError(
            f"append_dim needs a dataset with coordinates, and {store} is an array."
        )
    if is_unfinished(store) and not has_journal_of(store, APPEND):
        raise ExistsError(f"{store} holds another unfinished job. Let that end first.")
    return DatasetAppend(dataset, store, dim, job)


class _NewDataset(Target):
    """Its journal names the append, so the same call may start again after a kill."""

    def __init__(self, store: Store, job: Job, reads: Iterable[Store]) -> None:
        self._is_repeated = has_journal_of(store, APPEND)
        super().__init__(store, replace(job, resume=self._is_repeated or None), reads)

    def _begin(self, journal: Journal, settings: Settings | None, sources: list[Source]) -> None:
        if self._is_repeated and has_journal_of(self.store, APPEND) and not find_node(self.store):
            journal.start({APPEND: True})
            self.store.clear(keep=journal.own_keys)
        else:
            super()._begin(journal, {APPEND: True}, sources)


@dataclass(frozen=True)
class DatasetAppend:
    dataset: Dataset
    target: Store
    dim: str
    job: Job

    def count(self) -> StepCounts:
        """Check the source against the target, and write nothing."""
        return _count(self._plan()[0])

    def write(self, label: str = "") -> StepCounts:
        self.job.check_scheduler()
        with Journal(self.target) as journal:
            if journal.earlier is not None:
                self._recover(journal)
            try:
                appends, with_stats = self._plan()
                ends = {p: (a.axis, a.length + a.added, a.added) for p, a in appends.items()}
                journal.notes = {"ends": ends}
                journal.start({APPEND: True})
            except BaseException:
                if journal.earlier is not None:
                    journal.delete()
                raise
            try:
                self._check_unchanged(appends)
                revisions = self._write_new(appends, journal, label)
            except BaseException:
                with suppress(OSError):  # Then the journal stays, for the next call.
                    journal.check()
                    self._erase(ends)
                    journal.delete()
                raise
            self._run(revisions, journal, label and "Revising")
            journal.notes["is_written"] = True
            journal.settle()
            self._publish(ends)
            for path in with_stats:
                self._update_stats(path)
        counts = _count(appends)
        if counts.revised:
            effect = "revised" if revisions else "given again, and no value changed"
            warnings.warn(
                f"{self.target} already had {counted(counts.revised, 'step')} of the source, which "
                f"{'was' if counts.revised == 1 else 'were'} {effect}.",
                stacklevel=3,
            )
        return counts

    def _plan(self) -> tuple[dict[str, ArrayAppend], list[str]]:
        """Also returns the growing arrays that have statistics beside them."""
        nodes = list(walk_members(self.target, deep=True))
        keys = {manifest.KEY, zep5.KEY}
        summaries = {n.path for n in nodes if keys & set(n.document.get("attributes") or ())}
        arrays = {
            node.path: StoredArray.of(node.store, node.document)
            for node in nodes
            if is_array(node.document) and summaries.isdisjoint(steps_to(node.path))
        }
        for array in arrays.values():
            array.check_writable()
        appends = plan_append(self.dataset, arrays, self.dim, str(self.target))
        return appends, [p for p in appends if {p + SUFFIX, p + zep5.SUFFIX} & summaries]

    def _check_unchanged(self, appends: Mapping[str, ArrayAppend]) -> None:
        """In a bucket the claim began only after the planning."""

        def check(path: str) -> None:
            if self._stored(path).geometry.shape != appends[path].stored.geometry.shape:
                raise ExistsError(
                    f"Another job has just appended to {self.target}. Run this again."
                )

        run_all(check, appends, self.target.concurrency)

    def _write_new(
        self, appends: Mapping[str, ArrayAppend], journal: Journal, label: str
    ) -> list[ShardSteps]:
        """Returns the revisions that change a value. None of them can fail to fit any more."""
        nbytes = min(_MAX_BLOCK_BYTES, self.job.memory // (_COPIES_OF_A_BLOCK * self._workers))
        known = [part for each in appends.values() for part in shard_steps(each, nbytes, new=False)]
        changes = map_all(ShardSteps.changes_values, known, self._workers)
        new = [part for each in appends.values() for part in shard_steps(each, nbytes, new=True)]
        self._run(new, journal, label)
        return [part for part, changed in zip(known, changes, strict=True) if changed]

    @property
    def _workers(self) -> int:
        return max(thread_count(), min(self.target.concurrency, 8))

    def _run(self, parts: list[ShardSteps], journal: Journal, label: str) -> None:
        """In a bucket, a shard that changes in part is in memory as it was and as it will be."""
        if not parts:
            return
        held = 0 if self.target.has_files else max(3 * part.stored.shard_nbytes for part in parts)
        workers = max(1, min(self._workers, self.job.memory // (2 * held + 1)))
        self.job.run(journal, functools.partial(write_one, parts), len(parts), workers, label)

    def _publish(self, ends: _Ends) -> None:
        def grow(path: str) -> None:
            stored = with_length(self._stored(path), *ends[path][:2])
            set_shape(stored.store, stored.geometry.shape)

        with renewing_once(on_failure=False):
            run_all(grow, [path for path in ends if ends[path][2]], self.target.concurrency)

    def _recover(self, journal: Journal) -> None:
        """Finish the earlier call if all of its values were written, and otherwise undo it."""
        notes = journal.notes = (journal.earlier or {}).get("notes") or {}
        journal.start({APPEND: True})
        (self._publish if notes.get("is_written") else self._erase)(notes.get("ends", {}))
        remove_tree(self.target.child(SCRATCH))

    def _erase(self, ends: _Ends) -> None:
        def erase(path: str) -> None:
            stored, (axis, end, _) = self._stored(path), ends[path]
            erase_beyond(with_length(stored, axis, end), axis, stored.geometry.shape[axis])

        run_all(erase, ends, self.target.concurrency)

    def _stored(self, path: str) -> StoredArray:
        store = self.target.child(path)
        return StoredArray.of(store, read_node(store))

    def _update_stats(self, path: str) -> None:
        job, array = self.job, Array(self._stored(path))
        try:
            open_stats(array).update(memory=job.memory, scheduler=job.scheduler, progress=False)
        except ShardwiseError as error:
            warnings.warn(
                f"The steps are stored, but the statistics of {path!r} are not updated. {error}",
                stacklevel=4,
            )


def _count(appends: Mapping[str, ArrayAppend]) -> StepCounts:
    """Groups may have coordinates of their own. The one with the most steps counts."""
    longest = max(appends.values(), key=lambda each: len(each.places))
    return StepCounts(longest.added, len(longest.places) - longest.added)
