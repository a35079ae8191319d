# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
"""Plans, and the calls that run them without the GIL. `_chunks.pyi` documents each name.

The files in `chunks/` are included, not imported, since they share one pool and one index cache.
"""

cimport cython
cimport numpy as cnp
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.memoryview cimport PyMemoryView_GET_BUFFER
from cpython.number cimport PyIndex_Check
from cpython.ref cimport Py_INCREF, Py_XDECREF, PyObject
from cpython.slice cimport PySlice_GetIndicesEx
from libc.errno cimport EDOM, ENAMETOOLONG, ENOMEM
from libc.stdint cimport INT64_MAX, int64_t, uint8_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy, memset, strlen

from shardwise.kernel._c cimport *
from shardwise.kernel._files cimport Latency

import math
import os

import numpy as np

cdef extern from "c/results.h":
    int sw_prepare_results() except -1
    object sw_new_result(int rank, cnp.npy_intp *shape, cnp.dtype dtype)

cnp.import_array()
sw_prepare_results()

cdef extern from "Python.h":
    int check_signals "PyErr_CheckSignals"() nogil
    int PyGILState_Ensure() nogil
    void PyGILState_Release(int) nogil
    void *PyErr_Occurred()

cdef extern from *:
    """
    #ifdef __APPLE__
    #include <pthread.h>
    #define is_main_thread pthread_main_np
    #else
    #include <sys/syscall.h>
    #include <unistd.h>
    #define is_main_thread() (syscall(SYS_gettid) == getpid())
    #endif
    """
    bint is_main_thread() nogil

cdef enum:
    # A larger box is planned shard by shard, so that the plan stays small.
    MAX_BOX_PIECES = 1 << 16
    # Chunks are encoded in groups of about this size, each by one thread.
    GROUP_BYTES = 256 << 10
    # Only the main thread sees signals. Another writes this many shards between two checks.
    UNCHECKED_SHARDS = 2048

cdef int64_t MAX_PIECES = 1LL << 40, MAX_OFFSET = 1LL << 61

FILE_MERGING = SW_FILE_GAP, SW_FILE_LIMIT
SERVER_MERGING = SW_SERVER_GAP, SW_SERVER_LIMIT
LEAST_CACHE_BYTES = SW_LEAST_CACHE_BYTES


class DamagedChunk(Exception):
    def __init__(self, key, reason):
        super().__init__(key, reason)
        self.key, self.reason = key, reason


class UnreadShard(Exception):
    def __init__(self, number, cause):
        super().__init__(number, cause)
        self.number, self.cause = number, cause


def set_threads(int threads):
    sw_set_threads(threads)


def shareable_ns():
    return sw_shareable_ns()


def set_cache_bytes(int64_t nbytes):
    sw_set_cache_bytes(nbytes)


def new_result(shape, cnp.dtype dtype):
    cdef cnp.ndarray lengths = np.array(shape, np.intp)
    return sw_new_result(len(lengths), <cnp.npy_intp *>lengths.data, dtype)


def crc32c(data):
    cdef Py_buffer *view = bytes_of(data := memoryview(data))
    return sw_crc32c(<const uint8_t *>view.buf, view.len)


cdef Py_buffer *bytes_of(memoryview view) except NULL:
    if not view.c_contiguous:
        raise ValueError("the kernel takes contiguous buffers")
    return PyMemoryView_GET_BUFFER(view)


cdef int poll_signals() noexcept nogil:
    """Run Python's signal handlers, and leave what they raise for the caller to find."""
    # No other thread runs handlers. One that asked for the GIL while Python exits would be ended
    # on the spot, with the pool's threads still at work on its stack.
    if not is_main_thread():
        return 0
    cdef int state = PyGILState_Ensure()
    cdef int raised = check_signals()
    PyGILState_Release(state)
    return raised


cdef int pass_on_interrupt() except -1:
    return -1 if PyErr_Occurred() else 0


cdef void *allocate(int64_t nbytes) except NULL:
    cdef void *memory = malloc(nbytes + 1)
    if not memory:
        raise MemoryError()
    return memory


include "chunks/shards.pyx"
include "chunks/grid.pyx"
include "chunks/plan.pyx"
