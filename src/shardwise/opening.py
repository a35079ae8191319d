"""Open what exists. Opening never creates."""

from __future__ import annotations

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
    """Open a Zarr v2 or v3 array or group. Opening never creates one.

    Args:
        source: A path, a URL, a ZIP file, or a zarr-python array, group or store. An array or a
            group that is open already is returned as it is.
        mode: "r" to read, or "r+" to write too.
        storage_options: Options for a URL.
        fsync: Whether writes wait for the disk.
        locking: Whether writers take locks.

    Examples:
        >>> _ = sw.create_array("ramp.zarr", data=np.arange(4))
        >>> sw.open("ramp.zarr", "r+")[0] = 9
        >>> sw.open("ramp.zarr")[:2]
        array([9, 1])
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
    """Open a Zarr v2 or v3 array, and raise an error if a group is there.

    Args:
        source: A path, a URL, a ZIP file, or a zarr-python array, group or store. An array or a
            group that is open already is returned as it is.
        mode: "r" to read, or "r+" to write too.
        storage_options: Options for a URL.
        fsync: Whether writes wait for the disk.
        locking: Whether writers take locks.

    Examples:
        >>> _ = sw.create_array("ramp.zarr", data=np.arange(4))
        >>> sw.open_array("ramp.zarr").shape
        (4,)
    """
    node = open(source, mode, storage_options=storage_options, fsync=fsync, locking=locking)
    if isinstance(node, Group):
        raise ArgumentError(
            f"{store_of(node)} is a group, not an array. Name an array in it; "
            "`shardwise info` lists them."
        )
    return node


def open_group(
    source: Any,
    mode: Mode = "r",
    *,
    storage_options: StorageOptions = None,
    fsync: bool = True,
    locking: bool = True,
) -> Group:
    """Open a Zarr v2 or v3 group, and raise an error if an array is there.

    Args:
        source: A path, a URL, a ZIP file, or a zarr-python array, group or store. An array or a
            group that is open already is returned as it is.
        mode: "r" to read, or "r+" to write too.
        storage_options: Options for a URL.
        fsync: Whether writes wait for the disk.
        locking: Whether writers take locks.

    Examples:
        >>> _ = sw.create_group("plate.zarr").create_group("B")
        >>> list(sw.open_group("plate.zarr"))
        ['B']
    """
    node = open(source, mode, storage_options=storage_options, fsync=fsync, locking=locking)
    if isinstance(node, Array):
        raise ArgumentError(f"{store_of(node)} is an array, not a group.")
    return node
