/* The Blosc 1 frame, which is what Zarr's `blosc` codec stores.
 *
 * A header of 16 bytes comes first, then a 32-bit offset for each block. A block is one stream
 * or, if it is split, one for each byte of the type. A stream is a 32-bit length and that many
 * bytes, which are not compressed if the length equals the decoded size. */
#pragma once
#include "codec.h"

int sw_blosc_decode(const uint8_t *frame, int64_t length, sw_need need, uint8_t *to, int64_t size);
int64_t sw_blosc_bound(const sw_codec *codec, int64_t size);
int64_t sw_blosc_encode(const sw_codec *codec, const uint8_t *from, int64_t size, uint8_t *frame);
