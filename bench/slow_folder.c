/* Preloaded, this makes one folder stand in for a file server: each call that NFS would send waits,
 * side by side with the others, and no read is cached. It needs Linux with glibc.
 * `slow_folder.py` sets and reads the structure below. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <linux/fcntl.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <string.h>
#include <time.h>

struct {
    char folder[4096];
    long delay_ns;
    int (*before_read)(int fd); /* If it returns an errno, the read fails with that. */
    atomic_long calls, bytes_read, in_flight, most_in_flight;
    atomic_long round_trips; /* The longest chain of calls that each began after another's end. */
} slow_folder;

enum { MAX_FILES = 1 << 20 };
static atomic_bool is_served[MAX_FILES];

static bool file_is_served(long fd) { return (unsigned)fd < MAX_FILES && is_served[(unsigned)fd]; }

static bool path_is_served(long folder_fd, long address) {
    const char *path = (const char *)address;
    if (!path || !*path || !*slow_folder.folder) return false;
    if (*path != '/') return file_is_served(folder_fd);
    return !strncmp(path, slow_folder.folder, strlen(slow_folder.folder));
}

static void raise_to(atomic_long *most, long value) {
    for (long seen = *most; seen < value && !atomic_compare_exchange_weak(most, &seen, value);) {}
}

static void round_trip(void) {
    long earlier = slow_folder.round_trips;
    slow_folder.calls++;
    raise_to(&slow_folder.most_in_flight, ++slow_folder.in_flight);
    if (slow_folder.delay_ns) nanosleep(&(struct timespec){0, slow_folder.delay_ns}, NULL);
    slow_folder.in_flight--;
    raise_to(&slow_folder.round_trips, earlier + 1);
}

typedef enum { OTHER, OPENING, READING, CLOSING } kind;

/* All of these functions take at most six integers or pointers, and return one. */
typedef long (*function)(long, long, long, long, long, long);

static long forward(function real, kind kind, bool served, const long *x) {
    if (served) round_trip();
    if (served && kind == READING && slow_folder.before_read) {
        int failure = slow_folder.before_read(x[0]);
        if (failure) return errno = failure, -1;
    }
    if (kind == CLOSING && file_is_served(x[0])) is_served[(unsigned)x[0]] = false;
    long result = real(x[0], x[1], x[2], x[3], x[4], x[5]);
    if (kind == OPENING && (unsigned)result < MAX_FILES) is_served[(unsigned)result] = served;
    if (served && kind == READING && result > 0) slow_folder.bytes_read += result;
    return result;
}

#define REPLACE(name, kind, served)                                         \
    long slow_##name(long, long, long, long, long, long) __asm__(#name);    \
    long slow_##name(long a, long b, long c, long d, long e, long f) {      \
        static _Atomic(function) real;                                      \
        if (!real) real = (function)dlsym(RTLD_NEXT, #name);                \
        return forward(real, kind, served, (long[]){a, b, c, d, e, f});     \
    }
#define PATH(name, kind) REPLACE(name, kind, path_is_served(-1, a))
#define PATH_AT(name, kind) REPLACE(name, kind, path_is_served(a, b))
#define DESCRIPTOR(name, kind) REPLACE(name, kind, file_is_served(a))
#define OLD_STAT(name) REPLACE(name, OTHER, path_is_served(-1, b))
#define LOCK(name) \
    REPLACE(name, OTHER, file_is_served(a) && ((int)b == F_OFD_SETLK || (int)b == F_OFD_SETLKW))

PATH(open, OPENING) PATH(open64, OPENING) PATH_AT(openat, OPENING) PATH_AT(openat64, OPENING)
REPLACE(close, CLOSING, false)

DESCRIPTOR(read, READING) DESCRIPTOR(pread, READING) DESCRIPTOR(pread64, READING)
DESCRIPTOR(preadv, READING) DESCRIPTOR(preadv64, READING) DESCRIPTOR(preadv2, READING)
DESCRIPTOR(preadv64v2, READING) DESCRIPTOR(copy_file_range, OTHER) DESCRIPTOR(sendfile64, OTHER)
DESCRIPTOR(fsync, OTHER) DESCRIPTOR(fdatasync, OTHER) DESCRIPTOR(fdopendir, OTHER)
DESCRIPTOR(flock, OTHER) LOCK(fcntl) LOCK(fcntl64)

PATH(stat, OTHER) PATH(stat64, OTHER) PATH(lstat, OTHER) PATH(lstat64, OTHER) PATH(access, OTHER)
PATH_AT(fstatat, OTHER) PATH_AT(fstatat64, OTHER) PATH_AT(statx, OTHER) PATH(opendir, OTHER)
OLD_STAT(__xstat) OLD_STAT(__xstat64) OLD_STAT(__lxstat) OLD_STAT(__lxstat64)

PATH(mkdir, OTHER) PATH(rmdir, OTHER) PATH(unlink, OTHER) PATH(rename, OTHER) PATH(link, OTHER)
PATH_AT(mkdirat, OTHER) PATH_AT(unlinkat, OTHER) PATH_AT(renameat, OTHER)
PATH_AT(renameat2, OTHER) PATH_AT(linkat, OTHER)
