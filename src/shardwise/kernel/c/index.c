#include "index.h"

#include "bytes.h"
#include "status.h"

int sw_check_shard_size(const sw_index_format *format, int64_t shard_size) {
    return shard_size <= 0 ? SW_EMPTY_SHARD : shard_size < format->nbytes ? SW_SHORT_SHARD : SW_OK;
}

/* The sign bit gathers every comparison, so that the loop has no branch. */
int sw_check_entries(const sw_index_format *format, int64_t shard_size, const int64_t *entries,
                     int64_t count) {
    uint64_t start = format->at_end ? 0 : format->nbytes, outside = 0;
    uint64_t stop = shard_size - format->nbytes + start;
    for (int64_t n = 0; n < count; n++) {
        uint64_t offset = entries[2 * n], length = entries[2 * n + 1];
        uint64_t negative = offset | length | (offset - start) | (stop - offset) |
                            (stop - offset - length);
        uint64_t present = ~(offset & length);
        outside |= negative & (present | -present);
    }
    return outside >> 63 ? SW_BAD_INDEX_ENTRY : SW_OK;
}

static void transpose(const sw_index_format *format, const uint8_t *stored, int64_t *table) {
    int64_t coords[SW_MAX_RANK + 1] = {0}, at = 0;
    for (int64_t n = 0; n < 2 * format->slots; n++) {
        memcpy(&table[n], stored + 8 * at, 8);
        for (int axis = format->rank - 1; axis >= 0; axis--) {
            at += format->strides[axis];
            if (++coords[axis] < format->shape[axis]) break;
            at -= coords[axis] * format->strides[axis], coords[axis] = 0;
        }
    }
}

int sw_decode_index(const sw_index_format *format, int64_t shard_size, const uint8_t *stored,
                    int64_t *table) {
    int64_t nbytes = 16 * format->slots;
    if (format->checksum && sw_crc32c(stored, nbytes) != sw_load32(stored + nbytes))
        return SW_BAD_INDEX_CHECKSUM;
    if (format->transposed) transpose(format, stored, table);
    else if (stored != (uint8_t *)table) memcpy(table, stored, nbytes);
    if (format->big_endian) sw_swap((uint8_t *)table, nbytes, 8);
    return sw_check_entries(format, shard_size, table, format->slots);
}
