#include "index_cache.h"

#include <pthread.h>
#include <stdlib.h>

#include "bytes.h"

/* Counting a small index as larger keeps the buckets short. */
enum { BUCKETS = 1 << 18, LEAST_COST = 1 << 10 };

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(bucket, sw_cached) buckets[BUCKETS];
static TAILQ_HEAD(, sw_cached) oldest_first = TAILQ_HEAD_INITIALIZER(oldest_first);
static _Atomic int64_t used, most;
static _Atomic uint64_t serials, checked[BUCKETS];

static uint64_t mix(uint64_t hash, uint64_t number) {
    hash = (hash ^ number) * 0x9e3779b97f4a7c15;
    hash = (hash ^ hash >> 32) * 0xd6e8feb86659fd93;
    return hash ^ hash >> 32;
}

static uint64_t hash_of(const sw_owner *owner, int64_t shard) {
    return mix(mix(0, owner->serial), shard);
}

static uint64_t fingerprint(uint64_t hash, const sw_version *version) {
    hash = mix(mix(mix(hash, version->device), version->inode), version->size);
    return mix(mix(hash, version->modified_ns), version->changed_ns) | 1;
}

static int64_t cost_of(int64_t nbytes) { return sw_max(LEAST_COST, sizeof(sw_cached) + nbytes); }

static int64_t capacity(bool may_grow) {
    return sw_max(SW_LEAST_CACHE_BYTES, may_grow ? most : sw_min(most, used));
}

/* These two need the mutex. */
static sw_cached *look_up(const sw_owner *owner, int64_t shard) {
    sw_cached *index;
    LIST_FOREACH(index, &buckets[hash_of(owner, shard) % BUCKETS], in_bucket)
        if (index->owner == owner && index->shard == shard) break;
    return index;
}

static void drop(sw_cached *index) {
    LIST_REMOVE(index, in_bucket);
    LIST_REMOVE(index, of_owner);
    TAILQ_REMOVE(&oldest_first, index, by_use);
    used -= cost_of(index->nbytes);
    sw_release_index(index);
}

void sw_set_cache_bytes(int64_t nbytes) { most = nbytes; }

void sw_register_owner(sw_owner *owner) { owner->serial = ++serials; }

void sw_drop_owner(sw_owner *owner) {
    pthread_mutex_lock(&mutex);
    while (!LIST_EMPTY(&owner->indexes)) drop(LIST_FIRST(&owner->indexes));
    pthread_mutex_unlock(&mutex);
}

void sw_drop_index(sw_owner *owner, int64_t shard) {
    pthread_mutex_lock(&mutex);
    sw_cached *index = look_up(owner, shard);
    if (index) drop(index);
    pthread_mutex_unlock(&mutex);
}

sw_cached *sw_new_index(sw_owner *owner, int64_t shard, const sw_version *version, int64_t nbytes) {
    sw_cached *index = malloc(sizeof *index + nbytes);
    if (!index) return NULL;
    *index = (sw_cached){.owner = owner, .shard = shard, .nbytes = nbytes, .version = *version};
    index->users = 1;
    return index;
}

sw_cached *sw_find_index(sw_owner *owner, int64_t shard, const sw_version *version) {
    pthread_mutex_lock(&mutex);
    sw_cached *index = look_up(owner, shard);
    if (index && memcmp(&index->version, version, sizeof *version)) index = NULL;
    if (index) {
        index->users++;
        TAILQ_REMOVE(&oldest_first, index, by_use);
        TAILQ_INSERT_TAIL(&oldest_first, index, by_use);
    }
    pthread_mutex_unlock(&mutex);
    return index;
}

void sw_release_index(sw_cached *index) {
    if (index && !--index->users) free(index);
}

bool sw_cache_has_room(int64_t nbytes, bool may_grow) {
    return used + cost_of(nbytes) <= capacity(may_grow);
}

void sw_cache_index(sw_cached *index, bool may_grow) {
    uint64_t hash = hash_of(index->owner, index->shard);
    if (index->settled) checked[hash % BUCKETS] = fingerprint(hash, &index->version);
    index->users++;
    pthread_mutex_lock(&mutex);
    int64_t room = capacity(may_grow) - cost_of(index->nbytes);
    sw_cached *old = look_up(index->owner, index->shard);
    if (old) drop(old);
    while (used > room && !TAILQ_EMPTY(&oldest_first)) drop(TAILQ_FIRST(&oldest_first));
    LIST_INSERT_HEAD(&buckets[hash % BUCKETS], index, in_bucket);
    LIST_INSERT_HEAD(&index->owner->indexes, index, of_owner);
    TAILQ_INSERT_TAIL(&oldest_first, index, by_use);
    used += cost_of(index->nbytes);
    pthread_mutex_unlock(&mutex);
}

bool sw_was_checked(const sw_owner *owner, int64_t shard, const sw_version *version) {
    uint64_t hash = hash_of(owner, shard);
    return checked[hash % BUCKETS] == fingerprint(hash, version);
}

static void lock(void) { pthread_mutex_lock(&mutex); }
static void unlock(void) { pthread_mutex_unlock(&mutex); }

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(lock, unlock, unlock); }
