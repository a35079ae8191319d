/* One pool of threads for the process, shared by all callers. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

enum { SW_INTERRUPTED = -1 };

typedef int (*sw_task)(void *context, int64_t index);
typedef int (*sw_poll)(void);

void sw_set_threads(int threads);

/* Run task(context, 0 .. count - 1), and return the first nonzero result or 0.
 *
 * The caller works too, so a task may call this again. Without `share` the caller works alone.
 * `poll`, if given, runs on the calling thread every few milliseconds; a nonzero result ends the
 * call with SW_INTERRUPTED. */
int sw_parallel(sw_task task, void *context, int64_t count, bool share, sw_poll poll);
