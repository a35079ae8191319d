/* The process's threads, shared by all callers: a pool that computes, and a pool that waits. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

enum { SW_INTERRUPTED = -1, SW_MAX_WAITING = 256 };

typedef int (*sw_task)(void *context, int64_t index);
typedef int (*sw_poll)(void);

void sw_set_threads(int threads);
int sw_threads(void);

/* Run task(context, 0 .. count - 1), and return the first nonzero result or 0.
 *
 * The caller works too, so a task may call this again. Without `share` the caller works alone.
 * `poll`, if given, runs on the calling thread every few milliseconds; a nonzero result ends the
 * call with SW_INTERRUPTED. If `poll` forks, the call ends with ECHILD in the child. */
int sw_parallel(sw_task task, void *context, int64_t count, bool share, sw_poll poll);

/* In a pool of one thread: how long this caller has spent on work that others could have shared.
 * The benchmark bounds from this what many cores would gain. */
int64_t sw_shareable_ns(void);

/* Like sw_parallel, for tasks that mostly wait, whatever the number of cores. A thread joins in
 * while fewer than `width` are at such work in the whole process, and ends after three seconds
 * without any. */
int sw_parallel_waiting(sw_task task, void *context, int64_t count, int width, sw_poll poll);

/* A waiting task computes only between these calls, which admit one task for each core. */
void sw_take_core(void);
void sw_return_core(void);
