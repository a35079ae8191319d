"""A shard that gains chunks while others read it. This is the one exception to `commit_shard`.

Its bytes are a log, in which nothing ever moves: chunks, an index, more chunks, a newer index. So
a reader may take an index from one version of the shard and the chunks from a later one.

In a folder two hidden files take turns. One is linked to the shard's name, while the other catches
up with it and takes the new chunks. Without hard links, each version is stored whole.
"""

import numpy as np

from shardwise.engine.commit import Encoded, kept_parts
from shardwise.engine.shards import Shard
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import StoreError
from shardwise.format.shard_index import ABSENT, empty_index
from shardwise.kernel import crc32c
from shardwise.stores.base import ANY_VERSION, Entry, Part
from shardwise.stores.local.files import File, FileRange, part_length
from shardwise.stores.local.store import LocalStore
from shardwise.stores.strays import TEMPORARY_SUFFIX


class GrowingShard:
    """For shards with their index at the end. The log lies in `folder`, if possible the array's.

    Once the shard is published, chunks of up to `patience` uncompressed bytes wait in memory. That
    gives readers who have just opened the other file the time to find its index.
    """

    def __init__(self, stored: StoredArray, number: int, folder: LocalStore, patience: int) -> None:
        self._stored, self._number, self._folder, self._patience = stored, number, folder, patience
        self._key = stored.metadata.shard_key(number)
        self._hidden, self._linked = (f"{self._key}.{n}{TEMPORARY_SUFFIX}" for n in "ab")
        self._index = empty_index(stored.geometry.slots)
        self._is_new = np.zeros(stored.geometry.slots, bool)
        self._waiting: list[Part] = []
        self._waiting_nbytes = 0
        self._size = 0  # Of the log, with what is waiting.
        # The hidden file lacks these bytes of the linked one, and then those that are at hand.
        self._lag, self._lag_at_hand = slice(0, 0), list[Part]()
        self._published: Entry | None = None
        self._links = folder is stored.store

    def add(self, chunks: Encoded) -> None:
        """Their bytes must not change afterwards. They replace earlier chunks in their slots."""
        slots, lengths, parts = chunks
        self._index[slots, 0] = self._size + lengths.cumsum() - lengths
        self._index[slots, 1] = lengths
        self._index[slots[lengths == 0]] = ABSENT
        self._is_new[slots] = True
        self._size += int(lengths.sum())
        self._waiting += parts
        self._waiting_nbytes += len(slots) * self._stored.metadata.chunk_nbytes
        if not self._published or self._waiting_nbytes > self._patience:
            self._write()

    def publish(self) -> None:
        """Let readers see all chunks so far. What another writer has stored in between is kept."""
        store, layout = self._stored.store, self._stored.metadata.index
        assert layout
        if not self._is_new.any() or not (self._size or store.stat(self._key)):
            return
        with store.transaction(self._key) as commit:
            if store.stat(self._key) != self._published:
                self._start_from_stored()
            index = layout.encode(self._index, crc32c)
            self._waiting.append(index)
            self._size += len(index)
            # They would stay in memory beside the next chunks, so many are read back instead.
            latest = self._waiting if self._waiting_nbytes <= self._patience // 2 else []
            self._write()
            self._links = self._links and self._folder.link(self._hidden, self._key)
            if self._links:
                self._hidden, self._linked = self._linked, self._hidden
                start = self._published.size if self._published else 0
                self._lag = slice(start, self._size - sum(map(part_length, latest)))
                self._lag_at_hand = latest
            else:
                commit([FileRange(self._open(self._hidden), 0, self._size)], ANY_VERSION)
            self._published = store.stat(self._key)
        self._is_new[:] = False
        self._stored.forget(self._number)

    def discard(self) -> None:
        """Delete the hidden files. The shard stays as it was published."""
        self._folder.remove(self._hidden, self._linked)

    def _write(self) -> None:
        start, stop = self._lag.start, self._lag.stop
        missed = [FileRange(self._open(self._linked), start, stop - start)] if stop > start else []
        self._folder.append(self._hidden, [*missed, *self._lag_at_hand, *self._waiting])
        self._lag, self._lag_at_hand = slice(0, 0), []
        self._waiting, self._waiting_nbytes = [], 0

    def _start_from_stored(self) -> None:
        """Begin a new log with the stored shard, and add the chunks that were never published."""
        self._write()
        ours = Shard(self._index, self._size, None, self._open(self._hidden))
        slots, old = np.flatnonzero(self._is_new), self._stored.load_shard(self._number)
        self.discard()
        self._index = old.index.copy() if old else empty_index(len(ours.index))
        self._index[slots] = ABSENT
        self._waiting, self._size = ([old.part(0, old.size)], old.size) if old else ([], 0)
        self._published = None
        self.add(kept_parts(ours, slots))

    def _open(self, name: str) -> File:
        if (file := self._folder.open(name)) is None:
            raise StoreError(f"{self._folder}/{name} was deleted while its shard was growing.")
        return file
