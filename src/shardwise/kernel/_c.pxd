# What the headers in c/ declare.
from libc.stdint cimport int64_t, uint8_t, uint32_t

from shardwise.kernel._files cimport sw_latency

cdef extern from "<stdbool.h>":
    ctypedef bint cbool "bool"

cdef extern from "c/status.h" nogil:
    enum: SW_DAMAGED, SW_TRUNCATED, SW_BAD_LENGTH
    enum: SW_BAD_SHARD, SW_EMPTY_SHARD, SW_SHORT_SHARD, SW_BAD_INDEX_CHECKSUM
    const char *sw_damage(int status)

cdef extern from "c/bytes.h" nogil:
    uint32_t sw_crc32c(const uint8_t *data, int64_t size)

cdef extern from "c/pool.h" nogil:
    enum: SW_INTERRUPTED
    ctypedef int (*sw_poll)() noexcept nogil
    ctypedef int (*sw_task)(void *context, int64_t index) noexcept nogil
    void sw_set_threads(int threads)
    int64_t sw_shareable_ns()
    int sw_parallel(sw_task task, void *context, int64_t count, cbool share, sw_poll poll)

cdef extern from "c/pieces.h" nogil:
    enum: SW_MAX_RANK, SW_KEY, SW_COUNTS
    ctypedef struct sw_loop:
        int64_t chunk_step, array_step
        const int64_t *chunk_at
        const int64_t *array_at
    ctypedef struct sw_pieces:
        const int64_t *rows
        int64_t row_count, itemsize
        int depth
        sw_loop loops[SW_MAX_RANK]
    ctypedef struct sw_span:
        int64_t start, stop
    const int64_t *sw_row(const sw_pieces *pieces, int64_t number)
    cbool sw_pieces_fit(const sw_pieces *, const int64_t *table_lengths, sw_span chunk, sw_span array)

cdef extern from "c/codec.h" nogil:
    ctypedef enum sw_method:
        SW_RAW, SW_ZSTD, SW_GZIP, SW_ZLIB, SW_LZ4, SW_LZ4HC, SW_BLOSCLZ
    ctypedef enum sw_shuffle:
        SW_NO_SHUFFLE, SW_BYTE_SHUFFLE, SW_BIT_SHUFFLE
    ctypedef struct sw_codec:
        int64_t nbytes, itemsize
        const uint8_t *fill
        int swap_unit
        cbool inner_crc, outer_crc, zstd_checksum, blosc
        sw_method method
        int level
        sw_shuffle shuffle
        int64_t typesize, blocksize
    cbool sw_is_valid(const sw_codec *codec)
    int64_t sw_encoded_bound(const sw_codec *codec)

cdef extern from "c/boxes.h" nogil:
    ctypedef struct sw_grid:
        int rank
        int64_t itemsize, slots
        int64_t shape[SW_MAX_RANK]
        int64_t chunks[SW_MAX_RANK]
        int64_t chunks_per_shard[SW_MAX_RANK]
        int64_t shard_keys[SW_MAX_RANK]
        int64_t slot_keys[SW_MAX_RANK]
        int64_t strides[SW_MAX_RANK]
        int order[SW_MAX_RANK]
    int64_t sw_count_pieces(const sw_grid *, const int64_t *start, const int64_t *stop,
                            int64_t limit)
    int64_t *sw_cut_box(const sw_grid *, const int64_t *start, const int64_t *stop,
                        int64_t offset, const int64_t *strides, int64_t *rows)
    cbool sw_sort_rows(int64_t *rows, int64_t count, int width)

cdef extern from "c/points.h" nogil:
    ctypedef struct sw_points:
        const sw_grid *grid
        int64_t count
        int rank
        int axes[SW_MAX_RANK]
        const uint8_t *coords[SW_MAX_RANK]
        int64_t steps[SW_MAX_RANK]
        const int64_t *places
    int sw_sort_points(const sw_points *, int64_t *keys, int64_t *in_chunk, int64_t *places)

cdef extern from "c/transfer.h" nogil:
    enum: SW_FILE_GAP
    ctypedef struct sw_chunk:
        int64_t key, first, last
        int fd
        const uint8_t *memory
        int64_t memory_start, offset, length
        uint8_t *owned
        void *lender
        cbool in_part
    ctypedef struct sw_plan:
        cbool foreign, only_indexes
        const sw_codec *codec
        sw_pieces pieces
        sw_chunk *chunks
        uint8_t *array
    ctypedef struct sw_segment:
        const uint8_t *start
        int64_t length
    int64_t sw_cells(const sw_plan *, sw_span chunks)
    sw_span sw_stored_span(const sw_plan *, const sw_chunk *)
    cbool sw_is_too_long(const sw_plan *, const sw_chunk *)
    int sw_read_fully(int fd, uint8_t *to, int64_t size, int64_t offset)
    int sw_write(const sw_plan *, int64_t first, int64_t last, int64_t group, uint8_t *arena,
                 sw_segment *segments, int64_t *lengths, sw_poll poll, int64_t *failed)

cdef extern from "c/requests.h" nogil:
    enum: SW_FILE_LIMIT, SW_SERVER_GAP, SW_SERVER_LIMIT
    void sw_sort_chunks(sw_chunk *chunks, int64_t count)
    int64_t sw_next_request(const sw_plan *, int64_t first, int64_t last, int64_t gap,
                            int64_t limit, sw_span *span)
    int sw_read(const sw_plan *, int64_t first, int64_t last, sw_poll poll, int64_t *failed)

cdef extern from "c/index.h" nogil:
    ctypedef struct sw_index_format:
        int64_t slots, nbytes
        int rank
        int64_t shape[SW_MAX_RANK + 1]
        int64_t strides[SW_MAX_RANK + 1]
        cbool transposed, big_endian, checksum, at_end
    int sw_check_shard_size(const sw_index_format *, int64_t shard_size)
    int sw_decode_index(const sw_index_format *, int64_t shard_size, const uint8_t *stored,
                        int64_t *table)

cdef extern from "c/index_cache.h" nogil:
    enum: SW_LEAST_CACHE_BYTES
    ctypedef struct sw_version:
        int64_t device, inode, size, modified_ns, changed_ns
    ctypedef struct sw_owner:
        pass
    ctypedef struct sw_cached:
        int64_t *table
    void sw_set_cache_bytes(int64_t nbytes)
    void sw_register_owner(sw_owner *)
    void sw_drop_owner(sw_owner *)
    void sw_drop_index(sw_owner *, int64_t shard)
    void sw_release_index(sw_cached *)

cdef extern from "c/shard_reader.h" nogil:
    enum: SW_MAX_STEM
    ctypedef struct sw_files:
        const char *stem
        int64_t root_length
        char separator
        int rank
        int64_t grid[SW_MAX_RANK]
        const sw_index_format *index
        sw_latency *latency
        cbool on_server
        sw_owner owner
    ctypedef struct sw_shard:
        int64_t number
        sw_span chunks
        cbool in_archive, doubtful, done
        int fd
        int64_t base
        sw_version version
        sw_cached *index
    int sw_read_shards(sw_files *, const sw_plan *, sw_shard *shards, int64_t count, sw_poll poll,
                       int64_t *failed)

cdef extern from "c/shard_writer.h" nogil:
    int sw_write_shards(sw_files *, const sw_plan *, sw_shard *shards, int64_t count, cbool sync,
                        sw_poll poll)

cdef extern from "c/file_facts.h" nogil:
    ctypedef struct sw_file_facts:
        pass
    int sw_stat_files(const char **paths, sw_file_facts *, int64_t count, cbool waits, sw_poll poll)
