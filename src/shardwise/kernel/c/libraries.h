/* The codec libraries: the system's, or those inside C-Blosc2's static library. */
#pragma once
#include <stddef.h>
#include <stdint.h>

#ifdef SW_SYSTEM_CODECS
#define ZSTD_STATIC_LINKING_ONLY
#define ZSTD_DISABLE_DEPRECATE_WARNINGS
#include <blosc2.h>
#include <lz4.h>
#include <lz4hc.h>
#include <zstd.h>

#ifdef SW_ZLIB_NG
#include <zlib-ng.h>
#else
#define ZLIB_CONST
#include <zlib.h>
#define zng_stream z_stream
#define zng_inflateInit2 inflateInit2
#define zng_inflateReset inflateReset
#define zng_inflate inflate
#define zng_inflateEnd inflateEnd
#define zng_deflateInit2 deflateInit2
#define zng_deflateReset deflateReset
#define zng_deflate deflate
#define zng_deflateEnd deflateEnd
#endif

#else /* The blosc2 wheel has no headers for the codecs inside, so here is what we call. */
typedef struct ZSTD_CCtx_s ZSTD_CCtx;
typedef struct ZSTD_DCtx_s ZSTD_DCtx;
enum { ZSTD_c_compressionLevel = 100, ZSTD_c_minMatch = 105, ZSTD_c_checksumFlag = 201 };
enum { ZSTD_c_literalCompressionMode = 1002, ZSTD_ps_enable = 1 };
enum { ZSTD_reset_session_and_parameters = 3 };
ZSTD_CCtx *ZSTD_createCCtx(void);
ZSTD_DCtx *ZSTD_createDCtx(void);
size_t ZSTD_freeCCtx(ZSTD_CCtx *);
size_t ZSTD_freeDCtx(ZSTD_DCtx *);
size_t ZSTD_CCtx_reset(ZSTD_CCtx *, int directive);
size_t ZSTD_CCtx_setParameter(ZSTD_CCtx *, int parameter, int value);
size_t ZSTD_compress2(ZSTD_CCtx *, void *to, size_t capacity, const void *from, size_t size);
size_t ZSTD_decompressDCtx(ZSTD_DCtx *, void *to, size_t capacity, const void *from, size_t size);
size_t ZSTD_decompressBegin(ZSTD_DCtx *);
size_t ZSTD_nextSrcSizeToDecompress(ZSTD_DCtx *);
size_t ZSTD_decompressContinue(ZSTD_DCtx *, void *to, size_t capacity, const void *from, size_t);
unsigned long long ZSTD_getFrameContentSize(const void *from, size_t size);
unsigned ZSTD_isError(size_t);

int LZ4_compress_fast(const char *from, char *to, int size, int capacity, int acceleration);
int LZ4_compress_HC(const char *from, char *to, int size, int capacity, int level);
int LZ4_decompress_safe(const char *from, char *to, int size, int capacity);
int LZ4_decompress_safe_partial(const char *from, char *to, int size, int wanted, int capacity);

typedef struct {
    const uint8_t *next_in;
    uint32_t avail_in;
    size_t total_in;
    uint8_t *next_out;
    uint32_t avail_out;
    size_t total_out;
    const char *msg;
    void *state, *zalloc, *zfree, *opaque;
    int data_type;
    uint32_t adler;
    unsigned long reserved;
} zng_stream;
enum { Z_STREAM_END = 1, Z_FINISH = 4, Z_DEFLATED = 8 };
int32_t zng_inflateInit2(zng_stream *, int32_t window_bits);
int32_t zng_inflateReset(zng_stream *);
int32_t zng_inflate(zng_stream *, int32_t flush);
int32_t zng_inflateEnd(zng_stream *);
int32_t zng_deflateInit2(zng_stream *, int32_t level, int32_t method, int32_t window_bits,
                         int32_t memory_level, int32_t strategy);
int32_t zng_deflateReset(zng_stream *);
int32_t zng_deflate(zng_stream *, int32_t flush);
int32_t zng_deflateEnd(zng_stream *);

int blosclz_decompress(const void *from, int size, void *to, int capacity);
int32_t blosc2_shuffle(int32_t typesize, int32_t size, const void *from, void *to);
int32_t blosc2_unshuffle(int32_t typesize, int32_t size, const void *from, void *to);
int32_t blosc2_bitshuffle(int32_t typesize, int32_t size, const void *from, void *to);
int32_t blosc2_bitunshuffle(int32_t typesize, int32_t size, const void *from, void *to);
#endif
