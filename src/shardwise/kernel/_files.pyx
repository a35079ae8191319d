# cython: language_level=3, boundscheck=False, wraparound=False, auto_pickle=False
"""What Python cannot do well with files: close them quietly, time calls, and make several at once.

Python gives up the GIL for each call. Among dozens of threads, that costs more than the call.
"""

cimport cython
from libc.errno cimport EINTR, errno
from libc.stdint cimport int64_t
from posix.fcntl cimport O_CLOEXEC, O_NONBLOCK, O_RDONLY, fcntl, open as open_file
from posix.stat cimport fstat, struct_stat
from posix.unistd cimport close

import os

cdef extern from * nogil:
    enum: F_DUPFD_CLOEXEC


@cython.final
cdef class Descriptor:
    cdef readonly int fd

    def __cinit__(self):
        self.fd = -1

    def __init__(self, path, flags):
        self.fd = os.open(path, flags, 0o666)

    def close(self):
        cdef int fd = self.fd
        self.fd = -1
        if fd >= 0:
            os.close(fd)

    def __dealloc__(self):
        if self.fd >= 0:
            close(self.fd)


@cython.final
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


def size_if_same(path, int fd):
    cdef bytes encoded = os.fsencode(path)
    cdef const char *name = encoded
    cdef struct_stat there, ours
    cdef int probe, failure = EINTR
    with nogil:
        while failure == EINTR:
            probe = open_file(name, O_RDONLY | O_NONBLOCK | O_CLOEXEC)
            failure = errno if probe < 0 or fstat(probe, &there) or fstat(fd, &ours) else 0
            if probe >= 0:
                close(probe)
    if failure:
        raise OSError(failure, os.strerror(failure), path)
    return ours.st_size if there.st_dev == ours.st_dev and there.st_ino == ours.st_ino else None


def flush(int fd):
    cdef int copy, failure
    with nogil:
        copy = fcntl(fd, F_DUPFD_CLOEXEC, 0)
        failure = errno if copy < 0 or close(copy) else 0
    if failure:
        raise OSError(failure, os.strerror(failure))
