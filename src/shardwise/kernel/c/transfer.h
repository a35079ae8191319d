/* Work through a plan's chunks on all cores. */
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
} sw_chunk;

typedef struct {
    const sw_codec *codec;
    sw_pieces pieces;
    sw_chunk *chunks;
    uint8_t *array;
    bool foreign; /* The caller decodes, so a stored chunk is only ever of use whole. */
} sw_plan;

/* Which stored bytes a read of this chunk needs. */
sw_span sw_stored_span(const sw_plan *plan, const sw_chunk *chunk);

/* Put chunks of one shard in stored order, with absent ones first. */
void sw_sort_chunks(sw_chunk *chunks, int64_t count);

/* The end of the request that starts at chunk `first`: neighbours are merged over at most `gap`
 * unwanted bytes, up to `limit` bytes. Absent chunks make a request of no bytes. */
int64_t sw_next_request(const sw_plan *plan, int64_t first, int64_t last, int64_t gap,
                        int64_t limit, sw_span *span);

/* How chunks in files are merged: enough to spare tiny chunks a system call each. */
enum { SW_FILE_GAP = 4 << 10, SW_FILE_LIMIT = 32 << 10 };

int sw_read_fully(int fd, uint8_t *to, int64_t size, int64_t offset);

/* Decode chunks `first` to `last` into the array. On damage, `failed` is the chunk. */
int sw_read(const sw_plan *plan, int64_t first, int64_t last, sw_poll poll, int64_t *failed);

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
