/* Each part of the points is dealt out to buckets of neighbouring keys, and each bucket is sorted. */
#include "points.h"

#include <errno.h>
#include <stdlib.h>

#include "bytes.h"
#include "pool.h"

enum { PART_POINTS = 4096, MAX_PARTS = 128, BUCKETS = 512 };

typedef struct { int64_t key, in_chunk, place; } point;

typedef struct {
    const sw_points *points;
    int64_t *keys, *in_chunk, *places;
    point *dealt;
    int64_t parts, buckets, least;
    int shift;
    sw_span key_range[MAX_PARTS];
    int64_t *next; /* For each part and bucket: first a count, then where its next point goes. */
} sorting;

static sw_span part_of(const sorting *sorting, int64_t part) {
    int64_t count = sorting->points->count;
    return (sw_span){count * part / sorting->parts, count * (part + 1) / sorting->parts};
}

static int64_t *next_of(const sorting *sorting, int64_t part, int64_t key) {
    return &sorting->next[part * sorting->buckets + ((key - sorting->least) >> sorting->shift)];
}

static int locate(void *context, int64_t part) {
    sorting *sorting = context;
    const sw_points *points = sorting->points;
    const sw_grid *grid = points->grid;
    sw_span span = part_of(sorting, part), range = {INT64_MAX, 0};
    for (int64_t n = span.start; n < span.stop; n++) {
        int64_t key = 0, offset = 0;
        for (int at = 0; at < points->rank; at++) {
            int axis = points->axes[at];
            uint64_t coord = sw_load64(points->coords[at] + n * points->steps[at]);
            uint64_t per_shard = grid->chunks_per_shard[axis];
            if (coord >= (uint64_t)grid->shape[axis]) return EDOM;
            uint64_t chunk = coord / grid->chunks[axis];
            key += chunk / per_shard * grid->shard_keys[axis] + chunk % per_shard * grid->slot_keys[axis];
            offset += coord % grid->chunks[axis] * grid->strides[axis];
        }
        sorting->keys[n] = key, sorting->in_chunk[n] = offset;
        range = (sw_span){sw_min(range.start, key), sw_max(range.stop, key)};
    }
    sorting->key_range[part] = range;
    return 0;
}

static int count_part(void *context, int64_t part) {
    const sorting *sorting = context;
    sw_span span = part_of(sorting, part);
    for (int64_t n = span.start; n < span.stop; n++) ++*next_of(sorting, part, sorting->keys[n]);
    return 0;
}

static int deal(void *context, int64_t part) {
    const sorting *sorting = context;
    sw_span span = part_of(sorting, part);
    for (int64_t n = span.start; n < span.stop; n++)
        sorting->dealt[(*next_of(sorting, part, sorting->keys[n]))++] =
            (point){sorting->keys[n], sorting->in_chunk[n], sorting->points->places[n]};
    return 0;
}

static bool is_before(const point *a, const point *b) {
    return (a->key < b->key) | ((a->key == b->key) & (a->in_chunk < b->in_chunk));
}

/* A merge sort. Returns whichever of the two buffers holds the result. */
static point *sort(point *from, point *to, int64_t count) {
    for (int64_t run = 1; run < count; run *= 2) {
        for (point *out = to, *left = from; out < to + count;) {
            point *middle = left + sw_min(run, from + count - left), *right = middle;
            point *end = middle + sw_min(run, from + count - middle);
            while (left < middle && right < end) {
                bool takes_right = is_before(right, left);
                *out++ = *(takes_right ? right : left);
                right += takes_right, left += !takes_right;
            }
            while (left < middle) *out++ = *left++;
            while (right < end) *out++ = *right++;
            left = end;
        }
        point *spare = from;
        from = to, to = spare;
    }
    return from;
}

static int sort_bucket(void *context, int64_t bucket) {
    const sorting *sorting = context;
    const int64_t *ends = &sorting->next[(sorting->parts - 1) * sorting->buckets];
    int64_t start = bucket ? ends[bucket - 1] : 0, count = ends[bucket] - start;
    point *spare = malloc((count + 1) * sizeof(point));
    if (!spare) return ENOMEM;
    const point *sorted = sort(sorting->dealt + start, spare, count);
    for (int64_t n = start; n < start + count; n++, sorted++) {
        sorting->keys[n] = sorted->key, sorting->in_chunk[n] = sorted->in_chunk;
        sorting->places[n] = sorted->place;
    }
    free(spare);
    return 0;
}

static int deal_and_sort(sorting *sorting) {
    int64_t most = 0, at = 0;
    for (int64_t part = 0; part < sorting->parts; part++) {
        sorting->least = sw_min(sorting->least, sorting->key_range[part].start);
        most = sw_max(most, sorting->key_range[part].stop);
    }
    while ((most - sorting->least) >> sorting->shift >= sorting->buckets) sorting->shift++;
    int status = sw_parallel(count_part, sorting, sorting->parts, true, NULL);
    for (int64_t bucket = 0; bucket < sorting->buckets; bucket++)
        for (int64_t part = 0; part < sorting->parts; part++) {
            int64_t *next = &sorting->next[part * sorting->buckets + bucket], count = *next;
            *next = at, at += count;
        }
    if (!status) status = sw_parallel(deal, sorting, sorting->parts, true, NULL);
    return status ? status : sw_parallel(sort_bucket, sorting, sorting->buckets, true, NULL);
}

int sw_sort_points(const sw_points *points, int64_t *keys, int64_t *in_chunk, int64_t *places) {
    if (!points->count) return 0;
    sorting sorting = {points, keys, in_chunk, places, malloc(points->count * sizeof(point)),
                       sw_min(MAX_PARTS, sw_ceil_div(points->count, PART_POINTS))};
    sorting.buckets = sorting.parts > 1 ? BUCKETS : 1, sorting.least = INT64_MAX;
    sorting.next = calloc(sorting.parts * sorting.buckets, sizeof(int64_t));
    int status = sorting.dealt && sorting.next ? 0 : ENOMEM;
    if (!status) status = sw_parallel(locate, &sorting, sorting.parts, true, NULL);
    if (!status) status = deal_and_sort(&sorting);
    free(sorting.dealt);
    free(sorting.next);
    return status;
}
