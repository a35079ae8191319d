"""Bytes by key. Nothing here knows of arrays."""

import os
from collections.abc import Mapping
from typing import Any

from shardwise.errors import ArgumentError
from shardwise.stores.base import Access, Store
from shardwise.stores.local import LocalStore

StorageOptions = Mapping[str, Any] | None


def open_store(location: Any, access: Access, storage_options: StorageOptions = None) -> Store:
    """The store for a path, a URL or a zarr-python object."""
    if isinstance(location, Store):
        return location
    if not isinstance(location, str | os.PathLike) or not os.fspath(location):
        raise ArgumentError(f"Expected a path, a URL or a zarr-python object, not {location!r}.")
    if storage_options:
        raise ArgumentError(f"storage_options apply to URLs, and {location} is a local path.")
    return LocalStore(os.path.expanduser(os.fsdecode(location)), access)
