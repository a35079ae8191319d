#include "transfer.h"

#include <errno.h>
#include <stdatomic.h>
#include <unistd.h>

#include "bytes.h"
#include "scratch.h"
#include "status.h"

enum { PLAIN_BLOCK_BYTES = 16 << 10 };

static sw_need need_of(const sw_plan *plan, const sw_chunk *chunk) {
    return (sw_need){&plan->pieces, chunk->first, chunk->last};
}

int64_t sw_cells(const sw_plan *plan, sw_span chunks) {
    int64_t total = 0;
    for (int64_t n = chunks.start; n < chunks.stop; n++)
        for (int64_t piece = plan->chunks[n].first; piece < plan->chunks[n].last; piece++) {
            int64_t cells = 1;
            for (int level = 0; level < plan->pieces.depth; level++)
                cells *= sw_row(&plan->pieces, piece)[SW_COUNTS + level];
            total += cells;
        }
    return total;
}

bool sw_is_plain_chunk(const sw_plan *plan, const sw_chunk *chunk) {
    return sw_is_plain(plan->codec) && chunk->length == plan->codec->nbytes;
}

sw_span sw_stored_span(const sw_plan *plan, const sw_chunk *chunk) {
    sw_span span = {0, chunk->length};
    if (sw_is_plain_chunk(plan, chunk) && plan->array && !plan->foreign)
        span = sw_needed_span(need_of(plan, chunk), chunk->length);
    return (sw_span){chunk->offset + span.start, chunk->offset + span.stop};
}

int sw_read_range(int fd, uint8_t *to, int64_t size, int64_t offset) {
    for (int64_t at = 0; at < size;) {
        ssize_t got = pread(fd, to + at, sw_min(size - at, 1 << 30), offset + at);
        if (got > 0) at += got;
        else if (got == 0) return SW_TRUNCATED;
        else if (errno != EINTR) return errno;
    }
    return SW_OK;
}

typedef struct {
    int fd;
    uint8_t *to;
    int64_t size, offset, part;
} file_read;

static int read_part(void *context, int64_t number) {
    const file_read *read = context;
    int64_t at = number * read->part, size = sw_min(read->part, read->size - at);
    return sw_read_range(read->fd, read->to + at, size, read->offset + at);
}

int sw_read_fully(int fd, uint8_t *to, int64_t size, int64_t offset) {
    file_read read = {fd, to, size, offset, SW_SHARED_BYTES};
    return sw_parallel(read_part, &read, sw_ceil_div(size, read.part), true, NULL);
}

/* Read the needed stretches of a plain chunk, to their places in `cells`. */
static int read_plain(const sw_chunk *chunk, sw_need need, uint8_t *cells) {
    const sw_span *wanted = sw_needed_blocks(need, chunk->length, PLAIN_BLOCK_BYTES);
    if (!wanted) return ENOMEM;
    int64_t count = sw_ceil_div(chunk->length, PLAIN_BLOCK_BYTES);
    for (int64_t n = 0; n < count;) {
        sw_span span = wanted[n++];
        if (!span.stop) continue;
        while (n < count && wanted[n].stop && wanted[n].start - span.stop <= SW_FILE_GAP)
            span.stop = wanted[n++].stop;
        int status = sw_read_fully(chunk->fd, cells + span.start, span.stop - span.start,
                                   chunk->offset + span.start);
        if (status) return status;
    }
    return SW_OK;
}

static const uint8_t *in_memory(const sw_chunk *chunk) {
    return chunk->memory + (chunk->offset - chunk->memory_start);
}

static int decode(const sw_plan *plan, const sw_chunk *chunk, sw_need need, uint8_t *cells) {
    if (sw_is_too_long(plan, chunk)) return SW_BAD_LENGTH;
    if (sw_is_plain(plan->codec) && !sw_is_plain_chunk(plan, chunk)) return SW_BAD_LENGTH;
    if (chunk->memory) return sw_decode(plan->codec, in_memory(chunk), chunk->length, need, cells);
    if (sw_is_plain_chunk(plan, chunk)) return read_plain(chunk, need, cells);
    uint8_t *stored = sw_borrow(SW_STORED, chunk->length);
    if (!stored) return ENOMEM;
    int status = sw_read_fully(chunk->fd, stored, chunk->length, chunk->offset);
    return status ? status : sw_decode(plan->codec, stored, chunk->length, need, cells);
}

