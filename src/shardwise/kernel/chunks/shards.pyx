# Part of _chunks.pyx: the indexes of shards, and where their files lie.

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


def stat_files(str root, list keys, bint waits):
    cdef bytes joined = os.fsencode(f"{root}/" + f"\0{root}/".join(keys))
    cdef int64_t n, count = len(keys)
    if joined.count(0) != max(0, count - 1):
        raise ValueError("a path holds a NUL character")
    cdef cnp.ndarray table = np.full((count, 4), -1, np.int64)
    cdef const char **paths = <const char **>allocate(count * sizeof(char *))
    cdef const char *path = joined
    with nogil:
        for n in range(count):
            paths[n] = path
            path += strlen(path) + 1
        sw_stat_files(paths, <sw_file_facts *>table.data, count, waits, poll_signals)
    free(paths)
    pass_on_interrupt()
    return table
