/* Ask about many files at once. */
#pragma once
#include "pool.h"

typedef struct { int64_t is_folder, size, modified_ns, inode; } sw_file_facts;

/* Facts stay as they are where `stat` fails. `waits` says that each call is a round trip. */
int sw_stat_files(const char **paths, sw_file_facts *facts, int64_t count, bool waits, sw_poll poll);
