/* Store many small shards, each of them whole, without Python for each. */
#pragma once
#include "shard_file.h"

/* Encode and commit those of the shards that the plan covers entirely, and mark them `done`.
 *
 * This is only the undisturbed case of the one commit. A shard that another writer holds, that has
 * nothing to store, or that meets any error is left unchanged for the caller, who waits or reports,
 * and takes over any lock file that is left. With `sync`, what is done has reached the disk.
 * Returns 0 or SW_INTERRUPTED. */
int sw_write_shards(sw_files *files, const sw_plan *plan, sw_shard *shards, int64_t count,
                    bool sync, sw_poll poll);
