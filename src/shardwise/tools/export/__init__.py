"""The way back: an image as OME-TIFF, or any dataset as Zarr v2."""

from __future__ import annotations

from typing import Any

from shardwise.errors import ArgumentError, needs_extra
from shardwise.jobs.runner import Job
from shardwise.sources import open_dataset
from shardwise.stores import StorageOptions, checked_location, open_store
from shardwise.stores.base import Access
from shardwise.text import Size, parse_size
from shardwise.tools.convert import check_folder_name
from shardwise.tools.pack import is_archive_name

_FORMATS = ("ome-tiff", "zarr-v2")


def export(
    source: Any,
    target: Any,
    *,
    format: str | None = None,
    memory: Size = "1GB",
    overwrite: bool = False,
    progress: bool | None = None,
    storage_options: StorageOptions = None,
) -> None:
    """Copy data to a format for programs that cannot read sharded Zarr v3.

    The target appears only once it is whole.

    Args:
        source: An array, a group, or anything else that `convert` takes. OME-TIFF takes one image.
        target: A path or URL: of a file for OME-TIFF, and of a folder for Zarr v2.
        format: "ome-tiff" for a tiled pyramid, which a name that ends in `.tif` or `.tiff`
            implies; or "zarr-v2", which is unsharded and has OME-Zarr 0.4 for images.
        memory: The budget, on top of which the process takes up to 300 MB.
        overwrite: Replace a TIFF file, or a Zarr array or group, or an unfinished run.
        progress: Whether to show a bar; by default, on a terminal.
        storage_options: Options for the target's URL.

    Examples:
        >>> image = sw.create_array("image.zarr", data=np.arange(6, dtype="uint16").reshape(2, 3))
        >>> sw.export(image, "old.zarr", format="zarr-v2")
        >>> sw.open("old.zarr")[1]
        array([3, 4, 5], dtype=uint16)
    """
    job = Job(parse_size(memory, "memory"), overwrite=overwrite, progress=progress)
    name = checked_location(target).rstrip("/")
    if _chosen_format(format, name) == "ome-tiff":
        with needs_extra("tiff"):
            from shardwise.tools.export.ome_tiff import TiffTarget, write_tiff
        if not name:
            raise ArgumentError("The target of an OME-TIFF must be a path or a URL.")
        dataset = open_dataset(source)
        write_tiff(dataset, TiffTarget.at(name, storage_options, job, dataset.places), job)
        return
    from shardwise.tools.export.zarr_v2 import write_v2

    if is_archive_name(target):
        raise ArgumentError("Export Zarr v2 to a folder. `shardwise pack` then makes it one file.")
    check_folder_name(store := open_store(target, Access(True), storage_options))
    write_v2(open_dataset(source), store, job)


def _chosen_format(given: object, name: str) -> str:
    if given is None:
        if name.lower().endswith((".tif", ".tiff")):
            return "ome-tiff"
        raise ArgumentError(
            "The target's name does not tell the format. End it in .ome.tif for ome-tiff, or give "
            "the format zarr-v2."
        )
    if (spelled := str(given).strip().lower().replace("_", "-")) not in _FORMATS:
        raise ArgumentError(f"format is {given!r}; expected 'ome-tiff' or 'zarr-v2'.")
    return spelled
