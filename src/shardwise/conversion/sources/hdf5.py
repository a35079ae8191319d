"""HDF5 files that are not netCDF."""

import warnings
from dataclasses import dataclass
from posixpath import basename, join
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from shardwise.conversion.sources.raw import run_of_cells
from shardwise.conversion.sources.variables import Contents, Variable, reading
from shardwise.extras import needs_extra
from shardwise.format.dtypes import storable_dtype
from shardwise.format.geometry import Box, Shape

# How HDF5 ties axes to their coordinates. In Zarr, dimension names do.
_SCALE_LINKS = ("DIMENSION_LIST", "REFERENCE_LIST", "DIMENSION_LABELS")


@dataclass(frozen=True)
class _Cells:
    path: str
    name: str
    shape: Shape
    dtype: np.dtype[Any]
    chunks: Shape

    def __getitem__(self, box: Box) -> NDArray[Any]:
        with reading(f"{self.name!r} in {self.path}"), h5py.File(self.path) as file:
            dataset = file[self.name]
            if self.dtype.kind == "T":
                dataset = dataset.asstr("utf-8", "backslashreplace")
            return np.asarray(dataset[box], self.dtype)


def read_hdf5(path: str) -> Contents:
    contents = Contents(path)
    with reading(path), h5py.File(path) as file:
        if "_NCProperties" not in file.attrs:
            _add_group(contents, "", file, ())
            return contents
    with needs_extra("xarray"):
        from shardwise.conversion.sources.netcdf import read_netcdf
    return read_netcdf(path)


def _add_group(contents: Contents, path: str, group: Any, trail: tuple[Any, ...]) -> None:
    contents.groups[path] = _attributes(group)
    for name in group:
        member, inner = group.get(name), join(path, name)
        if isinstance(member, h5py.Group) and member not in (*trail, group):
            _add_group(contents, inner, member, (*trail, group))
        elif isinstance(member, h5py.Dataset) and (dtype := _dtype(member)) is not None:
            chunks = member.chunks or run_of_cells(member.shape, dtype)
            cells = _Cells(contents.path, inner, member.shape, dtype, chunks)
            contents.variables[inner] = Variable(cells, _dimensions(member), _attributes(member))
            if member.maxshape[:1] == (None,):
                contents.unlimited.append(contents.variables[inner].dimensions[0] or "")
        elif not isinstance(member, h5py.Datatype):
            warnings.warn(
                f"{contents.path}: {inner!r} is not converted. It is a link that leads nowhere or "
                "in a circle, or has a type that Zarr lacks.",
                stacklevel=2,
            )


def _dtype(dataset: Any) -> np.dtype[Any] | None:
    if dataset.shape is None:
        return None
    if dataset.dtype.hasobject:
        return storable_dtype(str) if h5py.check_string_dtype(dataset.dtype) else None
    # By its name, to shed what h5py has attached to it.
    return storable_dtype(dataset.dtype if dataset.dtype.names else dataset.dtype.str)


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
