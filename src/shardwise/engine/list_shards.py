"""The one listing of an array's shards, of which there may be millions."""

import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from shardwise.engine.stored_array import StoredArray
from shardwise.errors import StoreError
from shardwise.format.geometry import c_strides
from shardwise.format.metadata import ArrayMetadata
from shardwise.format.selection import Indices
from shardwise.format.shard_index import ABSENT
from shardwise.kernel import stat_files, thread_count
from shardwise.stores.base import Entry, Store
from shardwise.stores.local.store import LocalStore
from shardwise.stores.strays import is_stray
from shardwise.threads import batched, map_all

_PAGE_KEYS, _PAGE_FOLDERS = 20_000, 256

# Is given the key of what hides or replaces shards, and why they cannot be read.
OnFault = Callable[[str, StoreError], None]


class Listing(NamedTuple):
    shards: Indices  # In order.
    sizes: Indices
    stamps: NDArray[np.uint64]  # Each changes when its shard does. See `entry_stamp`.
    others: list[str]  # The keys that are no shards.

    @property
    def fingerprint(self) -> int:
        """Changes when a stored shard does."""
        # Where a store has no stamps, the size must do.
        shards, sizes = self.shards.astype(np.uint64), self.sizes.astype(np.uint64)
        return int(((2 * shards + 1) * (self.stamps + sizes)).sum())


class _Keys(NamedTuple):
    keys: list[str]
    sizes: Indices
    stamps: NDArray[np.uint64]


def _raise(key: str, error: StoreError) -> None:
    raise error


def list_array(source: StoredArray, on_fault: OnFault = _raise) -> Listing:
    """A web server is asked about every shard that there could be."""
    store, metadata = source.store, source.metadata
    if isinstance(store, LocalStore):
        pages = _folder_pages(store, metadata, on_fault)
    else:
        pages = _entry_pages(store.entries() if store.can_list else _by_name(store, metadata))
    parts = [(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0, np.uint64))]
    others: list[str] = []
    for page in pages:
        numbers = _shard_numbers(metadata, page.keys)
        is_shard = numbers != ABSENT
        parts.append((numbers[is_shard], page.sizes[is_shard], page.stamps[is_shard]))
        others += itertools.compress(page.keys, (~is_shard).tolist())
    numbers, sizes, stamps = map(np.concatenate, zip(*parts, strict=True))
    order = np.argsort(numbers)
    return Listing(numbers[order], sizes[order], stamps[order], others)


def current_stamps(store: LocalStore, keys: list[str]) -> NDArray[np.uint64]:
    """What a listing of the folder would give for these files now."""
    return _stamps(_stat_all(store, keys))


def entry_stamp(entry: Entry) -> int:
    """A value's stamp in any listing but a folder's: 0 if the store has none, and never 1."""
    if not entry.stamp:
        return 0
    return xxhash.xxh3_64_intdigest(f"{entry.size} {entry.stamp}".encode()) | 2


def _by_name(store: Store, metadata: ArrayMetadata) -> Iterator[Entry]:
    for keys in batched(map(metadata.shard_key, range(metadata.geometry.shard_count)), _PAGE_KEYS):
        yield from filter(None, map_all(store.stat, keys, store.concurrency))


def _entry_pages(listing: Iterable[Entry]) -> Iterator[_Keys]:
    for entries in batched(listing, _PAGE_KEYS):
        sizes = np.array([entry.size for entry in entries], np.int64)
        stamps = np.array(list(map(entry_stamp, entries)), np.uint64)
        yield _Keys([entry.key for entry in entries], sizes, stamps)


def _folder_pages(store: LocalStore, metadata: ArrayMetadata, on_fault: OnFault) -> Iterator[_Keys]:
    """No shard lies deeper than the first one would, which also ends any loop of links."""
    root, is_empty = store.root, not metadata.geometry.shard_count
    form = "" if is_empty else metadata.shard_key(0)

    def list_folder(prefix: str) -> list[str]:
        try:
            return [prefix + name for name in os.listdir(f"{root}/{prefix}")]
        except OSError as error:
            if not prefix:
                store.check_reachable()
            # An array that stores nothing may have no folder yet.
            if prefix or not isinstance(error, FileNotFoundError):
                reason = f"Cannot list {root}/{prefix}: {error.strerror}"
                on_fault(prefix.rstrip("/"), StoreError(error.errno, reason))
            return []

    def refuse(key: str, reason: str) -> None:
        on_fault(key, StoreError(f"Cannot read {root}/{key}{reason}."))

    folders = [""]
    while folders:
        prefixes, folders[-_PAGE_FOLDERS:] = folders[-_PAGE_FOLDERS:], []
        listed = itertools.chain.from_iterable(map_all(list_folder, prefixes, store.concurrency))
        for keys in batched(listed, _PAGE_KEYS):
            facts = _stat_all(store, keys)
            is_kept = facts[:, 0] == 0
            for at in np.flatnonzero(~is_kept).tolist():
                key = keys[at]
                if facts[at, 0] == ABSENT:  # Such as a link to a disk that is not mounted.
                    if not is_stray(key):
                        refuse(key, ", though its folder lists it")
                elif metadata.shard_number(key) is not None:
                    refuse(key, ": a folder lies in the shard's place")
                elif key.count("/") < len(metadata.geometry.shape):
                    folders.append(f"{key}/")
                else:
                    is_kept[at] = True
            files = list(itertools.compress(keys, is_kept.tolist()))
            for key in [key for key in files if key.count("/") < form.count("/")]:
                first_below = "/".join([key, *form.split("/")[key.count("/") + 1 :]])
                if metadata.shard_number(first_below) is not None:
                    refuse(key, ": a file lies in the place of a folder of shards")
            facts = facts[is_kept]
            yield _Keys(files, facts[:, 1], _stamps(facts))


def _stamps(facts: Indices) -> NDArray[np.uint64]:
    return np.asarray(facts[:, 2:].sum(axis=1).astype(np.uint64))


def _stat_all(store: LocalStore, keys: list[str]) -> Indices:
    """For each key: whether it is a folder, its size, its time and its inode, or all ABSENT."""
    thread_count()
    return stat_files(store.root, keys, store.on_server)


def _shard_numbers(metadata: ArrayMetadata, keys: Sequence[str]) -> Indices:
    """`metadata.shard_number` for many keys, with ABSENT in place of None."""
    grid, separator = metadata.geometry.shard_grid, metadata.key_separator
    if not grid:
        return np.array([0 if key == metadata.shard_key(0) else ABSENT for key in keys], np.int64)
    pattern = re.escape(separator).join(
        [*metadata.key_prefix, *["(?:0|[1-9][0-9]{0,17})"] * len(grid)]
    )
    fits = np.array(list(map(bool, map(re.compile(pattern).fullmatch, keys))), bool)
    digits = " ".join(itertools.compress(keys, fits)).replace(separator, " ").replace("c", "")
    coords = np.fromstring(digits, np.int64, sep=" ").reshape(-1, len(grid))
    numbers = np.full(len(keys), ABSENT, np.int64)
    numbers[fits] = np.where((coords < grid).all(axis=1), coords @ c_strides(grid), ABSENT)
    return numbers
