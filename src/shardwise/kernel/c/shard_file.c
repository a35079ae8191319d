#define _GNU_SOURCE
#include "shard_file.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "bytes.h"
#include "scratch.h"
#include "status.h"

#ifdef __APPLE__
#define st_mtim st_mtimespec
#define st_ctim st_ctimespec
#endif

enum {
    SMALL_READ_BYTES = 2 << 20,   /* Decoded, from one shard. */
    SMALL_INDEX_BYTES = 16 << 10, /* Reading a part of such an index saves nothing. */
    READMIT_EVERY = 16,
};

static const int64_t SECOND = 1000 * 1000 * 1000;

static int64_t in_ns(struct timespec time) { return (uint64_t)time.tv_sec * SECOND + time.tv_nsec; }

int64_t sw_shard_path(const sw_files *files, int64_t number, char *path) {
    char key[SW_PATH_BYTES - SW_MAX_STEM], *end = key + sizeof key, *at = end;
    *--at = 0;
    for (int axis = files->rank - 1; axis >= 0; number /= files->grid[axis--]) {
        int64_t coord = number % files->grid[axis];
        do *--at = '0' + coord % 10;
        while (coord /= 10);
        if (axis) *--at = files->separator;
    }
    return stpcpy(stpcpy(path, files->stem), at) - path;
}

static int open_timed(sw_files *files, const char *path, int flags) {
    int64_t start = sw_now_ns();
    int fd;
    do fd = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC | flags);
    while (fd < 0 && errno == EINTR);
    sw_note_call(files->latency, start, 0);
    return fd;
}

/* Whether the nearest thing above an absent file, up to the root, is a plain folder. Opening that
 * also makes an NFS client ask the server whether it has changed. */
static bool lies_in_folder(sw_files *files, char *path, int64_t length) {
    while (--length >= files->root_length) {
        if (path[length] != '/') continue;
        path[length] = 0;
        int fd = open_timed(files, path, O_DIRECTORY | O_NOFOLLOW), error = errno;
        path[length] = '/';
        if (fd >= 0) return close(fd), true;
        if (error != ENOENT) break;
    }
    return false;
}

/* The descriptor, or -1 with errno set. */
static int open_file(sw_files *files, sw_shard *shard) {
    char path[SW_PATH_BYTES];
    int64_t length = sw_shard_path(files, shard->number, path);
    int fd = open_timed(files, path, O_NOFOLLOW);
    if (fd >= 0) return fd;
    if (errno == ENOENT && lies_in_folder(files, path, length)) {
        errno = ENOENT;
        /* A client may only have remembered that the file was absent. */
        return files->on_server || sw_is_slow(files->latency) ? open_timed(files, path, 0) : -1;
    }
    fd = open_timed(files, path, 0);
    if (fd < 0 && (errno == ENOENT || errno == ENOTDIR)) shard->doubtful = true, errno = ENOENT;
    return fd;
}

static int read_version(int fd, sw_version *version) {
    struct stat facts;
    if (fstat(fd, &facts)) return errno;
    *version = (sw_version){facts.st_dev, facts.st_ino, facts.st_size, in_ns(facts.st_mtim),
                            in_ns(facts.st_ctim)};
    return S_ISDIR(facts.st_mode) ? EISDIR : SW_OK;
}

/* A new file may get the inode, size and times of a deleted one, until the file system's clock has
 * ticked. So an index is reused only if its file was opened after that tick: by our own clock, or
 * because we had met the version at least a tick before. */
static bool is_settled(const sw_files *files, const sw_cached *index, int64_t call_ns) {
    int64_t changed = index->version.changed_ns;
    int64_t tick = changed % SECOND ? SECOND / 30 : 2 * SECOND + SECOND / 30;
    if (call_ns - index->first_seen_ns > tick) return true;
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    int64_t skew = files->on_server || sw_is_slow(files->latency) ? 24 * 3600 * SECOND : 0;
    return changed < in_ns(now) - (sw_now_ns() - call_ns) - tick - skew;
}

static int read_index(sw_files *files, const sw_shard *shard, void *to, int64_t at, int64_t size) {
    if (!to) return ENOMEM;
    int64_t start = sw_now_ns();
    at += shard->base + sw_index_start(files->index, shard->version.size);
    int status = sw_read_range(shard->fd, to, size, at);
    sw_note_call(files->latency, start, size);
    return status == SW_TRUNCATED ? SW_SHORT_SHARD : status;
}

