"""A job's claim on a place, and the record there of its settings and its finished shards.

In a folder the claim is a lock. Elsewhere it is the journal itself, which names its holder and is
only ever replaced on the condition that it still does.
"""

import errno
import hashlib
import json
import math
import os
import threading
import time
import warnings
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from typing import Any, Literal, Self

import xxhash

from shardwise.errors import ArgumentError, ExistsError, StoreError
from shardwise.format.documents import Document, to_json
from shardwise.jobs import holder as holders
from shardwise.jobs.holder import LIVE_RUNS, Holder, in_use, parse_record
from shardwise.jobs.json_pieces import PIECE_BYTES, json_pieces
from shardwise.jobs.shard_log import ShardLog, ShardRanges
from shardwise.jobs.source import Source
from shardwise.kernel._files import flush
from shardwise.nodes.documents import JOURNAL_KEY, RESHARD_NOTE, is_resharding, resharding_advice
from shardwise.stores.base import ANY_VERSION, Store, Version
from shardwise.stores.local.locks import is_locked
from shardwise.stores.local.store import LocalStore
from shardwise.stores.strays import LOCK_SUFFIX, TEMPORARY_SUFFIX

_VERSION = 2

# Everything that decides what a job writes, as JSON values, under names that a user would know.
Settings = Mapping[str, Any]
# What to do about a living job at the same place. Only a lock can be waited for.
Rivals = Literal["refuse", "wait", "share"]


