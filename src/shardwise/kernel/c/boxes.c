#include "boxes.h"

#include <stdlib.h>

#include "bytes.h"

int64_t sw_count_pieces(const sw_grid *grid, const int64_t *start, const int64_t *stop,
                        int64_t limit) {
    int64_t count = 1;
    for (int axis = 0; axis < grid->rank; axis++) {
        if (stop[axis] <= start[axis]) return 0;
        int64_t along = (stop[axis] - 1) / grid->chunks[axis] - start[axis] / grid->chunks[axis] + 1;
        if (__builtin_mul_overflow(count, along, &count) || count > limit) count = limit;
    }
    return count;
}

typedef struct {
    const sw_grid *grid;
    const int64_t *start, *stop, *strides;
    int64_t *rows, counts[SW_MAX_RANK];
} cutter;

static void cut(cutter *cutter, int level, int64_t key, int64_t in_chunk, int64_t in_array) {
    const sw_grid *grid = cutter->grid;
    if (level == grid->rank) {
        int64_t *row = cutter->rows;
        row[SW_KEY] = key, row[SW_CHUNK_OFFSET] = in_chunk, row[SW_ARRAY_OFFSET] = in_array;
        for (int n = 0; n < level; n++)
            row[SW_COUNTS + n] = cutter->counts[n], row[SW_COUNTS + level + n] = 0;
        cutter->rows += SW_COUNTS + 2 * level;
        return;
    }
    int axis = grid->order[level];
    int64_t size = grid->chunks[axis], per_shard = grid->chunks_per_shard[axis];
    int64_t start = cutter->start[axis], chunk = start / size;
    int64_t shard = chunk / per_shard, slot = chunk % per_shard, inside = start % size;
    for (int64_t at = start; at < cutter->stop[axis]; at += cutter->counts[level], inside = 0) {
        cutter->counts[level] = sw_min(size - inside, cutter->stop[axis] - at);
        cut(cutter, level + 1, key + shard * grid->shard_keys[axis] + slot * grid->slot_keys[axis],
            in_chunk + inside * grid->strides[axis],
            in_array + (at - start) * cutter->strides[axis]);
        if (++slot == per_shard) slot = 0, shard++;
    }
}

int64_t *sw_cut_box(const sw_grid *grid, const int64_t *start, const int64_t *stop,
                    int64_t offset, const int64_t *strides, int64_t *rows) {
    cutter cutter = {.grid = grid, .start = start, .stop = stop, .strides = strides, .rows = rows};
    if (sw_count_pieces(grid, start, stop, 1)) cut(&cutter, 0, 0, 0, offset);
    return cutter.rows;
}

typedef struct { int64_t key, row; } entry;

bool sw_sort_rows(int64_t *rows, int64_t count, int width) {
    bool sorted = true;
    uint64_t varying = 0;
    for (int64_t n = 1; n < count; n++) {
        sorted &= rows[(n - 1) * width] <= rows[n * width];
        varying |= rows[n * width] ^ rows[0];
    }
    if (sorted) return true;

    int64_t *copy = malloc(count * (width * sizeof(int64_t) + 2 * sizeof(entry)));
    if (!copy) return false;
    entry *from = (entry *)(copy + count * width), *to = from + count;
    for (int64_t n = 0; n < count; n++) from[n] = (entry){rows[n * width], n};
    for (int shift = 0; shift < 64; shift += 8) { /* A radix sort on the bytes that differ. */
        if (!(varying >> shift & 255)) continue;
        int64_t place[257] = {0};
        for (int64_t n = 0; n < count; n++) place[(from[n].key >> shift & 255) + 1]++;
        for (int digit = 1; digit < 256; digit++) place[digit] += place[digit - 1];
        for (int64_t n = 0; n < count; n++) to[place[from[n].key >> shift & 255]++] = from[n];
        entry *spare = from;
        from = to, to = spare;
    }
    memcpy(copy, rows, count * width * sizeof(int64_t));
    for (int64_t n = 0; n < count; n++)
        memcpy(rows + n * width, copy + from[n].row * width, width * sizeof(int64_t));
    free(copy);
    return true;
}
