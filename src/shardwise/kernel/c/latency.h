/* Whether calls to a file system wait, judged by the latest of them. */
#pragma once
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <time.h>

/* A call that the page cache serves takes a microsecond, and a round trip at least a hundred.
 * One slow call may only have lost its core, so it takes three close together to change the
 * verdict. Calls that a file server's client answers itself do not change it back. */
enum { SW_WAIT_NS = 60 * 1000, SW_WAIT_WEIGHT = 3, SW_SLOW_SCORE = 8, SW_TOP_SCORE = 24 };

typedef struct { atomic_int score; } sw_latency;

static inline int64_t sw_now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static inline bool sw_is_slow(sw_latency *latency) { return latency->score >= SW_SLOW_SCORE; }

static inline void sw_assume_slow(sw_latency *latency) { latency->score = SW_TOP_SCORE; }

/* Note a call that began at `start` and moved `nbytes`. Returns whether it waited. One that was
 * about as quick as copying its bytes speaks for a local disk. */
static inline bool sw_note_call(sw_latency *latency, int64_t start, int64_t nbytes) {
    int64_t taken = sw_now_ns() - start;
    bool waited = taken > SW_WAIT_NS + 4 * nbytes;
    int score = latency->score; /* A vote that is lost in a race does no harm. */
    if (waited && score < SW_TOP_SCORE) latency->score = score + SW_WAIT_WEIGHT;
    if (taken < SW_WAIT_NS + nbytes / 2 && score > 0) latency->score = score - 1;
    return waited;
}
