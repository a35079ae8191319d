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
from contextlib import contextmanager

from shardwise.errors import StoreError

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL)

_open_locks: set[int] = set()
_no_fork = threading.RLock()  # So that a child knows every descriptor that it inherits.


@contextmanager
def locked(path: str) -> Iterator[int]:
    """Wait for the lock file at `path`, and yield its descriptor. A dead holder blocks nobody."""
    while True:
        with _opened(path) as fd:
            try:
                _set_lock(fd, held=True)
            except OSError as error:
                if error.errno not in _NO_LOCKS:
                    raise
                raise StoreError(
                    f"{path}: this file system offers no locks ({error.strerror}). If no two "
                    "writers ever share a shard, pass locking=False."
                ) from error
            try:
                if _leads_to(path, fd):
                    yield fd
                    return
            finally:
                _set_lock(fd, held=False)


@contextmanager
def _opened(path: str) -> Iterator[int]:
    with _no_fork:
        fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        _open_locks.add(fd)
    try:
        yield fd
    finally:
        with _no_fork:
            _open_locks.discard(fd)
            os.close(fd)


def _set_lock(fd: int, *, held: bool) -> None:
    if sys.platform == "linux":
        whole_file = struct.pack("hhqqi4x", fcntl.F_WRLCK if held else fcntl.F_UNLCK, 0, 0, 0, 0)
        fcntl.fcntl(fd, fcntl.F_OFD_SETLKW, whole_file)
    else:
        fcntl.flock(fd, fcntl.LOCK_EX if held else fcntl.LOCK_UN)


def _leads_to(path: str, fd: int) -> bool:
    try:
        # Opening, unlike `stat`, makes an NFS client ask the server.
        probe = os.open(path, os.O_RDONLY)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ESTALE):
            return False
        raise
    try:
        return os.path.sameopenfile(probe, fd)
    finally:
        os.close(probe)


def _drop_inherited_locks() -> None:
    """A child shares its parent's locks: unlocking would free them, and keeping would block."""
    while _open_locks:
        os.close(_open_locks.pop())
    _no_fork.release()


os.register_at_fork(
    before=_no_fork.acquire, after_in_parent=_no_fork.release, after_in_child=_drop_inherited_locks
)
