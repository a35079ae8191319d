/* One compressed stream, in any of the formats that we know. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

typedef enum { SW_RAW, SW_ZSTD, SW_GZIP, SW_ZLIB, SW_LZ4, SW_LZ4HC, SW_BLOSCLZ } sw_method;

/* Decode a stream that must hold exactly `size` bytes, of which the first `wanted` are needed.
 * A stream that carries a checksum is always decoded whole. Returns a status. */
int sw_decompress(sw_method method, const uint8_t *from, int64_t length, uint8_t *to,
                  int64_t size, int64_t wanted);

/* The length written, or 0 if the result does not fit. For LZ4, `level` is the acceleration. */
int64_t sw_compress(sw_method method, int level, bool checksum, const uint8_t *from, int64_t size,
                    uint8_t *to, int64_t capacity);

/* The same for zstd at level 1, without the work that a sample shows to be in vain. */
int64_t sw_compress_by_content(const uint8_t *from, int64_t size, uint8_t *to, int64_t capacity);
