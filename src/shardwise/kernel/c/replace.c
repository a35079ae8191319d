#define _GNU_SOURCE
#include "replace.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#ifdef __linux__

/* A child would share our locks, so a fork waits until none is held. */
static const pthread_rwlock_t UNHELD = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
static pthread_rwlock_t no_fork = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;

static void before_fork(void) { pthread_rwlock_wrlock(&no_fork); }
static void in_parent(void) { pthread_rwlock_unlock(&no_fork); }
static void in_child(void) { no_fork = UNHELD; }

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(before_fork, in_parent, in_child);
}

/* Another writer may have taken the new file first. Opening makes an NFS client ask. */
static int take(const char *lock, int fd) {
    struct flock whole = {.l_type = F_WRLCK};
    if (fcntl(fd, F_OFD_SETLK, &whole)) return errno;
    int probe = open(lock, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    if (probe < 0) return EAGAIN;
    struct stat there, ours;
    bool is_ours = !fstat(probe, &there) && !fstat(fd, &ours) && there.st_dev == ours.st_dev &&
                   there.st_ino == ours.st_ino && !ours.st_size;
    close(probe);
    return is_ours ? 0 : EAGAIN;
}

static int fill(int fd, const char *data, size_t size, bool sync) {
    for (ssize_t written; size; data += written, size -= written)
        if ((written = write(fd, data, size)) < 0) return errno;
    if (sync) return fsync(fd) ? errno : 0;
    /* A file server tells of a full disk no sooner than at a close. */
    int copy = fcntl(fd, F_DUPFD_CLOEXEC, 0);
    return copy < 0 || close(copy) ? errno : 0;
}

int sw_replace_file(const char *lock, const char *path, const char *data, size_t size, bool sync) {
    pthread_rwlock_rdlock(&no_fork);
    int fd = open(lock, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    int failure = fd < 0 ? errno : take(lock, fd);
    if (!failure) failure = fill(fd, data, size, sync);
    if (!failure && rename(lock, path)) failure = errno;
    if (fd >= 0) close(fd);
    pthread_rwlock_unlock(&no_fork);
    return failure;
}

#else

int sw_replace_file(const char *lock, const char *path, const char *data, size_t size, bool sync) {
    return ENOSYS;
}

#endif
