# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
"""Plans, and the calls that run them without the GIL. `_chunks.pyi` documents each name."""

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
from libc.string cimport memcpy, memset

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

cdef int64_t MAX_PIECES = 1LL << 40, MAX_OFFSET = 1LL << 61

FILE_MERGING = SW_FILE_GAP, SW_FILE_LIMIT
SERVER_MERGING = SW_SERVER_GAP, SW_SERVER_LIMIT
LEAST_CACHE_BYTES = SW_LEAST_CACHE_BYTES

cdef dict METHODS = {"raw": SW_RAW, "zstd": SW_ZSTD, "gzip": SW_GZIP, "zlib": SW_ZLIB,
                     "lz4": SW_LZ4, "lz4hc": SW_LZ4HC, "blosclz": SW_BLOSCLZ}
cdef dict SHUFFLES = {"noshuffle": SW_NO_SHUFFLE, "shuffle": SW_BYTE_SHUFFLE,
                      "bitshuffle": SW_BIT_SHUFFLE}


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


def set_cache_bytes(int64_t nbytes):
    sw_set_cache_bytes(nbytes)


def decode_index(layout, data, int64_t shard_size):
    cdef Py_buffer *view = bytes_of(data := memoryview(data))
    cdef sw_index_format format
    describe_index(layout, &format)
    cdef cnp.ndarray table = np.empty((format.slots, 2), np.int64)
    cdef int status = sw_check_shard_size(&format, shard_size)
    if not status and view.len != format.nbytes:
        status = SW_SHORT_SHARD
    elif not status and layout is None:
        table[0] = 0, shard_size
    elif not status:
        with nogil:
            status = sw_decode_index(&format, shard_size, <const uint8_t *>view.buf,
                                     <int64_t *>table.data)
    if status:
        raise shard_damage(status, &format, shard_size)
    return table


cdef int describe_index(layout, sw_index_format *format) except -1:
    memset(format, 0, sizeof(sw_index_format))
    format.slots = 1
    if layout is None:
        return 0
    shape, order, numbers = layout.shape, list(layout.order), 1
    if (not 0 < len(shape) <= SW_MAX_RANK + 1 or min(shape) < 1 or shape[len(shape) - 1] != 2
            or sorted(order) != list(range(len(shape)))):
        raise ValueError("the kernel cannot hold this index")
    for axis in reversed(order):
        format.shape[axis], format.strides[axis] = shape[axis], numbers
        numbers *= shape[axis]
    format.rank, format.transposed = len(shape), order != sorted(order)
    format.big_endian, format.checksum = layout.big_endian, layout.checksum
    format.at_end, format.slots = layout.at_end, numbers // 2
    format.nbytes = 8 * numbers + 4 * format.checksum
    return 0


cdef object shard_damage(int status, const sw_index_format *format, int64_t size):
    if status == SW_EMPTY_SHARD:
        return ValueError("it is empty")
    if status == SW_SHORT_SHARD:
        return ValueError(f"it has {size} bytes, but its index alone needs {format.nbytes}")
    if status == SW_BAD_INDEX_CHECKSUM:
        return ValueError("the checksum of its index does not match")
    return ValueError(f"its index points outside its {size} bytes")


def new_result(shape, cnp.dtype dtype):
    cdef cnp.ndarray lengths = np.array(shape, np.intp)
    return sw_new_result(len(lengths), <cnp.npy_intp *>lengths.data, dtype)


def crc32c(data):
    cdef Py_buffer *view = bytes_of(data := memoryview(data))
    return sw_crc32c(<const uint8_t *>view.buf, view.len)


def build_index(int64_t count, written, int64_t start):
    """NumPy would give up the GIL several times for this, which costs more among many threads."""
    cdef cnp.ndarray index = np.empty((count, 2), np.int64)
    cdef int64_t *rows = <int64_t *>index.data
    cdef const int64_t[:] slots, lengths
    cdef int64_t n
    for n in range(2 * count):
        rows[n] = -1
    for batch in written:
        slots, lengths = np.asarray(batch[0], np.int64), np.asarray(batch[1], np.int64)
        if slots.shape[0] != lengths.shape[0]:
            raise ValueError("each slot needs one length")
        for n in range(slots.shape[0]):
            if not 0 <= slots[n] < count:
                raise IndexError("a slot lies outside the shard")
            if lengths[n]:
                rows[2 * slots[n]], rows[2 * slots[n] + 1] = start, lengths[n]
                start += lengths[n]
    return index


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


