"""Lock files, by tensorstore's protocol, so that its writers and ours exclude each other.

The lock of a key is the file `<key>.__lock`. Its holder writes the new value into that same file
and renames it. So whoever gets the lock must check that the path still leads to the locked file.
"""

import errno
import fcntl
import os
import struct
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from shardwise.errors import StoreError
from shardwise.kernel._files import Descriptor, size_if_same
from shardwise.stores.strays import LOCK_SUFFIX

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL)

_open_locks: set[Descriptor] = set()
# A fork takes all of these, so that the child knows every descriptor that it inherits. With one
# for all paths, writers would wait for a file server in turn.
_no_fork = [threading.RLock() for _ in range(256)]


@contextmanager
def locked(path: str, *, wait: bool = True, emptied: bool = False) -> Iterator[int]:
    """Take the lock file at `path`, and yield its descriptor. A dead holder blocks nobody.

    Without `wait`, a living holder means BlockingIOError. `emptied` drops what a dead one wrote.
    """
    while True:
        with ExitStack() as stack:
            fd = _take(path, stack, wait)
            if fd is not None and (size := _size_at(path, fd)) is not None:
                if emptied and size:  # Truncating an empty file would make ext4 flush it on close.
                    os.ftruncate(fd, 0)
                yield fd
                return


def is_locked(path: str) -> bool:
    """Whether a living process holds the lock file at `path`. This writes nothing."""
    try:
        with _holding(path, os.O_RDONLY, wait=False):
            return False
    except OSError as error:
        return isinstance(error, BlockingIOError)


def _take(path: str, stack: ExitStack, wait: bool) -> int | None:
    """Creating is a step of its own, to tell a forbidden folder from another user's file."""
    with suppress(FileExistsError):
        return stack.enter_context(_holding(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, wait))
    with suppress(FileNotFoundError):  # Its holder has just renamed it.
        try:
            return stack.enter_context(_holding(path, os.O_RDWR, wait))
        except PermissionError:
            _outlast_other_user(path, wait)
    return None


def _outlast_other_user(path: str, wait: bool) -> None:
    """Wait for the holder of a lock file that we may only read, and delete it if it is left.

    Readers share their lock, so they take turns through a second one. Otherwise the slower would
    delete the new file of the faster.
    """
    with _holding(path, os.O_RDONLY, wait) as fd:
        if _size_at(path, fd) is None:
            return
        with locked(turn := path + LOCK_SUFFIX):
            try:
                if _size_at(path, fd) is not None:
                    os.unlink(path)
            finally:
                os.unlink(turn)


@contextmanager
def _holding(path: str, flags: int, wait: bool) -> Iterator[int]:
    """The lock is shared if the file is opened for reading only."""
    no_fork = _no_fork[hash(path) % len(_no_fork)]
    with no_fork:
        file = Descriptor(path, flags | os.O_NOFOLLOW)
        _open_locks.add(file)
    fd = file.fd
    try:
        try:
            _set_lock(fd, fcntl.F_RDLCK if flags == os.O_RDONLY else fcntl.F_WRLCK, wait)
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            raise StoreError(
                f"{path}: this file system offers no locks ({error.strerror}). If no two "
                "writers ever share a shard, pass locking=False."
            ) from error
        try:
            yield fd
        finally:
            _set_lock(fd, fcntl.F_UNLCK)
    finally:
        with no_fork:
            _open_locks.discard(file)
            file.close()


def _set_lock(fd: int, kind: int, wait: bool = True) -> None:
    if sys.platform == "linux":
        command = fcntl.F_OFD_SETLKW if wait else fcntl.F_OFD_SETLK
        fcntl.fcntl(fd, command, struct.pack("hhqqi4x", kind, 0, 0, 0, 0))
    else:
        operations = {fcntl.F_RDLCK: fcntl.LOCK_SH, fcntl.F_WRLCK: fcntl.LOCK_EX}
        fcntl.flock(fd, operations.get(kind, fcntl.LOCK_UN) | (0 if wait else fcntl.LOCK_NB))


def _size_at(path: str, fd: int) -> int | None:
    """None unless `path` leads to `fd`. Opening, unlike `stat`, makes an NFS client ask."""
    try:
        return size_if_same(path, fd)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ESTALE):
            return None
        raise


def _drop_inherited_locks() -> None:
    """A child shares its parent's locks: unlocking would free them, and keeping would block."""
    while _open_locks:
        _open_locks.pop().close()
    _after_fork()


def _before_fork() -> None:
    for lock in _no_fork:
        lock.acquire()


def _after_fork() -> None:
    for lock in _no_fork:
        lock.release()


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork, after_in_child=_drop_inherited_locks
)
