"""The one way to make a new array or group: check the place, claim it, build, and publish.

    target = Target(store, job, reads)
    with target.claim(settings, sources) as journal:
        job.run(journal, task, count, workers)   # The tasks write shards below `target.work`.
        target.publish(documents)

A job that changes a node where it lies needs only a `Journal`.
"""

import itertools
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import TypeVar

from shardwise.errors import ArgumentError, ExistsError, StoreError
from shardwise.format.documents import NODE_KEYS, V3_KEY, Document
from shardwise.jobs.journal import Journal, Rivals, Settings, check_idle
from shardwise.jobs.runner import Job
from shardwise.jobs.source import Source
from shardwise.nodes.changes import publish_node, put_document, withdraw_node
from shardwise.nodes.documents import JOURNAL_KEY, is_unfinished, resharding_advice
from shardwise.stores.base import Store
from shardwise.stores.local.store import LocalStore
from shardwise.stores.local.trees import can_move, move_tree, remove_tree
from shardwise.stores.strays import REPLACEMENT_SUFFIX, is_stray
from shardwise.threads import run_all

T = TypeVar("T")

# Temporary arrays lie here, beside the journal, where every worker and a resumed job find them.
SCRATCH = ".shardwise-scratch"
# Where the old node lies from the first step of a replacement until the last.
_OLD = f"{SCRATCH}/old"
# Never stored: only its lock is used.
_TURN_KEY = ".shardwise-turn"
# How long to wait for a creator where there are no locks.
_PATIENCE_SECONDS = 60
_DOCUMENT_WORKERS = 8


class Target:
    """Making one refuses a place that is taken, or that overlaps what the job `reads`.

    Nothing is written before `claim`. An old node stays until the new one is whole, wherever a
    folder can be renamed: the new one is then built in a folder beside it.
    """

    def __init__(
        self, store: Store, job: Job, reads: Iterable[Store] = (), rivals: Rivals = "refuse"
    ) -> None:
        self.store, self._job, self._rivals = store, job, rivals
        self.work = store  # Where the nodes are built.
        self._beside = folder_beside(store) if isinstance(store, LocalStore) else None
        for place in filter(None, (store, self._beside)):
            check_apart(place, reads := list(reads))
        store.check_takes_jobs()
        try:
            self._is_occupied = holds_node(store)
        except StoreError:
            if isinstance(store, LocalStore) and os.path.isfile(store.root):
                raise ExistsError(f"{store} is a file. Choose a new or empty folder.") from None
            raise
        self._is_whole = self._is_occupied and any(map(store.stat, NODE_KEYS))
        self._choose_work()

    def __str__(self) -> str:
        return str(self.store)

    @property
    def deletes_first(self) -> bool:
        """Whether what is there is deleted before the sources are read."""
        return self._is_occupied and self.work is self.store

    def _choose_work(self) -> None:
        store, job, beside = self.store, self._job, self._left_beside()
        self._has_leftover = beside is not None
        if self._is_occupied or beside:
            for place in filter(None, (store, beside)):
                check_idle(place)
        was_begun = self._is_occupied and is_unfinished(store)
        is_midway = bool(beside and beside.child(_OLD).names())
        if job.resume and beside and is_unfinished(beside):
            self.work = beside
        elif job.resume and was_begun:
            return
        elif not job.overwrite and (self._is_occupied or is_midway):
            raise self._taken(was_begun or is_midway)
        elif self._beside and (self._is_whole or is_midway) and self._can_swap():
            self.work = self._beside
        if self.work is beside and self._is_whole and not job.overwrite:
            raise self._taken(False)

    def _left_beside(self) -> Store | None:
        is_there = self._beside and os.path.isdir(str(self._beside))
        return self._beside if is_there and self._can_swap() else None

    def _can_swap(self) -> bool:
        is_current = f"{os.path.realpath('.')}/".startswith(f"{self.store}/")
        return not is_current and can_move(self.store)

    def _taken(self, was_begun: bool) -> ExistsError:
        if was_begun:
            return unfinished_job(self.store, self._job)
        return ExistsError(f"{self.store} already exists. To replace it, use overwrite.")

    @contextmanager
    def claim(
        self, settings: Settings | None = None, sources: Iterable[Source] = ()
    ) -> Iterator[Journal]:
        """Own the place, and empty it or take up its unfinished job. End the block with `publish`.

        A job that cannot be resumed gives no `settings`.
        """
        self._job.check_scheduler()
        self._journal = journal = Journal(self.work, rivals=self._rivals)
        with ExitStack() as self._old_claim, ExitStack() as stack:
            if self.work is not self.store:
                stack.callback(_remove_if_empty, self.work)
            stack.enter_context(journal)
            if self.work is not self.store:
                self._hold_old(self.work)
            self._begin(journal, settings, list(sources))
            try:
                yield journal
            except BaseException:
                if settings is None and journal.store is not self.store:
                    self._give_up(journal)
                raise

    def _hold_old(self, beside: Store) -> None:
        """Keep other jobs from the old node, which a killed replacement may have moved away."""
        if beside.child(_OLD).names() and not holds_node(self.store):
            remove_tree(self.store)
            move_tree(beside.child(_OLD), self.store)
            self._is_whole = True
        self._old_claim.enter_context(Journal(self.store, rivals=self._rivals).held())
        with suppress(OSError):  # Only its owner may change a folder's mode.
            shutil.copymode(str(self.store), str(beside))

    def _begin(self, journal: Journal, settings: Settings | None, sources: list[Source]) -> None:
        job, in_place = self._job, self.work is self.store
        if job.resume and settings is not None and journal.resume(settings, sources):
            return
        is_used = journal.earlier is not None or self.deletes_first
        if is_used and not job.overwrite:
            raise unfinished_job(self.store, job)
        journal.start(None if is_used else settings, sources)
        if not self._is_whole and self.store.stat(V3_KEY):
            journal.delete()
            raise ExistsError(f"{self.store} already exists: another job has just made it.")
        if is_used:
            _empty(journal)
            journal.start(settings, sources)
        if in_place and self._has_leftover and (beside := self._left_beside()):
            clear_node(beside)
            _remove_if_empty(beside)

    def _give_up(self, journal: Journal) -> None:
        """Remove a replacement that cannot be resumed, unless the old node is already in it."""
        with suppress(OSError):
            if not self.work.child(_OLD).names():
                _empty(journal)
                journal.delete()

    def publish(self, documents: Mapping[str, Document]) -> None:
        """Store the documents, by path with "" for the root, and make the new node the target."""
        self._journal.settle()
        write_members(self.work, documents)
        if self.work is self.store:
            was_swapped = bool(self._is_whole and self._job.resume)
        else:
            put_document(self.work, documents[""])
            self._swap()
            was_swapped = True
        is_member = was_swapped and _lies_in_group(self.store)
        if is_member:
            withdraw_node(self.store)  # The groups above forget the old members.
        if is_member or self.work is self.store:
            publish_node(self.store, documents[""])
        if not isinstance(self.store, LocalStore) or os.path.lexists(f"{self.store}/{SCRATCH}"):
            remove_tree(self.store.child(SCRATCH))

    def _swap(self) -> None:
        """Wherever this is cut short, the next job finds the journal, and the old node with it."""
        if os.path.exists(str(self.store)):
            remove_tree(old := self.work.child(_OLD))
            move_tree(self.store, old)
        move_tree(self.work, self.store)
        self._journal.store = self.store
        self._old_claim.close()  # A file server cannot delete a folder with an open file.


