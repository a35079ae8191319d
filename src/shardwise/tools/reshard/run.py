"""Carry out a plan, from wherever the journal says that it has come to.

One rule keeps the data: an old file is deleted only after a synced journal lists it as replaced,
and it is listed only after every shard that needs it is synced, read back and compared.
"""

import functools
import itertools
import os
import shutil
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from shardwise.copying.any_array import StoredCells
from shardwise.copying.plan import Fill, describe_pass, plan_fill
from shardwise.copying.run import run_fills
from shardwise.engine.list_shards import Listing, list_array
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import StoreError
from shardwise.format.compressors import describe_codecs
from shardwise.format.documents import dump_document, is_array
from shardwise.format.selection import Indices
from shardwise.jobs.journal import Journal
from shardwise.jobs.runner import Job, progress_bar
from shardwise.jobs.shard_log import ShardLog, ShardRanges
from shardwise.ome.downsample import Coarsened
from shardwise.stores.base import Store
from shardwise.stores.local.store import LocalStore
from shardwise.stores.strays import LOCK_SUFFIX, is_temporary
from shardwise.text import counted, format_size
from shardwise.threads import map_all, run_all
from shardwise.tools.reshard import metadata
from shardwise.tools.reshard.pacing import Pacer
from shardwise.tools.reshard.record import (
    ReshardPlan,
    Stage,
    from_edges,
    replaced_name,
    to_edges,
    verified_name,
    within_edges,
)
from shardwise.tools.reshard.rewrite import Rewrite
from shardwise.tools.reshard.waves import BLOCK_BYTES, Course, Schedule, Share, plan_course

LOST_SUFFIX = ".lost"

_MAX_WIDTH = 16
# Even on a local disk, deleting mostly waits.
_DELETE_WORKERS = 16
# Each wave stores the journal, so it writes many times as much as that holds.
_WAVE_BYTES_PER_NODE = 32 << 10


