"""Open what exists. Opening never creates."""

from typing import Any, Literal

from shardwise.array import Array
from shardwise.errors import ArgumentError
from shardwise.group import Group, as_node, store_of
from shardwise.nodes.documents import read_node
from shardwise.stores import StorageOptions, open_store
from shardwise.stores.base import Access

Mode = Literal["r", "r+"]


def open(
    source: Any,
    mode: Mode = "r",
    *,
    storage_options: StorageOptions = None,
    fsync: bool = True,
    locking: bool = True,
) -> Array | Group:
    """Open a Zarr v2 or v3 array or group for reading ("r"), or for writing too ("r+").

    An array or a group that is open already is returned as it is.
    """
    if mode not in ("r", "r+"):
        raise ArgumentError(
            f"mode is {mode!r}; expected 'r' or 'r+'. To create, use create_array or create_group."
        )
    if isinstance(source, Array | Group):
        if mode == "r+":
            store_of(source).check_writable()
        return source
    store = open_store(source, Access(mode == "r+", fsync, locking), storage_options)
    return as_node(store, read_node(store))


def open_array(
    source: Any,
    mode: Mode = "r",
    *,
    storage_options: StorageOptions = None,
    fsync: bool = True,
    locking: bool = True,
) -> Array:
    """Like `open`, for what must be an array."""
    node = open(source, mode, storage_options=storage_options, fsync=fsync, locking=locking)
    if isinstance(node, Group):
        raise ArgumentError(f"{store_of(node)} is a group, not an array. Name an array in it.")
    return node


def open_group(
    source: Any,
    mode: Mode = "r",
    *,
    storage_options: StorageOptions = None,
    fsync: bool = True,
    locking: bool = True,
) -> Group:
    """Like `open`, for what must be a group."""
    node = open(source, mode, storage_options=storage_options, fsync=fsync, locking=locking)
    if isinstance(node, Array):
        raise ArgumentError(f"{store_of(node)} is an array, not a group.")
    return node
