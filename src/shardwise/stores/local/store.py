"""A folder, on a local disk or a file server."""

import errno
import functools
import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress

from shardwise.errors import ShardwiseError, StoreError
from shardwise.stores.base import (
    ANY_VERSION,
    Access,
    Commit,
    Conflict,
    Entry,
    Fetched,
    Part,
    Store,
    Version,
    clean_path,
)
from shardwise.stores.local.files import File, file_version, reserve, write_part
from shardwise.stores.local.locks import locked
from shardwise.stores.local.mounts import mount_of
from shardwise.stores.strays import LOCK_SUFFIX, TEMPORARY_SUFFIX

_ABSENT = (FileNotFoundError, NotADirectoryError)


class LocalStore(Store):
    has_files = True

    def __init__(self, root: str, access: Access) -> None:
        self.root, self.access = os.path.realpath(root), access
        self._mount = mount_of(self.root)
        self.concurrency = 16 if self._mount.is_network else 1

    def __reduce__(self) -> tuple[type["LocalStore"], tuple[str, Access]]:
        return LocalStore, (self.root, self.access)

    def __str__(self) -> str:
        return self.root

    def child(self, path: str) -> "LocalStore":
        return LocalStore(f"{self.root}/{clean_path(path)}", self.access)

    def parent(self) -> "LocalStore | None":
        return None if self.root == "/" else LocalStore(os.path.dirname(self.root), self.access)

    def open(self, key: str) -> File | None:
        path, is_network = f"{self.root}/{key}", self._mount.is_network
        try:
            with suppress(*_ABSENT):
                return File(path, reopen=is_network)
            if is_network:  # The client may only remember that the file was absent.
                _refresh_folder(os.path.dirname(path))
                with suppress(*_ABSENT):
                    return File(path, reopen=True)
        except OSError as error:
            raise self._failure("read", key, error) from error
        if os.path.islink(path):
            raise StoreError(f"Cannot read {path}: it is a link to a file that is missing.")
        return None

    def read(
        self, key: str, start: int = 0, stop: int | None = None, version: Version = ANY_VERSION
    ) -> Fetched | None:
        while True:
            file = self.open(key)
            if version is not ANY_VERSION and version != (file and file.version):
                raise Conflict
            if file is None:
                return None
            try:
                return Fetched(file.read(start, stop), file.size, file.version)
            except OSError as error:
                # On NFS a file that another machine replaces goes stale, even while it is open.
                if error.errno != errno.ESTALE or file.is_current():
                    raise self._failure("read", key, error) from error

    def stat(self, key: str) -> Entry | None:
        with self._reporting("read", key), suppress(*_ABSENT):
            status = os.stat(f"{self.root}/{key}")
            return None if stat.S_ISDIR(status.st_mode) else _entry(key, status)
        return None

    def entries(self) -> Iterator[Entry]:
        folders: list[tuple[str, tuple[str, ...]]] = [("", (self.root,))]
        while folders:
            prefix, trail = folders.pop()
            with (
                self._reporting("list", prefix),
                suppress(*_ABSENT),
                os.scandir(trail[-1]) as items,
            ):
                for item in items:
                    if not item.is_dir():
                        with suppress(FileNotFoundError):  # Renamed by a writer meanwhile.
                            status = item.stat(follow_symlinks=item.is_file())
                            yield _entry(prefix + item.name, status)
                    elif (real := _followed(item)) not in trail:
                        folders.append((f"{prefix}{item.name}/", (*trail, real)))

    def names(self) -> list[str]:
        with self._reporting("list", ""), suppress(FileNotFoundError):
            return os.listdir(self.root)
        return []

    def transaction(self, key: str) -> AbstractContextManager[Commit]:
        if "/" in key and not os.path.isdir(os.path.dirname(f"{self.root}/{key}")):
            return nullcontext(functools.partial(self._commit_first, key))
        return self._locked_transaction(key)

    @contextmanager
    def lock(self, name: str, *, wait: bool) -> Iterator[int]:
        """Hold the lock file `name`, and yield its descriptor. Unless we `wait`, EAGAIN if held."""
        with ExitStack() as stack:
            with self._reporting("write", name):
                self._make_folder(self.root)
                self._mount.warn_if_locks_are_local()
                fd = stack.enter_context(locked(f"{self.root}/{name}", wait=wait))
            yield fd

    def _commit_first(self, key: str, parts: Iterable[Part] | None, expected: Version) -> None:
        """A lock needs a folder, which is made only once there is something to store in it."""
        if parts is None and expected in (None, ANY_VERSION) and self.open(key) is None:
            return
        with self._locked_transaction(key) as commit:
            if expected is not ANY_VERSION:
                self.read(key, 0, 0, expected)  # Unlike `stat`, this asks a file server.
            commit(parts, expected)

    @contextmanager
    def _locked_transaction(self, key: str) -> Iterator[Commit]:
        """What the caller raises, say on reading a source, is not reported as this store's."""
        path = f"{self.root}/{key}"
        with ExitStack() as stack:
            with self._reporting("write", key):
                self._make_folder(os.path.dirname(path))
                fd, scratch = stack.enter_context(self._scratch_file(path))
            stack.callback(_discard, fd, scratch)
            yield functools.partial(self._commit, fd, scratch, key)

    @contextmanager
    def _scratch_file(self, path: str) -> Iterator[tuple[int, str]]:
        if self.access.locking:
            self._mount.warn_if_locks_are_local()
            with locked(path + LOCK_SUFFIX) as fd:
                # A writer that died may have left bytes. Truncating an empty file would make
                # ext4 flush it on close.
                if os.fstat(fd).st_size:
                    os.ftruncate(fd, 0)
                yield fd, path + LOCK_SUFFIX
        else:
            scratch = f"{path}.{os.urandom(6).hex()}{TEMPORARY_SUFFIX}"
            with open(scratch, "xb", buffering=0) as file:
                yield file.fileno(), scratch

    def _commit(
        self, fd: int, scratch: str, key: str, parts: Iterable[Part] | None, expected: Version
    ) -> None:
        path = f"{self.root}/{key}"
        for part in parts or ():
            try:
                if self._mount.gains_by_reserving:
                    reserve(fd, part)
                write_part(fd, part)
            except OSError as error:
                raise self._failure("write", key, error) from error
        with self._reporting("write", key):
            if parts is not None and self.access.fsync:
                os.fsync(fd)
            elif self._mount.is_network:
                os.close(os.dup(fd))  # A file server tells of a full disk no sooner than this.
            # This notices most writers that take no lock.
            if expected is not ANY_VERSION and expected != _version_at(path):
                raise Conflict
            if parts is not None:
                os.replace(scratch, path)
            elif os.path.lexists(path):
                with suppress(FileNotFoundError):
                    os.unlink(path)
            else:
                return
            self._sync_folder(os.path.dirname(path))

    def clear(self, keep: tuple[str, ...] = ()) -> None:
        self.check_writable()
        for name in self.names():
            path = f"{self.root}/{name}"
            with self._reporting("delete", name):
                if os.path.isdir(path) and not os.path.islink(path):
                    shutil.rmtree(path)
                elif name not in keep:
                    os.unlink(path)

    def _make_folder(self, folder: str) -> None:
        if not os.path.isdir(folder):
            self._make_folder(os.path.dirname(folder))
            with suppress(FileExistsError):
                os.mkdir(folder)
            self._sync_folder(os.path.dirname(folder))

    def _sync_folder(self, folder: str) -> None:
        if not self.access.fsync:
            return
        fd = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(fd)
        except OSError as error:
            if error.errno != errno.EINVAL:  # Some network file systems cannot sync a folder.
                raise
        finally:
            os.close(fd)

    @contextmanager
    def _reporting(self, verb: str, key: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if isinstance(error, ShardwiseError) or error.errno is None:
                raise
            raise self._failure(verb, key, error) from error

    def _failure(self, verb: str, key: str, error: OSError) -> StoreError:
        return StoreError(error.errno, f"Cannot {verb} {self.root}/{key}: {error.strerror}")


def _entry(key: str, status: os.stat_result) -> Entry:
    return Entry(key, status.st_size, f"{status.st_mtime_ns}-{status.st_ino}")


def _discard(fd: int, scratch: str) -> None:
    """Once the file is renamed, the same path may be the next writer's lock."""
    with suppress(OSError):  # What is left behind harms nothing.
        if os.path.samestat(os.stat(scratch), os.fstat(fd)):
            os.unlink(scratch)


def _refresh_folder(folder: str) -> None:
    """Opening a folder makes an NFS client ask the server whether it has changed."""
    try:
        os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
    except FileNotFoundError:
        _refresh_folder(os.path.dirname(folder))
    except (NotADirectoryError, PermissionError):
        pass


def _followed(item: os.DirEntry[str]) -> str:
    return os.path.realpath(item.path) if item.is_symlink() else item.path


def _version_at(path: str) -> Version:
    try:
        return file_version(os.stat(path))
    except FileNotFoundError:
        return None
