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

    def encode(self, index: Index, crc32c: Checksum) -> bytes:
        stored = index.reshape(self.shape).transpose(self.order)
        data = stored.astype(">i8" if self.big_endian else "<i8", copy=False).tobytes()
        return data + crc32c(memoryview(data)).to_bytes(4, "little") if self.checksum else data
