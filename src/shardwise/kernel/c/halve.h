/* Means of the blocks of a (depth, height, width) array of 8-bit or 16-bit unsigned integers. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct {
    const char *values; /* Each row is contiguous. */
    int64_t strides[2]; /* In bytes, between planes and between rows. */
    int64_t factors[2]; /* Planes and rows in a block: 1 or 2. A block is always 2 wide. */
    bool words;         /* Otherwise bytes. */
    char *means;        /* C-ordered. Halves are rounded to the even number. */
    int64_t shape[3];   /* Of the means. */
} sw_halving;

void sw_halve(const sw_halving *job);
