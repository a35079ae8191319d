"""The compiled loops. They know bytes and strides, and nothing of metadata or stores."""

from shardwise.kernel._chunks import (
    FILE_GAP,
    FILE_LIMIT,
    DamagedChunk,
    Grid,
    Plan,
    crc32c,
    new_result,
)
from shardwise.kernel.threads import thread_count

__all__ = [
    "FILE_GAP",
    "FILE_LIMIT",
    "DamagedChunk",
    "Grid",
    "Plan",
    "crc32c",
    "new_result",
    "thread_count",
]
