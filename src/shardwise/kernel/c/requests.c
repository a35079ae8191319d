#define _GNU_SOURCE
#include "requests.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/uio.h>

#include "bytes.h"
#include "scratch.h"
#include "status.h"

/* There are many threads that wait, so each keeps only buffers up to this size. */
enum { WAITING_KEEPS_BYTES = 3 * SW_SERVER_LIMIT / 2 };

static int by_place(const void *left, const void *right) {
    const sw_chunk *a = left, *b = right;
    int64_t difference = (a->length < 0 ? -1 : a->offset) - (b->length < 0 ? -1 : b->offset);
    if (!difference) difference = a->key - b->key;
    return (difference > 0) - (difference < 0);
}

/* A forked child may go on with a plan, and one that is half sorted can lack a chunk. */
static pthread_rwlock_t sorting = PTHREAD_RWLOCK_INITIALIZER;

static void before_fork(void) { pthread_rwlock_wrlock(&sorting); }
static void in_parent(void) { pthread_rwlock_unlock(&sorting); }
static void in_child(void) { pthread_rwlock_init(&sorting, NULL); }

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(before_fork, in_parent, in_child);
}

void sw_sort_chunks(sw_chunk *chunks, int64_t count) {
    for (int64_t n = 1; n < count; n++)
        if (by_place(&chunks[n - 1], &chunks[n]) > 0) {
            pthread_rwlock_rdlock(&sorting);
            qsort(chunks, count, sizeof *chunks, by_place);
            pthread_rwlock_unlock(&sorting);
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
    int64_t first, last;
    int fd;
    sw_span span;
    bool done;
    atomic_bool announced;
} request;

static void cut_request(const sw_reading *reading, int64_t first, int64_t last, request *request) {
    const sw_plan *plan = reading->plan;
    int64_t limit = reading->waits || !plan->array ? SW_SERVER_LIMIT : SW_FILE_LIMIT;
    /* Fetched chunks are kept with the gaps between them. */
    int64_t gap = reading->waits && plan->array ? SW_SERVER_GAP : SW_FILE_GAP;
    /* Chunks that compress very well must not all end up with one thread. */
    int64_t most = plan->chunks[first].memory ? 1 : sw_max(1, 4 * limit / plan->codec->nbytes);
    request->first = first, request->fd = plan->chunks[first].fd, request->done = false;
    atomic_init(&request->announced, false);
    last = sw_min(last, first + most);
    request->last = sw_next_request(plan, first, last, gap, limit, &request->span);
}

static int load(sw_reading *reading, const request *request, uint8_t *to) {
    if (!to) return ENOMEM;
    int64_t size = request->span.stop - request->span.start, start = sw_now_ns();
    int status = (reading->waits ? sw_read_range : sw_read_fully)(request->fd, to, size,
                                                                  request->span.start);
    sw_note_call(reading->latency, start, size);
    return status;
}

/* Leave a request's bytes in memory that its first chunk owns. */
static int keep(sw_reading *reading, const request *request) {
    sw_chunk *chunks = reading->plan->chunks;
    if (chunks[request->first].length < 0) return SW_OK;
    uint8_t *earlier = chunks[request->first].owned; /* From an attempt that failed. */
    uint8_t *bytes = chunks[request->first].owned = malloc(request->span.stop - request->span.start + 1);
    free(earlier);
    int status = load(reading, request, bytes);
    for (int64_t n = request->first; n < request->last; n++)
        chunks[n].memory = bytes, chunks[n].memory_start = request->span.start;
    return status ? sw_fail(&reading->failure, request->first, status) : SW_OK;
}

static int decode(sw_reading *reading, const request *request) {
    const sw_plan *plan = reading->plan;
    const sw_chunk *chunks = plan->chunks;
    int64_t size = request->span.stop - request->span.start, n = request->first;
    bool in_file = chunks[n].length >= 0 && !chunks[n].memory;
    /* A plain chunk that is alone is read straight to its place, and only the needed parts. */
    bool in_place = in_file && request->last - n == 1 && sw_is_plain_chunk(plan, &chunks[n]) &&
                    (!reading->waits || size > SW_SERVER_LIMIT);
    uint8_t *bytes = NULL;
    int status = SW_OK;
    if (in_file && !in_place) status = load(reading, request, bytes = sw_borrow(SW_STORED, size));

    bool takes_core = reading->waits && !in_place && !status;
    if (takes_core) sw_take_core();
    for (; !status && n < request->last; n += !status) {
        sw_chunk chunk = chunks[n];
        if (bytes) chunk.memory = bytes, chunk.memory_start = request->span.start;
        status = sw_read_chunk(plan, &chunk);
    }
    if (takes_core) sw_return_core();
    if (reading->waits) sw_release_above(WAITING_KEEPS_BYTES);
    else sw_release_large();
    return status ? sw_fail(&reading->failure, n, status) : SW_OK;
}

static int serve(sw_reading *reading, const request *request) {
    if (sw_is_too_long(reading->plan, &reading->plan->chunks[request->first]))
        return sw_fail(&reading->failure, request->first, SW_BAD_LENGTH);
    return (reading->plan->array ? decode : keep)(reading, request);
}

int sw_run_tasks(sw_reading *reading, sw_task task, void *context, int64_t count, bool share) {
    if (!reading->waits) {
        int result = sw_parallel(task, context, count, share, reading->poll);
        if (result != SW_SLOWED) return result;
        reading->waits = true, reading->failure = 0;
    }
    return sw_parallel_waiting(task, context, count, reading->width, reading->poll);
}

int64_t sw_count_requests(const sw_reading *reading, sw_span chunks) {
    int64_t count = 0;
    for (request next = {.last = chunks.start}; next.last < chunks.stop; count++)
        cut_request(reading, next.last, chunks.stop, &next);
    return count;
}

int sw_serve_alone(sw_reading *reading, sw_span chunks) {
    int status = SW_OK;
    for (request next = {.last = chunks.start}; !status && next.last < chunks.stop;) {
        cut_request(reading, next.last, chunks.stop, &next);
        status = serve(reading, &next);
    }
    return status;
}

typedef struct {
    sw_reading *reading;
    request *requests;
    int64_t count;
} queue;

enum { WINDOW = 16 };

/* Where the page cache lacks a window of requests, have the disk work on all of them at once. */
static void announce(queue *queue, int64_t window) {
#ifdef RWF_NOWAIT
    request *first = queue->requests + sw_min(window * WINDOW, queue->count);
    request *end = queue->requests + sw_min((window + 1) * WINDOW, queue->count);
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

static int serve_queued(void *context, int64_t number) {
    queue *queue = context;
    request *request = &queue->requests[number];
    if (request->done) return SW_OK;
    if (sw_has_slowed(queue->reading)) return SW_SLOWED;
    if (!queue->reading->waits) {
        announce(queue, number / WINDOW);
        announce(queue, number / WINDOW + 1);
    }
    int status = serve(queue->reading, request);
    request->done = !status;
    return status;
}

int sw_serve_together(sw_reading *reading, const sw_span *runs, int64_t count) {
    int64_t chunks = 0;
    for (int64_t n = 0; n < count; n++) chunks += runs[n].stop - runs[n].start;
    queue queue = {reading, malloc((chunks + 1) * sizeof(request)), 0};
    if (!queue.requests) return ENOMEM;
    for (const sw_span *run = runs; run < runs + count; run++)
        for (int64_t n = run->start; n < run->stop; n = queue.requests[queue.count++].last)
            cut_request(reading, n, run->stop, &queue.requests[queue.count]);
    bool share = chunks * reading->plan->codec->nbytes >= SW_SHARED_WORK_BYTES;
    int result = sw_run_tasks(reading, serve_queued, &queue, queue.count, share);
    free(queue.requests);
    return result;
}

int sw_read(const sw_plan *plan, int64_t first, int64_t last, sw_poll poll, int64_t *failed) {
    sw_latency unknown = {0};
    sw_reading reading = {plan, &unknown, false, sw_threads(), poll, 0};
    int result = sw_serve_together(&reading, &(sw_span){first, last}, 1);
    return sw_report(result, reading.failure, failed);
}
