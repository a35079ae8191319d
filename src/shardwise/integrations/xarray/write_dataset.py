"""Write an xarray dataset or tree in planned shards."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from shardwise.copying.copier import plan_copy
from shardwise.copying.lazy_reads import check_unread
from shardwise.errors import needs_extra
from shardwise.format.compressors import Compressors
from shardwise.group import Group
from shardwise.jobs.runner import Job
from shardwise.jobs.session_target import copy_target
from shardwise.layout.choose import Chunks, Shards
from shardwise.layout.read_patterns import Reads
from shardwise.nodes.documents import read_node
from shardwise.stores import StorageOptions, open_store
from shardwise.stores.base import Access
from shardwise.streams.append_steps import plan_growth

if TYPE_CHECKING:
    import xarray as xr


def write_dataset(
    ds: xr.Dataset | xr.DataTree,
    target: Any,
    *,
    chunks: Chunks = "auto",
    shards: Shards = "auto",
    compressors: Compressors = "auto",
    reads: Reads = None,
    append_dim: str | None = None,
    overwrite: bool = False,
    storage_options: StorageOptions = None,
    fsync: bool = True,
    locking: bool = True,
) -> Group:
    """Store what `ds.to_zarr` would, in a planned layout, whatever the Dask chunks are.

    Each variable's encoding of values holds (packing, units, fill value), but not its layout.
    Values are copied as by `convert`, within about 1 GB of memory. The group cannot be opened until
    it is complete.

    Args:
        ds: The dataset or tree.
        target: A path, a URL or a zarr-python store.
        chunks: The unit of compression and of reading, for the variables that it fits.
        shards: The shape of one file, or None for a file for each chunk.
        compressors: The codecs, such as "zstd:3".
        reads: The shapes that will be read, which "auto" is planned for.
        append_dim: Keep a dataset current along this dimension. Steps with a new coordinate are
            added and known ones revised, in the target's packing and units. If there is no target,
            it is made in a layout for growth; otherwise the layout stays.
        overwrite: Replace a Zarr array or group, but never one that `ds` reads. Where a folder can
            be renamed, the old one stays until the new one is whole.
        storage_options: Options for a URL.
        fsync: Whether writes wait for the disk.
        locking: Whether writers take locks.

    Examples:
        >>> import xarray as xr
        >>> ds = xr.Dataset({"heat": ("time", [1.5, 2.5])})
        >>> sw.write_dataset(ds, "heat.zarr")["heat"][...]
        array([1.5, 2.5])
    """
    with needs_extra("xarray"):
        from shardwise.sources.xarray.encoding import (
            encode_tree,
            lazy_values,
            with_times_in_seconds,
        )

    store = open_store(target, Access(True, fsync, locking), storage_options)
    job, layout = Job(overwrite=overwrite), {"chunks": chunks, "shards": shards, "reads": reads}
    if append_dim is not None:
        steps = encode_tree(with_times_in_seconds(ds, append_dim))
        plan_growth(steps, store, append_dim, job, compressors, elastic=True, **layout).write()
        return Group(store, read_node(store))
    dataset = encode_tree(ds)
    place = copy_target(store, job)
    if overwrite:
        check_unread(store, lazy_values(ds), deleted_first=place.deletes_first)
    copy = plan_copy(dataset, place, job, compressors, elastic=True, **layout)
    copy.write()
    return Group(store, copy.documents()[""])
