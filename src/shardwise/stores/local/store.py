"""A folder, on a local disk or a file server."""

import errno
import itertools
import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress

from shardwise.errors import ShardwiseError, StoreError
from shardwise.kernel._files import Descriptor, Latency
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
from shardwise.stores.local.commit import transaction
from shardwise.stores.local.files import (
    File,
    part_length,
    reason_of,
    reserve_bytes,
    write_parts,
)
from shardwise.stores.local.folders import empty_folder, files_below
from shardwise.stores.local.locks import locked
from shardwise.stores.local.mounts import mount_of
from shardwise.stores.strays import TEMPORARY_SUFFIX

_ABSENT = (FileNotFoundError, NotADirectoryError)
_NO_LINKS = (errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EXDEV, errno.EMLINK)


class LocalStore(Store):
    has_files = True
    root: str

    def __init__(
        self, root: str, access: Access, near: "LocalStore | None" = None, *, is_real: bool = False
    ) -> None:
        """A store that lies `near` this one spares it most calls to the server.

        That must lie above it, unless `root` `is_real`, with no links in it.
        """
        self.root = root if is_real else _real_path(root, near.root if near else "")
        self.access = access
        self.mount = mount_of(self.root)
        # A writer's folder is made with its first value. Once it has been seen, it must stay.
        self.was_there = False
        if near and near.mount is self.mount and self.root == root:
            self.latency: Latency = near.latency
        else:
            self.latency = Latency(self.mount.is_network)
            self.latency.probe(self.root)

    def __reduce__(self) -> tuple[type["LocalStore"], tuple[str, Access], dict[str, bool]]:
        return LocalStore, (self.root, self.access), {"was_there": self.was_there}

    def __str__(self) -> str:
        return self.root

    @property
    def concurrency(self) -> int:  # type: ignore[override]
        return 64 if self.latency.is_slow else 16 if self.mount.is_network else 1

    @property
    def on_server(self) -> bool:
        """Whether other machines may write here. The mount table lacks what was mounted since."""
        return self.mount.is_network or self.latency.is_slow

    def child(self, path: str) -> "LocalStore":
        return LocalStore(f"{self.root}/{clean_path(path)}".removesuffix("/"), self.access, self)

    def parent(self) -> "LocalStore | None":
        folder = os.path.dirname(self.root)
        return None if self.root == "/" else LocalStore(folder, self.access, self, is_real=True)

    def open(self, key: str) -> File | None:
        path, on_server = f"{self.root}/{key}", self.on_server
        try:
            file = _open_if_there(path, on_server)
            if file is None and on_server:  # The client may only remember that it was absent.
                _refresh_folder(os.path.dirname(path))
                file = _open_if_there(path, on_server)
        except StoreError:
            raise
        except OSError as error:
            raise self.failure("read", key, error) from error
        if file:
            self.was_there = True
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
        with self.reporting("reach", key), suppress(*_ABSENT):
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
                    raise self.failure("read", key, error) from error

    def stat(self, key: str) -> Entry | None:
        with self.reporting("read", key), suppress(*_ABSENT):
            status = os.stat(f"{self.root}/{key}")
            return None if stat.S_ISDIR(status.st_mode) else _entry(key, status)
        return None

    def entries(self) -> Iterator[Entry]:
        with self.reporting("list", ""):
            yield from itertools.starmap(_entry, files_below(self.root, self.concurrency))

    def names(self) -> list[str]:
        with self.reporting("list", ""), suppress(FileNotFoundError):
            return os.listdir(self.root)
        return []

    def transaction(self, key: str, *, alone: bool = False) -> AbstractContextManager[Commit]:
        """Whoever is `alone`, by holding a job's lock beside the key, needs no other lock."""
        return transaction(self, key, alone)

    @contextmanager
    def lock(self, name: str, *, wait: bool) -> Iterator[int]:
        """Hold the lock file `name`, and yield its descriptor. Unless we `wait`, EAGAIN if held."""
        with ExitStack() as stack:
            with self.reporting("write", name):
                self.make_folder(self.root)
                self.mount.warn_if_locks_are_local()
                fd = stack.enter_context(locked(f"{self.root}/{name}", wait=wait))
            yield fd

    def append(self, name: str, parts: Iterable[Part]) -> None:
        """Add to a temporary file, which is made if need be."""
        path = f"{self.root}/{name}"
        with self.reporting("write", name):
            self.make_folder(os.path.dirname(path))
            with closing(Descriptor(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW)) as file:
                end = os.lseek(file.fd, 0, os.SEEK_END)  # `copy_file_range` refuses O_APPEND.
                if self.mount.gains_by_reserving and isinstance(parts, Sequence):
                    reserve_bytes(file.fd, end, sum(map(part_length, parts)))
                write_parts(file.fd, parts)

    def link(self, name: str, key: str) -> bool:
        """Make a temporary file the value of `key` as well. False if there are no hard links."""
        source, path = f"{self.root}/{name}", f"{self.root}/{key}"
        with self.reporting("write", key):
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
            self.sync_folder(os.path.dirname(path))
        return True

    def remove(self, *keys: str) -> None:
        """Delete files or links, if they are there. This takes no lock, and is not synced."""
        for key in keys:
            try:
                os.unlink(f"{self.root}/{key}")
            except _ABSENT:
                pass
            except OSError as error:
                raise self.failure("delete", key, error) from error

    def clear(self, keep: tuple[str, ...] = ()) -> None:
        self.check_writable()
        with self.reporting("delete", ""):
            empty_folder(self.root, keep, self.concurrency)

    def rename(self, key: str, new_key: str) -> None:
        """Move a file or a folder. This takes no lock, and is not synced."""
        with self.reporting("move", key):
            self.make_folder(os.path.dirname(new := f"{self.root}/{new_key}"))
            os.rename(f"{self.root}/{key}", new)

    def sync(self) -> None:
        """Make the names at the top outlast a crash of the machine."""
        with self.reporting("sync", ""):
            self.sync_folder(self.root)

    def make_folder(self, folder: str) -> None:
        """A root that has gone is not made again."""
        if folder == self.root and self.was_there:
            self.check_reachable()
            return
        with suppress(FileExistsError):
            try:
                os.mkdir(folder)
            except FileNotFoundError:
                self.make_folder(os.path.dirname(folder))
                os.mkdir(folder)
            self.sync_folder(os.path.dirname(folder))

    def sync_folder(self, folder: str) -> None:
        if not self.access.fsync:
            return
        file = Descriptor(folder, os.O_RDONLY)
        try:
            os.fsync(file.fd)
        except OSError as error:
            if error.errno != errno.EINVAL:  # Some network file systems cannot sync a folder.
                raise
        finally:
            file.close()

    @contextmanager
    def reporting(self, verb: str, key: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if isinstance(error, ShardwiseError) or error.errno is None:
                raise
            raise self.failure(verb, key, error) from error

    def failure(self, verb: str, key: str, error: OSError) -> StoreError:
        path = f"{self.root}/{key}" if key else error.filename or self.root
        return StoreError(error.errno, f"Cannot {verb} {path}: {reason_of(error)}")


def _entry(key: str, status: os.stat_result) -> Entry:
    return Entry(key, status.st_size, f"{status.st_mtime_ns}-{status.st_ino}")


def _refresh_folder(folder: str) -> None:
    """Opening a folder makes an NFS client ask the server whether it has changed."""
    try:
        Descriptor(folder, os.O_RDONLY | os.O_DIRECTORY).close()
    except FileNotFoundError:
        _refresh_folder(os.path.dirname(folder))
    except (NotADirectoryError, PermissionError):
        pass


def _open_if_there(path: str, reopen: bool) -> File | None:
    """Links are followed in a second step, so that an absent file costs one call."""
    try:
        return File(path, reopen=reopen, flags=os.O_NOFOLLOW)
    except _ABSENT:
        return None
    except OSError as error:
        if error.errno != errno.ELOOP:
            raise
    try:
        return File(path, reopen=reopen)
    except _ABSENT:
        raise StoreError(f"Cannot read {path}: it is a link to a file that is missing.") from None


def _real_path(path: str, known: str) -> str:
    """Like `os.path.realpath`, without asking again about `known`, a real path above `path`."""
    if known and known != "/":
        below = itertools.accumulate(
            path[len(known) :].split("/")[1:], "{}/{}".format, initial=known
        )
        if not any(map(os.path.islink, itertools.islice(below, 1, None))):
            return path
    return os.path.realpath(path or "/")
