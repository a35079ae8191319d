"""A folder, on a local disk or a file server."""

import errno
import functools
import itertools
import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress

from shardwise.errors import ShardwiseError, StoreError
from shardwise.kernel._files import Latency, flush, replace_file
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
from shardwise.stores.local.files import (
    File,
    file_version,
    gathered,
    joined,
    part_length,
    reason_of,
    reserve,
    reserve_bytes,
    write_part,
    write_parts,
)
from shardwise.stores.local.folders import empty_folder, files_below
from shardwise.stores.local.locks import locked
from shardwise.stores.local.mounts import mount_of
from shardwise.stores.strays import LOCK_SUFFIX, TEMPORARY_SUFFIX

_ABSENT = (FileNotFoundError, NotADirectoryError)
_NO_LINKS = (errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EXDEV, errno.EMLINK)


class LocalStore(Store):
    has_files = True
    root: str

    def __init__(
        self, root: str, access: Access, above: "LocalStore | None" = None, *, is_real: bool = False
    ) -> None:
        """A store that is known to lie `above` this one spares it most calls to the server.

        So does the knowledge that `root` `is_real`, with no links in it.
        """
        self.root = root if is_real else _real_path(root, above.root if above else "")
        self.access = access
        self._mount = mount_of(self.root)
        # A writer's folder is made with its first value. Once it has been seen, it must stay.
        self.was_there = False
        if above and above._mount is self._mount and self.root == root:
            self.latency: Latency = above.latency
        else:
            self.latency = Latency(self._mount.is_network)
            self.latency.probe(self.root)

    def __reduce__(self) -> tuple[type["LocalStore"], tuple[str, Access], dict[str, bool]]:
        return LocalStore, (self.root, self.access), {"was_there": self.was_there}

    def __str__(self) -> str:
        return self.root

    @property
    def concurrency(self) -> int:  # type: ignore[override]
        return 64 if self.latency.is_slow else 16 if self._mount.is_network else 1

    @property
    def on_server(self) -> bool:
        """Whether other machines may write here. The mount table lacks what was mounted since."""
        return self._mount.is_network or self.latency.is_slow

    def child(self, path: str) -> "LocalStore":
        return LocalStore(f"{self.root}/{clean_path(path)}".removesuffix("/"), self.access, self)

    def parent(self) -> "LocalStore | None":
        folder = os.path.dirname(self.root)
        return None if self.root == "/" else LocalStore(folder, self.access, is_real=True)

    def open(self, key: str) -> File | None:
        path, on_server = f"{self.root}/{key}", self.on_server
        try:
            file = _open_if_there(path, on_server)
            if file is None and on_server:  # The client may only remember that it was absent.
                _refresh_folder(os.path.dirname(path))
                file = _open_if_there(path, on_server)
        except OSError as error:
            raise self._failure("read", key, error) from error
        if file:
            self.was_there = True
        elif os.path.islink(path):
            raise StoreError(f"Cannot read {path}: it is a link to a file that is missing.")
        return file

    def check_reachable(self, key: str = "") -> None:
        was_there = self.was_there  # Before looking: another thread may make the folder meanwhile.
        folder = os.path.dirname(f"{self.root}/{key}")
        while not self._is_folder(folder, key):
            if folder == self.root:
                if was_there or not self.access.write:
                    raise StoreError(
                        errno.ENOENT,
                        f"{self.root} is gone: it was moved or deleted after it was opened, or "
                        "this machine does not mount it. Open it again where it is now.",
                    )
                return
            folder = os.path.dirname(folder)

    def _is_folder(self, folder: str, key: str) -> bool:
        """False if nothing is there. Anything else is in the way of `key`."""
        if os.path.isdir(folder):
            return True
        with self._reporting("reach", key), suppress(*_ABSENT):
            mode = os.lstat(folder).st_mode
            if os.path.isdir(folder):  # A writer has just made it.
                return True
            what = "a link that leads to no folder" if stat.S_ISLNK(mode) else "a file"
            raise StoreError(errno.ENOTDIR, f"Cannot reach {self.root}/{key}: {folder} is {what}.")
        return False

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
        with self._reporting("list", ""):
            yield from itertools.starmap(_entry, files_below(self.root, self.concurrency))

    def names(self) -> list[str]:
        with self._reporting("list", ""), suppress(FileNotFoundError):
            return os.listdir(self.root)
        return []

    def transaction(self, key: str, *, blind: bool = False) -> AbstractContextManager[Commit]:
        if blind and self.access.locking and self.on_server:
            return nullcontext(functools.partial(self._commit_blindly, key))
        has_folder = os.path.isdir(os.path.dirname(f"{self.root}/{key}"))
        if "/" in key and not has_folder:
            return nullcontext(functools.partial(self._commit_first, key))
        return self._locked_transaction(key, has_folder)

    @contextmanager
    def lock(self, name: str, *, wait: bool) -> Iterator[int]:
        """Hold the lock file `name`, and yield its descriptor. Unless we `wait`, EAGAIN if held."""
        with ExitStack() as stack:
            with self._reporting("write", name):
                self._make_folder(self.root)
                self._mount.warn_if_locks_are_local()
                fd = stack.enter_context(locked(f"{self.root}/{name}", wait=wait))
            yield fd

    def _commit_blindly(self, key: str, parts: Iterable[Part] | None, expected: Version) -> None:
        """Dozens of threads that each give up the GIL for every call spend their time on that.

        So the kernel makes all the calls for a small value. If anything is in its way, the usual
        commit waits for that, or reports it.
        """
        if parts is not None:
            whole, parts = gathered(parts)
            if whole is not None and self._replace_at_once(key, whole):
                return
        self._commit_first(key, parts, expected)

    def _replace_at_once(self, key: str, data: bytes) -> bool:
        path = f"{self.root}/{key}"
        replace = functools.partial(replace_file, path + LOCK_SUFFIX, path, data, self.access.fsync)
        self._mount.warn_if_locks_are_local()
        with self._reporting("write", key):
            if (failure := replace()) == errno.ENOENT:
                self.check_reachable()
                self._make_folder(os.path.dirname(path))
                failure = replace()
            if not failure:
                self.was_there = True
                self._sync_folder(os.path.dirname(path))
        return not failure

    def _commit_first(self, key: str, parts: Iterable[Part] | None, expected: Version) -> None:
        """A lock needs a folder, which is made only once there is something to store in it."""
        if parts is None and expected in (None, ANY_VERSION) and self.open(key) is None:
            self.check_reachable(key)
            return
        if "/" in key:
            self.check_reachable()
        with self._locked_transaction(key) as commit:
            if expected is not ANY_VERSION:
                self.read(key, 0, 0, expected)  # Unlike `stat`, this asks a file server.
            commit(parts, expected)

    @contextmanager
    def _locked_transaction(self, key: str, has_folder: bool = False) -> Iterator[Commit]:
        """What the caller raises, say on reading a source, is not reported as this store's."""
        path = f"{self.root}/{key}"
        with ExitStack() as stack:
            with self._reporting("write", key):
                if not has_folder:
                    self._make_folder(os.path.dirname(path))
                fd, scratch = stack.enter_context(self._scratch_file(path))
            unless_renamed = stack.enter_context(ExitStack())
            unless_renamed.callback(_discard, fd, scratch)

            def commit(parts: Iterable[Part] | None, expected: Version) -> None:
                self._commit(fd, scratch, key, parts, expected)
                if parts is not None:
                    unless_renamed.pop_all()

            yield commit

    @contextmanager
    def _scratch_file(self, path: str) -> Iterator[tuple[int, str]]:
        if self.access.locking:
            self._mount.warn_if_locks_are_local()
            with locked(path + LOCK_SUFFIX, emptied=True) as fd:
                yield fd, path + LOCK_SUFFIX
        else:
            scratch = f"{path}.{os.urandom(6).hex()}{TEMPORARY_SUFFIX}"
            with open(scratch, "xb", buffering=0) as file:
                yield file.fileno(), scratch

    def _commit(
        self, fd: int, scratch: str, key: str, parts: Iterable[Part] | None, expected: Version
    ) -> None:
        path = f"{self.root}/{key}"
        for part in joined(parts or ()) if self.on_server else parts or ():
            try:
                if self._mount.gains_by_reserving:
                    reserve(fd, part)
                write_part(fd, part)
            except OSError as error:
                raise self._failure("write", key, error) from error
        with self._reporting("write", key):
            if parts is not None and self.access.fsync:
                os.fsync(fd)
            elif self.on_server:
                flush(fd)  # A file server tells of a full disk no sooner than this.
            # This notices most writers that take no lock.
            if expected is not ANY_VERSION and expected != _version_at(path):
                raise Conflict
            if parts is not None:
                os.replace(scratch, path)
                self.was_there = True
            elif os.path.lexists(path):
                with suppress(FileNotFoundError):
                    os.unlink(path)
            else:
                return
            self._sync_folder(os.path.dirname(path))

    def append(self, name: str, parts: Iterable[Part]) -> None:
        """Add to a temporary file, which is made if need be."""
        path = f"{self.root}/{name}"
        with self._reporting("write", name):
            self._make_folder(os.path.dirname(path))
            fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            try:
                end = os.lseek(fd, 0, os.SEEK_END)  # `copy_file_range` refuses O_APPEND.
                if self._mount.gains_by_reserving and isinstance(parts, Sequence):
                    reserve_bytes(fd, end, sum(map(part_length, parts)))
                write_parts(fd, parts)
            finally:
                os.close(fd)

    def link(self, name: str, key: str) -> bool:
        """Make a temporary file the value of `key` as well. False if there are no hard links."""
        source, path = f"{self.root}/{name}", f"{self.root}/{key}"
        with self._reporting("write", key):
            try:
                os.link(source, second := source + TEMPORARY_SUFFIX)
            except OSError as error:
                if error.errno in _NO_LINKS:
                    return False
                raise
            if self.access.fsync:
                with open(source, "r+b", buffering=0) as file:
                    os.fsync(file.fileno())
            os.replace(second, path)
            self._sync_folder(os.path.dirname(path))
        return True

    def remove(self, *names: str) -> None:
        """Delete temporary files, which takes no lock."""
        for name in names:
            with self._reporting("delete", name), suppress(*_ABSENT):
                os.unlink(f"{self.root}/{name}")

    def clear(self, keep: tuple[str, ...] = ()) -> None:
        self.check_writable()
        with self._reporting("delete", ""):
            empty_folder(self.root, keep, self.concurrency)

    def unlink(self, key: str) -> None:
        """Delete a file or a link, if it is there. This takes no lock, and is not synced."""
        try:
            os.unlink(f"{self.root}/{key}")
        except FileNotFoundError:
            pass
        except OSError as error:
            raise self._failure("delete", key, error) from error

    def rename(self, key: str, new_key: str) -> None:
        """Move a file or a folder. This takes no lock, and is not synced."""
        with self._reporting("move", key):
            self._make_folder(os.path.dirname(new := f"{self.root}/{new_key}"))
            os.rename(f"{self.root}/{key}", new)

    def sync(self) -> None:
        """Make the names at the top outlast a crash of the machine."""
        with self._reporting("sync", ""):
            self._sync_folder(self.root)

    def _make_folder(self, folder: str) -> None:
        with suppress(FileExistsError):
            try:
                os.mkdir(folder)
            except FileNotFoundError:
                self._make_folder(os.path.dirname(folder))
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
        path = f"{self.root}/{key}" if key else error.filename or self.root
        return StoreError(error.errno, f"Cannot {verb} {path}: {reason_of(error)}")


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


def _open_if_there(path: str, reopen: bool) -> File | None:
    try:
        return File(path, reopen=reopen)
    except _ABSENT:
        return None


def _real_path(path: str, known: str) -> str:
    """Like `os.path.realpath`, without asking again about `known`, a real path above `path`."""
    if known and known != "/":
        below = itertools.accumulate(
            path[len(known) :].split("/")[1:], "{}/{}".format, initial=known
        )
        if not any(map(os.path.islink, itertools.islice(below, 1, None))):
            return path
    return os.path.realpath(path or "/")


def _version_at(path: str) -> Version:
    try:
        return file_version(os.stat(path))
    except FileNotFoundError:
        return None
