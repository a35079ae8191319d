"""Replace or delete one file in a single step, under its lock."""

import functools
import os
from collections.abc import Iterable, Iterator
from contextlib import (
    AbstractContextManager,
    ExitStack,
    closing,
    contextmanager,
    nullcontext,
    suppress,
)
from typing import TYPE_CHECKING

from shardwise.kernel._files import Descriptor, flush
from shardwise.stores.base import ANY_VERSION, Commit, Conflict, Part, Version
from shardwise.stores.local.files import file_version, joined, reserve, write_part
from shardwise.stores.local.locks import locked
from shardwise.stores.strays import LOCK_SUFFIX, TEMPORARY_SUFFIX

if TYPE_CHECKING:
    from shardwise.stores.local.store import LocalStore


def transaction(store: "LocalStore", key: str, alone: bool) -> AbstractContextManager[Commit]:
    """A lock needs a folder. One below the root is made only once there is something to store."""
    is_known = alone or (store.was_there and "/" not in key)
    has_folder = is_known or os.path.isdir(os.path.dirname(f"{store.root}/{key}"))
    if "/" in key and not has_folder:
        return nullcontext(functools.partial(_commit_first, store, key))
    return _locked(store, key, has_folder, alone)


def _commit_first(
    store: "LocalStore", key: str, parts: Iterable[Part] | None, expected: Version
) -> None:
    if parts is None and expected in (None, ANY_VERSION) and store.open(key) is None:
        store.check_reachable(key)
        return
    with _locked(store, key, has_folder=False) as commit:
        if expected is not ANY_VERSION:
            store.read(key, 0, 0, expected)  # Unlike `stat`, this asks a file server.
        commit(parts, expected)


@contextmanager
def _locked(
    store: "LocalStore", key: str, has_folder: bool, alone: bool = False
) -> Iterator[Commit]:
    """What the caller raises, say on reading a source, is not reported as this store's."""
    path = f"{store.root}/{key}"
    with ExitStack() as stack:
        with store.reporting("write", key):
            try:
                if not has_folder:
                    store.make_folder(os.path.dirname(path))
                fd, scratch = stack.enter_context(_scratch_file(store, path, alone))
            except (FileNotFoundError, NotADirectoryError):
                store.check_reachable()  # This names the cause.
                raise
        unless_renamed = stack.enter_context(ExitStack())
        unless_renamed.callback(_discard, fd, scratch)

        def commit(parts: Iterable[Part] | None, expected: Version) -> None:
            _commit(store, fd, scratch, key, parts, expected)
            if parts is not None:
                unless_renamed.pop_all()

        yield commit


@contextmanager
def _scratch_file(store: "LocalStore", path: str, alone: bool) -> Iterator[tuple[int, str]]:
    if store.access.locking and not alone:
        store.mount.warn_if_locks_are_local()
        with locked(path + LOCK_SUFFIX, emptied=True) as fd:
            yield fd, path + LOCK_SUFFIX
    else:
        scratch = path + (LOCK_SUFFIX if alone else f".{os.urandom(6).hex()}{TEMPORARY_SUFFIX}")
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        try:
            file = Descriptor(scratch, flags)
        except FileExistsError:  # A killed writer left it, who may have been another user.
            os.unlink(scratch)
            file = Descriptor(scratch, flags)
        with closing(file):
            yield file.fd, scratch


def _commit(
    store: "LocalStore",
    fd: int,
    scratch: str,
    key: str,
    parts: Iterable[Part] | None,
    expected: Version,
) -> None:
    path = f"{store.root}/{key}"
    for part in joined(parts or ()) if store.on_server else parts or ():
        try:
            if store.mount.gains_by_reserving:
                reserve(fd, part)
            write_part(fd, part)
        except OSError as error:
            raise store.failure("write", key, error) from error
    with store.reporting("write", key):
        if parts is not None and store.access.fsync:
            os.fsync(fd)
        elif store.on_server:
            flush(fd)  # A file server tells of a full disk no sooner than this.
        # This notices most writers that take no lock.
        if expected is not ANY_VERSION and expected != _version_at(path):
            raise Conflict
        if parts is not None:
            os.replace(scratch, path)
            store.was_there = True
        elif os.path.lexists(path):
            with suppress(FileNotFoundError):
                os.unlink(path)
        else:
            return
        store.sync_folder(os.path.dirname(path))


def _discard(fd: int, scratch: str) -> None:
    """Once the file is renamed, the same path may be the next writer's lock."""
    with suppress(OSError):  # What is left behind harms nothing.
        if os.path.samestat(os.stat(scratch), os.fstat(fd)):
            os.unlink(scratch)


def _version_at(path: str) -> Version:
    try:
        return file_version(os.stat(path))
    except FileNotFoundError:
        return None
