#include "blosc.h"

#include <errno.h>

#include "bytes.h"
#include "pool.h"
#include "scratch.h"
#include "status.h"

enum { HEADER = 16, VERSION = 2, MAX_SPLITS = 16, MIN_STREAM = 128 };
enum { SHUFFLED = 1, COPIED = 2, BIT_SHUFFLED = 4, RESERVED = 8, UNSPLIT = 16, FORMAT_SHIFT = 5 };
enum { FORMAT_BLOSCLZ = 0, FORMAT_LZ4 = 1, FORMAT_ZLIB = 3, FORMAT_ZSTD = 4 };

/* Smaller streams let a crop skip more of a chunk; larger ones compress better. */
enum { STREAM_BYTES = 16 << 10, SHARED_FRAME_BYTES = 512 << 10 };

typedef struct {
    uint8_t *bytes, *cells;
    int64_t length, size, typesize, blocksize, block_count;
    int flags, level;
    sw_method method;
    bool by_content;
    const sw_span *wanted;
} frame;

static int64_t size_of_block(const frame *frame, int64_t block) {
    return sw_min(frame->blocksize, frame->size - block * frame->blocksize);
}

static int streams_in(const frame *frame, int64_t size) {
    bool split = !(frame->flags & UNSPLIT) && size == frame->blocksize &&
                 frame->typesize <= MAX_SPLITS && size / frame->typesize >= MIN_STREAM;
    return split ? frame->typesize : 1;
}

static bool shuffles_bytes(const frame *frame) {
    return frame->flags & SHUFFLED && frame->typesize > 1;
}

/* Blosc 1 leaves a block alone unless it holds a multiple of eight items. */
static bool shuffles_bits(const frame *frame, int64_t size) {
    return !shuffles_bytes(frame) && frame->flags & BIT_SHUFFLED && size >= frame->typesize &&
           size / frame->typesize % 8 == 0;
}

SW_FOR_EACH_CPU
static void interleave2(uint8_t *restrict to, const uint8_t *restrict a, const uint8_t *restrict b,
                        int64_t first, int64_t last) {
    for (int64_t n = first; n < last; n++) to[2 * n] = a[n], to[2 * n + 1] = b[n];
}

SW_FOR_EACH_CPU
static void interleave4(uint8_t *restrict to, const uint8_t *restrict a, const uint8_t *restrict b,
                        const uint8_t *restrict c, const uint8_t *restrict d, int64_t first,
                        int64_t last) {
    for (int64_t n = first; n < last; n++)
        to[4 * n] = a[n], to[4 * n + 1] = b[n], to[4 * n + 2] = c[n], to[4 * n + 3] = d[n];
}

static int decode_block(void *context, int64_t block) {
    const frame *frame = context;
    sw_span wanted = frame->wanted[block];
    if (!wanted.stop) return SW_OK;
    int64_t start = block * frame->blocksize, size = size_of_block(frame, block);
    int64_t typesize = frame->typesize, items = size / typesize;
    int streams = streams_in(frame, size);
    int64_t stream_size = size / streams;
    if (size % streams) return SW_BAD_FRAME;

    bool bytewise = shuffles_bytes(frame), bitwise = shuffles_bits(frame, size);
    uint8_t *to = frame->cells + start;
    uint8_t *shuffled = bytewise || bitwise ? sw_borrow(SW_BLOCK, size) : to;
    if (!shuffled) return ENOMEM;

    /* For the common types, unshuffle only the wanted items, and take a byte plane that is not
     * compressed (camera noise, as a rule) from where it lies. */
    bool by_plane = bytewise && (typesize == 2 || typesize == 4) && size % typesize == 0;
    int64_t first = (wanted.start - start) / typesize;
    int64_t last = sw_ceil_div(wanted.stop - start, typesize);
    int64_t prefix = stream_size;
    if (by_plane) prefix -= items - last;
    else if (!bytewise && !bitwise && streams == 1) prefix = wanted.stop - start;

    const uint8_t *plane[MAX_SPLITS];
    int64_t at = sw_load32(frame->bytes + HEADER + 4 * block);
    for (int n = 0; n < streams; n++) {
        if (at + 4 > frame->length) return SW_BAD_FRAME;
        int64_t length = sw_load32(frame->bytes + at);
        const uint8_t *stream = frame->bytes + at + 4;
        if ((at += 4 + length) > frame->length) return SW_BAD_FRAME;
        uint8_t *decoded = shuffled + n * stream_size;
        plane[n] = decoded;
        if (length != stream_size) {
            int status = sw_decompress(frame->method, stream, length, decoded, stream_size, prefix);
            if (status) return status;
        } else if (by_plane) {
            plane[n] = stream;
        } else {
            memcpy(decoded, stream, prefix);
        }
    }

    if (by_plane) {
        for (int n = streams; n < typesize; n++) plane[n] = plane[0] + n * items;
        if (typesize == 2) interleave2(to, plane[0], plane[1], first, last);
        else interleave4(to, plane[0], plane[1], plane[2], plane[3], first, last);
    } else if (bytewise) {
        blosc2_unshuffle(typesize, size, shuffled, to);
    } else if (bitwise && blosc2_bitunshuffle(typesize, size, shuffled, to) < 0) {
        return SW_BAD_FRAME;
    }
    return SW_OK;
}