@cython.final
cdef class ShardFiles:
    cdef sw_files files
    cdef sw_index_format format
    cdef bytes stem
    cdef Latency latency

    def __cinit__(self, str root, str prefix, str separator, grid, layout,
                  Latency latency not None, bint on_server):
        self.stem, self.latency = os.fsencode(f"{root}/{prefix}"), latency
        if len(self.stem) > SW_MAX_STEM:
            raise OSError(ENAMETOOLONG, os.strerror(ENAMETOOLONG))
        if len(grid) > SW_MAX_RANK or b"\0" in self.stem:
            raise ValueError("the kernel cannot name these files")
        describe_index(layout, &self.format)
        for axis, length in enumerate(grid):
            self.files.grid[axis] = max(1, length)
        self.files.stem, self.files.root_length = self.stem, len(os.fsencode(root))
        self.files.separator, self.files.rank = ord(separator), len(grid)
        self.files.index, self.files.latency = &self.format, &latency.seen
        self.files.on_server = on_server
        sw_register_owner(&self.files.owner)

    def __dealloc__(self):
        sw_drop_owner(&self.files.owner)

    def forget(self, int64_t number):
        sw_drop_index(&self.files.owner, number)


@cython.final
cdef class Grid:
    cdef sw_grid grid
    cdef sw_codec codec
    cdef cnp.dtype dtype
    cdef bytes fill
    cdef bint foreign
    cdef int64_t key_count

    def __cinit__(self, geometry, pipeline, cnp.dtype dtype not None, bytes fill, bint foreign=False):
        self.dtype, self.fill, self.foreign = dtype, fill, foreign
        self.grid.rank = len(geometry.shape)
        if (self.grid.rank > SW_MAX_RANK or len(fill) != dtype.itemsize or not fill
                or min(geometry.chunks + geometry.shards, default=1) < 1
                or math.prod(geometry.chunks) * dtype.itemsize > MAX_OFFSET
                or sorted(pipeline.order) != list(range(self.grid.rank))):
            raise ValueError("the kernel cannot hold this array")
        self.grid.itemsize = self.codec.itemsize = self.codec.nbytes = dtype.itemsize
        self.grid.slots = geometry.slots
        self.key_count = min(geometry.slots * geometry.shard_count, INT64_MAX - geometry.slots)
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
                   const int64_t[:, ::1] places, cnp.ndarray array not None):
        cdef int rank = self.grid.rank, extra = array.ndim - rank, axis
        cdef int64_t box, offset, length, count = 0
        cdef const int64_t *strides = <const int64_t *>array.strides + extra
        if (extra < 0 or starts.shape[1] != rank or stops.shape[1] != rank
                or places.shape[1] != array.ndim
                or not starts.shape[0] == stops.shape[0] == places.shape[0]):
            raise ValueError("the boxes do not fit the array")
        for box in range(starts.shape[0]):
            length = sw_count_pieces(&self.grid, &starts[box, 0], &stops[box, 0], MAX_PIECES)
            count = min(count + length, MAX_PIECES)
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

    def plan_table(self, const int64_t[:, ::1] rows, loops, cnp.ndarray array not None):
        cdef const int64_t[::1] chunk_at, array_at
        cdef int64_t lengths[SW_MAX_RANK]
        cdef sw_loop *loop
        cdef int64_t width = rows.shape[1], n
        loops = tuple(map(tuple, loops))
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
                lengths[n] = min(chunk_at.shape[0], array_at.shape[0])
            else:
                loop.chunk_step, loop.array_step = in_chunk, in_array
        if not sw_pieces_fit(&plan.plan.pieces, lengths, sw_span(0, self.codec.nbytes), extent_of(array)):
            raise ValueError("a piece lies outside its chunk, or outside the array in memory")
        plan.loops = loops
        plan.finish()
        return plan

    def sort_points(self, axes, coords, const int64_t[::1] places):
        cdef const int64_t[::1] along
        cdef sw_points points
        cdef int status
        coords = tuple(coords)
        if len(set(axes) & set(range(self.grid.rank))) != len(coords) or len(axes) != len(coords):
            raise ValueError("the points do not fit the array's axes")
        points.grid, points.count, points.rank = &self.grid, places.shape[0], len(coords)
        points.places = &places[0]
        for n in range(points.rank):
            along = coords[n]
            if along.shape[0] != points.count:
                raise ValueError("the points' coordinates differ in number")
            points.axes[n], points.coords[n] = axes[n], &along[0]
        cdef int64_t[:, ::1] table = np.empty((3, points.count), np.int64)
        with nogil:
            status = sw_sort_points(&points, &table[0, 0], &table[1, 0], &table[2, 0])
        if status == EDOM:
            raise ValueError("a point lies outside the stored array")
        if status:
            raise MemoryError() if status == ENOMEM else OSError(status, os.strerror(status))
        return table.base

    def plan_chunks(self, const int64_t[::1] keys):
        cdef Plan plan = self.start(None, 0, keys.shape[0])
        cdef int64_t n
        memset(plan.rows, 0, keys.shape[0] * SW_COUNTS * sizeof(int64_t))
        for n in range(keys.shape[0]):
            plan.rows[n * SW_COUNTS + SW_KEY] = keys[n]
        plan.finish()
        return plan

    cdef int64_t padded_length(self, int axis) noexcept:
        cdef int64_t shard = self.grid.chunks[axis] * self.grid.chunks_per_shard[axis]
        return (self.grid.shape[axis] + shard - 1) // shard * shard

    cdef Plan start(self, cnp.ndarray array, int depth, int64_t count):
        if array is not None and cnp.PyArray_ITEMSIZE(array) != self.grid.itemsize:
            raise ValueError("the array in memory has another item size")
        cdef Plan plan = Plan.__new__(Plan)
        plan.grid, plan.array = self, array
        plan.rows = <int64_t *>allocate(count * (SW_COUNTS + 2 * depth) * sizeof(int64_t))
        plan.plan.codec, plan.plan.foreign = &self.codec, self.foreign
        plan.plan.array = NULL if array is None else <uint8_t *>array.data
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
    cdef sw_shard *visits
    cdef int64_t chunk_count, shard_count
    cdef list spans
    cdef readonly cnp.ndarray array

    def __dealloc__(self):
        cdef int64_t n
        for n in range(self.chunk_count):
            free(self.plan.chunks[n].owned)
            Py_XDECREF(<PyObject *>self.plan.chunks[n].lender)
        for n in range(self.shard_count):
            sw_release_index(self.visits[n].index)
        free(self.rows)
        free(self.plan.chunks)
        free(self.visits)

    cdef int finish(self) except -1:
        """Sort the pieces, and find the chunks and shards that they make up."""
        cdef int64_t pieces = self.plan.pieces.row_count, slots = self.grid.grid.slots
        cdef int64_t n, key, count = 0, shards = 0, shard_end = 0
        if not sw_sort_rows(self.rows, pieces, SW_COUNTS + 2 * self.plan.pieces.depth):
            raise MemoryError()
        cdef sw_chunk *chunks = <sw_chunk *>allocate(pieces * sizeof(sw_chunk))
        self.plan.chunks = chunks
        for n in range(pieces):
            key = sw_row(&self.plan.pieces, n)[SW_KEY]
            if not 0 <= key < self.grid.key_count:
                raise ValueError("a chunk lies outside the stored array")
            if count and key == chunks[count - 1].key:
                chunks[count - 1].last = n + 1
                continue
            if key >= shard_end:
                shards, shard_end = shards + 1, (key // slots + 1) * slots
            chunks[count] = sw_chunk(key, n, n + 1, -1, NULL, 0, 0, -1, NULL, NULL, False)
            count += 1

        self.visits = <sw_shard *>allocate(shards * sizeof(sw_shard))
        memset(self.visits, 0, shards * sizeof(sw_shard))
        self.chunk_count, self.shard_count, shards, shard_end = count, shards, -1, 0
        for n in range(count):
            if chunks[n].key >= shard_end:
                shards += 1
                self.visits[shards].number, self.visits[shards].chunks.start = chunks[n].key // slots, n
                shard_end = (self.visits[shards].number + 1) * slots
            self.visits[shards].chunks.stop = n + 1
        return 0

    cdef int check_range(self, int64_t first, int64_t last) except -1:
        if not 0 <= first <= last <= self.chunk_count:
            raise ValueError(f"the plan has {self.chunk_count} chunks, not {first} to {last}")
        return 0

    cdef int check_whole(self, int64_t first, int64_t last) except -1:
        cdef int64_t n
        self.check_range(first, last)
        for n in range(first, last):
            if self.plan.chunks[n].in_part:
                raise ValueError("only a part of a chunk was supplied")
        return 0

    cdef int check_array(self, bint writing) except -1:
        if self.array is None or (writing and not cnp.PyArray_ISWRITEABLE(self.array)):
            raise ValueError("the array in memory is missing or read-only")
        return 0

    @property
    def shards(self):
        cdef sw_shard *visits = self.visits
        cdef int64_t n
        if self.spans is None:
            self.spans = [(visits[n].number, visits[n].chunks.start, visits[n].chunks.stop)
                          for n in range(self.shard_count)]
        return self.spans

    def keys(self, int64_t first, int64_t last):
        self.check_range(first, last)
        cdef int64_t[::1] keys = np.empty(last - first, np.int64)
        cdef int64_t n
        for n in range(first, last):
            keys[n - first] = self.plan.chunks[n].key
        return keys.base

    def cells(self, int64_t first, int64_t last):
        cdef int64_t n, piece, cells, total = 0
        cdef int level
        self.check_range(first, last)
        for n in range(first, last):
            for piece in range(self.plan.chunks[n].first, self.plan.chunks[n].last):
                cells = 1
                for level in range(self.plan.pieces.depth):
                    cells *= sw_row(&self.plan.pieces, piece)[SW_COUNTS + level]
                total += cells
        return total

    def read_files(self, ShardFiles files not None, entries=None, bint only_indexes=False):
        cdef int64_t n, failed = 0
        cdef sw_shard *shard
        cdef int status
        if self.array is not None:
            self.check_array(True)
        if files.format.slots != self.grid.grid.slots or (self.plan.foreign and self.plan.array):
            raise ValueError("the kernel cannot read these files into this plan")
        for n in range(self.shard_count):
            shard = &self.visits[n]
            sw_release_index(shard.index)
            shard.index, shard.fd, shard.done, shard.in_archive = NULL, -1, False, entries is not None
            if shard.in_archive and entries[n] is not None:
                shard.fd, shard.base, shard.version.size = entries[n]
                if not (0 <= shard.base < MAX_OFFSET and 0 <= shard.version.size < MAX_OFFSET):
                    raise ValueError("a shard lies outside any file")
        self.plan.only_indexes = only_indexes
        with nogil:
            status = sw_read_shards(&files.files, &self.plan, self.visits, self.shard_count,
                                    poll_signals, &failed)
        for n in range(self.chunk_count):
            self.plan.chunks[n].fd = -1
        if status > 0 and status != ENOMEM and not SW_DAMAGED <= status < SW_BAD_SHARD:
            shard = self.visits
            while shard.chunks.stop <= failed:
                shard += 1
            if status < SW_DAMAGED:
                raise UnreadShard(shard.number, OSError(status, os.strerror(status)))
            raise UnreadShard(shard.number, shard_damage(status, &files.format, shard.version.size))
        self.check(status, failed)
        return [self.visits[n].number for n in range(self.shard_count) if self.visits[n].doubtful]

    def indexes(self):
        cdef cnp.npy_intp *shape = [self.grid.grid.slots, 2]
        cdef cnp.ndarray table
        cdef sw_shard *shard
        cdef int64_t n
        found = {}
        for n in range(self.shard_count if self.plan.only_indexes else 0):
            shard = &self.visits[n]
            if shard.index:
                table = cnp.PyArray_SimpleNewFromData(2, shape, cnp.NPY_INT64, shard.index.table)
                cnp.PyArray_CLEARFLAGS(table, cnp.NPY_ARRAY_WRITEABLE)
                cnp.set_array_base(table, HeldIndex.take(shard))
                found[shard.number] = table, shard.version.size
            elif shard.version.size and self.grid.grid.slots == 1:
                found[shard.number] = np.array([[0, shard.version.size]], np.int64), shard.version.size
        self.plan.only_indexes = False
        return found

    def locate(self, int64_t first, int64_t last, cnp.ndarray index, int fd=-1, int64_t base=0):
        cdef const int64_t *entries = NULL
        cdef const int64_t *entry
        cdef int64_t n, slots = self.grid.grid.slots
        cdef sw_chunk *chunk
        self.check_range(first, last)
        if index is not None:
            if cnp.PyArray_NBYTES(index) != 16 * slots or not cnp.PyArray_ISCARRAY_RO(index):
                raise ValueError("the index does not fit the shard")
            entries = <const int64_t *>index.data
        for n in range(first, last):
            chunk = &self.plan.chunks[n]
            chunk.fd, chunk.memory, chunk.length, chunk.in_part = fd, NULL, -1, False
            lend(chunk, None)
            if entries and (entry := entries + 2 * (chunk.key % slots))[1] >= 0:
                if not 0 <= (base | entry[0] | entry[1]) < MAX_OFFSET:
                    raise ValueError("a chunk lies outside any file")
                chunk.offset, chunk.length = base + entry[0], entry[1]

    def requests(self, int64_t first, int64_t last, int64_t gap, int64_t limit):
        cdef sw_span span
        cdef int64_t end
        self.check_range(first, last)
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
        self.check_range(first, last)
        if not 0 <= start < MAX_OFFSET:
            raise ValueError("these bytes lie outside any file")
        for n in range(first, last):
            chunk = &self.plan.chunks[n]
            if chunk.length >= 0:
                span = sw_stored_span(&self.plan, chunk)
                self.check(SW_TRUNCATED if span.start < start or span.stop > start + view.len else 0, n)
                chunk.memory, chunk.memory_start = <const uint8_t *>view.buf, start
                chunk.in_part = chunk.offset < start or chunk.offset + chunk.length > start + view.len
                lend(chunk, data)

    def release(self, int64_t first, int64_t last):
        self.locate(first, last, None)

    def stored(self, int64_t first, int64_t last):
        self.check_whole(first, last)
        cdef int64_t[::1] lengths = np.empty(last - first, np.int64)
        cdef int64_t n, total = 0
        cdef sw_chunk *chunk
        cdef int status = 0
        for n in range(first, last):
            self.check(SW_BAD_LENGTH if sw_is_too_long(&self.plan, &self.plan.chunks[n]) else 0, n)
            lengths[n - first] = self.plan.chunks[n].length
            total = min(total + max(0, self.plan.chunks[n].length), MAX_OFFSET)
        cdef bytes data = PyBytes_FromStringAndSize(NULL, total)
        cdef uint8_t *to = <uint8_t *><char *>data
        with nogil:
            for n in range(first, last):
                chunk = &self.plan.chunks[n]
                if chunk.length <= 0:
                    continue
                if chunk.memory:
                    memcpy(to, chunk.memory + (chunk.offset - chunk.memory_start), chunk.length)
                else:
                    status = sw_read_fully(chunk.fd, to, chunk.length, chunk.offset)
                if status:
                    break
                to += chunk.length
        self.check(status, n if status else 0)
        return lengths.base, data

    def compact(self, int64_t first, int64_t last):
        cdef bytes data = self.stored(first, last)[1]
        cdef int64_t n, at = 0
        cdef sw_chunk *chunk
        for n in range(first, last):
            chunk = &self.plan.chunks[n]
            chunk.memory, chunk.memory_start, chunk.offset = data, 0, at
            lend(chunk, data)
            at += max(0, chunk.length)

    def read(self, int64_t first, int64_t last):
        cdef int64_t failed = first
        cdef int status
        self.check_range(first, last)
        self.check_array(True)
        with nogil:
            status = sw_read(&self.plan, first, last, poll_signals, &failed)
        self.check(status, failed)

    def encode(self, int64_t first, int64_t last):
        self.check_whole(first, last)
        self.check_array(False)
        cdef int64_t failed = first, n, group = max(1, GROUP_BYTES // self.plan.codec.nbytes)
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


@cython.final
@cython.internal
cdef class HeldIndex:
    """Keeps an index alive for the array that shows it, even if the cache drops it."""
    cdef sw_cached *index

    @staticmethod
    cdef HeldIndex take(sw_shard *shard):
        cdef HeldIndex held = HeldIndex.__new__(HeldIndex)
        held.index, shard.index = shard.index, NULL
        return held

    def __dealloc__(self):
        sw_release_index(self.index)


cdef void lend(sw_chunk *chunk, lender) noexcept:
    """Keep `lender` alive for this chunk, in place of its last one."""
    cdef PyObject *last = <PyObject *>chunk.lender
    chunk.lender = NULL
    if lender is not None:
        Py_INCREF(lender)
        chunk.lender = <void *>lender
    Py_XDECREF(last)


cdef sw_span extent_of(cnp.ndarray array) noexcept:
    """The bytes around its first element that an array reaches."""
    cdef sw_span span = sw_span(0, cnp.PyArray_ITEMSIZE(array) if cnp.PyArray_SIZE(array) else 0)
    cdef int axis
    for axis in range(array.ndim if span.stop else 0):
        span.start += min(0, (array.shape[axis] - 1) * array.strides[axis])
        span.stop += max(0, (array.shape[axis] - 1) * array.strides[axis])
    return span


cdef object view_of(sw_segment segment, owners):
    cdef cnp.npy_intp length = segment.length
    cdef cnp.ndarray view = cnp.PyArray_SimpleNewFromData(1, &length, cnp.NPY_UINT8, <void *>segment.start)
    cnp.set_array_base(view, owners)
    return memoryview(view)
