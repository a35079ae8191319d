"""xarray's objects as stored arrays.

xarray's own Zarr backend encodes them into a store in memory, which we give no values.
"""

import warnings
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from xarray.backends import ZarrStore
from xarray.conventions import encode_dataset_coordinates
from zarr.errors import UnstableSpecificationWarning
from zarr.storage import MemoryStore

from shardwise.copying.dataset import ArrayNode, Dataset
from shardwise.errors import ArgumentError
from shardwise.format.documents import METADATA_KEYS, Document
from shardwise.format.geometry import Box
from shardwise.stores.strays import is_stray

_LAYOUT_KEYS = ("shards", "compressor", "compressors", "filters", "serializer", "codecs")


def encode_tree(source: xr.Dataset | xr.DataTree) -> Dataset:
    dataset = Dataset({})
    for path, ds in _groups(source).items():
        for name in [*ds.variables, *filter(None, path.split("/"))]:
            _check_name(name)
        arrays, dataset.groups[path] = _encode(ds)
        dataset.arrays.update({f"{path}/{name}".lstrip("/"): node for name, node in arrays.items()})
    return dataset


def lazy_values(source: xr.Dataset | xr.DataTree) -> list[Any]:
    """What holds each variable's values. A variable names its file even once it is loaded."""
    return [v._data for ds in _groups(source).values() for v in ds.variables.values()]


def _groups(source: xr.Dataset | xr.DataTree) -> dict[str, xr.Dataset]:
    if isinstance(source, xr.Dataset):
        return {"": source}
    if not isinstance(source, xr.DataTree):
        raise ArgumentError(
            f"Expected an xarray Dataset or DataTree, not a {type(source).__name__}. "
            "A DataArray becomes one by its to_dataset()."
        )
    return {
        "" if node is source else path: node.to_dataset(inherit=node is source)
        for path, node in source.subtree_with_keys
    }


def _check_name(name: Any) -> None:
    is_plain = isinstance(name, str) and name.strip(".") and not {"/", "\\", "\0"} & set(name)
    if not is_plain or name in METADATA_KEYS or is_stray(name):
        raise ArgumentError(f"{name!r} cannot be the name of a stored array or group. Rename it.")


def _encode(ds: xr.Dataset) -> tuple[dict[str, ArrayNode], Document]:
    variables, attributes = encode_dataset_coordinates(ds)
    store = ZarrStore.open_group(MemoryStore(), mode="w", zarr_format=3, safe_chunks=False)
    # Numbers are encoded cell by cell, so one cell tells their metadata and the rest can stream.
    streamed = {k: v for k, v in variables.items() if v.dtype.kind in "biufc" and not v.chunks}
    samples = {}
    for name, variable in variables.items():
        sample = variable[(slice(1),) * variable.ndim] if name in streamed else variable
        samples[name] = sample = sample.copy(deep=False)
        kept = {key: value for key, value in sample.encoding.items() if key not in _LAYOUT_KEYS}
        sample.encoding = kept | {"chunks": (1,) * variable.ndim}
    writer = _Collector()
    with warnings.catch_warnings(action="ignore", category=UnstableSpecificationWarning):
        store.store(samples, {}, writer=writer)

    arrays = {}
    for name in variables:
        values, theirs = writer.arrays[name]
        if name in streamed:
            values = _EncodedCells(variables[name], theirs.dtype, store)
        elif values.dtype != theirs.dtype:
            values = values.astype(theirs.dtype)
        names = tuple(variables[name].dims)
        arrays[name] = ArrayNode(values, theirs.fill_value, names, _attributes(theirs))
    return arrays, attributes


def _attributes(theirs: Any) -> Document:
    """A missing value of NaN masks nothing, and as text, which JSON needs, it upsets xarray."""
    attributes = dict(theirs.attrs)
    if isinstance(mark := attributes.get("missing_value"), float) and np.isnan(mark):
        del attributes["missing_value"]
    return attributes


class _Collector:
    """Stands in for xarray's writer, and keeps what that would write, and where."""

    def __init__(self) -> None:
        self.arrays: dict[str, tuple[Any, Any]] = {}

    def add(self, source: Any, target: Any, region: Any = None) -> None:
        self.arrays[target.basename] = source, target


class _EncodedCells:
    def __init__(self, variable: Any, dtype: np.dtype[Any], store: ZarrStore) -> None:
        self._variable, self._store = variable, store
        self.shape, self.dtype = variable.shape, dtype

    def __getitem__(self, box: Box) -> NDArray[Any]:
        return np.asarray(self._store.encode_variable(self._variable[box]).data)
