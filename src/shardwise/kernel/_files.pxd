cimport cython
from libc.stdint cimport int64_t

cdef extern from "c/latency.h" nogil:
    ctypedef struct sw_latency:
        pass
    int64_t sw_now_ns()
    bint sw_is_slow(sw_latency *)
    void sw_assume_slow(sw_latency *)
    bint sw_note_call(sw_latency *, int64_t start, int64_t nbytes)

@cython.final
cdef class Latency:
    cdef sw_latency seen