class Journal:
    """Use it in a `with` block, and call `resume` or `start` before the first write.

    The record is deleted when the block ends well, and is otherwise left for `resume`.
    """

    def __init__(
        self, store: Store, *, file: str = "", rivals: Rivals = "refuse", is_atomic: bool = False
    ) -> None:
        """The job is about all of `store`, or about one `file` in it.

        One that `is_atomic` leaves nothing unfinished when it fails, and so no record either.
        """
        self._is_atomic = is_atomic
        self.store, self._file, self._rivals = store, file, rivals
        self.key, self._lock_name = self.own_keys = _keys(file)
        self.earlier: Document | None = None  # What an unfinished job left.
        self.notes: Document = {}  # What a resumed job needs to know, such as a plan.
        self._holder, self._finished = Holder.new(), ShardRanges()
        self.log = ShardLog(self._finished, self._finished, self.check)
        self._settings: dict[str, str] | None = None
        self._owns = store.access.locking and rivals != "share"
        self._is_lease = self._owns and not isinstance(store, LocalStore)
        self._version: Version = None  # Of the earlier record.
        self._checksum: int | None = None  # Of our own, which may be too large to hold again.
        self._is_stored = self._has_ended = False
        self._lost: ExistsError | None = None
        self._saver: threading.Thread | None = None
        self._saving, self._ending, self._stack = threading.Lock(), threading.Event(), ExitStack()

    def __enter__(self) -> Self:
        self.store.check_takes_jobs()
        with ExitStack() as stack:
            if self._owns and isinstance(self.store, LocalStore):
                self._lock(self.store, stack)
            self.earlier, self._version = _read(self.store, self.key)
            if is_resharding(self.earlier) and RESHARD_NOTE not in self.notes:
                raise ExistsError(resharding_advice(self.store))
            if (holder := Holder.of(self.earlier or {})) and self._is_lease:
                _refuse_living(self.store, self._file, holder)
            if holder and (self._owns or not holder.seems_alive()):
                self.store.put(_permit_key(holder), None)  # Its tasks may have outlived it.
            LIVE_RUNS.add(self._holder.run)
            stack.callback(LIVE_RUNS.discard, self._holder.run)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        with self._stack:
            self._stop_saver()
            if failure is None:
                self.delete()
            elif self._is_stored and self._is_atomic:
                with suppress(OSError):  # It must not hide the failure.
                    self.delete()
            elif self._is_stored:
                self._has_ended = True
                with suppress(OSError):
                    self.save()

    def held(self) -> ExitStack:
        """Only keep other jobs away until the stack closes, and leave the earlier record alone."""
        return self.__enter__()._stack

    @property
    def permit(self) -> str:
        """The key that exists for as long as this run's tasks on a cluster may write."""
        return _permit_key(self._holder)

    def resume(self, settings: Settings, sources: Iterable[Source]) -> bool:
        """Take over the earlier record, and refuse one of other work. False if there is none."""
        if not self.earlier or not isinstance(before := self.earlier.get("settings"), dict):
            return False
        if self.earlier.get("version") != _VERSION:
            raise ArgumentError(
                f"Cannot resume {self.store}: another version of shardwise started it. "
                "Finish it with that version, or start again with overwrite."
            )
        now = _digests(settings, sources := list(sources))
        if changed := sorted(n for n in before.keys() | now.keys() if before.get(n) != now.get(n)):
            raise ArgumentError(
                f"Cannot resume {self.store}: it was started with different {', '.join(changed)}. "
                "Use the same settings and source, or start again with overwrite."
            )
        if blind := next((source for source in sources if source.fingerprint is None), None):
            warnings.warn(
                f"Nothing tells whether {blind.store} has changed since {self.store} was begun. "
                "If it has, start again with overwrite.",
                stacklevel=2,
            )
        self.log.merge(self.earlier["shards"])
        self.notes = self.earlier["notes"]
        self._begin(now)
        return True

    def start(self, settings: Settings | None = None, sources: Iterable[Source] = ()) -> None:
        """Replace the earlier record. Without `settings`, the job cannot be resumed."""
        self._begin(None if settings is None else _digests(settings, list(sources)))

    def save(self) -> None:
        """Store the record now. Raises if another job has taken the place."""
        with self._saving:
            holder = self._holder._replace(time=time.time())
            record: Document = {"version": _VERSION, "notes": self.notes}
            if not self._has_ended:
                record["holder"] = holder._asdict()
            if self._settings is not None:
                record |= {"settings": self._settings, "shards": self.log.snapshot()}
            checksum = xxhash.xxh3_128()
            data: Iterable[bytes] = json_pieces(record, checksum.update)
            if not isinstance(self.store, LocalStore):  # A request may be sent again.
                data = [b"".join(data)]

            if self._is_lease:
                self.store.update(self.key, lambda commit: commit(data, self._own_version()))
            elif self._owns and isinstance(self.store, LocalStore):
                if self._is_stored:  # Whoever has just taken the lock need not ask.
                    self._own_version()
                with self.store.transaction(self.key, alone=True) as commit:
                    commit(data, ANY_VERSION)
            else:
                self.store.put(self.key, data)
            self._holder, self._is_stored = holder, True
            self._checksum = checksum.intdigest()

    def check(self) -> None:
        """Raise if the claim is known to be lost. This asks the store only after a long pause."""
        if self._lost:
            raise self._lost
        if self._is_lease and time.time() - self._holder.time > holders.DEAD_SECONDS / 2:
            self.save()

    def settle(self) -> None:
        """Call this before publishing. Raises if another job has taken the place."""
        if not self._is_lease:
            self._stop_saver()
        if self._settings is not None:
            self.save()
        elif self._owns:
            self._own_version()

    def delete(self) -> None:
        """Remove the record, and also what an earlier job left of its own."""
        self._stop_saver()
        if self._is_lease and self._is_stored:
            self._own_version()
        if self._owns and isinstance(self.store, LocalStore):  # No one else writes it.
            if not self._is_stored:  # A save takes over what a killed one left.
                self.store.remove(self.key + LOCK_SUFFIX)
            self.store.remove(self.key)
            self.store.sync()
        else:
            self.store.put(self.key, None)
        self._is_stored = False

    def _begin(self, settings: dict[str, str] | None) -> None:
        self._settings = settings
        start = time.monotonic()
        self.save()
        self.log.changed.clear()
        if not self._saver and (self._is_lease or settings is not None):
            taken = time.monotonic() - start
            self._saver = threading.Thread(target=self._keep_saving, args=[taken], daemon=True)
            self._saver.start()

    def _own_version(self) -> Version:
        if isinstance(self.store, LocalStore) and (file := self.store.open(self.key)):
            checksum = xxhash.xxh3_128()
            for start in range(0, file.size, PIECE_BYTES):
                checksum.update(file.read(start, start + PIECE_BYTES))
            if checksum.intdigest() == self._checksum:
                return file.version
        found = self.store.read(self.key)
        version = found.version if found else None
        holder = Holder.of(parse_record(bytes(found.data))) if found else None
        is_ours = holder is not None and holder.run == self._holder.run
        if is_ours or (not self._is_stored and version == self._version):
            return version
        if not self._is_stored:
            raise in_use(_place(self.store, self._file), holder, by_lock=False)
        who = f"process {holder.process} on {holder.host!r}" if holder else "someone else"
        self._lost = ExistsError(
            f"{_place(self.store, self._file)} was taken over or deleted by {who} while this job "
            "ran, so it stops."
        )
        raise self._lost

    def _keep_saving(self, taken: float) -> None:
        """Save soon after each change, spending at most a twentieth of the time on it.

        The pause comes after the change, so that the job's end need not wait for a save.
        """
        renewal = holders.RENEW_SECONDS if self._is_lease else None
        while not self._lost and not self._ending.is_set():
            (self._ending if self._settings is None else self.log.changed).wait(renewal)
            if self._ending.wait(min(20 * taken, renewal or math.inf)):
                return
            self.log.changed.clear()
            start = time.monotonic()
            with suppress(OSError):  # A record that lags only costs a resumed job some work.
                self.save()
            taken = time.monotonic() - start

    def _stop_saver(self) -> None:
        self._ending.set()
        self.log.changed.set()
        if self._saver:
            self._saver.join()

    def _lock(self, folder: LocalStore, stack: ExitStack) -> None:
        try:
            fd = stack.enter_context(folder.lock(self._lock_name, wait=self._rivals == "wait"))
        except StoreError as error:
            if error.errno != errno.EAGAIN:
                raise
            raise _locked_by(folder, self._file) from None
        stack.callback(self._remove_lock, fd)
        with suppress(OSError):  # A full disk shows at the next write, with a better message.
            os.write(fd, text := json.dumps({"holder": self._holder._asdict()}).encode())
            os.ftruncate(fd, len(text))
            flush(fd)

    def _remove_lock(self, fd: int) -> None:
        """The folder may have been renamed, and the path may then be another job's lock."""
        with suppress(OSError):
            if os.path.samestat(os.stat(path := f"{self.store}/{self._lock_name}"), os.fstat(fd)):
                os.unlink(path)


