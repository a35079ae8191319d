/* Reductions that skip NaN, along the middle axis of a C-ordered (outer, length, inner) array. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* What the two accumulators, `a` and `b`, become. */
typedef enum {
    SW_SUMS,     /* The sum of the weights, and that of the weighted values. */
    SW_EXTREMES, /* The least and the greatest value: +inf and -inf if there is none. */
    SW_SPREAD,   /* `a` holds the means and is only read; `b` is the sum of weighted squares. */
} sw_operation;

typedef struct {
    sw_operation operation;
    const void *values;
    bool doubles; /* Otherwise floats. */
    int64_t outer, length, inner;
    const int64_t *edges; /* Group g is the positions from edges[g] up to edges[g + 1]. */
    int64_t groups;
    const double *weights;
    int64_t weight_steps[3]; /* In cells. The last is 0 or 1. */
    double *a, *b;           /* (outer, groups, inner) */
} sw_reduction;

void sw_reduce(const sw_reduction *job);
