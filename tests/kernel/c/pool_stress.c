/* Many callers use both pools and the index cache at once. `make test-threads` runs this under
 * ThreadSanitizer, which also checks that each task's plain writes are seen by its caller. */
#include <assert.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "index_cache.h"
#include "pool.h"

enum { CALLERS = 6, ROUNDS = 400, MOST_TASKS = 150, CORES = 4, FAILURE = 7, SHARDS = 40 };

static atomic_int computing;
static sw_owner owner;

typedef struct {
    int runs[MOST_TASKS];
    int64_t failing;
    bool nests;
} work;

static int count_run(void *context, int64_t number) {
    work *outer = context;
    outer->runs[number]++;
    if (outer->nests && number % 16 == 0) {
        work inner = {.failing = -1};
        assert(!sw_parallel(count_run, &inner, 5, true, NULL));
        for (int n = 0; n < 5; n++) assert(inner.runs[n] == 1);
    }
    return number == outer->failing ? FAILURE : 0;
}

/* The indexes are so large that the cache keeps dropping those that others still use. */
static void use_cache(int64_t shard) {
    sw_version version = {.inode = shard};
    sw_cached *index = sw_find_index(&owner, shard, &version);
    if (!index) {
        index = sw_new_index(&owner, shard, &version, 8);
        index->table[0] = shard, index->nbytes = SW_LEAST_CACHE_BYTES / 8, index->settled = true;
        sw_cache_index(index, false);
    }
    assert(index->table[0] == shard);
    sw_release_index(index);
    if (shard == 0) sw_drop_owner(&owner);
}

static int wait_then_compute(void *context, int64_t number) {
    usleep(50);
    use_cache(number % SHARDS);
    sw_take_core();
    assert(++computing <= CORES);
    int result = count_run(context, number);
    computing--;
    sw_return_core();
    return result;
}

static void *call(void *context) {
    unsigned seed = (uintptr_t)context;
    for (int round = 0; round < ROUNDS; round++) {
        int count = rand_r(&seed) % MOST_TASKS, width = 1 + rand_r(&seed) % SW_MAX_WAITING;
        work work = {.failing = rand_r(&seed) % (4 * MOST_TASKS), .nests = rand_r(&seed) % 2};
        int result = rand_r(&seed) % 4 ? sw_parallel(count_run, &work, count, round % 8, NULL)
                                       : sw_parallel_waiting(wait_then_compute, &work, count, width, NULL);
        assert(result == (work.failing < count ? FAILURE : 0));
        for (int n = 0; n < MOST_TASKS; n++)
            assert(result ? work.runs[n] <= (n < count) : work.runs[n] == (n < count));
        if (round % 50 == 0) sw_set_threads(1 + rand_r(&seed) % CORES);
    }
    return NULL;
}

static int interrupt(void) { return 1; }

static int nap(void *context, int64_t number) { return usleep(1000), 0; }

int main(void) {
    sw_register_owner(&owner);
    for (int callers = CALLERS; callers > 0; callers -= CALLERS - 1) { /* Many, then one. */
        sw_set_threads(CORES);
        pthread_t threads[CALLERS];
        for (uintptr_t n = 0; n < callers; n++) pthread_create(&threads[n], NULL, call, (void *)n);
        for (int n = 0; n < callers; n++) pthread_join(threads[n], NULL);
        assert(sw_parallel(nap, NULL, 1 << 30, true, interrupt) == SW_INTERRUPTED);
        assert(sw_parallel_waiting(nap, NULL, 1 << 30, 16, interrupt) == SW_INTERRUPTED);
        usleep(1200 * 1000); /* The threads that wait end, and must start again. */
    }
    puts("Every task ran once.");
}
