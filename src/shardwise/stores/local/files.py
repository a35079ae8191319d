"""Open files, and moving their bytes."""

import errno
import os
import resource
import sys
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from shardwise.kernel._files import Descriptor

_PIECE_BYTES, _JOINED_BYTES = 8 << 20, 512 << 10
_MAX_VECTORS = 1024
_CANNOT_COPY = (errno.EXDEV, errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM)


def file_version(status: os.stat_result) -> Hashable:
    """While a file is held open its inode cannot be reused, so this cannot repeat."""
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def reason_of(error: OSError) -> str:
    """The system's words for a failure, with advice where those do not name the cause."""
    if error.errno == errno.EMFILE:
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return (
            f"Too many open files: this process has used all of its {limit} file descriptors. "
            "Close some files, or raise the limit with `ulimit -n`."
        )
    return error.strerror or str(error)


class File:
    """A value that is `size` bytes from `base` on in an open file, closed with its last user."""

    __slots__ = ("_owner", "_seen", "base", "fd", "path", "reopen", "size", "version")

    def __init__(self, path: str, *, reopen: bool = False, flags: int = 0) -> None:
        """A file server's client may cache what `stat` says, but asks again on `reopen`."""
        self._owner = Descriptor(path, os.O_RDONLY | os.O_NONBLOCK | flags)
        self.fd = self._owner.fd
        status = os.fstat(self.fd)
        self.path, self.reopen, self.base, self.size = path, reopen, 0, status.st_size
        self.version = self._seen = file_version(status)

    def is_current(self) -> bool:
        """Whether the path still leads to this file, unchanged."""
        try:
            if self.reopen:
                return File(self.path)._seen == self._seen
            return file_version(os.stat(self.path)) == self._seen
        except OSError:
            return False

    def read(self, start: int = 0, stop: int | None = None) -> memoryview:
        start, stop, _ = slice(start, stop).indices(self.size)
        return memoryview(b"".join(FileRange(self, start, stop - start).pieces()))


class FileRange(NamedTuple):
    """Bytes that can go from file to file without passing through memory."""

    file: File
    start: int
    length: int

    def pieces(self) -> Iterator[bytes]:
        at, end = self.file.base + self.start, self.file.base + self.start + self.length
        while at < end:
            piece = os.pread(self.file.fd, min(end - at, _PIECE_BYTES), at)
            if not piece:
                raise OSError(errno.EIO, "The file shrank while it was read", self.file.path)
            at += len(piece)
            yield piece


def part_length(part: bytes | memoryview | FileRange) -> int:
    return part.length if isinstance(part, FileRange) else len(part)


def joined(
    parts: Iterable[bytes | memoryview | FileRange],
) -> Iterator[bytes | memoryview | FileRange]:
    """The same bytes, with small neighbours as one part."""
    small = bytearray()
    for part in parts:
        if small and (isinstance(part, FileRange) or len(small) + len(part) > _JOINED_BYTES):
            yield memoryview(small)
            small = bytearray()
        if isinstance(part, FileRange) or len(part) > _JOINED_BYTES:
            yield part
        else:
            small += part
    if small:
        yield memoryview(small)


def reserve(fd: int, part: bytes | memoryview | FileRange) -> None:
    """Allocating a large part's blocks at once is quicker than page by page as it is written."""
    if not isinstance(part, FileRange) and len(part) >= 1 << 20:
        reserve_bytes(fd, os.lseek(fd, 0, os.SEEK_CUR), len(part))


def reserve_bytes(fd: int, start: int, length: int) -> None:
    """This also spares ext4 writing the file out when it is renamed over another."""
    if sys.platform == "linux":
        with suppress(OSError):  # The write reports whatever matters.
            os.posix_fallocate(fd, start, length)


def write_part(fd: int, part: bytes | memoryview | FileRange) -> None:
    if isinstance(part, FileRange):
        for piece in _copy_directly(fd, part).pieces():
            write_part(fd, piece)
        return
    rest = memoryview(part)
    while rest:
        rest = rest[os.write(fd, rest) :]


def write_parts(fd: int, parts: Iterable[bytes | memoryview | FileRange]) -> None:
    """Neighbours in a list go in one call, for which the system takes larger, cheaper pages."""
    waiting: list[bytes | memoryview] = []
    for part in parts:
        if isinstance(parts, list) and not isinstance(part, FileRange):
            waiting.append(part)
        else:
            _write_together(fd, waiting)
            write_part(fd, part)
    _write_together(fd, waiting)


def _write_together(fd: int, parts: list[bytes | memoryview]) -> None:
    while parts:
        written = os.writev(fd, some := parts[:_MAX_VECTORS])
        del parts[:_MAX_VECTORS]
        for part in some:
            if written < len(part):
                write_part(fd, memoryview(part)[written:])
            written = max(0, written - len(part))


def _copy_directly(fd: int, part: FileRange) -> FileRange:
    """Let the system copy what it can, and return the rest."""
    file, start, length = part
    while length and sys.platform == "linux" and hasattr(os, "copy_file_range"):
        try:
            copied = os.copy_file_range(file.fd, fd, min(length, 64 << 20), file.base + start)
        except OSError as error:
            if error.errno not in _CANNOT_COPY:
                raise
            break
        if not copied:
            break
        start, length = start + copied, length - copied
    return FileRange(file, start, length)