/* `entries` are those from slot `first` on, or NULL if there is no shard. */
static void locate(const sw_files *files, const sw_shard *shard, const sw_plan *plan,
                   const int64_t *entries, int64_t first) {
    first += shard->number * files->index->slots;
    for (int64_t n = shard->chunks.start; n < shard->chunks.stop; n++) {
        sw_chunk *chunk = &plan->chunks[n];
        const int64_t *entry = entries ? entries + 2 * (chunk->key - first) : (int64_t[]){0, -1};
        chunk->fd = shard->fd, chunk->memory = NULL, chunk->in_part = false;
        chunk->offset = shard->base + entry[0], chunk->length = entry[1];
    }
}

/* Of an index that was checked as a whole before, read only the entries that are wanted. */
static int locate_by_part(sw_files *files, const sw_shard *shard, const sw_plan *plan) {
    int64_t first = INT64_MAX, last = 0;
    for (int64_t n = shard->chunks.start; n < shard->chunks.stop; n++)
        first = sw_min(first, plan->chunks[n].key), last = sw_max(last, plan->chunks[n].key);
    int64_t count = last - first + 1, *entries = (int64_t *)sw_borrow(SW_STORED, 16 * count);
    first %= files->index->slots;
    int status = read_index(files, shard, entries, 16 * first, 16 * count);
    if (!status) status = sw_check_entries(files->index, shard->version.size, entries, count);
    if (!status) locate(files, shard, plan, entries, first);
    return status;
}

static int load_index(sw_files *files, const sw_shard *shard, sw_cached *index) {
    const sw_index_format *format = files->index;
    uint8_t *stored = sw_is_plain_index(format) ? (uint8_t *)index->table
                                                : sw_borrow(SW_STORED, format->nbytes);
    int status = read_index(files, shard, stored, 0, format->nbytes);
    return status ? status : sw_decode_index(format, shard->version.size, stored, index->table);
}

/* A full cache takes an index back only now and then, or reads at random would churn it. */
static bool wants_part(const sw_index_format *format, bool may_grow) {
    static atomic_uint misses;
    return format->nbytes > SMALL_INDEX_BYTES && sw_is_plain_index(format) &&
           !sw_cache_has_room(format->nbytes, may_grow) && ++misses % READMIT_EVERY;
}

static int locate_by_index(sw_files *files, sw_shard *shard, const sw_plan *plan, int64_t call_ns) {
    sw_cached *index = sw_find_index(&files->owner, shard->number, &shard->version);
    int status = SW_OK;
    if (!index || !index->settled) {
        int64_t wanted = (shard->chunks.stop - shard->chunks.start) * plan->codec->nbytes;
        bool is_back = !index && sw_was_checked(&files->owner, shard->number, &shard->version);
        bool may_grow = is_back && plan->array && wanted <= SMALL_READ_BYTES;
        if (is_back && !plan->only_indexes && wants_part(files->index, may_grow))
            return locate_by_part(files, shard, plan);
        int64_t first_seen_ns = index ? index->first_seen_ns : sw_now_ns();
        sw_release_index(index);
        index = sw_new_index(&files->owner, shard->number, &shard->version, files->index->nbytes);
        if (!index) return ENOMEM;
        index->first_seen_ns = first_seen_ns;
        index->settled = is_back || shard->in_archive || is_settled(files, index, call_ns);
        if (!(status = load_index(files, shard, index))) sw_cache_index(index, may_grow);
    }
    if (!status) locate(files, shard, plan, index->table, 0);
    if (!status && plan->only_indexes) shard->index = index;
    else sw_release_index(index);
    return status;
}

int sw_open_shard(sw_files *files, sw_shard *shard, const sw_plan *plan, int64_t call_ns) {
    int status = SW_OK;
    if (!shard->in_archive) {
        shard->doubtful = false, shard->version = (sw_version){0};
        shard->fd = open_file(files, shard);
        if (shard->fd >= 0) status = read_version(shard->fd, &shard->version);
        else if (errno != ENOENT) return errno;
    }
    if (shard->fd < 0) return locate(files, shard, plan, NULL, 0), SW_OK;
    if (status || (status = sw_check_shard_size(files->index, shard->version.size))) return status;
    if (files->index->nbytes) return locate_by_index(files, shard, plan, call_ns);
    return locate(files, shard, plan, (int64_t[]){0, shard->version.size}, 0), SW_OK;
}

void sw_close_shard(sw_shard *shard) {
    int fd = shard->fd;
    if (fd < 0 || shard->in_archive) return;
    shard->fd = -1;
    close(fd);
}

bool sw_was_replaced(sw_files *files, const sw_shard *shard) {
    if (shard->in_archive) return false;
    char path[SW_PATH_BYTES];
    sw_shard_path(files, shard->number, path);
    sw_version now = {0};
    int fd = open_timed(files, path, 0);
    if (fd >= 0) read_version(fd, &now), close(fd);
    return memcmp(&now, &shard->version, sizeof now);
}
