"""Open the statistics of an array."""

from __future__ import annotations

import errno
from typing import Any

from shardwise.array import stored_of
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import ArgumentError, NotFoundError, StoreError
from shardwise.opening import open_array
from shardwise.stats.coordinates import weights_for
from shardwise.stats.format import manifest
from shardwise.stats.format.stats_group import SUFFIX, beside
from shardwise.stats.query.snapshot import Snapshot, TreeSnapshot, read_group, renewed
from shardwise.stats.query.stats import Stats
from shardwise.stats.query.without_stats import BareSnapshot
from shardwise.stats.zep5 import read
from shardwise.stores import StorageOptions, open_store
from shardwise.stores.base import Access


def open_stats(
    array: Any,
    *,
    location: Any = None,
    check: bool = True,
    weights: Any = None,
    storage_options: StorageOptions = None,
) -> Stats:
    """Open what `build_stats` stored, or else a ZEP 5 accumulation group.

    Args:
        array: The array, or its path or URL.
        location: Where the statistics are, if not beside the array.
        check: Let each query look for changes to the shards that it covers.
        weights: Those that a ZEP 5 group was made with, which it does not record.
        storage_options: For the URL of `location`, or else of `array`.

    Examples:
        >>> _ = sw.build_stats(sw.create_array("a.zarr", data=np.arange(900.0)), over=0)
        >>> float(sw.open_stats("a.zarr").mean(np.s_[100:201]))
        150.0
    """
    data = _data(array, location, storage_options)
    if (snapshot := _find(data, location, weights, storage_options)) is None:
        raise NotFoundError(
            f"There are no statistics at {beside(data.store, SUFFIX)}. Make them with build_stats "
            "or `shardwise stats build`, or give their location."
        )
    return Stats(snapshot, check)


def open_for_query(
    array: Any,
    *,
    location: Any = None,
    check: bool = True,
    weights: Any = None,
    storage_options: StorageOptions = None,
) -> Stats:
    """Like `open_stats`, for a query that follows at once. Without statistics, that is a scan."""
    data, snapshot = _data(array, location, storage_options), None
    if location is not None or data.store.parent() is not None:
        try:
            snapshot = _find(data, location, weights, storage_options)
        except StoreError as error:
            # A bucket that may not be listed answers 403 for a key that it lacks.
            if location is not None or error.errno != errno.EACCES:
                raise
    return Stats(snapshot or BareSnapshot(data, weights), check, is_new=True)


def _data(array: Any, location: Any, storage_options: StorageOptions) -> StoredArray:
    options = storage_options if location is None else None
    return renewed(stored_of(open_array(array, storage_options=options)))


def _find(
    data: StoredArray, location: Any, weights: Any, storage_options: StorageOptions
) -> Snapshot | None:
    if location is None:
        stores = [beside(data.store, suffix) for suffix in (SUFFIX, read.SUFFIX)]
    else:
        stores = [open_store(location, Access(), storage_options)]
    for store in stores:
        document = read_group(store) or {}
        attributes = document.get("attributes") or {}
        if manifest.KEY in attributes:
            snapshot = TreeSnapshot(data, store, document)
            given = weights_for(data, weights)
            if weights is not None and not given.equal(snapshot.group.weights):
                raise ArgumentError(
                    f"The statistics in {store} were built with other weights. Leave weights out, "
                    "or build them again with these."
                )
            snapshot.check_origin(beside=location is None)
            return snapshot
        if read.KEY in attributes:
            return read.AccumulationSnapshot(data, store, document, weights)
    if location is not None:
        raise NotFoundError(f"There are no statistics at {stores[0]}. Give their location.")
    return None
