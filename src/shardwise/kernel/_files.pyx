# cython: language_level=3, boundscheck=False, wraparound=False
"""What Python cannot do well with files: close them quietly, time calls, and stat many at once."""

from libc.errno cimport EINTR, EIO, ENOENT, ENOTDIR, errno
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport strlen
from posix.fcntl cimport O_CLOEXEC, O_NONBLOCK, O_RDONLY, open as open_file
from posix.stat cimport S_ISDIR, fstat, stat, struct_stat
from posix.unistd cimport close, pread

import os

import numpy as np

cdef extern from * nogil:
    """
    #ifdef __APPLE__
    #define st_mtim st_mtimespec
    #endif
    #define modified_ns(s) ((s)->st_mtim.tv_sec * 1000000000LL + (s)->st_mtim.tv_nsec)
    """
    int64_t modified_ns(struct_stat *facts)

cdef enum:
    ABSENT = -1
    NO_ROOM = -1


cdef class Descriptor:
    cdef readonly int fd

    def __cinit__(self):
        self.fd = -1

    def __init__(self, int fd):
        self.fd = fd

    def __dealloc__(self):
        if self.fd >= 0:
            close(self.fd)


cdef class Latency:
    def __init__(self, bint is_slow=False):
        if is_slow:
            sw_assume_slow(&self.seen)

    @property
    def is_slow(self):
        return sw_is_slow(&self.seen)

    def probe(self, path):
        cdef bytes encoded = os.fsencode(path)
        cdef const char *name = encoded
        cdef int64_t start
        cdef int fd
        with nogil:
            while not sw_is_slow(&self.seen):
                start = sw_now_ns()
                fd = open_file(name, O_RDONLY | O_NONBLOCK | O_CLOEXEC)
                if fd >= 0:
                    close(fd)
                if not sw_note_call(&self.seen, start, 0):
                    break


def read_files(list paths, int64_t expected_bytes):
    cdef bytes joined = os.fsencode("\0".join(paths))
    cdef const char *path = joined
    cdef int64_t n = 0, used = 0, count = len(paths)
    cdef int status = 0
    data, lengths = np.empty(expected_bytes + 1, np.uint8), np.empty(count, np.int64)
    cdef uint8_t[::1] into = data
    cdef int64_t[::1] sizes = lengths

    while n < count:
        with nogil:
            while n < count:
                status = read_file(path, &into[0] + used, into.shape[0] - used, &sizes[n])
                if status:
                    break
                used += max(0, sizes[n])
                path += strlen(path) + 1
                n += 1
        if status == NO_ROOM:
            into = data = np.concatenate([data[:used], np.empty(used + sizes[n], np.uint8)])
        elif status and status != EINTR:
            raise OSError(status, os.strerror(status), paths[n])
    return memoryview(data)[:used], lengths


def stat_files(list paths):
    cdef bytes joined = os.fsencode("\0".join(paths))
    cdef const char *path = joined
    cdef struct_stat facts
    cdef int64_t n
    table = np.full((len(paths), 4), ABSENT, np.int64)
    cdef int64_t[:, ::1] rows = table
    with nogil:
        for n in range(rows.shape[0]):
            if not stat(path, &facts):
                rows[n, 0], rows[n, 1] = S_ISDIR(facts.st_mode) != 0, facts.st_size
                rows[n, 2], rows[n, 3] = modified_ns(&facts), <int64_t>facts.st_ino
            path += strlen(path) + 1
    return table


cdef int read_file(const char *path, uint8_t *into, int64_t room, int64_t *size) noexcept nogil:
    """Returns 0, NO_ROOM or an errno."""
    cdef int status, fd = open_file(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC)
    if fd < 0:
        size[0] = ABSENT
        return 0 if errno == ENOENT or errno == ENOTDIR else errno
    status = read_whole(fd, into, room, size)
    close(fd)
    return status


cdef int read_whole(int fd, uint8_t *into, int64_t room, int64_t *size) noexcept nogil:
    cdef struct_stat facts
    cdef int64_t got, done = 0
    if fstat(fd, &facts):
        return errno
    size[0] = facts.st_size
    if size[0] > room:
        return NO_ROOM
    while done < size[0]:
        got = pread(fd, into + done, size[0] - done, done)
        if got <= 0:
            return errno if got else EIO
        done += got
    return 0