int sw_blosc_decode(const uint8_t *bytes, int64_t length, sw_need need, uint8_t *to, int64_t size) {
    if (length < HEADER) return SW_TRUNCATED;
    /* Some writers leave padding after the frame, so the header's length is the one that counts. */
    frame frame = {.bytes = (uint8_t *)bytes, .cells = to, .flags = bytes[2], .typesize = bytes[3],
                   .size = sw_load32(bytes + 4), .blocksize = sw_load32(bytes + 8),
                   .length = sw_load32(bytes + 12)};
    if (bytes[0] != VERSION || frame.flags & RESERVED || !frame.typesize) return SW_BAD_FRAME;
    if (frame.length > length) return SW_TRUNCATED;
    if (frame.size != size) return SW_BAD_LENGTH;
    if (frame.flags & COPIED) {
        if (frame.length != HEADER + size) return SW_BAD_FRAME;
        sw_span span = sw_needed_span(need, size);
        memcpy(to + span.start, bytes + HEADER + span.start, span.stop - span.start);
        return SW_OK;
    }

    if (!frame.blocksize || frame.blocksize > size) return SW_BAD_FRAME;
    frame.block_count = sw_ceil_div(size, frame.blocksize);
    if (HEADER + 4 * frame.block_count > frame.length) return SW_BAD_FRAME;
    switch (frame.flags >> FORMAT_SHIFT) {
    case FORMAT_BLOSCLZ: frame.method = SW_BLOSCLZ; break;
    case FORMAT_LZ4: frame.method = SW_LZ4; break;
    case FORMAT_ZLIB: frame.method = SW_ZLIB; break;
    case FORMAT_ZSTD: frame.method = SW_ZSTD; break;
    default: return SW_BAD_FRAME;
    }
    if (!(frame.wanted = sw_needed_blocks(need, size, frame.blocksize))) return ENOMEM;
    return sw_parallel(decode_block, &frame, frame.block_count, size >= SHARED_FRAME_BYTES, NULL);
}

/* A shorter last block is not split into byte planes, so it is larger and slower to code. This
 * looks for a length of about `wanted`, and at least half of that, which leaves none. */
static int64_t even_block(int64_t size, int64_t typesize, int64_t wanted) {
    enum { TRIES = 4 };
    int64_t nearest = sw_max(1, (size + wanted / 2) / wanted);
    for (int64_t count = nearest; count < nearest + TRIES && 2 * size / count >= wanted; count++)
        if (size % (count * typesize) == 0) return size / count;
    return wanted;
}

static frame new_frame(const sw_codec *codec, int64_t size) {
    frame frame = {.size = size, .method = codec->method, .level = codec->level};
    frame.typesize = codec->typesize > 255 ? 1 : codec->typesize;
    frame.flags = codec->shuffle == SW_BYTE_SHUFFLE  ? SHUFFLED
                  : codec->shuffle == SW_BIT_SHUFFLE ? BIT_SHUFFLED
                                                     : 0;
    /* Blosc's levels 1 to 9, in each compressor's own terms. */
    if (codec->method == SW_LZ4) frame.level = 10 - codec->level;
    if (codec->method == SW_ZSTD) frame.level = codec->level < 9 ? 2 * codec->level - 1 : 22;
    /* Whoever names a block size gets zstd's own level 1. */
    frame.by_content = codec->method == SW_ZSTD && codec->level == 1 && !codec->blocksize;
    int format = codec->method == SW_ZSTD   ? FORMAT_ZSTD
                 : codec->method == SW_ZLIB ? FORMAT_ZLIB
                                            : FORMAT_LZ4;
    frame.flags |= format << FORMAT_SHIFT;

    /* A high level asks for a small file rather than for quick crops. */
    int64_t stream = STREAM_BYTES << sw_max(0, codec->level - 5);
    int64_t chosen = stream * sw_min(sw_max(frame.typesize, 2), MAX_SPLITS);
    if (codec->blocksize) chosen = sw_max(MIN_STREAM, codec->blocksize);
    else if (shuffles_bytes(&frame)) chosen = even_block(size, frame.typesize, chosen);
    frame.blocksize = sw_min(size, chosen);
    if (frame.blocksize > frame.typesize) frame.blocksize -= frame.blocksize % frame.typesize;
    frame.block_count = sw_ceil_div(size, frame.blocksize);
    if (!shuffles_bytes(&frame) || streams_in(&frame, frame.blocksize) == 1) frame.flags |= UNSPLIT;
    return frame;
}

