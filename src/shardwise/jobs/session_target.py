"""A target in an Icechunk session, which nobody else sees until its user commits it."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress

from shardwise.errors import ArgumentError, ExistsError
from shardwise.format.documents import V3_KEY, Document, dump_document
from shardwise.jobs.journal import Journal, Settings
from shardwise.jobs.runner import Job
from shardwise.jobs.source import Source
from shardwise.jobs.target import Target, check_apart, holds_node
from shardwise.nodes.documents import JOURNAL_KEY
from shardwise.stores.base import Access, Store
from shardwise.stores.local.store import LocalStore


class SessionTarget:
    """Stands in for a `Target`. Its documents must be published before any chunk is written."""

    def __init__(self, store: Store, job: Job, reads: Iterable[Store]) -> None:
        self.work, self._job = store, job
        if job.resume or job.scheduler is not None:
            raise ArgumentError(
                f"{store} is in an Icechunk session, which lives in this process alone, so it "
                f"takes no {'resume' if job.resume else 'scheduler'}."
            )
        check_apart(store, reads)
        store.check_writable()
        self.deletes_first = self._is_occupied()

    def __str__(self) -> str:
        return str(self.work)

    @contextmanager
    def claim(
        self, settings: Settings | None = None, sources: Iterable[Source] = ()
    ) -> Iterator[Journal]:
        """The journal lies in a temporary folder, and only gives temporary arrays a place."""
        with (
            self.work.transaction(JOURNAL_KEY),  # Never stored: threads take turns by it.
            tempfile.TemporaryDirectory(prefix="shardwise-") as folder,
            Journal(LocalStore(folder, Access(write=True, fsync=False, locking=False))) as journal,
        ):
            if self._is_occupied():
                self.work.clear()
            try:
                yield journal
            except BaseException:
                with suppress(OSError):  # A commit must not publish half of an array.
                    self.work.clear()
                raise

    def publish(self, documents: Mapping[str, Document]) -> None:
        for path in sorted(documents):
            self.work.child(path).put(V3_KEY, [dump_document(documents[path])])

    def _is_occupied(self) -> bool:
        if (is_occupied := holds_node(self.work)) and not self._job.overwrite:
            raise ExistsError(f"{self.work} already exists. To replace it, use overwrite.")
        return is_occupied


def copy_target(store: Store, job: Job, reads: Iterable[Store] = ()) -> Target | SessionTarget:
    """The target of a plain copy, which is the one job that a session takes."""
    return SessionTarget(store, job, reads) if store.is_session else Target(store, job, reads)
