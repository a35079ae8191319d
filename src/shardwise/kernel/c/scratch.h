/* Buffers and codec contexts that a thread keeps from one chunk to the next. */
#pragma once
#include "libraries.h"

/* A thread that works on a chunk may also help with that chunk's blocks, so each use has a
 * buffer of its own. */
typedef enum { SW_STORED, SW_DECODED, SW_WANTED, SW_BLOCK, SW_BUFFER_COUNT } sw_buffer;

typedef struct {
    uint8_t *buffer[SW_BUFFER_COUNT];
    int64_t capacity[SW_BUFFER_COUNT];
    ZSTD_CCtx *zstd_encoder;
    ZSTD_DCtx *zstd_decoder;
    zng_stream inflater, deflater;
    int deflater_settings;
} sw_scratch;

/* This thread's scratch space. */
sw_scratch *sw_my_scratch(void);

/* At least `size` bytes with no particular content, or NULL if there is no memory. */
uint8_t *sw_borrow(sw_buffer which, int64_t size);

/* Free the buffers that are too large to keep. */
void sw_release_large(void);
void sw_release_above(int64_t nbytes);