static int64_t block_bound(const frame *frame) { return frame->blocksize + 4 * MAX_SPLITS; }

static int64_t first_block_at(const frame *frame) { return HEADER + 4 * frame->block_count; }

int64_t sw_blosc_bound(const sw_codec *codec, int64_t size) {
    frame frame = new_frame(codec, size);
    return first_block_at(&frame) + frame.block_count * block_bound(&frame);
}

/* A glance with long strides finds runs and padding, in a fraction of a real attempt's time. */
static bool looks_like_noise(const frame *frame, const uint8_t *from, int64_t size, uint8_t *spare) {
    enum { GLANCE_ACCELERATION = 64 };
    return frame->method == SW_LZ4 &&
           !sw_compress(SW_LZ4, GLANCE_ACCELERATION, false, from, size, spare, size);
}

/* The length written, or 0 without memory. `noisy` tells for each stream whether it failed to
 * shrink in the block before. A camera's low bytes do so throughout a chunk. */
static int64_t encode_block(const frame *frame, int64_t block, uint8_t *to, bool *noisy) {
    int64_t size = size_of_block(frame, block), written = 0;
    const uint8_t *from = frame->cells + block * frame->blocksize;
    if (shuffles_bytes(frame) || shuffles_bits(frame, size)) {
        uint8_t *shuffled = sw_borrow(SW_BLOCK, size);
        if (!shuffled) return 0;
        if (shuffles_bytes(frame)) blosc2_shuffle(frame->typesize, size, from, shuffled);
        else if (blosc2_bitshuffle(frame->typesize, size, from, shuffled) < 0) return 0;
        from = shuffled;
    }
    int64_t stream_size = size / streams_in(frame, size);
    for (const uint8_t *end = from + size; from < end; from += stream_size, noisy++) {
        /* A stream that shrinks by less than this is not worth the time to decode it. */
        int64_t worthwhile = stream_size - stream_size / 64 - 1;
        uint8_t *stream = to + written + 4;
        int64_t length = 0;
        if (frame->by_content)
            length = sw_compress_by_content(from, stream_size, stream, worthwhile);
        else if (!*noisy || !looks_like_noise(frame, from, stream_size, stream))
            length = sw_compress(frame->method, frame->level, false, from, stream_size, stream,
                                 worthwhile);
        if ((*noisy = !length)) memcpy(stream, from, length = stream_size);
        sw_store32(to + written, length);
        written += 4 + length;
    }
    return written;
}

static uint8_t *slot_of(const frame *frame, int64_t block) {
    return frame->bytes + first_block_at(frame) + block * block_bound(frame);
}

/* Leaves the block's length where its offset will stand. */
static int encode_into_slot(void *context, int64_t block) {
    const frame *frame = context;
    int64_t length = encode_block(frame, block, slot_of(frame, block), (bool[MAX_SPLITS]){0});
    sw_store32(frame->bytes + HEADER + 4 * block, length);
    return length ? SW_OK : ENOMEM;
}

static int64_t encode_blocks(frame *frame) {
    bool shared = frame->size >= 4 * SHARED_FRAME_BYTES;
    if (shared && sw_parallel(encode_into_slot, frame, frame->block_count, true, NULL)) return 0;
    int64_t at = first_block_at(frame);
    bool noisy[MAX_SPLITS] = {0};
    for (int64_t block = 0; block < frame->block_count; block++) {
        uint8_t *offset = frame->bytes + HEADER + 4 * block;
        int64_t length =
            shared ? sw_load32(offset) : encode_block(frame, block, frame->bytes + at, noisy);
        if (!length) return 0;
        if (shared) memmove(frame->bytes + at, slot_of(frame, block), length);
        sw_store32(offset, at);
        at += length;
    }
    return at;
}

int64_t sw_blosc_encode(const sw_codec *codec, const uint8_t *from, int64_t size, uint8_t *bytes) {
    frame frame = new_frame(codec, size);
    frame.bytes = bytes, frame.cells = (uint8_t *)from;
    frame.length = codec->level && size >= MIN_STREAM ? encode_blocks(&frame) : 0;
    if (!frame.length || frame.length >= HEADER + size) {
        frame.flags |= COPIED;
        frame.length = HEADER + size;
        memcpy(bytes + HEADER, from, size);
    }
    bytes[0] = VERSION, bytes[1] = 1, bytes[2] = frame.flags, bytes[3] = frame.typesize;
    sw_store32(bytes + 4, size);
    sw_store32(bytes + 8, frame.blocksize);
    sw_store32(bytes + 12, frame.length);
    return frame.length;
}
