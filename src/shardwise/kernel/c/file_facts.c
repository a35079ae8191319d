#include "file_facts.h"

#include <sys/stat.h>

#ifdef __APPLE__
#define st_mtim st_mtimespec
#endif

typedef struct {
    const char **paths;
    sw_file_facts *facts;
} asking;

static int ask(void *context, int64_t number) {
    const asking *asking = context;
    struct stat status;
    if (stat(asking->paths[number], &status)) return 0;
    int64_t modified_ns = status.st_mtim.tv_sec * 1000000000ULL + status.st_mtim.tv_nsec;
    asking->facts[number] =
        (sw_file_facts){S_ISDIR(status.st_mode), status.st_size, modified_ns, status.st_ino};
    return 0;
}

int sw_stat_files(const char **paths, sw_file_facts *facts, int64_t count, bool waits, sw_poll poll) {
    asking asking = {paths, facts};
    return waits ? sw_parallel_waiting(ask, &asking, count, SW_MAX_WAITING, poll)
                 : sw_parallel(ask, &asking, count, count >= 256, poll);
}
