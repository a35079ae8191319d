/* Read a plan from the files of its shards: open, locate, merge, read and decode, all in parallel. */
#pragma once
#include "shard_file.h"

/* Decode the plan's chunks into its array or, without one, leave their bytes in memory. `shards`
 * hold all of those chunks, in order. No file stays open. `failed` names a chunk. */
int sw_read_shards(sw_files *files, const sw_plan *plan, sw_shard *shards, int64_t count,
                   sw_poll poll, int64_t *failed);
