"""netCDF files. Values stay as they are stored, so that xarray decodes both alike."""

import warnings
from dataclasses import dataclass
from posixpath import join
from typing import Any

import netCDF4
import numpy as np
from numpy.typing import NDArray

from shardwise.copying.block_size import run_of_cells
from shardwise.copying.dataset import Dataset
from shardwise.format.dtypes import storable_dtype
from shardwise.format.geometry import Box, Shape, box_shape
from shardwise.sources.netcdf.classic_size import needed_bytes
from shardwise.sources.netcdf.deflated import read_deflated
from shardwise.sources.netcdf.series import open_series
from shardwise.sources.netcdf.variables import Contents, Variable, reading
from shardwise.sources.raw_array import check_size


@dataclass(frozen=True)
class _NetcdfCells:
    """Each read opens the file: one that stayed open would hold its lock and its caches."""

    path: str
    name: str
    shape: Shape
    dtype: np.dtype[Any]
    chunks: Shape
    is_deflated: bool

    def __getitem__(self, box: Box) -> NDArray[Any]:
        if self.is_deflated and (inflated := read_deflated(self.path, self.name, box)) is not None:
            return inflated
        with reading(f"{self.name!r} in {self.path}"), netCDF4.Dataset(self.path) as file:
            variable = file[self.name]
            variable.set_auto_maskandscale(False)
            variable.set_auto_chartostring(False)
            return np.asarray(variable[box or ...], self.dtype).reshape(box_shape(box))


def open_netcdf(paths: list[str], along: str | None = None) -> Dataset:
    return open_series(paths, read_netcdf, along)


def read_netcdf(path: str) -> Contents:
    contents = Contents(path)
    with reading(path), netCDF4.Dataset(path) as file:
        if file.data_model.startswith("NETCDF3"):
            check_size(path, needed_bytes(path))
        _add_group(contents, "", file)
    return contents


def _add_group(contents: Contents, path: str, group: Any) -> None:
    contents.groups[path] = _attributes(group)
    contents.unlimited.extend(name for name, d in group.dimensions.items() if d.isunlimited())
    for name, variable in group.variables.items():
        if isinstance(variable.datatype, netCDF4.VLType) and variable.dtype is not str:
            warnings.warn(
                f"{contents.path}: {join(path, name)!r} is not converted, since Zarr has no type "
                "for lists of varying length.",
                stacklevel=2,
            )
            continue
        dtype, shape, attributes = (
            storable_dtype(variable.dtype),
            variable.shape,
            _attributes(variable),
        )
        if isinstance(variable.datatype, netCDF4.EnumType):
            attributes = {"enum": variable.datatype.enum_dict} | attributes
        stored = variable.chunking()
        chunks = tuple(stored) if isinstance(stored, list) else run_of_cells(shape, dtype)
        # A variable that is named like a dimension may have another name in HDF5.
        is_deflated = (variable.filters() or {}).get("zlib", False) and name not in group.dimensions
        cells = _NetcdfCells(contents.path, join(path, name), shape, dtype, chunks, is_deflated)
        contents.variables[cells.name] = Variable(cells, variable.dimensions, attributes)
    for name, member in group.groups.items():
        _add_group(contents, join(path, name), member)


def _attributes(holder: Any) -> dict[str, Any]:
    return {name: holder.getncattr(name) for name in holder.ncattrs()}
