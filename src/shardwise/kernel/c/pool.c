#include "pool.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>

#include "latency.h"

enum { MAX_LANES = 64, IDLE_SECONDS = 3, STACK_BYTES = 1 << 20 };

/* Waking a sleeping thread costs about as much as decoding a small crop, so threads stay awake
 * for this long: time enough for a loop in Python to ask for its next crop. */
static const int64_t SPIN_NS = 150 * 1000;
/* Where several threads call in turn, they need the cores themselves, and nobody stays awake. */
enum { SPIN_STREAK = 8 };
static const int64_t POLL_NS = 20 * 1000 * 1000;

/* Each thread starts in a lane of consecutive tasks, and then helps in the others. Neighbouring
 * tasks write neighbouring memory, so this keeps threads off each other's cache lines. */
typedef struct {
    _Alignas(64) _Atomic int64_t next;
    int64_t end;
} lane;

typedef struct job {
    sw_task task;
    void *context;
    struct job *older;
    int width, lane_count, joined;
    atomic_int helpers, result;
    atomic_bool drained;
    lane lanes[MAX_LANES];
} job;

typedef struct {
    pthread_mutex_t mutex;
    pthread_cond_t posted, left;
    job *newest;
    int started, sleeping;
    int busy; /* Callers and helpers at work. */
    pthread_t last_caller;
    int streak; /* How many posts in a row came from `last_caller`, up to SPIN_STREAK. */
    atomic_uint posts;
} pool;

#define NEW_POOL \
    {.mutex = PTHREAD_MUTEX_INITIALIZER, .posted = PTHREAD_COND_INITIALIZER, \
     .left = PTHREAD_COND_INITIALIZER}

static pool computing = NEW_POOL, waiting = NEW_POOL;
static atomic_int thread_count = 1;
static _Thread_local const pool *working_in;

static struct {
    pthread_mutex_t mutex;
    pthread_cond_t returned;
    int taken;
} cores = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, 0};

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* The mutex is held for nanoseconds, so sleeping on it would cost more than waiting. */
static void lock(pool *pool) {
    for (int tries = 0; tries < 200; tries++, relax())
        if (!pthread_mutex_trylock(&pool->mutex)) return;
    pthread_mutex_lock(&pool->mutex);
}

static void work_on(job *job, int first_lane, sw_poll poll) {
    int64_t polled = poll ? sw_now_ns() : 0;
    for (int n = 0; n < job->lane_count; n++) {
        lane *lane = &job->lanes[(first_lane + n) % job->lane_count];
        int64_t index;
        while (!job->result && (index = atomic_fetch_add(&lane->next, 1)) < lane->end) {
            int result = job->task(job->context, index), none = 0;
            if (poll && sw_now_ns() - polled > POLL_NS) {
                if (poll()) job->result = SW_INTERRUPTED;
                polled = sw_now_ns();
            }
            if (result) atomic_compare_exchange_strong(&job->result, &none, result);
        }
    }
    job->drained = true;
}

/* Called, and returns, with the mutex held. False if the thread has been idle for too long. */
static bool wait_for_a_post(pool *pool) {
    unsigned seen = pool->posts;
    if (pool == &computing && pool->streak == SPIN_STREAK) {
        pthread_mutex_unlock(&pool->mutex);
        for (int64_t start = sw_now_ns(); pool->posts == seen && sw_now_ns() - start < SPIN_NS;)
            relax();
        lock(pool);
    }
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    until.tv_sec += IDLE_SECONDS;
    pool->sleeping++;
    for (int expired = 0; pool->posts == seen && !expired;)
        expired = pool == &waiting ? pthread_cond_timedwait(&pool->posted, &pool->mutex, &until)
                                   : pthread_cond_wait(&pool->posted, &pool->mutex);
    pool->sleeping--;
    return pool->posts != seen;
}

static job *job_in_need(const pool *pool) {
    job *job = pool->newest;
    while (job && (job->drained || pool->busy >= job->width)) job = job->older;
    return job;
}

static void *serve(void *context) {
    pool *pool = context;
    working_in = pool;
    lock(pool);
    do {
        for (job *job; (job = job_in_need(pool));) {
            int first_lane = ++job->joined;
            job->helpers++;
            pool->busy++;
            pthread_mutex_unlock(&pool->mutex);
            work_on(job, first_lane, NULL);
            lock(pool);
            pool->busy--;
            /* The job lives on its caller's stack, and may be gone after this. */
            if (!--job->helpers) pthread_cond_broadcast(&pool->left);
        }
    } while (wait_for_a_post(pool));
    pool->started--;
    pthread_mutex_unlock(&pool->mutex);
    return NULL;
}

/* These count as started already. The mutex is free, so the first work while the last are made. If
 * the system refuses more threads, those that exist do the work. */
static void start_workers(pool *pool, int count) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_attr_t settings;
    pthread_attr_init(&settings);
    pthread_attr_setdetachstate(&settings, PTHREAD_CREATE_DETACHED);
    if (pool == &waiting) pthread_attr_setstacksize(&settings, STACK_BYTES);
    for (pthread_t thread; count && !pthread_create(&thread, &settings, serve, pool);) count--;
    pthread_attr_destroy(&settings);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    lock(pool);
    pool->started -= count;
    pthread_mutex_unlock(&pool->mutex);
}

