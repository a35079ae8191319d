/* Means of the blocks of a (depth, height, width) array of 8-bit or 16-bit unsigned integers. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Up to so many cells in a block, a float holds the sum and rounds the mean exactly. */
enum { SW_MOST_AVERAGED = 127 };

typedef struct {
    const char *values; /* Each row is contiguous. */
    int64_t strides[2]; /* In bytes, between planes and between rows. */
    int64_t factors[3]; /* The shape of a block. */
    bool words;         /* Otherwise bytes. */
    char *means;        /* C-ordered. Halves are rounded to the even number. */
    int64_t shape[3];   /* Of the means. */
} sw_averaging;

void sw_average(const sw_averaging *job);
