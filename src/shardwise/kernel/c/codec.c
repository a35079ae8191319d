#include "codec.h"

#include "blosc.h"
#include "bytes.h"
#include "scratch.h"
#include "status.h"

bool sw_is_valid(const sw_codec *codec) {
    int unit = codec->swap_unit;
    if (codec->itemsize < 1 || codec->nbytes < 1 || codec->nbytes % codec->itemsize) return false;
    if (unit && (unit < 0 || codec->itemsize % unit)) return false;
    if (!codec->blosc && codec->method == SW_RAW) return true;
    /* The libraries and Blosc's header count in 32 bits. */
    if (codec->nbytes > 2000 << 20) return false;
    if (!codec->blosc)
        return codec->method == SW_ZSTD || codec->method == SW_GZIP || codec->method == SW_ZLIB;
    return codec->method != SW_RAW && codec->method != SW_GZIP && codec->level >= 0 &&
           codec->level <= 9 && codec->typesize >= 1 && codec->blocksize >= 0;
}

sw_span sw_needed_span(sw_need need, int64_t nbytes) {
    if (!need.pieces) return (sw_span){0, nbytes};
    sw_span all = {nbytes, 0};
    sw_piece piece;
    for (int64_t n = need.first; n < need.last; n++) {
        sw_load_piece(need.pieces, n, &piece);
        sw_span span = sw_piece_span(&piece);
        all = (sw_span){sw_min(all.start, span.start), sw_max(all.stop, span.stop)};
    }
    return all;
}

sw_span *sw_needed_blocks(sw_need need, int64_t nbytes, int64_t blocksize) {
    int64_t count = sw_ceil_div(nbytes, blocksize);
    sw_span *wanted = (sw_span *)sw_borrow(SW_WANTED, count * sizeof(sw_span));
    if (!wanted) return NULL;
    for (int64_t n = 0; n < count; n++)
        wanted[n] = (sw_span){n * blocksize, need.pieces ? 0 : sw_min((n + 1) * blocksize, nbytes)};
    sw_piece piece;
    for (int64_t n = need.first; n < need.last; n++) {
        sw_load_piece(need.pieces, n, &piece);
        sw_mark_blocks(&piece, blocksize, wanted);
    }
    return wanted;
}

static bool checksum_holds(const uint8_t *data, int64_t size) {
    return sw_crc32c(data, size) == sw_load32(data + size);
}

int sw_decode(const sw_codec *codec, const uint8_t *stored, int64_t length, sw_need need,
              uint8_t *cells) {
    int64_t size = sw_decoded_bound(codec);
    if (codec->outer_crc) {
        if (length < 4) return SW_TRUNCATED;
        if (!checksum_holds(stored, length -= 4)) return SW_BAD_CHECKSUM;
    }
    sw_span span = sw_needed_span(need, codec->nbytes);
    if (codec->inner_crc) need = (sw_need){0};

    int status = SW_OK;
    if (codec->blosc)
        status = sw_blosc_decode(stored, length, need, cells, size);
    else if (codec->method != SW_RAW)
        status = sw_decompress(codec->method, stored, length, cells, size,
                               need.pieces ? span.stop : size);
    else if (length != size)
        status = SW_BAD_LENGTH;
    else
        memcpy(cells, stored, size);
    if (status) return status;

    if (codec->inner_crc && !checksum_holds(cells, codec->nbytes)) return SW_BAD_CHECKSUM;
    sw_swap(cells + span.start, span.stop - span.start, codec->swap_unit);
    return SW_OK;
}

int64_t sw_encoded_bound(const sw_codec *codec) {
    int64_t size = sw_decoded_bound(codec);
    if (codec->blosc) return sw_blosc_bound(codec, size) + 4;
    /* The fastest level of zlib-ng may spend nine bits on a byte; zstd needs far less. */
    return size + (codec->method == SW_RAW ? 0 : size / 8 + 128) + 4;
}

int64_t sw_encode(const sw_codec *codec, uint8_t *cells, uint8_t *stored) {
    int64_t size = sw_decoded_bound(codec), length = size;
    sw_swap(cells, codec->nbytes, codec->swap_unit);
    if (codec->inner_crc) sw_store32(cells + codec->nbytes, sw_crc32c(cells, codec->nbytes));

    if (codec->blosc)
        length = sw_blosc_encode(codec, cells, size, stored);
    else if (codec->method != SW_RAW)
        length = sw_compress(codec->method, codec->level, codec->zstd_checksum, cells, size,
                             stored, sw_encoded_bound(codec) - 4);
    else
        memcpy(stored, cells, size);

    if (!length || !codec->outer_crc) return length;
    sw_store32(stored + length, sw_crc32c(stored, length));
    return length + 4;
}