def write_members(root: Store, documents: Mapping[str, Document]) -> None:
    """Store all documents but the root's. Members precede their group, so what opens is whole."""

    def depth(path: str) -> int:
        return path.count("/")

    def write(path: str) -> None:
        put_document(root, documents[path], path)

    paths = sorted(documents.keys() - {""}, key=depth, reverse=True)
    for _, level in itertools.groupby(paths, depth):
        run_all(write, list(level), _DOCUMENT_WORKERS)


def folder_beside(place: Store) -> Store:
    """Where the replacement of a local folder or file is built."""
    folder, name = os.path.split(str(place))
    alike = place if isinstance(place, LocalStore) else None
    return LocalStore(f"{folder}/.{name}{REPLACEMENT_SUFFIX}", place.access, alike, is_real=True)


def unfinished_job(store: Store, job: Job) -> ExistsError:
    if warning := resharding_advice(store):
        return ExistsError(warning)
    advice = "Go on with resume, or start" if job.resume is False else "Start"
    return ExistsError(f"{store} holds an unfinished job. {advice} again with overwrite.")


def holds_node(store: Store, *, for_group: bool = False) -> bool:
    """Whether an array, a group or an unfinished job is there. Other files are an error.

    A new group may take in arrays and groups that lie below it.
    """
    names = [name for name in store.names() if not is_stray(name)]
    # A listing can miss a document while a writer replaces it.
    if names and any(key in names or store.stat(key) for key in (*NODE_KEYS, JOURNAL_KEY)):
        return True
    for name in names:
        # A bucket may keep markers of empty folders, which cannot be deleted.
        if store.stat(name) or (not for_group and any(store.child(name).entries())):
            raise ExistsError(
                f"{store} holds {name!r} and is not a Zarr array or group, so shardwise neither "
                "writes into it nor replaces it. Choose a new or empty folder."
            )
        holds_node(store.child(name), for_group=True)
    return False


def create_in_turn(store: Store, create: Callable[[], T]) -> T:
    """Let one racing creator finish, its data included, before the next one looks at the place.

    `create` raises ExistsError if another's node or unfinished job is in its way.
    """
    with store.transaction(_TURN_KEY):
        try:
            return create()
        except ExistsError:
            if store.has_files and store.access.locking:  # So the job was no living creator's.
                raise
        import tenacity  # Slow to import, and most programs never get here.

        tenacity.Retrying(
            retry=tenacity.retry_if_result(bool),
            wait=tenacity.wait_random_exponential(0.02, max=2),
            stop=tenacity.stop_after_delay(_PATIENCE_SECONDS),
            retry_error_callback=lambda _: None,
        )(is_unfinished, store)
        return create()


def check_apart(target: Store, sources: Iterable[Store]) -> None:
    for source in sources:
        if target.holds(source) or source.holds(target):
            raise ArgumentError(
                f"The target {target} and the source {source} are the same place, or one lies "
                "inside the other. Choose another target."
            )


def clear_node(store: Store) -> None:
    """Delete a node, unless a job is at work on it. What a kill leaves can be overwritten."""
    if store.is_session:
        store.clear()
        return
    with Journal(store) as journal:
        journal.start()
        _empty(journal)


def _empty(journal: Journal) -> None:
    withdraw_node(journal.store)
    journal.store.clear(keep=journal.own_keys)


def _lies_in_group(store: Store) -> bool:
    return any(os.path.exists(f"{store.parent()}/{key}") for key in NODE_KEYS)


def _remove_if_empty(folder: Store) -> None:
    with suppress(OSError):
        os.rmdir(str(folder))
