/* Shards are read in windows. First a task for each shard opens it and locates its chunks, and
 * serves them too if they are few. Then all threads share the requests of the larger shards. */
#include "shard_reader.h"

#include <errno.h>
#include <pthread.h>
#include <sys/resource.h>

#include "bytes.h"
#include "requests.h"
#include "status.h"

enum {
    MAX_OPEN = 256,            /* Shards that stay open for their requests, in the whole process. */
    FEW_SHARDS = 4,            /* So many may stay open without asking. */
    MAX_IN_FLIGHT = 128,       /* More threads cost more to wake than they save. */
    MAX_WINDOW = 4096,         /* With those of one chunk, which never stay open. */
    ALONE_BYTES = 4 << 20,     /* The most that a shard's own task decodes. */
    WAITING_BYTES = 96 << 20,  /* For the buffers of all requests in flight. */
    ATTEMPTS = 10,
    POLL_NS = 20 * 1000 * 1000,
};

static atomic_int reserved_files;

static void forget_reserved(void) { reserved_files = 0; }

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, forget_reserved);
}

typedef struct {
    sw_reading reading;
    sw_files *files;
    int64_t call_ns;
    bool frugal; /* The process has run out of descriptors, so one file is open at a time. */
    sw_shard *shards;
    int64_t count, may_stay_open, alone_chunks;
} window;

static int64_t chunks_of(const sw_shard *shard) { return shard->chunks.stop - shard->chunks.start; }

/* Most descriptors belong to the program that uses us. */
static int file_allowance(void) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) || limit.rlim_cur >= 4 * MAX_OPEN) return MAX_OPEN;
    return sw_max(1, limit.rlim_cur / 8);
}

static bool serves_alone(const window *window, const sw_shard *shard) {
    if (!window->reading.waits) return chunks_of(shard) <= window->alone_chunks;
    int64_t most = window->count < MAX_IN_FLIGHT / 4 ? 1 : 2;
    return sw_count_requests(&window->reading, shard->chunks) <= most;
}

static int visit(void *context, int64_t number) {
    window *window = context;
    sw_reading *reading = &window->reading;
    sw_shard *shard = &window->shards[number];
    if (shard->done) return SW_OK;
    if (sw_has_slowed(reading)) return SW_SLOWED;
    sw_close_shard(shard); /* If this is its second visit. */
    int status = sw_open_shard(window->files, shard, reading->plan, window->call_ns);
    if (status) return sw_fail(&reading->failure, shard->chunks.start, status);
    if (reading->plan->only_indexes) return sw_close_shard(shard), shard->done = true, SW_OK;
    if (reading->waits || !reading->plan->array)
        sw_sort_chunks(reading->plan->chunks + shard->chunks.start, chunks_of(shard));
    if (!serves_alone(window, shard)) return SW_OK;
    status = sw_serve_alone(reading, shard->chunks);
    sw_close_shard(shard);
    shard->done = !status;
    return status;
}

static int read_window(window *window) {
    sw_reading *reading = &window->reading;
    sw_shard *shards = window->shards, *end = shards + window->count;
    int64_t nbytes = reading->plan->codec->nbytes, threads = sw_threads();
    int64_t chunks = end[-1].chunks.stop - shards->chunks.start;
    /* Serving shards one by one balances the threads only if there are many, or all are alike. */
    window->alone_chunks = chunks == window->count || window->count > window->may_stay_open;
    if (window->count >= 8 * threads)
        window->alone_chunks = sw_max(1, sw_min(ALONE_BYTES / nbytes, chunks / (4 * threads)));
    bool share = window->count >= 8 ||
                 (window->alone_chunks && chunks * nbytes >= SW_SHARED_WORK_BYTES);
    reading->waits = sw_is_slow(reading->latency), reading->failure = 0;
    int result = sw_run_tasks(reading, visit, window, window->count, share && !window->frugal);

    sw_span runs[MAX_OPEN];
    int64_t count = 0;
    for (sw_shard *shard = shards; !result && shard < end; shard++)
        if (!shard->done) runs[count++] = shard->chunks;
    if (count) result = sw_serve_together(reading, runs, count);
    for (sw_shard *shard = shards; shard < end; shard++) sw_close_shard(shard);
    return result;
}

/* Take as many of the next `left` shards as descriptors allow, and reserve those. */
static int choose_window(window *window, int64_t left) {
    int allowance = window->frugal ? 1 : left <= FEW_SHARDS ? FEW_SHARDS : file_allowance();
    int64_t index_bytes = window->files->index->nbytes; /* Without one, nothing is merged. */
    int64_t merged = index_bytes ? SW_SERVER_LIMIT : 0;
    int64_t in_flight = sw_max(merged + 2 * window->reading.plan->codec->nbytes + 1, index_bytes);
    int width = left <= FEW_SHARDS ? MAX_IN_FLIGHT : sw_min(allowance, MAX_IN_FLIGHT);
    window->reading.width = sw_min(width, sw_max(sw_threads(), WAITING_BYTES / in_flight));
    int64_t taken = left <= FEW_SHARDS ? 0 : sw_max(0, reserved_files);
    window->may_stay_open = sw_max(1, allowance - taken);
    int64_t most = window->frugal ? 1 : sw_min(left, MAX_WINDOW), large = 0;
    for (window->count = 0; window->count < most && large < window->may_stay_open;)
        large += chunks_of(&window->shards[window->count++]) > 1;
    reserved_files += large;
    return large;
}

/* Whether a window that failed with `status` at `chunk` may succeed the next time. */
static bool is_worth_repeating(window *window, int status, int64_t chunk) {
    if (status == SW_INTERRUPTED || status == ENOMEM) return false;
    if (status == EMFILE || status == ENFILE) return !window->frugal && (window->frugal = true);
    /* On NFS a file that another machine replaces goes stale, even while it is open. */
    if (status == ESTALE || status == ECHILD) return true;
    const sw_shard *shard = window->shards;
    while (shard < window->shards + window->count - 1 && shard->chunks.stop <= chunk) shard++;
    /* A shard that grows is appended to while it is hidden, so its tail may have been torn. */
    return sw_was_replaced(window->files, shard);
}

int sw_read_shards(sw_files *files, const sw_plan *plan, sw_shard *shards, int64_t count,
                   sw_poll poll, int64_t *failed) {
    window window = {{plan, files->latency, .poll = poll}, files, sw_now_ns(), .shards = shards};
    int64_t polled = window.call_ns;
    for (int attempt = 1; window.shards < shards + count;) {
        int reserved = choose_window(&window, shards + count - window.shards);
        *failed = window.shards->chunks.start;
        int status = read_window(&window);
        status = sw_report(status, window.reading.failure, failed);
        reserved_files -= reserved;
        if (!status) window.shards += window.count, attempt = 1;
        else if (attempt++ == ATTEMPTS || !is_worth_repeating(&window, status, *failed)) return status;
        if (window.shards < shards + count && sw_now_ns() - polled > POLL_NS) {
            if (poll()) return SW_INTERRUPTED;
            polled = sw_now_ns();
        }
    }
    return SW_OK;
}
