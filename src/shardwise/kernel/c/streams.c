#include "streams.h"

#include <errno.h>

#include "bytes.h"
#include "scratch.h"
#include "status.h"

enum { ZSTD_BLOCK = 128 << 10, ZSTD_MAGIC_BYTES = 4, ZSTD_HAS_CHECKSUM = 4, ZSTD_RESET_SESSION = 1 };
enum { ZLIB_WINDOW = 15, GZIP_WINDOW = 15 + 16, ZLIB_OR_GZIP_WINDOW = 15 + 32 };

static int zstd_prefix(ZSTD_DCtx *decoder, const uint8_t *from, int64_t length, uint8_t *to,
                       int64_t size, int64_t wanted) {
    ZSTD_decompressBegin(decoder);
    for (int64_t done = 0; done < wanted;) {
        size_t step = ZSTD_nextSrcSizeToDecompress(decoder);
        if (step == 0 || step > (size_t)length) return SW_TRUNCATED;
        size_t made = ZSTD_decompressContinue(decoder, to + done, size - done, from, step);
        if (ZSTD_isError(made)) return SW_BAD_STREAM;
        from += step, length -= step, done += made;
    }
    return SW_OK;
}

static int zstd_decode(const uint8_t *from, int64_t length, uint8_t *to, int64_t size,
                       int64_t wanted) {
    sw_scratch *scratch = sw_my_scratch();
    if (!scratch->zstd_decoder && !(scratch->zstd_decoder = ZSTD_createDCtx())) return ENOMEM;
    bool spares_a_block = sw_ceil_div(wanted, ZSTD_BLOCK) < sw_ceil_div(size, ZSTD_BLOCK);
    if (spares_a_block && ZSTD_getFrameContentSize(from, length) == (uint64_t)size &&
        !(from[ZSTD_MAGIC_BYTES] & ZSTD_HAS_CHECKSUM))
        return zstd_prefix(scratch->zstd_decoder, from, length, to, size, wanted);
    size_t made = ZSTD_decompressDCtx(scratch->zstd_decoder, to, size, from, length);
    return ZSTD_isError(made) ? SW_BAD_STREAM : made == (size_t)size ? SW_OK : SW_BAD_LENGTH;
}

static int inflate(const uint8_t *from, int64_t length, uint8_t *to, int64_t size) {
    zng_stream *stream = &sw_my_scratch()->inflater;
    if (!stream->state && zng_inflateInit2(stream, ZLIB_OR_GZIP_WINDOW)) return ENOMEM;
    stream->next_in = from, stream->avail_in = length;
    stream->next_out = to, stream->avail_out = size;
    do { /* A gzip file may have several members. */
        zng_inflateReset(stream);
        if (zng_inflate(stream, Z_FINISH) != Z_STREAM_END) return SW_BAD_STREAM;
    } while (stream->avail_in && stream->avail_out);
    return stream->avail_out ? SW_BAD_LENGTH : SW_OK;
}

static int lz4_decode(const char *from, int length, char *to, int size, int wanted) {
    int made = wanted == size ? LZ4_decompress_safe(from, to, length, size)
                              : LZ4_decompress_safe_partial(from, to, length, wanted, size);
    return made == wanted ? SW_OK : SW_BAD_STREAM;
}

int sw_decompress(sw_method method, const uint8_t *from, int64_t length, uint8_t *to,
                  int64_t size, int64_t wanted) {
    if (length <= 0) return SW_TRUNCATED;
    if (length > INT32_MAX) return SW_BAD_LENGTH;
    switch (method) {
    case SW_ZSTD: return zstd_decode(from, length, to, size, wanted);
    case SW_GZIP:
    case SW_ZLIB: return inflate(from, length, to, size);
    case SW_LZ4: return lz4_decode((const char *)from, length, (char *)to, size, wanted);
    case SW_BLOSCLZ:
        return blosclz_decompress(from, length, to, size) == size ? SW_OK : SW_BAD_STREAM;
    default: return SW_BAD_FRAME;
    }
}

static int64_t zstd_encode(int level, bool checksum, const uint8_t *from, int64_t size,
                           uint8_t *to, int64_t capacity) {
    sw_scratch *scratch = sw_my_scratch();
    if (!scratch->zstd_encoder && !(scratch->zstd_encoder = ZSTD_createCCtx())) return 0;
    /* A result that did not fit leaves its frame open, and parameters cannot change then. */
    ZSTD_CCtx_reset(scratch->zstd_encoder, ZSTD_RESET_SESSION);
    ZSTD_CCtx_setParameter(scratch->zstd_encoder, ZSTD_c_compressionLevel, level);
    ZSTD_CCtx_setParameter(scratch->zstd_encoder, ZSTD_c_checksumFlag, checksum);
    size_t length = ZSTD_compress2(scratch->zstd_encoder, to, capacity, from, size);
    return ZSTD_isError(length) ? 0 : length;
}

static int64_t deflate(int level, int window, const uint8_t *from, int64_t size, uint8_t *to,
                       int64_t capacity) {
    sw_scratch *scratch = sw_my_scratch();
    zng_stream *stream = &scratch->deflater;
    int settings = window * 100 + level;
    if (stream->state && scratch->deflater_settings != settings) zng_deflateEnd(stream);
    if (!stream->state && zng_deflateInit2(stream, level, Z_DEFLATED, window, 8, 0)) return 0;
    scratch->deflater_settings = settings;
    zng_deflateReset(stream);
    stream->next_in = from, stream->avail_in = size;
    stream->next_out = to, stream->avail_out = capacity;
    return zng_deflate(stream, Z_FINISH) == Z_STREAM_END ? capacity - stream->avail_out : 0;
}

int64_t sw_compress(sw_method method, int level, bool checksum, const uint8_t *from, int64_t size,
                    uint8_t *to, int64_t capacity) {
    switch (method) {
    case SW_ZSTD: return zstd_encode(level, checksum, from, size, to, capacity);
    case SW_GZIP: return deflate(level, GZIP_WINDOW, from, size, to, capacity);
    case SW_ZLIB: return deflate(level, ZLIB_WINDOW, from, size, to, capacity);
    case SW_LZ4: return LZ4_compress_fast((const char *)from, (char *)to, size, capacity, level);
    case SW_LZ4HC: return LZ4_compress_HC((const char *)from, (char *)to, size, capacity, level);
    default: return 0;
    }
}
