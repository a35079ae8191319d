/* Replace a small file in one call, when nobody else is writing it. */
#pragma once
#include <stdbool.h>
#include <stddef.h>

/* Create and lock the file `lock`, fill it, and rename it to `path`, by the protocol of
 * stores/local/locks.py. This never waits for another writer. It returns 0, or an errno with `path`
 * unchanged. With `sync` the bytes reach the disk before the rename. */
int sw_replace_file(const char *lock, const char *path, const char *data, size_t size, bool sync);
