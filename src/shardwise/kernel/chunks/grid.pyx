# Part of _chunks.pyx: turn a request into a plan.

cdef dict METHODS = {"raw": SW_RAW, "zstd": SW_ZSTD, "gzip": SW_GZIP, "zlib": SW_ZLIB,
                     "lz4": SW_LZ4, "lz4hc": SW_LZ4HC, "blosclz": SW_BLOSCLZ}
cdef dict SHUFFLES = {"noshuffle": SW_NO_SHUFFLE, "shuffle": SW_BYTE_SHUFFLE,
                      "bitshuffle": SW_BIT_SHUFFLE}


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
        cdef const int64_t[:] along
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
            points.axes[n], points.coords[n] = axes[n], <const uint8_t *>&along[0]
            points.steps[n] = along.strides[0]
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


cdef sw_span extent_of(cnp.ndarray array) noexcept:
    """The bytes around its first element that an array reaches."""
    cdef sw_span span = sw_span(0, cnp.PyArray_ITEMSIZE(array) if cnp.PyArray_SIZE(array) else 0)
    cdef int axis
    for axis in range(array.ndim if span.stop else 0):
        span.start += min(0, (array.shape[axis] - 1) * array.strides[axis])
        span.stop += max(0, (array.shape[axis] - 1) * array.strides[axis])
    return span
