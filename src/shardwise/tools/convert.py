"""Turn a dataset into sharded Zarr v3."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Literal

from shardwise import opening
from shardwise.array import Array
from shardwise.copying.copier import DatasetCopy, Destination, plan_copy
from shardwise.copying.dataset import Dataset
from shardwise.copying.lazy_reads import check_unread
from shardwise.errors import ArgumentError
from shardwise.format.axes import PerAxis
from shardwise.format.compressors import Compressors
from shardwise.format.documents import to_json
from shardwise.format.ome import has_keys
from shardwise.group import Group, as_node
from shardwise.hierarchy.version_above import in_version_above
from shardwise.jobs.runner import Job
from shardwise.jobs.session_target import copy_target
from shardwise.jobs.target import Target
from shardwise.layout.choose import Chunks, Shards
from shardwise.layout.read_patterns import Reads
from shardwise.ome.field_sizes import with_fields
from shardwise.ome.plan_levels import Levels, with_levels
from shardwise.sources import open_dataset
from shardwise.sources.arrays import is_xarray_group
from shardwise.sources.formats import format_by_suffix
from shardwise.sources.recalibrate import with_ome_axes
from shardwise.stores import StorageOptions, open_store
from shardwise.stores.base import Access, Store
from shardwise.stores.local.store import LocalStore
from shardwise.streams.append_steps import DatasetAppend, plan_growth
from shardwise.text import Size, parse_size
from shardwise.threads import meanwhile
from shardwise.tools.pack import ArchiveTarget, is_archive_name

# Of formats that have no reader here, or are read only by their content.
_OTHER_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jp2", ".jxl", ".gif", ".bmp", ".webp", ".avif", ".heic"),
    *(".svg", ".pdf", ".mp4", ".avi", ".mov", ".svs", ".ndpi", ".qptiff", ".lsm", ".dcm", ".nii"),
    *(".fits", ".hdf", ".grib", ".grib2", ".mat", ".npz", ".csv", ".parquet", ".gz", ".tar"),
)


def convert(
    source: Any,
    target: Any,
    *,
    chunks: Chunks | Literal["keep"] = "auto",
    shards: Shards = "auto",
    compressors: Compressors = "auto",
    reads: Reads = None,
    writes: PerAxis | None = None,
    max_files: int | None = None,
    levels: int | Literal["auto"] | None = None,
    coarsen: PerAxis = 2,
    append_dim: str | None = None,
    memory: Size = "1GB",
    scheduler: Any = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: bool | None = None,
    storage_options: StorageOptions = None,
    fsync: bool = True,
    locking: bool = True,
) -> Array | Group:
    """Copy an array or a whole hierarchy to sharded Zarr v3, and return it opened for reading.

    The target opens only once it is whole. Where `chunks` and `compressors` stay as they are,
    which "keep" asks for, bytes are copied without decoding.

    Args:
        source: Zarr, an image file, a folder or glob of planes, netCDF, an array or an xarray
            object; or what `open_source` made of one of these.
        target: A folder or URL. A name that ends in `.ozx` or `.zip` becomes one file.
        chunks: The unit of compression and of reading, for the arrays that it fits.
        shards: The shape of one file, or None for a file for each chunk.
        compressors: The codecs, such as "zstd:3".
        reads: The shapes that will be read, which "auto" is planned for.
        writes: What one writer owns, if the data will be written again.
        max_files: The most files in the whole target.
        levels: How many resolution levels each image gets; by default it keeps its own.
        coarsen: The factor between levels, for y and x or by axis.
        append_dim: Keep a dataset current along this dimension. Steps with a new coordinate are
            added and known ones revised, in the target's packing and units. If there is no target,
            it is made in a layout for growth; otherwise the layout stays.
        memory: The budget, on top of which the process takes up to 300 MB.
        scheduler: A Dask client or its scheduler's address, to run on a cluster.
        resume: Go on with an interrupted run that had the same source and settings.
        overwrite: Replace an array, a group or an unfinished run.
        progress: Whether to show a bar; by default, on a terminal.
        storage_options: Options for the target's URL.
        fsync: Whether writes wait for the disk.
        locking: Whether the job claims its target, and writers take locks.

    Examples:
        >>> np.save("ramp.npy", np.arange(12).reshape(3, 4))
        >>> sw.convert("ramp.npy", "ramp.zarr", chunks=(1, 4))[2]
        array([ 8,  9, 10, 11])
    """
    job = Job(parse_size(memory, "memory"), scheduler, resume, overwrite, progress)
    layout = {"chunks": chunks, "shards": shards, "reads": reads, "writes": writes}
    if append_dim is not None and is_xarray_group(source):
        from shardwise.sources.xarray.encoding import with_times_in_seconds

        source = with_times_in_seconds(source, append_dim)
    access = Access(True, fsync, locking)
    # On a file server, finding the target and opening the source each take a chain of calls.
    found = meanwhile(
        lambda: target if is_archive_name(target) else open_store(target, access, storage_options)
    )
    plan = plan_conversion(
        with_pyramid(open_dataset(source, along=append_dim), levels, coarsen),
        found(),
        job,
        access,
        storage_options,
        compressors,
        append_dim,
        max_files=max_files,
        **layout,
    )
    if isinstance(plan, DatasetCopy) and isinstance(plan.target, Target):
        document, place = plan.write("Converting"), plan.target.store
        if isinstance(place, LocalStore):  # Opening it would cost a file server's round trips.
            store = LocalStore(place.root, Access(), place, is_real=True)
            return as_node(store, to_json(document, copies={}))
    else:
        plan.write("Converting")
    return opening.open(target, storage_options=storage_options)


def check_folder_name(store: Store) -> None:
    """Refuse a name that promises a file of another format."""
    name = Path(str(store))
    if format_by_suffix(name) or name.suffix.lower() in _OTHER_SUFFIXES:
        raise ArgumentError(
            f"{store} is named like a file of another format, but would be a folder of Zarr. End "
            "the name in .zarr. For OME-TIFF, use `shardwise export` to a name ending in .ome.tif."
        )


def with_pyramid(dataset: Dataset, levels: Levels | None, coarsen: PerAxis) -> Dataset:
    """A conversion can reorder cells, so a bare array that becomes an image gets OME's axes."""
    return dataset if levels is None else with_levels(with_ome_axes(dataset), levels, coarsen)


def plan_conversion(
    dataset: Dataset,
    location: Any,
    job: Job,
    access: Access,
    storage_options: StorageOptions,
    compressors: Compressors,
    append_dim: str | None = None,
    **layout: Any,
) -> DatasetCopy | DatasetAppend:
    """Plan the copy to a folder, a URL or an archive, or the append. Nothing is written."""
    if append_dim is not None:
        if is_archive_name(location) or dataset.derived:
            raise ArgumentError("append_dim needs a folder or a bucket, and takes no levels.")
        store = open_store(location, access, storage_options)
        check_folder_name(store)
        return plan_growth(dataset, store, append_dim, job, compressors, **layout)
    target: Destination
    if is_archive_name(location):
        is_ome = has_keys(dataset.groups.get("", {}))
        target = ArchiveTarget(
            location, access, storage_options, job, dataset.places, is_ome=is_ome
        )
    else:
        store = open_store(location, access, storage_options)
        check_folder_name(store)
        target = copy_target(store, job, dataset.places)
        if job.overwrite:
            check_unread(store, dataset.data, deleted_first=target.deletes_first)
        dataset = in_version_above(dataset, store)
    return plan_copy(with_fields(dataset), target, job, compressors, **layout)
