/* Tell from a sample of a stream how much work it is worth. The verdict depends on the bytes
 * alone, and is reached in integers, so it is the same on every thread and machine. */
#pragma once
#include <stdint.h>

typedef enum {
    SW_NOISE,        /* Nothing shrinks it. */
    SW_SKEWED,       /* Some bytes are more common than others, but matches gain little. */
    SW_LONG_MATCHES, /* Its bytes have so few values that only long matches pay. */
    SW_MATCHES,      /* Any match pays, or the stream's size does not suit a sample. */
} sw_content;

sw_content sw_judge(const uint8_t *data, int64_t size);