class Resharding:
    """What is left to do. Making one writes nothing."""

    def __init__(
        self,
        root: LocalStore,
        plan: ReshardPlan,
        job: Job,
        log: ShardRanges,
        listings: Mapping[str, Listing] | None = None,
        linking: Collection[str] = (),
    ) -> None:
        """A new plan comes with the `listings` of its old files, and an empty `log`."""
        self.root, self.plan, self._job, self._log = root, plan, job, log
        self._is_resumed, self._linking = listings is None, linking
        self._spent: list[tuple[LocalStore, str]] = []  # Files that a stopped run left.
        self._spent_bytes: list[int] = []
        self._locked: list[tuple[Store, str]] = []  # Shards whose lock files it left.
        paths = [] if plan.stage == "publishing" else list(plan.rewritten)
        if self._is_resumed and (plan.stage != "publishing" or metadata.is_closed(root)):
            run_all(self._check_shards, sorted(plan.new.keys() - paths), root.concurrency)
        self._levels = {path: self._plan_level(path) for path in plan.derived}
        course_of = functools.partial(self._plan_course, listings or {})
        self._courses = map_all(course_of, paths, root.concurrency)
        self.free = shutil.disk_usage(root.root).free + sum(self._spent_bytes)
        fixed = self._fixed_bytes()
        self._schedule = self._new_schedule(self.free - fixed)
        self.needed = fixed + self._schedule.peak

    def describe(self) -> str:
        methods = Counter(
            f"{describe_codecs(copy.target.metadata.codecs)}; "
            + describe_pass(copy.hop, copy.copies_bytes, "encoded")
            for copy in (course.rewrite.copy for course in self._courses if len(course.tasks))
        )
        lines = [f"{counted(n, 'array')}: {method}." for method, n in methods.most_common()]
        if self._is_resumed:
            left = sum(len(course.files) for course in self._courses)
            lines.insert(0, f"An unfinished run has {counted(left, 'old file')} left to replace.")
        room = f"It needs about {format_size(self.needed)} of room, and {format_size(self.free)}"
        return "\n".join([*lines, f"{room} are free."])

    def check_room(self) -> None:
        if self.needed > self.free:
            other = "" if self._is_resumed else ", or use `shardwise convert` to another disk"
            raise StoreError(
                f"Resharding {self.root} needs about {format_size(self.needed)} of free room, and "
                f"there are {format_size(self.free)}. Make room{other}."
            )

    def finish(self, journal: Journal) -> None:
        """The caller holds the journal, and deletes it afterwards."""
        root, plan = self.root, self.plan
        journal.notes = plan.notes()
        journal.log.merge(self._log)
        journal.start({})
        if self._is_resumed:
            metadata.remove_temporaries(root, plan)
        if plan.stage != "publishing" or metadata.is_closed(root):
            metadata.withdraw(root, plan)  # Again, since a reader may have made an empty group.
        if plan.stage == "withdrawing":
            metadata.move_aside(root, plan)
            self._enter("copying", journal)
            self._follow_moved_files()
        if plan.stage == "copying":
            for store, key in self._locked:  # This waits for a task that has outlived its run.
                store.update(key, lambda _: None)
            self._delete(self._spent)
            self._copy(journal)
            self._courses.clear()  # Consolidated metadata needs their memory.
            self._add_levels(journal)
            metadata.tidy(root, plan)
            if self._is_resumed:
                metadata.withdraw(root, plan)
            self._enter("publishing", journal)
        metadata.publish(root, plan)

    def _enter(self, stage: Stage, journal: Journal) -> None:
        self.plan.stage = stage
        journal.notes = self.plan.notes()
        journal.save()

    def _check_shards(self, path: str) -> None:
        """Of a node that has no old files to replace, or none any more."""

        def files() -> Iterator[str]:
            array = self.plan.new_array(self.root, path)
            yield from (f"{s}/{key}" for s, key in _files_of(array, list_array(array).shards))

        if is_array(self.plan.new[path]):
            metadata.check_not_written(self.root, self.plan, path, files())

    def _relist(self, path: str, old: StoredArray, new: StoredArray) -> Listing:
        """The old files that are still needed. They must be those of the plan."""
        plan = self.plan
        listing, replaced = list_array(old), self._log.get(replaced_name(path), [])
        planned = from_edges(edges := plan.rewritten[path]["files"])
        if len(late := listing.shards[~within_edges(listing.shards, edges)]):
            raise metadata.unplanned(f"{old.store}/{old.metadata.shard_key(int(late[0]))}")
        others = set(listing.others)
        is_wanted = ~within_edges(planned, replaced)
        is_wanted[planned.searchsorted(listing.shards)] = False
        for number in planned[is_wanted]:
            if (key := old.metadata.shard_key(int(number))) + LOST_SUFFIX not in others:
                raise StoreError(
                    f"{old.store}/{key} is missing, and its elements are not yet in a new shard. "
                    f"Put it back or, to give them up, make an empty file {key}{LOST_SUFFIX} there."
                )
        is_spent = within_edges(listing.shards, replaced)
        self._note_spent(old, listing, is_spent)
        needed = [(old, listing.shards[~is_spent])]
        if plan.stage == "copying":  # Shards that were not compared may be wrong.
            found = list_array(new)
            verified = self._log.get(verified_name(path), [])
            is_verified = within_edges(found.shards, verified)
            self._note_spent(new, found, ~is_verified)
            needed.append((new, found.shards[is_verified]))
            temporary = (k for k in found.others if is_temporary(k) and k.startswith(("c/", "c.")))
            for key, entry in ((key, new.store.stat(key)) for key in temporary):
                shard = new.metadata.shard_number(shard_key := key.removesuffix(LOCK_SUFFIX))
                if shard is None:
                    self._spent.append((self.root.child(path), key))
                else:
                    self._locked.append((new.store, shard_key))
                self._spent_bytes.append(entry.size if entry else 0)
        files = (f"{store}/{key}" for each in needed for store, key in _files_of(*each))
        metadata.check_not_written(self.root, plan, path, files)
        shards, sizes, stamps = (column[~is_spent] for column in listing[:3])
        return Listing(shards, sizes, stamps, [])

    def _note_spent(self, array: StoredArray, listing: Listing, chosen: Indices) -> None:
        self._spent += _files_of(array, listing.shards[chosen])
        self._spent_bytes.append(int(listing.sizes[chosen].sum()))

    def _plan_course(self, listings: Mapping[str, Listing], path: str) -> Course:
        old, new = self.plan.old_array(self.root, path), self.plan.new_array(self.root, path)
        facts = self.plan.rewritten[path]
        listing = self._relist(path, old, new) if self._is_resumed else listings[path]
        rewrite = Rewrite.of(path, old, new, listing, self._job, facts["text_bytes"])
        # A copy that is made of hard links keeps the old files' room, as a link's target does.
        firsts = (os.lstat(f"{store}/{key}") for store, key in _files_of(old, listing.shards[:1]))
        frees_room = path not in self._linking and all(file.st_nlink == 1 for file in firsts)
        course = plan_course(rewrite, listing.sizes, facts["growth"], frees_room)
        if verified := self._log.get(verified_name(path)):
            firsts_of = (
                next(new.geometry.shards_touched(rewrite.copy.box(n))) for n in course.tasks
            )
            course.written[within_edges(np.fromiter(firsts_of, np.int64), verified)] = 0
        return course

    def _follow_moved_files(self) -> None:
        for n, course in enumerate(self._courses):
            before = course.rewrite
            old = self.plan.old_array(self.root, before.path)
            if old.metadata.key_prefix != before.old.metadata.key_prefix:
                self._courses[n] = course._replace(rewrite=before.reading(old))

    def _plan_level(self, path: str) -> Fill:
        level = self.plan.derived[path]
        parent = self.plan.new_array(self.root, level["parent"])
        cells = Coarsened(StoredCells(parent), tuple(level["factors"]), "mode")
        return plan_fill(self.plan.new_array(self.root, path), cells, self._job, parent)

    def _fixed_bytes(self) -> float:
        """Two copies of the journal, the new metadata, and a label's levels, each half the last."""
        documents = len(dump_document(self.plan.new[""])) + BLOCK_BYTES * len(self.plan.new)
        ranges = sum(len(facts["files"]) for facts in self.plan.rewritten.values())
        parents = {level["parent"] for level in self.plan.derived.values()}
        levels = sum(c.written.sum() for c in self._courses if c.rewrite.path in parents)
        return float(3 * documents + 40 * ranges + levels)

    def _new_schedule(self, room: float) -> Schedule:
        if client := self._job.scheduler:  # It runs one wave at a time.
            size, depth = 2 * max(1, sum(client.nthreads().values())), 2
        else:
            workers = max((course.rewrite.workers for course in self._courses), default=1)
            size, depth = 1, 2 * min(_MAX_WIDTH, workers)
        return Schedule(self._courses, size, depth, _WAVE_BYTES_PER_NODE * len(self.plan.new), room)

    def _copy(self, journal: Journal) -> None:
        schedule = self._schedule
        bar = progress_bar("Resharding", schedule.count, self._job.progress)
        pacer = Pacer(functools.partial(self._release, journal), schedule.depth)

        def run(begun: tuple[Callable[[int], None], tuple[Rewrite, int]]) -> None:
            finish, (rewrite, number) = begun
            rewrite.run(number, journal.log)
            finish(1)
            advance(1)

        with bar as advance, pacer:
            if self._job.scheduler:
                for wave in schedule:
                    finish, tasks = pacer.begin(wave), _tasks_of(wave)
                    self._job.run(journal, functools.partial(_run_task, tasks), len(tasks), 1)
                    finish(len(tasks))
                    advance(len(tasks))
                return
            for workers, waves in itertools.groupby(schedule, _workers_of):
                begun = (itertools.product([pacer.begin(wave)], _tasks_of(wave)) for wave in waves)
                run_all(run, itertools.chain.from_iterable(begun), workers)

    def _release(self, journal: Journal, shares: list[Share]) -> None:
        """Record that finished tasks have replaced old files, and then delete those."""
        for share in shares:
            journal.log.merge({replaced_name(share.rewrite.path): to_edges(share.replaced)})
        if files := [file for s in shares for file in _files_of(s.rewrite.old, s.replaced)]:
            journal.save()
            self._delete(files)

    def _delete(self, files: list[tuple[LocalStore, str]]) -> None:
        workers = max(self.root.concurrency, _DELETE_WORKERS)
        run_all(lambda file: file[0].remove(file[1]), files, workers)

    def _add_levels(self, journal: Journal) -> None:
        waiting, job = dict(self._levels), replace(self._job, resume=self._is_resumed)
        while waiting:
            ready = [path for path in waiting if self.plan.derived[path]["parent"] not in waiting]
            fills = {verified_name(path): waiting.pop(path) for path in ready}
            run_fills(fills, job, journal, "Coarsening labels")


def _workers_of(wave: list[Share]) -> int:
    return min(share.rewrite.workers for share in wave)


def _tasks_of(wave: list[Share]) -> list[tuple[Rewrite, int]]:
    return [(share.rewrite, number) for share in wave for number in share.tasks.tolist()]


def _run_task(tasks: Sequence[tuple[Rewrite, int]], number: int, log: ShardLog) -> None:
    rewrite, task = tasks[number]
    rewrite.run(task, log)


def _files_of(array: StoredArray, numbers: Indices) -> list[tuple[LocalStore, str]]:
    store = array.store
    assert isinstance(store, LocalStore)
    return [(store, array.metadata.shard_key(number)) for number in numbers.tolist()]
