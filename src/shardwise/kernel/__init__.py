"""The compiled loops. They know bytes, strides and paths, and nothing of metadata or stores."""

from shardwise.kernel._chunks import (
    FILE_MERGING,
    LEAST_CACHE_BYTES,
    SERVER_MERGING,
    DamagedChunk,
    Grid,
    Plan,
    ShardFiles,
    UnreadShard,
    build_index,
    crc32c,
    decode_index,
    new_result,
    stat_files,
)
from shardwise.kernel.threads import cache_bytes, thread_count

__all__ = [
    "FILE_MERGING",
    "LEAST_CACHE_BYTES",
    "SERVER_MERGING",
    "DamagedChunk",
    "Grid",
    "Plan",
    "ShardFiles",
    "UnreadShard",
    "build_index",
    "cache_bytes",
    "crc32c",
    "decode_index",
    "new_result",
    "stat_files",
    "thread_count",
]
