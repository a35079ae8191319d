"""Open whatever can be converted, as the nodes that it will become."""

import os
import re
import warnings
from dataclasses import replace
from typing import Any, TypeVar

from shardwise.array import Array
from shardwise.copying.dataset import Dataset
from shardwise.errors import ArgumentError, NotFoundError
from shardwise.group import Group, store_of
from shardwise.hierarchy.as_dataset import open_hierarchy
from shardwise.ome.plan_levels import with_label_levels
from shardwise.sources.files import is_plain, names_a_data_file, open_files
from shardwise.stats.format.manifest import KEY
from shardwise.stores import StorageOptions, check_no_nul, open_store
from shardwise.stores.base import Access, Store


def open_dataset(source: Any, storage_options: StorageOptions = None) -> Dataset:
    """Only metadata is read. Each node has the attributes that it needs in Zarr v3."""
    for path in source if isinstance(source, list | tuple) else [source]:
        check_no_nul(path)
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


T = TypeVar("T")


def without_statistics(dataset: Dataset) -> Dataset:
    """A group of statistics that is itself the source stays."""
    found = [path for path, attributes in dataset.groups.items() if path and KEY in attributes]
    if not found:
        return dataset
    warnings.warn(
        "Statistics belong to one layout, so a conversion leaves out those in "
        f"{', '.join(found)}. Build them for the new arrays with `shardwise stats build`.",
        stacklevel=3,
    )
    folders = tuple(f"{path}/" for path in found)

    def outside(nodes: dict[str, T]) -> dict[str, T]:
        return {path: node for path, node in nodes.items() if not f"{path}/".startswith(folders)}

    return replace(
        dataset,
        arrays=outside(dataset.arrays),
        groups=outside(dataset.groups),
        files=outside(dataset.files),
    )
