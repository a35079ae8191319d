/* Move a plan's chunks between their stored bytes and the array. */
#pragma once
#include "codec.h"
#include "pool.h"

/* Where a chunk is stored: in a file, or else in memory that starts at byte `memory_start`.
 * A chunk that is not stored has a negative length. */
typedef struct {
    int64_t key, first, last; /* Its pieces. */
    int fd;
    const uint8_t *memory;
    int64_t memory_start, offset, length;
    uint8_t *owned; /* Memory that was allocated for this chunk and its neighbours. */
    void *lender;   /* The caller's own note of who keeps `memory` alive. */
    bool in_part;   /* `memory` holds only the span that a read needs. */
} sw_chunk;

typedef struct {
    const sw_codec *codec;
    sw_pieces pieces;
    sw_chunk *chunks;
    uint8_t *array; /* NULL if chunks are only fetched into memory. */
    bool foreign; /* The caller decodes, so a stored chunk is only ever of use whole. */
    bool only_indexes; /* Each chunk stands for its shard, and is not read. */
} sw_plan;

/* Which stored bytes a read of this chunk needs. */
sw_span sw_stored_span(const sw_plan *plan, const sw_chunk *chunk);

/* How many cells the pieces of these chunks have. */
int64_t sw_cells(const sw_plan *plan, sw_span chunks);

/* Whether a chunk's stored bytes are its cells. */
bool sw_is_plain_chunk(const sw_plan *plan, const sw_chunk *chunk);

/* No codec expands this much, and a damaged index must not make us allocate at will. */
static inline bool sw_is_too_long(const sw_plan *plan, const sw_chunk *chunk) {
    return !plan->foreign && chunk->length > 2 * plan->codec->nbytes + (1 << 20);
}

/* Unwanted bytes that are worth reading to spare a system call. */
enum { SW_FILE_GAP = 4 << 10 };

/* Read exactly `size` bytes: on this thread, or with other cores helping to copy many. */
int sw_read_range(int fd, uint8_t *to, int64_t size, int64_t offset);
int sw_read_fully(int fd, uint8_t *to, int64_t size, int64_t offset);

/* Decode one chunk into the array. */
int sw_read_chunk(const sw_plan *plan, const sw_chunk *chunk);

/* A failure keeps its chunk and its status together, whichever thread reports last. */
enum { SW_STATUS_RANGE = 4096 };

static inline int sw_fail(_Atomic int64_t *failure, int64_t chunk, int status) {
    *failure = chunk * SW_STATUS_RANGE + status;
    return status;
}

/* The status of parallel work that ended with `result`, and its chunk in `failed`. */
static inline int sw_report(int result, int64_t failure, int64_t *failed) {
    if (result <= 0 || !failure) return result;
    *failed = failure / SW_STATUS_RANGE;
    return failure % SW_STATUS_RANGE;
}

/* Encoded chunks that follow each other in memory. */
typedef struct {
    const uint8_t *start;
    int64_t length;
} sw_segment;

/* Encode chunks `first` to `last`: their stored cells, overlaid with the array's. Each `group` of
 * them becomes one segment, in `arena` (which has sw_encoded_bound bytes for each chunk) or in
 * the array itself. `lengths` gets 0 for a chunk that is all fill value. */
int sw_write(const sw_plan *plan, int64_t first, int64_t last, int64_t group, uint8_t *arena,
             sw_segment *segments, int64_t *lengths, sw_poll poll, int64_t *failed);
