#define _GNU_SOURCE
#include "transfer.h"

#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/uio.h>
#include <unistd.h>

#include "bytes.h"
#include "scratch.h"
#include "status.h"

/* Below this many decoded bytes, waking a thread costs more than it saves. */
enum { SHARED_WORK_BYTES = 96 << 10, PLAIN_BLOCK_BYTES = 16 << 10 };

static sw_need need_of(const sw_plan *plan, const sw_chunk *chunk) {
    return (sw_need){&plan->pieces, chunk->first, chunk->last};
}

static bool is_plain(const sw_plan *plan, const sw_chunk *chunk) {
    return sw_is_plain(plan->codec) && chunk->length == plan->codec->nbytes;
}

sw_span sw_stored_span(const sw_plan *plan, const sw_chunk *chunk) {
    sw_span span = {0, chunk->length};
    if (is_plain(plan, chunk) && !plan->foreign)
        span = sw_needed_span(need_of(plan, chunk), chunk->length);
    return (sw_span){chunk->offset + span.start, chunk->offset + span.stop};
}

static int by_place(const void *left, const void *right) {
    const sw_chunk *a = left, *b = right;
    int64_t difference = (a->length < 0 ? -1 : a->offset) - (b->length < 0 ? -1 : b->offset);
    if (!difference) difference = a->key - b->key;
    return (difference > 0) - (difference < 0);
}

void sw_sort_chunks(sw_chunk *chunks, int64_t count) {
    for (int64_t n = 1; n < count; n++)
        if (by_place(&chunks[n - 1], &chunks[n]) > 0) {
            qsort(chunks, count, sizeof *chunks, by_place);
            return;
        }
}

int64_t sw_next_request(const sw_plan *plan, int64_t first, int64_t last, int64_t gap,
                        int64_t limit, sw_span *span) {
    const sw_chunk *chunks = plan->chunks;
    int64_t n = first + 1;
    if (chunks[first].length < 0) {
        while (n < last && chunks[n].length < 0 && (n - first) * plan->codec->nbytes < limit) n++;
        *span = (sw_span){0, 0};
        return n;
    }
    *span = sw_stored_span(plan, &chunks[first]);
    for (; n < last && chunks[n].length >= 0 && chunks[n].fd == chunks[first].fd; n++) {
        sw_span next = sw_stored_span(plan, &chunks[n]);
        if (next.start < span->start || next.start - span->stop > gap) break;
        if (next.stop - span->start > limit) break;
        span->stop = sw_max(span->stop, next.stop);
    }
    return n;
}

typedef struct {
    int fd;
    uint8_t *to;
    int64_t size, offset, part;
} file_read;

static int read_part(void *context, int64_t number) {
    const file_read *read = context;
    int64_t end = sw_min(read->size, (number + 1) * read->part);
    for (int64_t at = number * read->part; at < end;) {
        ssize_t got = pread(read->fd, read->to + at, end - at, read->offset + at);
        if (got > 0) at += got;
        else if (got == 0) return SW_TRUNCATED;
        else if (errno != EINTR) return errno;
    }
    return SW_OK;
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
    /* No codec expands this much, and a damaged index must not make us allocate at will. */
    if (chunk->length > 2 * plan->codec->nbytes + (1 << 20)) return SW_BAD_LENGTH;
    if (sw_is_plain(plan->codec) && !is_plain(plan, chunk)) return SW_BAD_LENGTH;
    if (chunk->memory) return sw_decode(plan->codec, in_memory(chunk), chunk->length, need, cells);
    if (is_plain(plan, chunk)) return read_plain(chunk, need, cells);
    uint8_t *stored = sw_borrow(SW_STORED, chunk->length);
    if (!stored) return ENOMEM;
    int status = sw_read_fully(chunk->fd, stored, chunk->length, chunk->offset);
    return status ? status : sw_decode(plan->codec, stored, chunk->length, need, cells);
}

