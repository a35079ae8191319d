# cython: language_level=3, boundscheck=False, wraparound=False
"""Reductions of blocks of cells. `_reduce.pyi` describes them."""

from libc.stdint cimport int64_t

import numpy as np


cdef extern from "c/reduce.h" nogil:
    ctypedef enum sw_operation:
        SW_SUMS
        SW_EXTREMES
        SW_SPREAD

    ctypedef struct sw_reduction:
        sw_operation operation
        const void *values
        bint doubles
        int64_t outer, length, inner
        const int64_t *edges
        int64_t groups
        const double *weights
        int64_t weight_steps[3]
        double *a
        double *b

    void sw_reduce(const sw_reduction *job)


cdef extern from "c/means.h" nogil:
    enum: SW_MOST_AVERAGED

    ctypedef struct sw_averaging:
        const char *values
        int64_t strides[2]
        int64_t factors[3]
        bint words
        char *means
        int64_t shape[3]

    void sw_average(const sw_averaging *job)


cdef double ONE = 1
MOST_AVERAGED = SW_MOST_AVERAGED


def block_means(values, planes, rows, columns):
    is_small = min(planes, rows, columns) > 0 and planes * rows * columns <= SW_MOST_AVERAGED
    if values.dtype not in (np.uint8, np.uint16) or not is_small:
        raise ValueError("The kernel cannot average these values.")
    depth, height, width = values.shape
    means = np.empty((depth // planes, height // rows, width // columns), values.dtype)
    if not means.size:
        return means
    if values.strides[2] != values.itemsize:
        values = values.copy()
    cdef const unsigned char[:, :, :] fine = values.view(np.uint8)
    cdef unsigned char[:, :, ::1] coarse = means.view(np.uint8)
    cdef sw_averaging job
    job.values, job.means = <const char *>&fine[0, 0, 0], <char *>&coarse[0, 0, 0]
    job.strides, job.factors = [fine.strides[0], fine.strides[1]], [planes, rows, columns]
    job.words, job.shape = values.itemsize == 2, means.shape
    with nogil:
        sw_average(&job)
    return means


def sums(values, edges, weights):
    return _reduce(SW_SUMS, values, edges, weights, None)


def extremes(values, edges):
    return _reduce(SW_EXTREMES, values, edges, None, None)


def spread(values, edges, weights, means):
    return _reduce(SW_SPREAD, values, edges, weights, np.array(means, np.float64, order="C"))[1]


cdef tuple _reduce(sw_operation operation, values, const int64_t[::1] edges, weights, means):
    cdef sw_reduction job
    cdef const float[:, :, ::1] floats
    cdef const double[:, :, ::1] doubles
    cdef const double[:, :, :] factors
    cdef double[:, :, ::1] a, b
    cdef Py_ssize_t n

    if not values.flags.aligned:
        values = values.copy()
    job.operation = operation
    job.outer, job.length, job.inner = values.shape
    job.doubles = values.dtype != np.float32
    if job.doubles:
        doubles = values
        job.values = &doubles[0, 0, 0]
    else:
        floats = values
        job.values = &floats[0, 0, 0]

    job.edges, job.groups = &edges[0], edges.shape[0] - 1
    if job.groups < 0 or edges[0] < 0 or edges[job.groups] > job.length:
        raise ValueError("The edges must lie within the values.")
    for n in range(job.groups):
        if edges[n] > edges[n + 1]:
            raise ValueError("The edges must rise.")

    job.weights, job.weight_steps = &ONE, [0, 0, 0]
    if weights is not None:
        if weights.shape != values.shape:
            raise ValueError("The weights must have the shape of the values.")
        factors = weights if weights.flags.aligned and weights.strides[2] in (0, 8) else weights.copy()
        job.weights = &factors[0, 0, 0]
        for n in range(3):
            job.weight_steps[n] = factors.strides[n] // 8

    shape = (job.outer, job.groups, job.inner)
    first, second = np.empty(shape) if means is None else means, np.empty(shape)
    if first.shape != shape:
        raise ValueError("The means must have the shape of the result.")
    a, b = first, second
    job.a, job.b = &a[0, 0, 0], &b[0, 0, 0]
    with nogil:
        sw_reduce(&job)
    return first, second
