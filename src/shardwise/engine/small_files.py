"""Unsharded sources, where handling each file alone would cost more than its bytes do."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwise.engine.requests import box_request
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import StoreError
from shardwise.format.geometry import Box
from shardwise.format.metadata import ArrayMetadata
from shardwise.format.selection import Indices
from shardwise.format.shard_index import ABSENT
from shardwise.kernel import DamagedChunk
from shardwise.kernel._files import read_files
from shardwise.stores.base import Store
from shardwise.stores.local.store import LocalStore
from shardwise.threads import run_all

# The uncompressed bytes of the files that are read at once.
BATCH_BYTES = 2 << 20


def has_small_files(source: StoredArray) -> bool:
    metadata = source.metadata
    is_plain = metadata.index is None and source.kernel and metadata.geometry.shape
    return (
        bool(is_plain)
        and source.store.concurrency == 1
        and metadata.chunk_nbytes <= BATCH_BYTES // 4
    )


def read_small_files(source: StoredArray, box: Box) -> NDArray[Any]:
    coder, request = source.coder(), box_request(box)
    values = np.empty(request.shape, coder.dtype)
    step = BATCH_BYTES // source.metadata.chunk_nbytes
    for plan in request.plans(coder, values):
        for first in range(0, len(plan.shards), step):
            last = min(first + step, len(plan.shards))
            data, lengths = fetch_files(source, plan.keys(first, last))
            indexes = np.stack([np.maximum(lengths, 0).cumsum() - lengths, lengths], axis=1)
            for n, index in enumerate(indexes, first):
                plan.locate(n, n + 1, index)
            plan.supply(first, last, data)
            try:
                coder.decode(plan, first, last)
            except DamagedChunk as damage:
                raise source.corruption(damage) from None
            plan.release(first, last)
    return values


def fetch_files(source: StoredArray, numbers: Indices) -> tuple[memoryview, Indices]:
    """The bytes of some chunks one after another, and the length of each, which may be ABSENT."""
    store, metadata = source.store, source.metadata
    if isinstance(store, LocalStore):
        paths = _keys(metadata, numbers, f"{store.root}/")
        try:
            data, lengths = read_files(paths, len(paths) * (metadata.chunk_nbytes + 64))
        except OSError as error:
            message = f"Cannot read {error.filename}: {error.strerror}"
            raise StoreError(error.errno, message) from error
    else:
        data, lengths = _fetch_each(store, _keys(metadata, numbers))
    for number in numbers[lengths == 0].tolist():
        source.load_shard(number)  # It names the damage.
    return data, lengths


def _keys(metadata: ArrayMetadata, numbers: Indices, prefix: str = "") -> list[str]:
    grid = metadata.geometry.shard_grid
    form = metadata.key_separator.join([*metadata.key_prefix, *["%d"] * len(grid)])
    axes = (axis.tolist() for axis in np.unravel_index(numbers, grid))
    return [prefix + form % coords for coords in zip(*axes, strict=True)]


def _fetch_each(store: Store, keys: list[str]) -> tuple[memoryview, Indices]:
    found: dict[str, memoryview] = {}

    def fetch(key: str) -> None:
        if fetched := store.read(key):
            found[key] = fetched.data

    run_all(fetch, keys, store.concurrency)
    lengths = np.array([len(found[key]) if key in found else ABSENT for key in keys], np.int64)
    return memoryview(b"".join(found.get(key, b"") for key in keys)), lengths
