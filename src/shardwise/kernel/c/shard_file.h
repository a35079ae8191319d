/* Open the file of one shard, and find chunks in it. */
#pragma once
#include "index.h"
#include "index_cache.h"
#include "latency.h"
#include "transfer.h"

enum { SW_MAX_STEM = 4096, SW_PATH_BYTES = SW_MAX_STEM + 21 * SW_MAX_RANK + 1 };

/* An array's shards. The path of one is `stem`, then its coordinates with separators between. */
typedef struct {
    const char *stem;
    int64_t root_length; /* The part of `stem` that is the array's folder. */
    char separator;
    int rank;
    int64_t grid[SW_MAX_RANK];
    const sw_index_format *index;
    sw_latency *latency;
    bool on_server; /* Other machines may write, by clocks of their own. */
    sw_owner owner;
} sw_files;

typedef struct {
    int64_t number;
    sw_span chunks; /* Of the plan. */
    /* In an archive the caller has set `fd` (-1 if absent), `base` and `version.size`. */
    bool in_archive;
    int fd;
    int64_t base;
    sw_version version;
    /* It seems absent, but a link, a file or a missing root may only be hiding it. */
    bool doubtful;
    bool done;
    sw_cached *index; /* If the plan wants only indexes. The caller releases it. */
} sw_shard;

/* Write a shard's path, of at most SW_PATH_BYTES, and return its length. */
int64_t sw_shard_path(const sw_files *files, int64_t number, char *path);

/* Open a shard as it is now, and locate its chunks. `call_ns` is when the read began. Even after
 * a failure the shard is to be closed. */
int sw_open_shard(sw_files *files, sw_shard *shard, const sw_plan *plan, int64_t call_ns);

void sw_close_shard(sw_shard *shard);

/* Whether the path now leads to another version than the one that was opened. */
bool sw_was_replaced(sw_files *files, const sw_shard *shard);
