"""HDF5 files that are not netCDF."""

import os
import warnings
from dataclasses import dataclass
from posixpath import basename, join
from typing import Any

import h5py
import numpy as np

from shardwise.copying.block_size import run_of_cells
from shardwise.copying.dataset import Dataset
from shardwise.errors import ArgumentError, CorruptDataError, needs_extra
from shardwise.format.dtypes import dump_type, storable_dtype
from shardwise.format.geometry import Box, Shape
from shardwise.sources.netcdf.deflated import read_deflated
from shardwise.sources.netcdf.series import open_series
from shardwise.sources.netcdf.variables import Contents, Variable, reading

# How HDF5 ties axes to their coordinates. In Zarr, dimension names do.
_SCALE_LINKS = ("DIMENSION_LIST", "REFERENCE_LIST", "DIMENSION_LABELS")


@dataclass(frozen=True)
class _Hdf5Cells:
    path: str
    name: str
    shape: Shape
    dtype: np.dtype[Any]
    chunks: Shape

    def __getitem__(self, box: Box) -> Any:
        if (inflated := read_deflated(self.path, self.name, box)) is not None:
            return inflated
        with reading(f"{self.name!r} in {self.path}"), h5py.File(self.path) as file:
            dataset = file[self.name]
            rank = dataset.ndim
            if self.dtype.kind == "T":
                dataset = dataset.asstr("utf-8", "backslashreplace")
            # A cell that is itself an array has the last axes.
            values: Any = np.asarray(dataset[box[:rank]], self.dtype)
            return values[..., *box[rank:]]


def open_hdf5(paths: list[str], along: str | None = None) -> Dataset:
    return open_series(paths, read_hdf5, along)


def read_hdf5(path: str) -> Contents:
    contents = Contents(path)
    with reading(path), h5py.File(path) as file:
        if "_NCProperties" not in file.attrs:
            _add_group(contents, "", file, ())
            return contents
    with needs_extra("xarray"):
        from shardwise.sources.netcdf.read_netcdf import read_netcdf
    return read_netcdf(path)


def _add_group(contents: Contents, path: str, group: Any, trail: tuple[Any, ...]) -> None:
    contents.groups[path] = _attributes(group)
    for name in group:
        member, inner = group.get(name), join(path, name)
        if isinstance(member, h5py.Group) and member not in (*trail, group):
            _add_group(contents, inner, member, (*trail, group))
        elif isinstance(member, h5py.Dataset) and _dtype(member) is not None:
            cells = dataset_cells(member, contents.path, inner)
            dimensions = (*_dimensions(member), *[None] * len(member.dtype.shape))
            contents.variables[inner] = Variable(cells, dimensions, _attributes(member))
            if member.maxshape[:1] == (None,):
                contents.unlimited.append(contents.variables[inner].dimensions[0] or "")
        elif not isinstance(member, h5py.Datatype):
            warnings.warn(
                f"{contents.path}: {inner!r} is not converted. It is a link that leads nowhere or "
                "in a circle, or has a type that Zarr lacks.",
                stacklevel=2,
            )


def dataset_cells(dataset: Any, path: str, name: str) -> _Hdf5Cells:
    """The values of the dataset that the file at `path` has under `name`."""
    _check_readable(dataset, path, ())
    cell = dataset.dtype.shape
    chunks = (*(dataset.chunks or run_of_cells(dataset.shape, dataset.dtype)), *cell)
    return _Hdf5Cells(path, name, (*dataset.shape, *cell), np.dtype(_dtype(dataset)), chunks)


def _dtype(dataset: Any) -> np.dtype[Any] | None:
    if dataset.shape is None:
        return None
    if dataset.dtype.hasobject:
        return storable_dtype(str) if h5py.check_string_dtype(dataset.dtype) else None
    base = dataset.dtype.base
    # By its name, to shed what h5py has attached to it.
    dtype = storable_dtype(base if base.names else base.str)
    try:
        dump_type(dtype, None)
    except ArgumentError:
        return None
    return dtype


def _check_readable(dataset: Any, path: str, trail: tuple[Any, ...]) -> None:
    """For a part of a virtual dataset that is missing, HDF5 reads fill values without a word."""
    settings = dataset.id.get_create_plist()
    for code, *_ in map(settings.get_filter, range(settings.get_nfilters())):
        if not h5py.h5z.filter_avail(code):
            raise ArgumentError(
                f"{dataset.name!r} in {path} is compressed with HDF5's filter {code}. Set "
                "HDF5_PLUGIN_PATH to a folder that has it, such as that of the package hdf5plugin."
            )
    sources = dataset.virtual_sources() if dataset.is_virtual and dataset not in trail else []
    for file_name, name in sorted({(source.file_name, source.dset_name) for source in sources}):
        if "%" in file_name + name:  # A pattern, whose matches decide the dataset's length.
            continue
        missing = (
            f"{dataset.name!r} in {path} is made of {name!r} in {file_name}, which is missing."
        )
        if (found := _find_file(file_name, path)) is None:
            raise CorruptDataError(missing)
        with reading(found), h5py.File(found) as file:
            if not isinstance(part := file.get(name), h5py.Dataset):
                raise CorruptDataError(missing)
            _check_readable(part, found, (*trail, dataset))


def _find_file(name: str, referrer: str) -> str | None:
    """Where HDF5 looks for a part of a virtual dataset."""
    if name == ".":
        return referrer
    if os.path.isabs(name):
        if os.path.isfile(name):
            return name
        name = os.path.basename(name)
    origin = os.path.dirname(referrer)
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", origin).split(os.pathsep)
    folders = [*filter(None, prefixes), origin, "", os.path.dirname(os.path.realpath(referrer))]
    return next(filter(os.path.isfile, (os.path.join(folder, name) for folder in folders)), None)


def _dimensions(dataset: Any) -> tuple[str | None, ...]:
    if dataset.is_scale and dataset.ndim == 1:
        return (basename(dataset.name),)
    names = [basename(d[0].name) if len(d) else d.label or None for d in dataset.dims]
    # A first axis that was made to grow is where a series of files goes on.
    if dataset.maxshape[:1] == (None,) and not names[0]:
        names[0] = ""
    return tuple(names)


def _attributes(holder: Any) -> dict[str, Any]:
    return {name: holder.attrs[name] for name in holder.attrs if name not in _SCALE_LINKS}
