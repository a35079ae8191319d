/* The indexes of recently read shard files, for the whole process. It keeps no file open. */
#pragma once
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/queue.h>

/* The cache grows beyond this only when a small read, whose cost the index decides, comes back for
 * an index that was dropped. So a job that passes over its shards once holds no more. */
enum { SW_LEAST_CACHE_BYTES = 64 << 20 };

/* What `fstat` says of one version of a file. */
typedef struct { int64_t device, inode, size, modified_ns, changed_ns; } sw_version;

/* An opened array. All zeros is one without indexes. */
typedef struct {
    LIST_HEAD(, sw_cached) indexes;
    uint64_t serial;
} sw_owner;

typedef struct sw_cached {
    sw_owner *owner;
    int64_t shard, nbytes;
    sw_version version;
    int64_t first_seen_ns; /* When this process first met the version. */
    bool settled;          /* Whether no later file can have the same version. */
    atomic_int users;
    LIST_ENTRY(sw_cached) in_bucket, of_owner;
    TAILQ_ENTRY(sw_cached) by_use;
    int64_t table[];
} sw_cached;

void sw_set_cache_bytes(int64_t nbytes);

void sw_register_owner(sw_owner *owner);
void sw_drop_owner(sw_owner *owner);
void sw_drop_index(sw_owner *owner, int64_t shard);

/* Both results, unless NULL, go back through `sw_release_index`. */
sw_cached *sw_new_index(sw_owner *owner, int64_t shard, const sw_version *version, int64_t nbytes);
sw_cached *sw_find_index(sw_owner *owner, int64_t shard, const sw_version *version);
void sw_release_index(sw_cached *index);

bool sw_cache_has_room(int64_t nbytes, bool may_grow);
void sw_cache_index(sw_cached *index, bool may_grow);

/* Whether this version's index was found sound. That is remembered long after its table is gone. */
bool sw_was_checked(const sw_owner *owner, int64_t shard, const sw_version *version);
