"""The indexes of recently read shards, for the whole process, bounded in bytes and open files."""

import os
import resource
import threading
from collections import OrderedDict
from contextlib import suppress

from shardwise.engine.shards import Shard

_MAX_BYTES = 64 << 20
_MAX_SHARDS = 1024

# By the number of an opened array, and of its shard.
Key = tuple[int, int]


class ShardCache:
    def __init__(self) -> None:
        self._shards: OrderedDict[Key, Shard] = OrderedDict()
        self._nbytes = 0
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
        most = open_file_allowance()
        with self._changing:
            self.drop(key)
            self._shards[key] = shard
            self._nbytes += shard.index.nbytes
            while len(self._shards) > most or (self._nbytes > _MAX_BYTES and len(self._shards) > 1):
                self._nbytes -= self._shards.popitem(last=False)[1].index.nbytes

    def drop(self, key: Key) -> None:
        with self._changing, suppress(KeyError):
            self._nbytes -= self._shards.pop(key).index.nbytes


def open_file_allowance() -> int:
    """Most descriptors belong to the program that uses us."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return _MAX_SHARDS if limit < 0 else max(1, min(_MAX_SHARDS, limit // 4))


SHARDS = ShardCache()
os.register_at_fork(after_in_child=SHARDS.renew_lock)
