/* Cut boxes of an array into pieces, one for each chunk that a box touches. */
#pragma once
#include "pieces.h"

/* A chunk's key is its shard's number times the chunks in a shard, plus its slot in the shard.
 * Shards and slots are numbered in C order. */
typedef struct {
    int rank;
    int64_t itemsize, slots;
    int64_t shape[SW_MAX_RANK], chunks[SW_MAX_RANK], chunks_per_shard[SW_MAX_RANK];
    int64_t shard_keys[SW_MAX_RANK], slot_keys[SW_MAX_RANK]; /* A key's step along each axis. */
    int64_t strides[SW_MAX_RANK];                            /* In a decoded chunk. */
    int order[SW_MAX_RANK];                                  /* Axes by falling stride. */
} sw_grid;

/* Counts no further than `limit`. */
int64_t sw_count_pieces(const sw_grid *grid, const int64_t *start, const int64_t *stop,
                        int64_t limit);

/* Write the rows of a box whose corner lies at `offset` in an array with these `strides`.
 * Returns the end of those rows. */
int64_t *sw_cut_box(const sw_grid *grid, const int64_t *start, const int64_t *stop,
                    int64_t offset, const int64_t *strides, int64_t *rows);

/* Sort rows by key, keeping equal keys in order. Returns false without memory. */
bool sw_sort_rows(int64_t *rows, int64_t count, int width);