int sw_read_chunk(const sw_plan *plan, const sw_chunk *chunk) {
    const sw_codec *codec = plan->codec;
    sw_piece piece;
    const uint8_t *cells = NULL;
    if (chunk->length < 0) {
        /* Its pieces are filled below. */
    } else if (chunk->memory && sw_is_plain_chunk(plan, chunk)) {
        cells = in_memory(chunk);
    } else {
        sw_load_piece(&plan->pieces, chunk->first, &piece);
        if (chunk->last - chunk->first == 1 && piece.depth == 0) {
            uint8_t *place = plan->array + piece.array_offset;
            if (sw_is_plain_chunk(plan, chunk))
                return sw_read_fully(chunk->fd, place, piece.run, chunk->offset + piece.chunk_offset);
            if (piece.run == sw_decoded_bound(codec)) return decode(plan, chunk, (sw_need){0}, place);
        }
        uint8_t *decoded = sw_borrow(SW_DECODED, sw_decoded_bound(codec));
        int status = decoded ? decode(plan, chunk, need_of(plan, chunk), decoded) : ENOMEM;
        if (status) return status;
        cells = decoded;
    }
    for (int64_t n = chunk->first; n < chunk->last; n++) {
        sw_load_piece(&plan->pieces, n, &piece);
        if (cells) sw_scatter(&piece, cells, plan->array);
        else sw_fill(&piece, codec->fill, codec->itemsize, plan->array);
    }
    return SW_OK;
}

typedef struct {
    const sw_plan *plan;
    int64_t first, last, group, bound, *lengths;
    uint8_t *arena;
    sw_segment *segments;
    _Atomic int64_t failure;
} writing;

/* Find or assemble a chunk's new cells. The pieces of a write never overlap. */
static int assemble(const sw_plan *plan, const sw_chunk *chunk, uint8_t **cells, bool *borrowed) {
    const sw_codec *codec = plan->codec;
    sw_piece piece;
    int64_t covered = 0;
    for (int64_t n = chunk->first; n < chunk->last; n++) {
        sw_load_piece(&plan->pieces, n, &piece);
        covered += piece.nbytes;
        *borrowed = piece.depth == 0 && piece.run == codec->nbytes && !sw_encodes_in_place(codec);
        if (*borrowed) {
            *cells = plan->array + piece.array_offset;
            return SW_OK;
        }
    }
    if (!(*cells = sw_borrow(SW_DECODED, sw_decoded_bound(codec)))) return ENOMEM;
    if (covered < codec->nbytes && chunk->length < 0) {
        sw_repeat(*cells, codec->nbytes, codec->fill, codec->itemsize);
    } else if (covered < codec->nbytes) {
        int status = decode(plan, chunk, (sw_need){0}, *cells);
        if (status) return status;
    }
    for (int64_t n = chunk->first; n < chunk->last; n++) {
        sw_load_piece(&plan->pieces, n, &piece);
        sw_gather(&piece, *cells, plan->array);
    }
    return SW_OK;
}

static int write_group(void *context, int64_t number) {
    writing *writing = context;
    const sw_codec *codec = writing->plan->codec;
    uint8_t *to = writing->arena + number * writing->group * writing->bound;
    sw_segment *segment = &writing->segments[number];
    *segment = (sw_segment){to, 0};
    int64_t first = writing->first + number * writing->group;
    for (int64_t n = first; n < sw_min(first + writing->group, writing->last); n++) {
        uint8_t *cells;
        bool borrowed = false;
        int64_t length = 0;
        int status = assemble(writing->plan, &writing->plan->chunks[n], &cells, &borrowed);
        if (status || sw_repeats(cells, codec->nbytes, codec->fill, codec->itemsize)) {
            /* Nothing is stored. */
        } else if (borrowed && writing->group == 1 && sw_is_plain(codec)) {
            segment->start = cells, length = codec->nbytes;
        } else if (!(length = sw_encode(codec, cells, to + segment->length))) {
            status = ENOMEM;
        }
        sw_release_large();
        if (status) return sw_fail(&writing->failure, n, status);
        segment->length += writing->lengths[n - writing->first] = length;
    }
    return SW_OK;
}

int sw_write(const sw_plan *plan, int64_t first, int64_t last, int64_t group, uint8_t *arena,
             sw_segment *segments, int64_t *lengths, sw_poll poll, int64_t *failed) {
    writing writing = {plan, first, last, group, sw_encoded_bound(plan->codec), lengths, arena,
                       segments, 0};
    int result = sw_parallel(write_group, &writing, sw_ceil_div(last - first, group), true, poll);
    return sw_report(result, writing.failure, failed);
}
