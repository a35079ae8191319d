"""What a read costs in a layout, on average over all the places where it can start.

The constants are fixed, so that every machine plans alike. `python -m bench planner` compares the
layouts that they lead to with measured ones.
"""

import functools
import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from shardwise.errors import ArgumentError
from shardwise.format.geometry import Geometry, Shape, ceil_div

StorageKind = Literal["local", "remote"]

_COMPRESSION_RATIO = 2
_DECODE_SECONDS_PER_BYTE = 1.4e-9
_SECONDS_PER_CHUNK = 3e-6
_SECONDS_PER_ROW = 6e-9  # Each run of cells that is copied out of a chunk.
_CORES = 4
# The more index an array has, the more often a read must fetch a shard's index, since the arrays
# of a dataset share one cache. At this many bytes, every second read does.
_CACHED_INDEX_BYTES = 64 << 20
_INDEX_ENTRY_BYTES = 16
_INDEX_SECONDS_PER_BYTE = 1e-10
# Large arrays lie on servers, where a call takes a millisecond and dozens are in flight.
_INDEX_TRIP_SECONDS = 30e-6


@dataclass(frozen=True)
class Storage:
    kind: StorageKind
    open_seconds: float  # For each shard touched.
    request_seconds: float
    bytes_per_second: float
    gap: int  # The unwanted bytes that a request bridges.
    request_bytes: int
    max_chunk_bytes: int  # This and the next two bound what is "auto", uncompressed.
    max_shard_bytes: int
    max_slots: int


_STORAGES = {
    "local": Storage("local", 15e-6, 1e-6, 10e9, 4 << 10, 1 << 20, 1 << 20, 1 << 30, 1 << 15),
    # A request takes some 20 ms, and dozens are in flight. A shard that does not compress must
    # still fit a conditional put.
    "remote": Storage("remote", 1e-3, 1e-3, 200e6, 256 << 10, 4 << 20, 4 << 20, 256 << 20, 1 << 13),
}


class Cost(NamedTuple):
    """Of one read. Only `seconds` counts the indexes that are not cached."""

    seconds: float
    chunks: float
    shards: float
    requests: float
    bytes_decoded: float


def storage_named(kind: str) -> Storage:
    if kind not in _STORAGES:
        raise ArgumentError(f"storage is {kind!r}; expected 'local' or 'remote'.")
    return _STORAGES[kind]


@functools.lru_cache(maxsize=4096)
def mean_blocks(length: int, read: int, block: int) -> float:
    """How many blocks a run of `read` cells touches, on average over its starts in an axis."""

    def sum_of_block_numbers(cells: int) -> int:
        whole, rest = divmod(cells, block)
        return block * whole * (whole - 1) // 2 + whole * rest

    starts = length - read + 1
    lasts = sum_of_block_numbers(length) - sum_of_block_numbers(read - 1)
    return 1 + (lasts - sum_of_block_numbers(starts)) / starts


def read_cost(geometry: Geometry, itemsize: int, read: Shape, storage: Storage) -> Cost:
    chunk_bytes = math.prod(geometry.chunks) * itemsize
    chunks = shards = runs = 1.0
    # Chunks lie in C order. From the last axis on, those of one shard merge into one run of
    # bytes, until the holes between them outgrow the storage's gap.
    span = stride = chunk_bytes / _COMPRESSION_RATIO
    rows, is_one_row = 1.0, True
    axes = zip(geometry.shape, read, geometry.chunks, geometry.shards, strict=True)
    for length, wanted, chunk, shard in reversed(list(axes)):
        touched, files = mean_blocks(length, wanted, chunk), mean_blocks(length, wanted, shard)
        chunks, shards = chunks * touched, shards * files
        if runs == 1 and stride - span <= storage.gap:
            span += (touched / files - 1) * stride
        else:
            runs *= touched / files
        stride *= ceil_div(min(shard, length), chunk)
        rows *= touched if is_one_row else wanted
        is_one_row = is_one_row and wanted == chunk == length

    requests = shards * runs * max(1, span / storage.request_bytes)
    decoding = chunks * (_SECONDS_PER_CHUNK + chunk_bytes * _DECODE_SECONDS_PER_BYTE)
    seconds = (
        (decoding + rows * _SECONDS_PER_ROW) * (1 + (_CORES - 1) / chunks) / _CORES
        + shards * storage.open_seconds
        + shards * _index_seconds(geometry, storage)
        + requests * storage.request_seconds
        + shards * runs * span / storage.bytes_per_second
    )
    return Cost(seconds, chunks, shards, requests, chunks * chunk_bytes)


def _index_seconds(geometry: Geometry, storage: Storage) -> float:
    """The mean time that a read waits for the index of one shard."""
    if geometry.slots == 1:
        return 0
    total = math.prod(geometry.chunk_grid) * _INDEX_ENTRY_BYTES
    nbytes = min(geometry.slots, storage.max_slots) * _INDEX_ENTRY_BYTES
    fetch = _INDEX_TRIP_SECONDS + nbytes * _INDEX_SECONDS_PER_BYTE
    return fetch * total / (total + _CACHED_INDEX_BYTES)
