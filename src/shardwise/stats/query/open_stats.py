"""Open the statistics of an array."""

from typing import Any

from shardwise.array import stored_of
from shardwise.errors import ArgumentError, NotFoundError
from shardwise.opening import open_array
from shardwise.stats.format import manifest
from shardwise.stats.format.stats_group import SUFFIX, beside
from shardwise.stats.query.snapshot import TreeSnapshot, read_group, renewed
from shardwise.stats.query.stats import Stats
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

    Each query looks for changes to the shards that it covers, unless `check` is false. ZEP 5
    records no weights, so a weighted query of such a group needs the `weights` it was made with.
    """
    options = storage_options if location is None else None
    data = renewed(stored_of(open_array(array, storage_options=options)))
    if location is None:
        stores = [beside(data.store, suffix) for suffix in (SUFFIX, read.SUFFIX)]
    else:
        stores = [open_store(location, Access(), storage_options)]
    for store in stores:
        document = read_group(store) or {}
        attributes = document.get("attributes") or {}
        if manifest.KEY in attributes:
            if weights is not None:
                raise ArgumentError(f"weights are for ZEP 5 groups; {store} holds its own.")
            snapshot = TreeSnapshot(data, store, document)
            snapshot.check_origin(beside=location is None)
            return Stats(snapshot, check)
        if read.KEY in attributes:
            return Stats(read.AccumulationSnapshot(data, store, document, weights), check)
    raise NotFoundError(
        f"There are no statistics at {stores[0]}. Make them with build_stats or "
        "`shardwise stats build`, or give their location."
    )
