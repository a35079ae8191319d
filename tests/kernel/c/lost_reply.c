/* Preloaded, this makes the first rename work but fail, as when a file server's reply is lost.
 * By then the file $NEXT_LOCK has taken the old name, as the next writer's lock would. */
#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int rename(const char *old, const char *new) {
    static atomic_int calls;
    int failed = renameat(AT_FDCWD, old, AT_FDCWD, new);
    if (failed || !strstr(old, ".__lock") || calls++ || link(getenv("NEXT_LOCK"), old)) return failed;
    return errno = ENOENT, -1;
}
