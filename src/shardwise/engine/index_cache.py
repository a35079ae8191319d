"""The indexes of recently read shards in stores without files. The kernel caches those of files."""

import os
import threading
from collections import OrderedDict
from contextlib import suppress

from shardwise.engine.shards import Shard
from shardwise.kernel import LEAST_CACHE_BYTES, cache_bytes

# What an entry takes beside its index, and how many dropped ones are remembered.
_ENTRY_BYTES, _MAX_DROPPED = 1 << 10, 1 << 17

# By the number of an opened array, and of its shard.
Key = tuple[int, int]


class ShardCache:
    """It grows when a dropped index is wanted again, so a single pass over shards holds little."""

    def __init__(self) -> None:
        self._shards: OrderedDict[Key, Shard] = OrderedDict()
        self._dropped: set[int] = set()
        self._nbytes, self._capacity = 0, LEAST_CACHE_BYTES
        self.renew_lock()

    def renew_lock(self) -> None:
        self._changing = threading.RLock()

    def get(self, key: Key) -> Shard | None:
        try:
            self._shards.move_to_end(key)
            return self._shards[key]
        except KeyError:
            return None

    def add(self, key: Key, shard: Shard) -> None:
        with self._changing:
            self.drop(key)
            self._shards[key] = shard
            self._nbytes += _cost(shard)
            if hash(key) in self._dropped:
                self._dropped.remove(hash(key))
                self._capacity = min(self._capacity + _cost(shard), cache_bytes())
            if len(self._dropped) > _MAX_DROPPED:
                self._dropped.clear()
            while self._nbytes > self._capacity and len(self._shards) > 1:
                oldest, dropped = self._shards.popitem(last=False)
                self._nbytes -= _cost(dropped)
                self._dropped.add(hash(oldest))

    def drop(self, key: Key) -> None:
        with self._changing, suppress(KeyError):
            self._nbytes -= _cost(self._shards.pop(key))


def _cost(shard: Shard) -> int:
    return _ENTRY_BYTES + shard.index.nbytes


SHARDS = ShardCache()
os.register_at_fork(after_in_child=SHARDS.renew_lock)