def check_idle(store: Store, file: str = "") -> None:
    """Refuse a place where a job is at work. This writes nothing."""
    if not store.access.locking:
        return
    key, lock = _keys(file)
    if not isinstance(store, LocalStore):
        _refuse_living(store, file, Holder.of(_read(store, key)[0] or {}))
    elif is_locked(f"{store}/{lock}"):
        raise _locked_by(store, file)


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(to_json(value), sort_keys=True).encode()).hexdigest()[:16]


def _digests(settings: Settings, sources: list[Source]) -> dict[str, str]:
    named = {
        "source": [str(source.store) for source in sources],
        "source data": [source.fingerprint for source in sources],
    }
    return {name: digest(value) for name, value in {**named, **settings}.items()}


def _read(store: Store, key: str) -> tuple[Document | None, Version]:
    found = store.read(key)
    return (parse_record(bytes(found.data)), found.version) if found else (None, None)


def _refuse_living(store: Store, file: str, holder: Holder | None) -> None:
    if holder and holder.seems_alive():
        raise in_use(_place(store, file), holder, by_lock=False)


def _locked_by(folder: Store, file: str) -> ExistsError:
    _, lock = _keys(file)
    if not (record := _read(folder, lock)[0]):
        time.sleep(0.1)  # Its holder signs a lock just after taking it.
        record = _read(folder, lock)[0]
    return in_use(_place(folder, file), Holder.of(record or {}), by_lock=True)


def _place(store: Store, file: str) -> Store:
    return store.child(file) if file else store


def _keys(file: str) -> tuple[str, str]:
    """Of the record, and of the lock."""
    if file:
        return f"{file}.job{TEMPORARY_SUFFIX}", f"{file}.job{LOCK_SUFFIX}"
    return JOURNAL_KEY, f".shardwise-job{LOCK_SUFFIX}"


def _permit_key(holder: Holder) -> str:
    return f".shardwise-run-{holder.run}{TEMPORARY_SUFFIX}"
