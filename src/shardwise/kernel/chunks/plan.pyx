# Part of _chunks.pyx: run a plan, which reads, decodes or encodes its chunks.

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
        self.check_range(first, last)
        return sw_cells(&self.plan, sw_span(first, last))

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

    def write_files(self, ShardFiles files not None, bint sync, check):
        cdef int64_t n, count, first = 0
        cdef int64_t step = self.shard_count if is_main_thread() else UNCHECKED_SHARDS
        cdef int status
        self.check_array(False)
        if files.format.slots != self.grid.grid.slots or self.plan.foreign:
            raise ValueError("the kernel cannot write this plan to these files")
        self.release(0, self.chunk_count)
        for n in range(self.shard_count):
            self.visits[n].done = False
        while count := min(step, self.shard_count - first):
            check()
            with nogil:
                status = sw_write_shards(&files.files, &self.plan, self.visits + first, count, sync,
                                         poll_signals)
            for n in range(first, first + count):
                if self.visits[n].done:
                    sw_drop_index(&files.files.owner, self.visits[n].number)
            self.check(status, 0)
            first += count
        return [span for n, span in enumerate(self.shards) if not self.visits[n].done]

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
            return lengths, [
                view_of(segments[n], arena, self.array) for n in range(groups) if segments[n].length
            ]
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


cdef void lend(sw_chunk *chunk, lender) noexcept:
    """Keep `lender` alive for this chunk, in place of its last one."""
    cdef PyObject *last = <PyObject *>chunk.lender
    chunk.lender = NULL
    if lender is not None:
        Py_INCREF(lender)
        chunk.lender = <void *>lender
    Py_XDECREF(last)


cdef object view_of(sw_segment segment, cnp.ndarray arena, source):
    """It keeps alive only the one that it lies in, so that a source that was encoded can go."""
    cdef bint is_encoded = <size_t>segment.start - <size_t>arena.data < <size_t>arena.shape[0]
    cdef cnp.npy_intp length = segment.length
    cdef cnp.ndarray view = cnp.PyArray_SimpleNewFromData(1, &length, cnp.NPY_UINT8, <void *>segment.start)
    cnp.set_array_base(view, arena if is_encoded else source)
    return memoryview(view)
