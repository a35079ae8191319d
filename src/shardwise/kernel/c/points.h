/* Put scattered points in the order of their chunks, on all cores. */
#pragma once
#include "boxes.h"

typedef struct {
    const sw_grid *grid;
    int64_t count;
    int rank; /* Of the axes that the points have coordinates on. */
    int axes[SW_MAX_RANK];
    const uint8_t *coords[SW_MAX_RANK]; /* 64-bit numbers, so many bytes apart: */
    int64_t steps[SW_MAX_RANK];
    const int64_t *places; /* Each one's offset in the array in memory. */
} sw_points;

/* Write each point's key, offset in its chunk and place, sorted by the first two. Equal points
 * keep their order. Returns 0, ENOMEM, or EDOM if one lies outside the array. */
int sw_sort_points(const sw_points *points, int64_t *keys, int64_t *in_chunk, int64_t *places);
