"""Read what the disk or the server has of a new shard, and not what this machine remembers."""

import mmap
import os
from contextlib import suppress

import numpy as np
import xxhash

from shardwise.engine.shard_reader import StoredChunks
from shardwise.engine.stored_array import StoredArray
from shardwise.format.selection import Indices
from shardwise.kernel import build_index
from shardwise.threads import stop_if_cancelled

_PIECE_BYTES = 1 << 20


class MovedChunks:
    """The places and the digest of the undecoded chunks that went into one shard."""

    def __init__(self) -> None:
        self._batches: list[tuple[Indices, Indices]] = []
        self._digest = xxhash.xxh3_128()
        self.count = 0

    def note(self, slots: Indices, batch: StoredChunks) -> None:
        self._batches.append((slots, batch.lengths))
        self._digest.update(batch.data)
        self.count += len(slots)

    def are_in(self, array: StoredArray, number: int) -> bool:
        """Whether the stored shard is these chunks and an index of them. Ask only once."""
        if not (shard := array.load_shard(number)) or not shard.file:
            return not self.count
        if not np.array_equal(shard.index, build_index(array.geometry.slots, self._batches, 0)):
            return False
        self._digest.update(shard.file.read(sum(int(n.sum()) for _, n in self._batches)))
        return _digest_past_cache(shard.file.path) == self._digest.digest()


def _digest_past_cache(path: str) -> bytes | None:
    """None where files can be read only through the cache, or not at all."""
    if not hasattr(os, "O_DIRECT"):
        return None
    digest, piece = xxhash.xxh3_128(), memoryview(mmap.mmap(-1, _PIECE_BYTES, mmap.MAP_PRIVATE))
    try:
        with open(os.open(path, os.O_RDONLY | os.O_DIRECT), "rb", buffering=0) as file:
            while (size := file.readinto(piece)) == len(piece):
                stop_if_cancelled()
                digest.update(piece)
    except OSError:
        return None
    digest.update(piece[:size])
    return digest.digest()


def drop_from_cache(array: StoredArray, shard: int) -> None:
    """The array's own memory of the shard's index goes too."""
    array.forget(shard)
    if hasattr(os, "posix_fadvise") and (file := array.store.open(array.metadata.shard_key(shard))):
        with suppress(OSError):
            os.posix_fadvise(file.fd, 0, 0, os.POSIX_FADV_DONTNEED)
