#define _GNU_SOURCE
#include "shard_writer.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "bytes.h"
#include "status.h"

#ifdef __linux__ /* Elsewhere locks are of another kind. */

enum {
    SMALL_SHARD_BYTES = 1 << 20, /* Decoded. Beside a larger one, Python's share does not matter. */
    WIDTH = 64,
};

static const char LOCK_SUFFIX[] = ".__lock";

/* A child would share our locks, so a fork waits until none is held. */
static const pthread_rwlock_t UNHELD = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
static pthread_rwlock_t no_fork = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;

static void before_fork(void) { pthread_rwlock_wrlock(&no_fork); }
static void in_parent(void) { pthread_rwlock_unlock(&no_fork); }
static void in_child(void) { no_fork = UNHELD; }

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(before_fork, in_parent, in_child);
}

typedef struct {
    const sw_files *files;
    const sw_plan *plan;
    sw_shard *shards;
    bool sync, waits;
} writing;

static bool sync_folder_of(char *path) {
    char *slash = strrchr(path, '/');
    *slash = 0;
    int fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    *slash = '/';
    if (fd < 0) return false;
    bool synced = !fsync(fd) || errno == EINVAL; /* Some file servers cannot sync a folder. */
    close(fd);
    return synced;
}

/* Never the root: an array that has gone must not come back as a folder of shards. */
static bool make_folder_of(const writing *writing, char *path) {
    char *slash = strrchr(path, '/');
    if (slash - path <= writing->files->root_length) return false;
    *slash = 0;
    int failed = mkdir(path, 0777);
    if (failed && errno == ENOENT && make_folder_of(writing, path)) failed = mkdir(path, 0777);
    bool is_there = failed ? errno == EEXIST : !writing->sync || sync_folder_of(path);
    *slash = '/';
    return is_there;
}

/* By the protocol of stores/local/locks.py: another writer may have taken our new file first, and
 * even renamed it. Opening makes an NFS client ask. */
static bool take_lock(const char *lock, int fd) {
    if (fcntl(fd, F_OFD_SETLK, &(struct flock){.l_type = F_WRLCK})) return false;
    int probe = open(lock, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    if (probe < 0) return false;
    struct stat there, ours;
    bool is_ours = !fstat(probe, &there) && !fstat(fd, &ours) && there.st_dev == ours.st_dev &&
                   there.st_ino == ours.st_ino && !ours.st_size;
    close(probe);
    return is_ours;
}

static bool fill(int fd, sw_segment bytes, bool sync) {
    for (ssize_t written; bytes.length; bytes.start += written, bytes.length -= written)
        if ((written = write(fd, bytes.start, bytes.length)) < 0) return false;
    if (sync) return !fsync(fd);
    /* A file server tells of a full disk no sooner than at a close. */
    int copy = fcntl(fd, F_DUPFD_CLOEXEC, 0);
    return copy >= 0 && !close(copy);
}

static bool replace(const writing *writing, int64_t number, sw_segment bytes) {
    char path[SW_PATH_BYTES], lock[SW_PATH_BYTES + sizeof LOCK_SUFFIX];
    sw_shard_path(writing->files, number, path);
    strcpy(stpcpy(lock, path), LOCK_SUFFIX);
    const int flags = O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC;
    bool replaced = false;
    pthread_rwlock_rdlock(&no_fork);
    int fd = open(lock, flags, 0666);
    if (fd < 0 && errno == ENOENT && make_folder_of(writing, path)) fd = open(lock, flags, 0666);
    if (fd >= 0 && take_lock(lock, fd)) {
        /* A file server may do a rename and report a failure. The name is then the next writer's,
         * so the file is left to the caller, who takes the lock anew. */
        if (fill(fd, bytes, writing->sync)) replaced = !rename(lock, path);
        else unlink(lock);
    }
    if (fd >= 0) close(fd);
    pthread_rwlock_unlock(&no_fork);
    return replaced && (!writing->sync || sync_folder_of(path));
}

/* All of a shard's bytes, in `buffer` unless they lie in the array. None if it is empty. */
static sw_segment encode(const writing *writing, const sw_shard *shard, int64_t *buffer) {
    const sw_index_format *format = writing->files->index;
    const sw_chunk *chunks = writing->plan->chunks + shard->chunks.start;
    int64_t slots = format->slots, *lengths = buffer, *index = lengths + slots, failed, at = 0;
    uint8_t *arena = (uint8_t *)(index + 2 * slots);
    sw_segment bytes;
    if (sw_write(writing->plan, shard->chunks.start, shard->chunks.stop, slots, arena, &bytes,
                 lengths, NULL, &failed))
        return (sw_segment){0};
    if (!bytes.length || !format->nbytes) return bytes;
    for (int64_t n = 0; n < slots; at += lengths[n++]) {
        int64_t *entry = index + 2 * (chunks[n].key % slots);
        entry[0] = lengths[n] ? at : -1, entry[1] = lengths[n] ? lengths[n] : -1;
    }
    if (bytes.start != arena) memcpy(arena, bytes.start, at);
    memcpy(arena + at, index, 16 * slots);
    uint32_t checksum = sw_crc32c(arena + at, 16 * slots);
    if (format->checksum) memcpy(arena + at + 16 * slots, &checksum, sizeof checksum);
    return (sw_segment){arena, at + format->nbytes};
}

static int write_shard(void *context, int64_t number) {
    const writing *writing = context;
    const sw_codec *codec = writing->plan->codec;
    sw_shard *shard = &writing->shards[number];
    int64_t slots = writing->files->index->slots;
    if (shard->chunks.stop - shard->chunks.start != slots ||
        sw_cells(writing->plan, shard->chunks) != slots * (codec->nbytes / codec->itemsize))
        return SW_OK;
    if (writing->waits) sw_take_core();
    int64_t *buffer = malloc(slots * (24 + sw_encoded_bound(codec)) + writing->files->index->nbytes);
    sw_segment bytes = buffer ? encode(writing, shard, buffer) : (sw_segment){0};
    if (writing->waits) sw_return_core();
    shard->done = bytes.length && replace(writing, shard->number, bytes);
    free(buffer);
    return bytes.length && !shard->done ? EAGAIN : SW_OK; /* Others would meet the same fate. */
}

int sw_write_shards(sw_files *files, const sw_plan *plan, sw_shard *shards, int64_t count,
                    bool sync, sw_poll poll) {
    const sw_index_format *format = files->index;
    bool is_usual = !format->nbytes || (format->at_end && sw_is_plain_index(format));
    if (!is_usual || format->slots > SMALL_SHARD_BYTES / (plan->codec->nbytes + 64)) return SW_OK;
    writing writing = {files, plan, shards, sync, sync || sw_is_slow(files->latency)};
    int result = writing.waits ? sw_parallel_waiting(write_shard, &writing, count, WIDTH, poll)
                               : sw_parallel(write_shard, &writing, count, true, poll);
    return result == SW_INTERRUPTED ? result : SW_OK;
}

#else

int sw_write_shards(sw_files *files, const sw_plan *plan, sw_shard *shards, int64_t count,
                    bool sync, sw_poll poll) {
    return SW_OK;
}

#endif
