#include "pool.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>

enum { MAX_LANES = 64 };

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
    int lane_count, joined;
    atomic_int helpers, result;
    atomic_bool drained;
    lane lanes[MAX_LANES];
} job;

static struct {
    pthread_mutex_t mutex;
    pthread_cond_t posted, left;
    job *newest;
    int started, sleeping;
    pthread_t last_caller;
    int streak; /* How many posts in a row came from `last_caller`, up to SPIN_STREAK. */
    atomic_int threads;
    atomic_uint posts;
} pool = {.mutex = PTHREAD_MUTEX_INITIALIZER, .posted = PTHREAD_COND_INITIALIZER,
          .left = PTHREAD_COND_INITIALIZER, .threads = 1};

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* The mutex is held for nanoseconds, so sleeping on it would cost more than waiting. */
static void lock_pool(void) {
    for (int tries = 0; tries < 200; tries++, relax())
        if (!pthread_mutex_trylock(&pool.mutex)) return;
    pthread_mutex_lock(&pool.mutex);
}

static void work_on(job *job, int first_lane, sw_poll poll) {
    int64_t polled = poll ? now_ns() : 0;
    for (int n = 0; n < job->lane_count; n++) {
        lane *lane = &job->lanes[(first_lane + n) % job->lane_count];
        int64_t index;
        while (!job->result && (index = atomic_fetch_add(&lane->next, 1)) < lane->end) {
            int result = job->task(job->context, index), none = 0;
            if (poll && now_ns() - polled > POLL_NS) {
                if (poll()) job->result = SW_INTERRUPTED;
                polled = now_ns();
            }
            if (result) atomic_compare_exchange_strong(&job->result, &none, result);
        }
    }
    job->drained = true;
}

/* Called, and returns, with the mutex held. */
static void wait_for_a_post(void) {
    unsigned seen = pool.posts;
    int64_t patience = pool.streak == SPIN_STREAK ? SPIN_NS : 0;
    pthread_mutex_unlock(&pool.mutex);
    for (int64_t start = now_ns(); pool.posts == seen && now_ns() - start < patience;) relax();
    lock_pool();
    pool.sleeping++;
    while (pool.posts == seen) pthread_cond_wait(&pool.posted, &pool.mutex);
    pool.sleeping--;
}

static void *serve(void *unused) {
    (void)unused;
    lock_pool();
    for (;;) {
        job *job = pool.newest;
        while (job && job->drained) job = job->older;
        if (!job) {
            wait_for_a_post();
            continue;
        }
        int first_lane = ++job->joined;
        job->helpers++;
        pthread_mutex_unlock(&pool.mutex);
        work_on(job, first_lane, NULL);
        lock_pool();
        job->helpers--; /* The job lives on its caller's stack, and may be gone after this. */
        pthread_cond_broadcast(&pool.left);
    }
    return NULL;
}

/* If the system refuses more threads, those that exist do the work. */
static void start_workers(int wanted) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (pthread_t thread; pool.started < wanted; pool.started++) {
        if (pthread_create(&thread, NULL, serve, NULL)) break;
        pthread_detach(thread);
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static void post(job *job, int helpers) {
    lock_pool();
    if (pool.started < helpers) start_workers(helpers);
    job->older = pool.newest;
    pool.newest = job;
    pool.posts++;
    if (!pthread_equal(pool.last_caller, pthread_self())) pool.streak = 0;
    pool.last_caller = pthread_self();
    pool.streak += pool.streak < SPIN_STREAK;
    int sleeping = pool.sleeping;
    for (struct job *other = job->older; other; other = other->older) helpers--;
    pthread_mutex_unlock(&pool.mutex);
    for (int n = 0; n < sleeping && n < helpers; n++) pthread_cond_signal(&pool.posted);
}

static void withdraw(job *finished) {
    lock_pool();
    job **link = &pool.newest;
    while (*link != finished) link = &(*link)->older;
    *link = finished->older;
    pthread_mutex_unlock(&pool.mutex);

    for (int64_t start = now_ns(); finished->helpers && now_ns() - start < SPIN_NS;) relax();
    if (!finished->helpers) return;
    lock_pool();
    while (finished->helpers) pthread_cond_wait(&pool.left, &pool.mutex);
    pthread_mutex_unlock(&pool.mutex);
}

int sw_parallel(sw_task task, void *context, int64_t count, bool share, sw_poll poll) {
    if (count <= 1) return count ? task(context, 0) : 0;
    int threads = !share ? 1 : pool.threads < count ? pool.threads : (int)count;
    job job;
    job.task = task;
    job.context = context;
    job.lane_count = threads < MAX_LANES ? threads : MAX_LANES;
    job.joined = 0;
    atomic_init(&job.helpers, 0);
    atomic_init(&job.result, 0);
    atomic_init(&job.drained, false);
    for (int n = 0; n < job.lane_count; n++) {
        atomic_init(&job.lanes[n].next, count * n / job.lane_count);
        job.lanes[n].end = count * (n + 1) / job.lane_count;
    }
    if (threads > 1) post(&job, threads - 1);
    work_on(&job, 0, poll);
    if (threads > 1) withdraw(&job);
    return job.result;
}

void sw_set_threads(int threads) { pool.threads = threads; }

/* A child has none of its parent's threads; it starts its own when it needs them. */
static void forget_workers(void) {
    pthread_mutex_init(&pool.mutex, NULL);
    pthread_cond_init(&pool.posted, NULL);
    pthread_cond_init(&pool.left, NULL);
    pool.newest = NULL;
    pool.started = pool.sleeping = 0;
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, forget_workers);
}
