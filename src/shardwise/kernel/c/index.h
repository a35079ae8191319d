/* The table that says where each chunk lies in its shard. */
#pragma once
#include "pieces.h"

/* The stored table has an axis for each of the shard's, and a last one for offset and length. */
typedef struct {
    int64_t slots, nbytes; /* Without sharding there is one slot, and no bytes. */
    int rank;
    int64_t shape[SW_MAX_RANK + 1], strides[SW_MAX_RANK + 1]; /* Strides count numbers. */
    bool transposed, big_endian, checksum, at_end;
} sw_index_format;

/* Whether the stored bytes begin with the table as it lies in memory. */
static inline bool sw_is_plain_index(const sw_index_format *format) {
    return !format->transposed && !format->big_endian;
}

static inline int64_t sw_index_start(const sw_index_format *format, int64_t shard_size) {
    return format->at_end ? shard_size - format->nbytes : 0;
}

/* SW_OK if a shard of this size can hold its index. */
int sw_check_shard_size(const sw_index_format *format, int64_t shard_size);

/* SW_OK if each of `count` pairs of offset and length is absent, or lies in the chunks' bytes. */
int sw_check_entries(const sw_index_format *format, int64_t shard_size, const int64_t *entries,
                     int64_t count);

/* Check a stored index, and write its pairs to `table`. For a plain one that may be `stored`. */
int sw_decode_index(const sw_index_format *format, int64_t shard_size, const uint8_t *stored,
                    int64_t *table);
