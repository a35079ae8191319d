# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
"""Plans, and the calls that run them without the GIL. `_chunks.pyi` documents each name."""

cimport cython
cimport numpy as cnp
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.memoryview cimport PyMemoryView_GET_BUFFER
from cpython.number cimport PyIndex_Check
from cpython.slice cimport PySlice_GetIndicesEx
from libc.errno cimport ENOMEM
from libc.stdint cimport int64_t, uint8_t
from libc.stdlib cimport free, malloc

from shardwise.kernel._c cimport *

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

cdef enum:
    # A larger box is planned shard by shard, so that the plan stays small.
    MAX_BOX_PIECES = 1 << 16
    # Chunks are encoded in groups of about this size, each by one thread.
    GROUP_BYTES = 256 << 10

FILE_GAP = SW_FILE_GAP
FILE_LIMIT = SW_FILE_LIMIT

cdef dict METHODS = {"raw": SW_RAW, "zstd": SW_ZSTD, "gzip": SW_GZIP, "zlib": SW_ZLIB,
                     "lz4": SW_LZ4, "lz4hc": SW_LZ4HC, "blosclz": SW_BLOSCLZ}
cdef dict SHUFFLES = {"noshuffle": SW_NO_SHUFFLE, "shuffle": SW_BYTE_SHUFFLE,
                      "bitshuffle": SW_BIT_SHUFFLE}


class DamagedChunk(Exception):
    def __init__(self, key, reason):
        super().__init__(key, reason)
        self.key, self.reason = key, reason


def set_threads(int threads):
    sw_set_threads(threads)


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


