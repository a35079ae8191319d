"""Open whatever can be converted, as the nodes that it will become."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

from shardwise.array import Array
from shardwise.copying.any_array import is_sliceable, library_of
from shardwise.copying.dataset import Dataset
from shardwise.errors import ArgumentError, NotFoundError
from shardwise.group import Group, store_of
from shardwise.hierarchy.as_dataset import open_hierarchy
from shardwise.nodes.consolidated import steps_to
from shardwise.ome.plan_levels import with_label_levels
from shardwise.ome.summary import describe_source
from shardwise.sources.arrays import is_xarray_group, open_sliceable, open_xarray_group
from shardwise.sources.corrections import Corrections
from shardwise.sources.files import is_plain, open_by_pattern, open_files
from shardwise.sources.netcdf.in_bucket import RemoteFile, find_files, has_wildcard, open_in_bucket
from shardwise.sources.planes.pattern import Pattern
from shardwise.sources.recalibrate import corrected
from shardwise.stats.format.manifest import KEY
from shardwise.stores import StorageOptions, checked_location, open_store
from shardwise.stores.base import Access, Store
from shardwise.text import printable


class OpenedSource:
    """What `open_source` returns. Its repr tells what was found."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset

    def __repr__(self) -> str:
        return printable(f"<shardwise source>\n{describe_source(self._dataset)}")


def open_source(
    source: Any,
    *,
    axes: str | Sequence[str] | None = None,
    scale: Mapping[str, float | str] | None = None,
    channels: Sequence[str] | None = None,
    pattern: str | None = None,
    storage_options: StorageOptions = None,
) -> OpenedSource:
    """Open a source for `convert` or `verify(against=)`, with what it does not say or says wrongly.

    Only metadata is read, and a small sample of each image for its display windows.

    Args:
        source: A file, a folder, a glob, a list of files or a URL; an xarray object; or any array
            with a shape, a dtype and slicing.
        axes: One of t, c, z, y and x for each of the source's own axes, in its order and in either
            case. This makes an array an image. With `pattern`, they are the axes of each file.
        scale: The step along some of t, z, y and x, such as `{"z": 0.5, "x": "170 nm"}`. Bare
            numbers are micrometres or seconds.
        channels: A name for each channel.
        pattern: What the files' names mean, such as `"*_{well}_F{field}_Z{z}_C{c}.tif"`. Its parts
            are any of well, row, column, field, t, c and z, and `*` stands for any text.
        storage_options: Options for a URL.

    Returns:
        The source. It has no attributes; print it to see what was found.

    Examples:
        >>> pixels = np.ones((4, 64, 48, 2), "uint16")
        >>> sizes = {"z": 2, "y": "170 nm", "x": "170 nm"}
        >>> source = sw.open_source(pixels, axes="zyxc", scale=sizes, channels=["DAPI", "GFP"])
        >>> source
        <shardwise source>
        1 image       (2, 4, 64, 48) uint16, axes c, z, y, x
          pixel size  z 2 μm, y 0.17 μm, x 0.17 μm
          channels    DAPI, GFP
          levels      1
        >>> sw.convert(source, "image.zarr")["0"].shape
        (2, 4, 64, 48)
    """
    meaning: dict[str, Any] = {"axes": axes, "scale": scale, "channels": channels}
    return OpenedSource(open_dataset(source, storage_options, pattern=pattern, **meaning))


def open_dataset(
    source: Any,
    storage_options: StorageOptions = None,
    *,
    axes: Any = None,
    scale: Any = None,
    channels: Any = None,
    pattern: Any = None,
    along: str | None = None,
) -> Dataset:
    """As `open_source`. Each node has the attributes that it needs in Zarr v3."""
    for path in source if isinstance(source, list | tuple) else [source]:
        checked_location(path)
    corrections = replace(Corrections.parse(axes, scale, channels), along=along)
    if pattern is not None and not (is_files(source) or _is_local(source)):
        raise ArgumentError("A pattern needs a local folder, a glob or a list of files.")
    if pattern is not None or is_files(source):
        if storage_options:
            raise ArgumentError("storage_options apply to URLs, and the source is local.")
        if pattern is None:
            return open_files(source, corrections)
        return open_by_pattern(source, Pattern(pattern), corrections)
    if is_xarray_group(source):
        return open_xarray_group(source, corrections)
    if isinstance(source, OpenedSource):
        dataset = source._dataset
    elif isinstance(source, Array | Group):
        dataset = _open_zarr(store_of(source))
    elif is_sliceable(source) and library_of(source) != "zarr":
        return open_sliceable(source, corrections)
    elif isinstance(source, list | tuple):
        files = [file for url in source for file in _files_at(url, storage_options)]
        dataset = open_in_bucket(files, along)
    else:
        dataset = _open_location(source, storage_options, along)
    return corrected(dataset, corrections, dataset.where)


def is_files(source: Any) -> bool:
    """Whether a source is one or more local files that are not Zarr."""
    if isinstance(source, list | tuple):
        return not (source and all(map(_is_url, source)))
    return _is_local(source) and is_plain(source)


def _open_location(source: Any, storage_options: StorageOptions, along: str | None) -> Dataset:
    """A URL means Zarr if there is any, and otherwise files."""
    if _is_url(source) and has_wildcard(source):
        with suppress(NotFoundError, ArgumentError):
            return _open_zarr(open_store(source, Access(), storage_options))
        return open_in_bucket(_files_at(source, storage_options), along)
    store = open_store(source, Access(), storage_options)
    try:
        return _open_zarr(store)
    except NotFoundError:
        if not _is_url(source) or not (files := find_files(source, storage_options)):
            raise
    return open_in_bucket(files, along)


def _files_at(url: str, storage_options: StorageOptions) -> list[RemoteFile]:
    if not (files := find_files(url, storage_options)):
        raise NotFoundError(f"There is no file {open_store(url, Access(), storage_options)}.")
    return files


def _is_url(source: Any) -> bool:
    return isinstance(source, str) and bool(re.match(r"(?i)(?!file:)\w[\w+]*://", source))


def _open_zarr(store: Store) -> Dataset:
    return with_label_levels(without_statistics(open_hierarchy(store)))


def _is_local(source: Any) -> bool:
    return isinstance(source, os.PathLike) or (
        isinstance(source, str) and bool(source) and not re.match(r"\w[\w+]*://", source)
    )


T = TypeVar("T")


def statistics_in(dataset: Dataset) -> list[str]:
    """The paths of the groups of statistics. One that is itself the source does not count."""
    return [path for path, attributes in dataset.groups.items() if path and KEY in attributes]


def without_statistics(dataset: Dataset) -> Dataset:
    if not (found := statistics_in(dataset)):
        return dataset
    warnings.warn(
        "Statistics belong to one layout, so a conversion leaves out those in "
        f"{', '.join(found)}. Build them for the new arrays with `shardwise stats build`.",
        stacklevel=3,
    )
    return without_nodes(dataset, found)


def without_nodes(dataset: Dataset, paths: Sequence[str]) -> Dataset:
    folders = set(paths)

    def outside(nodes: dict[str, T]) -> dict[str, T]:
        return {path: node for path, node in nodes.items() if folders.isdisjoint(steps_to(path))}

    return replace(
        dataset,
        arrays=outside(dataset.arrays),
        groups=outside(dataset.groups),
        files=outside(dataset.files),
    )