static int least(int64_t a, int64_t b) { return a < b ? a : b; }

/* `is_new` says that the caller does not count as busy yet. */
static void post(pool *pool, job *job, int helpers, bool is_new) {
    lock(pool);
    pool->busy += is_new;
    int missing = least(pool->busy + helpers, job->width) - 1 - pool->started;
    if (missing > 0) pool->started += missing;
    job->older = pool->newest;
    pool->newest = job;
    pool->posts++;
    if (!pthread_equal(pool->last_caller, pthread_self())) pool->streak = 0;
    pool->last_caller = pthread_self();
    pool->streak += pool->streak < SPIN_STREAK;
    int woken = least(pool->sleeping, least(helpers, job->width - pool->busy));
    pthread_mutex_unlock(&pool->mutex);
    for (int n = 0; n < woken; n++) pthread_cond_signal(&pool->posted);
    if (missing > 0) start_workers(pool, missing);
}

static void withdraw(pool *pool, job *finished, bool was_new) {
    lock(pool);
    job **link = &pool->newest;
    while (*link && *link != finished) link = &(*link)->older;
    if (*link) { /* A forked child has forgotten it. */
        *link = finished->older;
        pool->busy -= was_new;
    }
    if (job_in_need(pool)) { /* Another caller's job may have this one's place. */
        pool->posts++;
        pthread_cond_signal(&pool->posted);
    }
    pthread_mutex_unlock(&pool->mutex);

    int64_t patience = pool == &computing ? SPIN_NS : 0;
    for (int64_t start = sw_now_ns(); finished->helpers && sw_now_ns() - start < patience;) relax();
    if (!finished->helpers) return;
    lock(pool);
    while (finished->helpers) pthread_cond_wait(&pool->left, &pool->mutex);
    pthread_mutex_unlock(&pool->mutex);
}

static int run(pool *pool, sw_task task, void *context, int64_t count, int width, sw_poll poll) {
    if (count <= 1) return count ? task(context, 0) : 0;
    int threads = least(width, count);
    job job;
    job.task = task;
    job.context = context;
    job.width = width;
    job.lane_count = least(threads, MAX_LANES);
    job.joined = 0;
    atomic_init(&job.helpers, 0);
    atomic_init(&job.result, 0);
    atomic_init(&job.drained, false);
    for (int n = 0; n < job.lane_count; n++) {
        atomic_init(&job.lanes[n].next, count * n / job.lane_count);
        job.lanes[n].end = count * (n + 1) / job.lane_count;
    }
    if (threads == 1) {
        work_on(&job, 0, poll);
        return job.result;
    }
    const void *outer = working_in;
    working_in = pool;
    post(pool, &job, threads - 1, outer != pool);
    work_on(&job, 0, poll);
    withdraw(pool, &job, outer != pool);
    working_in = outer;
    return job.result;
}

static _Thread_local int64_t shareable_ns;

int sw_parallel(sw_task task, void *context, int64_t count, bool share, sw_poll poll) {
    if (thread_count > 1 || !share || count <= 1)
        return run(&computing, task, context, count, share ? thread_count : 1, poll);
    int64_t origin = sw_now_ns() - shareable_ns; /* A call within a task is not counted twice. */
    int result = run(&computing, task, context, count, 1, poll);
    shareable_ns = sw_now_ns() - origin;
    return result;
}

int64_t sw_shareable_ns(void) { return shareable_ns; }

int sw_parallel_waiting(sw_task task, void *context, int64_t count, int width, sw_poll poll) {
    return run(&waiting, task, context, count, width < 1 ? 1 : least(width, SW_MAX_WAITING), poll);
}

void sw_take_core(void) {
    pthread_mutex_lock(&cores.mutex);
    while (cores.taken >= thread_count) pthread_cond_wait(&cores.returned, &cores.mutex);
    cores.taken++;
    pthread_mutex_unlock(&cores.mutex);
}

void sw_return_core(void) {
    pthread_mutex_lock(&cores.mutex);
    cores.taken--;
    pthread_mutex_unlock(&cores.mutex);
    pthread_cond_signal(&cores.returned);
}

void sw_set_threads(int threads) { thread_count = threads < 1 ? 1 : threads; }

int sw_threads(void) { return thread_count; }

static void before_fork(void) { lock(&computing), lock(&waiting); }

static void in_parent(void) {
    pthread_mutex_unlock(&waiting.mutex);
    pthread_mutex_unlock(&computing.mutex);
}

/* A child has none of its parent's threads; it starts its own when it needs them. If a signal
 * handler forked in the middle of a job, the tasks that those threads had begun are lost. */
static void forget_workers(pool *old) {
    for (job *job = old->newest; job; job = job->older) {
        job->helpers = 0;
        job->result = ECHILD;
    }
    *old = (pool)NEW_POOL;
}

static void in_child(void) {
    forget_workers(&computing);
    forget_workers(&waiting);
    pthread_mutex_init(&cores.mutex, NULL);
    pthread_cond_init(&cores.returned, NULL);
    cores.taken = 0;
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(before_fork, in_parent, in_child);
}