@cython.final
cdef class Grid:
    cdef sw_grid grid
    cdef sw_codec codec
    cdef cnp.dtype dtype
    cdef bytes fill
    cdef bint foreign

    def __init__(self, geometry, pipeline, cnp.dtype dtype, bytes fill, bint foreign=False):
        self.dtype, self.fill, self.foreign = dtype, fill, foreign
        self.grid.rank = len(geometry.shape)
        if self.grid.rank > SW_MAX_RANK or len(fill) != dtype.itemsize or not fill:
            raise ValueError("the kernel cannot hold this array")
        self.grid.itemsize = self.codec.itemsize = self.codec.nbytes = dtype.itemsize
        self.grid.slots = geometry.slots
        for axis, stride in enumerate(geometry.strides(pipeline.order, dtype.itemsize)):
            self.grid.shape[axis] = geometry.shape[axis]
            self.grid.chunks[axis] = geometry.chunks[axis]
            self.grid.chunks_per_shard[axis] = geometry.chunks_per_shard[axis]
            self.grid.shard_keys[axis] = geometry.shard_keys[axis]
            self.grid.slot_keys[axis] = geometry.slot_keys[axis]
            self.grid.strides[axis] = stride
            self.grid.order[axis] = pipeline.order[axis]
            self.codec.nbytes *= geometry.chunks[axis]
        self.codec.fill = fill
        self.codec.swap_unit = pipeline.swap_unit
        self.codec.inner_crc, self.codec.outer_crc = pipeline.inner_crc, pipeline.outer_crc
        self.codec.zstd_checksum, self.codec.blosc = pipeline.zstd_checksum, pipeline.blosc
        self.codec.method, self.codec.level = METHODS[pipeline.method], pipeline.level
        self.codec.shuffle = SHUFFLES[pipeline.shuffle]
        self.codec.typesize, self.codec.blocksize = pipeline.typesize, pipeline.blocksize
        if not sw_is_valid(&self.codec):
            raise ValueError("the kernel cannot code these chunks")

    def plan_key(self, key, cnp.ndarray array=None):
        cdef tuple items = <tuple>key if type(key) is tuple else (key,)
        cdef int64_t start[SW_MAX_RANK]
        cdef int64_t stop[SW_MAX_RANK]
        cdef int64_t strides[SW_MAX_RANK]
        cdef cnp.npy_intp shape[SW_MAX_RANK]
        cdef bint kept[SW_MAX_RANK]
        cdef Py_ssize_t first, last, step, length
        cdef int rank = self.grid.rank, axis, at = 0, dims = 0
        cdef int skipped = -1

        for axis in range(rank):
            start[axis], stop[axis], kept[axis] = 0, self.grid.shape[axis], True
        for item in items:
            if item is Ellipsis and skipped < 0:
                skipped = rank - (len(items) - 1)
                if skipped < 0:
                    return None
                at += skipped
                continue
            if at >= rank:
                return None
            if type(item) is slice:
                try:
                    PySlice_GetIndicesEx(item, stop[at], &first, &last, &step, &length)
                except (TypeError, ValueError):
                    return None
                if step != 1:
                    return None
                start[at], stop[at] = first, first + length
            elif type(item) is int or (isinstance(item, cnp.integer) and PyIndex_Check(item)):
                try:
                    first = item
                except OverflowError:
                    return None
                if not -stop[at] <= first < stop[at]:
                    return None
                start[at] = first + stop[at] if first < 0 else first
                stop[at], kept[at] = start[at] + 1, False
            else:
                return None
            at += 1

        cdef int64_t count = sw_count_pieces(&self.grid, start, stop, MAX_BOX_PIECES)
        for axis in range(rank):
            if kept[axis]:
                shape[dims] = stop[axis] - start[axis]
                dims += 1
        if count == MAX_BOX_PIECES or (dims == 0 and skipped >= 0):
            return None
        if array is None:
            array = sw_new_result(dims, shape, self.dtype)
        elif array.ndim != dims or not cnp.PyArray_CompareLists(array.shape, shape, dims):
            return None
        dims = 0
        for axis in range(rank):
            strides[axis] = array.strides[dims] if kept[axis] else 0
            dims += kept[axis]

        cdef Plan plan = self.start_boxes(array, strides, count)
        sw_cut_box(&self.grid, start, stop, 0, strides, plan.rows)
        plan.finish()
        return plan

    def plan_boxes(self, const int64_t[:, ::1] starts, const int64_t[:, ::1] stops,
                   const int64_t[:, ::1] places, cnp.ndarray array):
        cdef int rank = self.grid.rank, extra = array.ndim - rank, axis
        cdef int64_t box, offset, length, count = 0
        cdef const int64_t *strides = <const int64_t *>array.strides + extra
        if (extra < 0 or starts.shape[1] != rank or stops.shape[1] != rank
                or places.shape[1] != array.ndim
                or not starts.shape[0] == stops.shape[0] == places.shape[0]):
            raise ValueError("the boxes do not fit the array")
        for box in range(starts.shape[0]):
            length = sw_count_pieces(&self.grid, &starts[box, 0], &stops[box, 0], 1LL << 40)
            count += length
            for axis in range(array.ndim if length else 0):
                length = 1
                if axis >= extra:
                    length = stops[box, axis - extra] - starts[box, axis - extra]
                    if (starts[box, axis - extra] < 0
                            or stops[box, axis - extra] > self.padded_length(axis - extra)):
                        raise ValueError("a box lies outside the stored array")
                if not 0 <= places[box, axis] <= array.shape[axis] - length:
                    raise ValueError("a box lies outside the array in memory")

        cdef Plan plan = self.start_boxes(array, strides, count)
        cdef int64_t *rows = plan.rows
        with nogil:
            for box in range(starts.shape[0]):
                offset = 0
                for axis in range(rank + extra):
                    offset += places[box, axis] * strides[axis - extra]
                rows = sw_cut_box(&self.grid, &starts[box, 0], &stops[box, 0], offset, strides, rows)
        plan.finish()
        return plan

    def plan_table(self, const int64_t[:, ::1] rows, loops, cnp.ndarray array):
        cdef const int64_t[::1] chunk_at, array_at
        cdef sw_loop *loop
        cdef int64_t width = rows.shape[1], n
        if width != SW_COUNTS + 2 * len(loops) or len(loops) > SW_MAX_RANK:
            raise ValueError("the table does not fit its loops")
        cdef Plan plan = self.start(array, len(loops), rows.shape[0])
        for n in range(rows.shape[0] * width):
            plan.rows[n] = (&rows[0, 0])[n]
        for n, (in_chunk, in_array) in enumerate(loops):
            loop = &plan.plan.pieces.loops[n]
            if isinstance(in_chunk, cnp.ndarray):
                chunk_at, array_at = in_chunk, in_array
                loop.chunk_at, loop.array_at = &chunk_at[0], &array_at[0]
            else:
                loop.chunk_step, loop.array_step = in_chunk, in_array
        plan.loops = loops
        plan.finish()
        return plan

    cdef int64_t padded_length(self, int axis) noexcept:
        cdef int64_t shard = self.grid.chunks[axis] * self.grid.chunks_per_shard[axis]
        return (self.grid.shape[axis] + shard - 1) // shard * shard

    cdef Plan start(self, cnp.ndarray array, int depth, int64_t count):
        if cnp.PyArray_ITEMSIZE(array) != self.grid.itemsize:
            raise ValueError("the array in memory has another item size")
        cdef Plan plan = Plan.__new__(Plan)
        plan.grid, plan.array, plan.held = self, array, {}
        plan.rows = <int64_t *>allocate(count * (SW_COUNTS + 2 * depth) * sizeof(int64_t))
        plan.plan.codec, plan.plan.array = &self.codec, <uint8_t *>array.data
        plan.plan.foreign = self.foreign
        plan.plan.pieces.rows, plan.plan.pieces.row_count = plan.rows, count
        plan.plan.pieces.depth, plan.plan.pieces.itemsize = depth, self.grid.itemsize
        return plan

    cdef Plan start_boxes(self, cnp.ndarray array, const int64_t *strides, int64_t count):
        cdef Plan plan = self.start(array, self.grid.rank, count)
        cdef int level
        for level in range(self.grid.rank):
            plan.plan.pieces.loops[level].chunk_step = self.grid.strides[self.grid.order[level]]
            plan.plan.pieces.loops[level].array_step = strides[self.grid.order[level]]
        return plan


