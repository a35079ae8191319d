/* One chunk, between its stored bytes and its cells. */
#pragma once
#include "pieces.h"
#include "streams.h"

typedef enum { SW_NO_SHUFFLE, SW_BYTE_SHUFFLE, SW_BIT_SHUFFLE } sw_shuffle;

/* In the order of encoding: swap, inner checksum, compression, outer checksum. */
typedef struct {
    int64_t nbytes, itemsize;
    const uint8_t *fill;
    int swap_unit; /* 0 for little-endian data */
    bool inner_crc, outer_crc, zstd_checksum, blosc;
    sw_method method;
    int level;
    sw_shuffle shuffle;
    int64_t typesize, blocksize; /* Blosc's; a block size of 0 is ours to choose. */
} sw_codec;

/* The part of a chunk that is needed: pieces `first` to `last`, or all of it if there are none. */
typedef struct {
    const sw_pieces *pieces;
    int64_t first, last;
} sw_need;

/* Whether a codec's numbers lie in the ranges that all other functions count on. */
bool sw_is_valid(const sw_codec *codec);

/* Whether a chunk's stored bytes are its cells, so that any part can be read alone. */
static inline bool sw_is_plain(const sw_codec *codec) {
    return !codec->blosc && codec->method == SW_RAW && !codec->inner_crc && !codec->outer_crc &&
           !codec->swap_unit;
}

sw_span sw_needed_span(sw_need need, int64_t nbytes);

/* For each block of a chunk, the span that is needed. In scratch space; NULL without memory. */
sw_span *sw_needed_blocks(sw_need need, int64_t nbytes, int64_t blocksize);

/* Decode what is needed to its place in `cells`, which has room for sw_decoded_bound bytes. */
int sw_decode(const sw_codec *codec, const uint8_t *stored, int64_t length, sw_need need,
              uint8_t *cells);

static inline int64_t sw_decoded_bound(const sw_codec *codec) {
    return codec->nbytes + (codec->inner_crc ? 4 : 0);
}

/* Whether sw_encode changes `cells` as it works. */
static inline bool sw_encodes_in_place(const sw_codec *codec) {
    return codec->swap_unit || codec->inner_crc;
}

int64_t sw_encoded_bound(const sw_codec *codec);

/* The length written to `stored`, or 0 without memory. */
int64_t sw_encode(const sw_codec *codec, uint8_t *cells, uint8_t *stored);
