"""List the files of an array, of which there may be millions."""

import itertools
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shardwise.engine.stored_array import StoredArray
from shardwise.errors import StoreError
from shardwise.format.geometry import c_strides
from shardwise.format.metadata import ArrayMetadata
from shardwise.format.selection import Indices
from shardwise.format.shard_index import ABSENT
from shardwise.kernel._files import stat_files
from shardwise.stores.base import Store
from shardwise.stores.local.store import LocalStore
from shardwise.stores.strays import is_stray

_PAGE_KEYS = 20_000

# Some keys, and for each a number that changes with its value.
Page = tuple[list[str], Indices]


class Listing(NamedTuple):
    shards: Indices  # In order.
    fingerprint: int  # Changes when a stored shard does.
    others: list[str]  # The keys that are no shards.


def list_array(source: StoredArray) -> Listing:
    store, depth = source.store, len(source.geometry.shape)
    pages = _folder_pages(store.root, depth) if isinstance(store, LocalStore) else _pages(store)
    shards, fingerprint, others = [np.zeros(0, np.int64)], 0, list[str]()
    for keys, stamps in pages:
        numbers = _shard_numbers(source.metadata, keys)
        is_shard = numbers != ABSENT
        shards.append(numbers[is_shard])
        fingerprint += int(((2 * numbers + 1) * stamps)[is_shard].sum())
        others += itertools.compress(keys, (~is_shard).tolist())
    return Listing(np.sort(np.concatenate(shards)), fingerprint % 2**64, others)


def _pages(store: Store) -> Iterator[Page]:
    listing = store.entries()
    while entries := list(itertools.islice(listing, _PAGE_KEYS)):
        stamps = [zlib.crc32(f"{size} {stamp}".encode()) for _, size, stamp in entries]
        yield [entry.key for entry in entries], np.array(stamps, np.int64)


def _folder_pages(root: str, depth: int) -> Iterator[Page]:
    """No shard lies more than `depth` folders down, which also ends any loop of links."""
    waiting = _names(root, "")
    while waiting:
        keys, waiting[-_PAGE_KEYS:] = waiting[-_PAGE_KEYS:], []
        facts = stat_files([f"{root}/{key}" for key in keys])
        for at in np.flatnonzero(facts[:, 0]).tolist():
            if facts[at, 0] == ABSENT:  # Such as a link to a disk that is not mounted.
                if is_stray(keys[at]):
                    continue
                raise StoreError(f"Cannot read {root}/{keys[at]}, though its folder lists it.")
            if keys[at].count("/") < depth:
                waiting += _names(root, f"{keys[at]}/")
            else:
                facts[at, 0] = False
        is_file = facts[:, 0] == 0
        yield list(itertools.compress(keys, is_file.tolist())), facts[is_file, 1:].sum(axis=1)


def _names(root: str, prefix: str) -> list[str]:
    try:
        return [prefix + name for name in os.listdir(f"{root}/{prefix}")]
    except FileNotFoundError:
        return []
    except OSError as error:
        raise StoreError(error.errno, f"Cannot list {root}/{prefix}: {error.strerror}") from error


def _shard_numbers(metadata: ArrayMetadata, keys: Sequence[str]) -> Indices:
    """`metadata.shard_number` for many keys, with ABSENT in place of None."""
    grid, separator = metadata.geometry.shard_grid, metadata.key_separator
    pattern = re.escape(separator).join(
        [*metadata.key_prefix, *["(?:0|[1-9][0-9]{0,17})"] * len(grid)]
    )
    fits = list(map(bool, map(re.compile(pattern).fullmatch, keys)))
    digits = " ".join(itertools.compress(keys, fits)).replace(separator, " ").replace("c", "")
    coords = np.fromstring(digits, np.int64, sep=" ").reshape(-1, len(grid))
    numbers = np.full(len(keys), ABSENT, np.int64)
    numbers[fits] = np.where((coords < grid).all(axis=1), coords @ c_strides(grid), ABSENT)
    return numbers