static int read_chunk(const sw_plan *plan, const sw_chunk *chunk) {
    const sw_codec *codec = plan->codec;
    sw_piece piece;
    const uint8_t *cells = NULL;
    if (chunk->length < 0) {
        /* Its pieces are filled below. */
    } else if (chunk->memory && is_plain(plan, chunk)) {
        cells = in_memory(chunk);
    } else {
        sw_load_piece(&plan->pieces, chunk->first, &piece);
        if (chunk->last - chunk->first == 1 && piece.depth == 0) {
            uint8_t *place = plan->array + piece.array_offset;
            if (is_plain(plan, chunk))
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
    int64_t first, last;
    int fd;
    sw_span span;
    atomic_bool announced;
} request;

typedef struct {
    const sw_plan *plan;
    request *requests;
    int64_t count;
    _Atomic int64_t failure;
} reading;

enum { WINDOW = 16 };

/* Where the page cache lacks a window of requests, have the disk work on all of them at once. */
static void announce(reading *reading, int64_t window) {
#ifdef RWF_NOWAIT
    request *first = reading->requests + sw_min(window * WINDOW, reading->count);
    request *end = reading->requests + sw_min((window + 1) * WINDOW, reading->count);
    if (end - first < 2 || atomic_exchange(&first->announced, true) || end[-1].fd < 0) return;
    uint8_t byte;
    ssize_t got = preadv2(end[-1].fd, &(struct iovec){&byte, 1}, 1, end[-1].span.start, RWF_NOWAIT);
    if (got >= 0 || errno != EAGAIN) return;
    for (request *next = first; next < end; next++) {
        int64_t size = next->span.stop - next->span.start;
        if (size) posix_fadvise(next->fd, next->span.start, size, POSIX_FADV_WILLNEED);
    }
#endif
}

/* Keep the chunk and its status together, whichever thread reports first. */
enum { STATUS_RANGE = 4096 };

static int fail(_Atomic int64_t *failure, int64_t chunk, int status) {
    *failure = chunk * STATUS_RANGE + status;
    return status;
}

static int report(int result, int64_t failure, int64_t *failed) {
    if (result <= 0) return result;
    *failed = failure / STATUS_RANGE;
    return failure % STATUS_RANGE;
}

static int serve_request(void *context, int64_t number) {
    reading *reading = context;
    announce(reading, number / WINDOW);
    announce(reading, number / WINDOW + 1);
    request request = reading->requests[number];
    const sw_chunk *chunks = reading->plan->chunks;
    int64_t size = request.span.stop - request.span.start, n = request.first;
    int status = SW_OK;
    uint8_t *merged = NULL;
    if (request.last - n > 1 && chunks[n].length >= 0) {
        merged = sw_borrow(SW_STORED, size);
        status = merged ? sw_read_fully(chunks[n].fd, merged, size, request.span.start) : ENOMEM;
    }
    for (; !status && n < request.last; n += !status) {
        sw_chunk chunk = chunks[n];
        if (merged) chunk.memory = merged, chunk.memory_start = request.span.start;
        status = read_chunk(reading->plan, &chunk);
    }
    sw_release_large();
    return status ? fail(&reading->failure, n, status) : SW_OK;
}

int sw_read(const sw_plan *plan, int64_t first, int64_t last, sw_poll poll, int64_t *failed) {
    reading reading = {.plan = plan, .requests = malloc((last - first + 1) * sizeof(request))};
    if (!reading.requests) return ENOMEM;
    /* Chunks that compress very well must not all end up with one thread. */
    int64_t most = sw_max(1, 4 * SW_FILE_LIMIT / plan->codec->nbytes), count = 0;
    for (int64_t n = first; n < last; n = reading.requests[count++].last) {
        request *request = &reading.requests[count];
        int64_t end = plan->chunks[n].memory ? n + 1 : sw_min(last, n + most);
        request->first = n, request->fd = plan->chunks[n].fd;
        atomic_init(&request->announced, false);
        request->last = sw_next_request(plan, n, end, SW_FILE_GAP, SW_FILE_LIMIT, &request->span);
    }
    reading.count = count;
    bool share = (last - first) * plan->codec->nbytes >= SHARED_WORK_BYTES;
    int result = sw_parallel(serve_request, &reading, count, share, poll);
    free(reading.requests);
    return report(result, reading.failure, failed);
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
        if (status) return fail(&writing->failure, n, status);
        segment->length += writing->lengths[n - writing->first] = length;
    }
    return SW_OK;
}

int sw_write(const sw_plan *plan, int64_t first, int64_t last, int64_t group, uint8_t *arena,
             sw_segment *segments, int64_t *lengths, sw_poll poll, int64_t *failed) {
    writing writing = {plan, first, last, group, sw_encoded_bound(plan->codec), lengths, arena,
                       segments, 0};
    int result = sw_parallel(write_group, &writing, sw_ceil_div(last - first, group), true, poll);
    return report(result, writing.failure, failed);
}