@cython.final
cdef class Plan:
    cdef sw_plan plan
    cdef int64_t *rows
    cdef Grid grid
    cdef object loops
    cdef dict held  # What owns the files and memory that chunks point to.
    cdef readonly cnp.ndarray array
    cdef readonly list shards

    def __dealloc__(self):
        free(self.rows)
        free(self.plan.chunks)

    cdef int finish(self) except -1:
        """Sort the pieces, and find the chunks and shards that they make up."""
        cdef int64_t pieces = self.plan.pieces.row_count, slots = self.grid.grid.slots
        cdef int64_t n, key, count = 0, first = 0, shard_end = 0
        if not sw_sort_rows(self.rows, pieces, SW_COUNTS + 2 * self.plan.pieces.depth):
            raise MemoryError()
        cdef sw_chunk *chunks = <sw_chunk *>allocate(pieces * sizeof(sw_chunk))
        self.plan.chunks, self.shards = chunks, []
        for n in range(pieces):
            key = sw_row(&self.plan.pieces, n)[SW_KEY]
            if count and key == chunks[count - 1].key:
                chunks[count - 1].last = n + 1
                continue
            if key >= shard_end:
                if count:
                    self.shards.append((shard_end // slots - 1, first, count))
                first, shard_end = count, (key // slots + 1) * slots
            chunks[count] = sw_chunk(key, n, n + 1, -1, NULL, 0, 0, -1)
            count += 1
        if count:
            self.shards.append((shard_end // slots - 1, first, count))
        return 0

    def keys(self, int64_t first, int64_t last):
        cdef int64_t[::1] keys = np.empty(last - first, np.int64)
        cdef int64_t n
        for n in range(first, last):
            keys[n - first] = self.plan.chunks[n].key
        return keys.base

    def cells(self, int64_t first, int64_t last):
        cdef int64_t n, piece, cells, total = 0
        cdef int level
        for n in range(first, last):
            for piece in range(self.plan.chunks[n].first, self.plan.chunks[n].last):
                cells = 1
                for level in range(self.plan.pieces.depth):
                    cells *= sw_row(&self.plan.pieces, piece)[SW_COUNTS + level]
                total += cells
        return total

    def locate(self, int64_t first, int64_t last, cnp.ndarray index, int fd=-1, int64_t base=0):
        cdef const int64_t *entries = NULL
        cdef int64_t n, slot, slots = self.grid.grid.slots
        cdef sw_chunk *chunk
        if index is not None:
            if cnp.PyArray_NBYTES(index) != 16 * slots or not cnp.PyArray_ISCARRAY_RO(index):
                raise ValueError("the index does not fit the shard")
            entries = <const int64_t *>index.data
        for n in range(first, last):
            chunk = &self.plan.chunks[n]
            chunk.fd, chunk.memory, chunk.length = fd, NULL, -1
            if entries:
                slot = chunk.key % slots
                chunk.offset, chunk.length = base + entries[2 * slot], entries[2 * slot + 1]

    def requests(self, int64_t first, int64_t last, int64_t gap, int64_t limit):
        cdef sw_span span
        cdef int64_t end
        requests = []
        sw_sort_chunks(self.plan.chunks + first, last - first)
        while first < last:
            end = sw_next_request(&self.plan, first, last, gap, limit, &span)
            requests.append((first, end, span.start, span.stop))
            first = end
        return requests

    def supply(self, int64_t first, int64_t last, data, int64_t start=0):
        cdef Py_buffer *view = bytes_of(data := memoryview(data))
        cdef sw_chunk *chunk
        cdef sw_span span
        cdef int64_t n
        self.held[first] = data
        for n in range(first, last):
            chunk = &self.plan.chunks[n]
            if chunk.length >= 0:
                span = sw_stored_span(&self.plan, chunk)
                self.check(SW_TRUNCATED if span.start < start or span.stop > start + view.len else 0, n)
                chunk.memory, chunk.memory_start = <const uint8_t *>view.buf, start

    def release(self, int64_t first, int64_t last):
        self.locate(first, last, None)
        self.held.pop(first, None)

    def stored(self, int64_t number):
        cdef sw_chunk *chunk = &self.plan.chunks[number]
        if chunk.length < 0:
            return None
        if chunk.memory:
            return (chunk.memory + (chunk.offset - chunk.memory_start))[:chunk.length]
        cdef bytes data = PyBytes_FromStringAndSize(NULL, chunk.length)
        cdef uint8_t *to = <uint8_t *><char *>data
        cdef int status
        with nogil:
            status = sw_read_fully(chunk.fd, to, chunk.length, chunk.offset)
        self.check(status, number)
        return data

    def read(self, int64_t first, int64_t last):
        cdef int64_t failed = 0
        cdef int status
        if not cnp.PyArray_ISWRITEABLE(self.array):
            raise ValueError("the array in memory is read-only")
        with nogil:
            status = sw_read(&self.plan, first, last, poll_signals, &failed)
        self.check(status, failed)

    def encode(self, int64_t first, int64_t last):
        cdef int64_t failed = 0, n, group = max(1, GROUP_BYTES // self.plan.codec.nbytes)
        cdef int64_t groups = (last - first + group - 1) // group
        cdef cnp.ndarray lengths = np.empty(last - first, np.int64)
        cdef cnp.ndarray arena = np.empty((last - first) * sw_encoded_bound(self.plan.codec), np.uint8)
        cdef sw_segment *segments = <sw_segment *>allocate(groups * sizeof(sw_segment))
        cdef int status
        try:
            with nogil:
                status = sw_write(&self.plan, first, last, group, <uint8_t *>arena.data, segments,
                                  <int64_t *>lengths.data, poll_signals, &failed)
            self.check(status, failed)
            owners = (arena, self.array)
            return lengths, [view_of(segments[n], owners) for n in range(groups) if segments[n].length]
        finally:
            free(segments)

    cdef int check(self, int status, int64_t chunk) except -1:
        if status == SW_INTERRUPTED:
            pass_on_interrupt()
        elif status == ENOMEM:
            raise MemoryError()
        elif status >= SW_DAMAGED:
            raise DamagedChunk(self.plan.chunks[chunk].key, sw_damage(status).decode())
        elif status:
            raise OSError(status, os.strerror(status))
        return 0


cdef object view_of(sw_segment segment, owners):
    cdef cnp.npy_intp length = segment.length
    cdef cnp.ndarray view = cnp.PyArray_SimpleNewFromData(1, &length, cnp.NPY_UINT8, <void *>segment.start)
    cnp.set_array_base(view, owners)
    return memoryview(view)
