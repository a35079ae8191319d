"""What each shard of the data was when it was summarised: its version, and a hash of its bytes."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import xxhash
from numpy.typing import NDArray

from shardwise.engine.list_shards import entry_stamp, list_array
from shardwise.engine.shards import Shard
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import ArgumentError
from shardwise.format.geometry import ravel
from shardwise.format.selection import Indices
from shardwise.stores.base import Entry
from shardwise.threads import run_all, stop_if_cancelled

Digests = NDArray[np.uint64]

# Neither is ever a digest. The first is also what a lost file of digests reads as.
UNKNOWN, ABSENT = 0, 1

# Listing so many keys costs about as much as asking for one.
_KEYS_PER_REQUEST = 100
_MAX_SHARDS = 20_000_000
_FILE_STEP = 512 << 10
_REQUEST_STEP = 16 << 20


def current_versions(stored: StoredArray, coords: Sequence[Indices] | None = None) -> Digests:
    """Of the shards at a product of coordinates, or of all."""
    store, grid = stored.store, stored.geometry.shard_grid
    total = math.prod(grid)
    if (count := total if coords is None else math.prod(map(len, coords))) > _MAX_SHARDS:
        raise ArgumentError(
            f"{store} has {total:,} shards, and statistics keep track of up to {_MAX_SHARDS:,}. "
            "Convert it to larger shards."
        )
    coords = [np.arange(n) for n in grid] if coords is None else coords
    if store.can_list and not store.has_files and count > 1 + total // _KEYS_PER_REQUEST:
        listed = np.full(total, ABSENT, np.uint64)
        listing = list_array(stored)
        listed[listing.shards] = listing.stamps
        return listed.reshape(grid)[np.ix_(*coords)]

    versions = np.empty(count, np.uint64)

    def look_up(task: tuple[int, tuple[int, ...]]) -> None:
        versions[task[0]] = _version(store.stat(stored.metadata.shard_key(ravel(task[1], grid))))

    shards = itertools.product(*(along.tolist() for along in coords))
    run_all(look_up, enumerate(shards), min(count, store.concurrency))
    return versions.reshape([len(along) for along in coords])


def _version(entry: Entry | None) -> int:
    """Without a stamp it is UNKNOWN, since the size alone would let most changes pass."""
    return ABSENT if entry is None else entry_stamp(entry)


def differ(recorded: Digests, current: Digests) -> NDArray[np.bool_]:
    return (recorded != current) | (recorded == UNKNOWN)  # type: ignore[no-any-return]


def content_hash(stored: StoredArray, number: int) -> int:
    """Read a shard in steps. Whoever records this must see that its version did not change."""
    store, key = stored.store, stored.metadata.shard_key(number)
    digest, done = xxhash.xxh3_64(), 0
    file = store.open(key) if store.has_files else None
    step = _FILE_STEP if file else _REQUEST_STEP
    while True:
        stop_if_cancelled()
        if file:
            data, size = file.read(done, done + step), file.size
        elif found := store.read(key, done, done + step):
            data, size = found.data, found.size
        else:
            return ABSENT
        digest.update(data)
        done += step
        if done >= size:
            return digest.intdigest() | 2


def fetched_hash(shard: Shard | None) -> int:
    return ABSENT if shard is None else xxhash.xxh3_64_intdigest(shard.data or b"") | 2
