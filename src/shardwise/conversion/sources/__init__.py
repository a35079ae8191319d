"""Open whatever can be converted, as the nodes that it will become."""

import os
import re
from typing import Any

from shardwise.array import Array
from shardwise.conversion.dataset import Dataset
from shardwise.conversion.levels import with_label_levels
from shardwise.conversion.sources.files import is_plain, names_a_data_file, open_files
from shardwise.conversion.sources.hierarchy import open_hierarchy
from shardwise.conversion.sources.statistics import without_statistics
from shardwise.errors import ArgumentError, NotFoundError
from shardwise.group import Group, store_of
from shardwise.stores import StorageOptions, open_store
from shardwise.stores.base import Access, Store


def open_dataset(source: Any, storage_options: StorageOptions = None) -> Dataset:
    """Only metadata is read. Each node has the attributes that it needs in Zarr v3."""
    if isinstance(source, Array | Group):
        return _open_zarr(store_of(source))
    if isinstance(source, list | tuple) or (_is_local(source) and is_plain(source)):
        if storage_options:
            raise ArgumentError("storage_options apply to URLs, and the source is local.")
        return open_files(source)
    store = open_store(source, Access(), storage_options)
    try:
        return _open_zarr(store)
    except NotFoundError as error:
        if _is_local(source) or not names_a_data_file(str(store)):
            raise
        raise ArgumentError(f"Only Zarr is read from a URL. Download {store} first.") from error


def _open_zarr(store: Store) -> Dataset:
    return with_label_levels(without_statistics(open_hierarchy(store)))


def _is_local(source: Any) -> bool:
    return isinstance(source, os.PathLike) or (
        isinstance(source, str) and bool(source) and not re.match(r"\w[\w+]*://", source)
    )
