"""Arrays of any library as cells: read by box, from any thread, with the chunks that they have."""

import math
import threading
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwise.copying.block_size import run_of_cells
from shardwise.copying.dataset import Cells
from shardwise.engine.read import read
from shardwise.engine.requests import box_request
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import ArgumentError, MetadataError, NotFoundError
from shardwise.format.geometry import Box, Shape
from shardwise.nodes.documents import read_node
from shardwise.stores import open_store
from shardwise.stores.base import Access

# Others, such as netCDF4, can crash when two threads read, even from different files.
_THREAD_SAFE = ("dask", "numpy", "shardwise", "xarray", "zarr")
_ONE_READER = threading.RLock()


class StoredCells:
    """What the layers below `shardwise.Array` use in its place."""

    def __init__(self, stored: StoredArray) -> None:
        self._stored, self.dtype = stored, stored.metadata.dtype
        self.shape, self.chunks = stored.geometry.shape, stored.geometry.chunks

    def __getitem__(self, box: Box) -> NDArray[Any]:
        return read(self._stored, box_request(box))


def stored_behind(cells: object) -> StoredArray | None:
    """The stored array of `StoredCells` or of a `shardwise.Array`."""
    stored = getattr(cells, "_stored", None)
    return stored if isinstance(stored, StoredArray) else None


@dataclass(frozen=True, eq=False)
class SlicedCells:
    """Another library's array, of which we use only slicing."""

    data: Any
    shape: Shape
    dtype: np.dtype[Any]
    chunks: Shape

    def __getitem__(self, box: Box) -> NDArray[Any]:
        with nullcontext() if library_of(self.data) in _THREAD_SAFE else _ONE_READER:
            return np.asarray(self.data[box])


def dask_behind(cells: object) -> Any:
    """The Dask array that `cells` compute, or None."""
    data = cells.data if isinstance(cells, SlicedCells) else None
    return data if library_of(data) == "dask" else None


def library_of(value: Any) -> str:
    """The package that defines a value's type, found without importing any."""
    return str(type(value).__module__).partition(".")[0]


def is_sliceable(data: Any) -> bool:
    """pandas has the attributes too, but its brackets take labels."""
    has_all = all(hasattr(data, name) for name in ("shape", "dtype", "__getitem__"))
    return has_all and library_of(data) != "pandas"


def as_cells(data: Any) -> Cells:
    """Cells for anything that `is_sliceable`. At most one value is read."""
    library = library_of(data)
    if library == "xarray":
        # Without Dask, `data.data` would load all of a lazy variable.
        variable = getattr(data, "variable", data)
        data = variable.values if variable._in_memory else variable
        data = data if variable.chunks is None else variable.data
    elif library == "h5py" and (data.dtype.metadata or {}).get("vlen") is str:
        text = np.dtypes.StringDType()
        return SlicedCells(data.asstr(), data.shape, text, chunks_of(data, text))
    elif library == "zarr":
        with suppress(MetadataError, NotFoundError):  # What only zarr-python can open, it reads.
            store = open_store(data, Access())
            data = StoredCells(StoredArray.of(store, read_node(store)))
    if stored_behind(data):
        cells: Cells = data
        return cells
    if any(map(math.isnan, data.shape)):
        raise ArgumentError("data has an unknown shape. Call its compute_chunk_sizes() first.")
    dtype = _true_dtype(data)
    return SlicedCells(data, tuple(map(int, data.shape)), dtype, chunks_of(data, dtype))


def names_of(data: Any) -> tuple[str | None, ...] | None:
    """The names of an array's dimensions, if it has any."""
    if library_of(data) == "xarray":
        return tuple(map(str, data.dims))
    return getattr(getattr(data, "metadata", data), "dimension_names", None)


def chunks_of(data: Any, dtype: np.dtype[Any]) -> Shape:
    """The unit in which an array is stored or computed. If it tells none, C order is assumed."""
    library, rank = library_of(data), len(data.shape)
    if (library == "xarray" and data._in_memory) or type(data) is np.ndarray:
        return (1,) * rank
    told: Any = getattr(data, "chunksize" if library == "dask" else "chunks", None)
    if library == "xarray" and (preferred := data.encoding.get("preferred_chunks")):
        told = [preferred.get(name, 1) for name in data.dims]
    elif library == "netCDF4":
        told = data.chunking()
    if isinstance(told, list | tuple) and len(told) == rank:
        return tuple(max(1, int(np.max(lengths))) for lengths in told)
    return run_of_cells(tuple(data.shape), dtype)


def _true_dtype(data: Any) -> np.dtype[Any]:
    """A first value shows that the source can be read, before anything is replaced.

    It also has the true type, which for a packed netCDF variable is not its `dtype`.
    """
    if library_of(data) == "dask":
        declared: np.dtype[Any] = data.dtype
        return declared
    first = np.asarray(data[(slice(1),) * len(data.shape)])
    dtype: np.dtype[Any] = first.dtype if first.dtype.kind in "biufc" else np.dtype(data.dtype)
    is_text = dtype == np.dtype(object) and first.size and isinstance(first.flat[0], str)
    return np.dtypes.StringDType() if is_text or dtype == np.dtype(str) else dtype
