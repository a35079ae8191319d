/* Merge located chunks into requests, and serve those in parallel. */
#pragma once
#include "latency.h"
#include "transfer.h"

/* A request to a disk grows enough to spare tiny chunks a system call each. One to a file server
 * grows until its bytes take about as long as its round trip. */
enum { SW_FILE_LIMIT = 32 << 10, SW_SERVER_GAP = 256 << 10, SW_SERVER_LIMIT = 1 << 20 };

/* Below this many decoded bytes, waking a thread costs more than it saves. */
enum { SW_SHARED_WORK_BYTES = 96 << 10 };

/* Put chunks of one shard in stored order, with absent ones first. */
void sw_sort_chunks(sw_chunk *chunks, int64_t count);

/* The end of the request that starts at chunk `first`: neighbours are merged over at most `gap`
 * unwanted bytes, up to `limit` bytes. Absent chunks make a request of no bytes. */
int64_t sw_next_request(const sw_plan *plan, int64_t first, int64_t last, int64_t gap,
                        int64_t limit, sw_span *span);

/* One call's work on a plan. */
typedef struct {
    const sw_plan *plan;
    sw_latency *latency;
    bool waits; /* Tasks run on the threads that wait, at most `width` at once. */
    int width;
    sw_poll poll;
    _Atomic int64_t failure;
} sw_reading;

/* A task of `sw_run_tasks` returns this, and is run again, if `sw_has_slowed`. */
enum { SW_SLOWED = -2 };

static inline bool sw_has_slowed(const sw_reading *reading) {
    return !reading->waits && sw_is_slow(reading->latency);
}

/* Run tasks on the cores, or on the threads that wait as soon as calls turn out to be slow. A task
 * that is done must do nothing when it is run again. */
int sw_run_tasks(sw_reading *reading, sw_task task, void *context, int64_t count, bool share);

int64_t sw_count_requests(const sw_reading *reading, sw_span chunks);

/* Serve a run of chunks on this thread, or many runs on all threads. */
int sw_serve_alone(sw_reading *reading, sw_span chunks);
int sw_serve_together(sw_reading *reading, const sw_span *runs, int64_t count);

/* Decode chunks `first` to `last`, which are located, into the array. `failed` names a chunk. */
int sw_read(const sw_plan *plan, int64_t first, int64_t last, sw_poll poll, int64_t *failed);
