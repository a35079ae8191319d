"""The table that says where each chunk lies in its shard."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardwise.format.geometry import Shape

# An offset and a length for each slot. Both are ABSENT for a chunk that is not stored.
Index = NDArray[np.int64]
ABSENT = -1

Checksum = Callable[[memoryview], int]


def empty_index(slots: int) -> Index:
    return np.full((slots, 2), ABSENT, np.int64)


@dataclass(frozen=True)
class IndexFormat:
    shape: Shape  # Chunks per shard along each axis, then 2.
    order: tuple[int, ...]
    big_endian: bool
    checksum: bool
    at_end: bool

    @property
    def nbytes(self) -> int:
        return 8 * math.prod(self.shape) + 4 * self.checksum

    def decode(self, data: memoryview, shard_size: int, crc32c: Checksum) -> Index:
        """Raises ValueError unless every entry lies within the shard's chunk bytes."""
        if len(data) != self.nbytes:
            raise ValueError(f"it has {shard_size} bytes, but its index alone needs {self.nbytes}")
        if self.checksum and crc32c(data[:-4]) != int.from_bytes(data[-4:], "little"):
            raise ValueError("the checksum of its index does not match")
        stored = np.frombuffer(data, ">i8" if self.big_endian else "<i8", math.prod(self.shape))
        stored = stored.reshape([self.shape[axis] for axis in self.order])
        index = stored.transpose(np.argsort(self.order)).astype(np.int64, "C").reshape(-1, 2)

        start, stop = (0, shard_size - self.nbytes) if self.at_end else (self.nbytes, shard_size)
        offsets, lengths = index.T
        inside = (offsets >= start) & (lengths >= 0) & (lengths <= stop - offsets)
        if not (inside | ((offsets == ABSENT) & (lengths == ABSENT))).all():
            raise ValueError(f"its index points outside its {shard_size} bytes")
        return index

    def encode(self, index: Index, crc32c: Checksum) -> bytes:
        stored = index.reshape(self.shape).transpose(self.order)
        data = stored.astype(">i8" if self.big_endian else "<i8", copy=False).tobytes()
        return data + crc32c(memoryview(data)).to_bytes(4, "little") if self.checksum else data
