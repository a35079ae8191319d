#include "streams.h"

#include <errno.h>
#include <stdlib.h>

#include "bytes.h"
#include "content.h"
#include "scratch.h"
#include "status.h"

enum { ZSTD_BLOCK = 128 << 10, ZSTD_MAGIC_BYTES = 4, ZSTD_HAS_CHECKSUM = 4 };
enum { ZSTD_NO_SEARCH = -100000, ZSTD_LONG_MATCH = 7 };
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

static int zlib_decode(const uint8_t *from, int64_t length, uint8_t *to, int64_t size) {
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

#ifdef SW_SYSTEM_CODECS
/* A shared C-Blosc2 hides BloscLZ, and decodes it only in a frame: here one of a single stream. */
static int blosclz_decompress(const uint8_t *from, int length, uint8_t *to, int size) {
    enum { OFFSET_AT = 16, LENGTH_AT = 20, STREAM_AT = 24, UNSPLIT = 16 };
    if (length > INT32_MAX - STREAM_AT) return 0;
    uint8_t *frame = malloc(STREAM_AT + length);
    blosc2_context *context = blosc2_create_dctx(BLOSC2_DPARAMS_DEFAULTS);
    int made = 0;
    if (frame && context) {
        frame[0] = BLOSC1_VERSION_FORMAT, frame[1] = 1, frame[2] = UNSPLIT, frame[3] = 1;
        sw_store32(frame + 4, size), sw_store32(frame + 8, size);
        sw_store32(frame + 12, STREAM_AT + length);
        sw_store32(frame + OFFSET_AT, LENGTH_AT), sw_store32(frame + LENGTH_AT, length);
        memcpy(frame + STREAM_AT, from, length);
        made = blosc2_decompress_ctx(context, frame, STREAM_AT + length, to, size);
    }
    if (context) blosc2_free_ctx(context);
    free(frame);
    return made;
}
#endif

int sw_decompress(sw_method method, const uint8_t *from, int64_t length, uint8_t *to,
                  int64_t size, int64_t wanted) {
    if (length <= 0) return SW_TRUNCATED;
    if (length > INT32_MAX) return SW_BAD_LENGTH;
    switch (method) {
    case SW_ZSTD: return zstd_decode(from, length, to, size, wanted);
    case SW_GZIP:
    case SW_ZLIB: return zlib_decode(from, length, to, size);
    case SW_LZ4: return lz4_decode((const char *)from, length, (char *)to, size, wanted);
    case SW_BLOSCLZ:
        return blosclz_decompress(from, length, to, size) == size ? SW_OK : SW_BAD_STREAM;
    default: return SW_BAD_FRAME;
    }
}

static int64_t zstd_encode(int level, bool checksum, sw_content content, const uint8_t *from,
                           int64_t size, uint8_t *to, int64_t capacity) {
    sw_scratch *scratch = sw_my_scratch();
    if (!scratch->zstd_encoder && !(scratch->zstd_encoder = ZSTD_createCCtx())) return 0;
    ZSTD_CCtx *encoder = scratch->zstd_encoder;
    ZSTD_CCtx_reset(encoder, ZSTD_reset_session_and_parameters);
    if (content == SW_SKEWED) {
        level = ZSTD_NO_SEARCH;
        ZSTD_CCtx_setParameter(encoder, ZSTD_c_literalCompressionMode, ZSTD_ps_enable);
    } else if (content == SW_LONG_MATCHES) {
        ZSTD_CCtx_setParameter(encoder, ZSTD_c_minMatch, ZSTD_LONG_MATCH);
    }
    ZSTD_CCtx_setParameter(encoder, ZSTD_c_compressionLevel, level);
    ZSTD_CCtx_setParameter(encoder, ZSTD_c_checksumFlag, checksum);
    size_t length = ZSTD_compress2(encoder, to, capacity, from, size);
    return ZSTD_isError(length) ? 0 : length;
}

int64_t sw_compress_by_content(const uint8_t *from, int64_t size, uint8_t *to, int64_t capacity) {
    sw_content content = sw_judge(from, size);
    return content == SW_NOISE ? 0 : zstd_encode(1, false, content, from, size, to, capacity);
}

static int64_t zlib_encode(int level, int window, const uint8_t *from, int64_t size, uint8_t *to,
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
    case SW_ZSTD: return zstd_encode(level, checksum, SW_MATCHES, from, size, to, capacity);
    case SW_GZIP: return zlib_encode(level, GZIP_WINDOW, from, size, to, capacity);
    case SW_ZLIB: return zlib_encode(level, ZLIB_WINDOW, from, size, to, capacity);
    case SW_LZ4: return LZ4_compress_fast((const char *)from, (char *)to, size, capacity, level);
    case SW_LZ4HC: return LZ4_compress_HC((const char *)from, (char *)to, size, capacity, level);
    default: return 0;
    }
}
