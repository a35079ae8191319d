"""xarray's objects as stored arrays.

xarray's own Zarr backend encodes them into a store in memory, which we give no values.
"""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from xarray.backends import ZarrStore
from xarray.conventions import encode_dataset_coordinates
from zarr.errors import UnstableSpecificationWarning
from zarr.storage import MemoryStore

from shardwise.array import Array, stored_of
from shardwise.copying.any_array import SlicedCells, as_cells, chunks_of
from shardwise.copying.dataset import ArrayNode, Cells, Dataset
from shardwise.errors import ArgumentError, ShardwiseError, muted
from shardwise.format.cf import MARKS, PACKING, encode, mark_cell, parse_decoding
from shardwise.format.documents import METADATA_KEYS, Document, to_json
from shardwise.format.geometry import Box
from shardwise.sources.xarray.stored_original import stored_original
from shardwise.stores.strays import is_stray
from shardwise.threads import batched

# xarray searches its whole store for each variable that it adds.
_BATCH_VARIABLES = 100
_VALUE_KEYS = ("scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned")
_LAYOUT_KEYS = ("shards", "compressor", "compressors", "filters", "serializer", "codecs")


def encode_tree(source: xr.Dataset | xr.DataTree) -> Dataset:
    dataset = Dataset({})
    for path, ds in _groups(source).items():
        for name in [*ds.variables, *filter(None, path.split("/"))]:
            _check_name(name)
        for name, variable in ds.variables.items():
            if not isinstance(variable.dtype, np.dtype):
                raise ArgumentError(
                    f"xarray cannot store {name!r}, which has pandas' type {variable.dtype}. Give "
                    "it one of NumPy's, such as dates without a time zone."
                )
        to_json({name: variable.attrs for name, variable in ds.variables.items()})
        variables, dataset.groups[path] = encode_dataset_coordinates(ds)
        for names in batched(variables, _BATCH_VARIABLES):
            for name, node in _encode({name: variables[name] for name in names}).items():
                cells = _cells(ds.variables[name], node)
                dataset.arrays[f"{path}/{name}".lstrip("/")] = replace(node, cells=cells)
    return dataset


def with_times_in_seconds(source: Any, dim: str) -> Any:
    """A copy in which dates and durations along `dim` that name no units are counted in seconds.

    xarray would choose days for a single date, and no later hour would fit.
    """
    if not isinstance(source, xr.Dataset | xr.DataTree):
        return source
    source = source.copy(deep=False)
    for node in source.subtree if isinstance(source, xr.DataTree) else [source]:
        bounds = {variable.attrs.get("bounds") for variable in node.variables.values()}
        for name, variable in node.variables.items():
            grows = dim in (name, *variable.dims) and name not in bounds
            is_free = not variable.encoding.keys() & {"units", "dtype"}
            if grows and is_free and not variable.chunks and _has_times(variable):
                units = "seconds" if variable.dtype.kind == "m" else "seconds since 1970-01-01"
                variable.encoding = variable.encoding | {"units": units}
    return source


def _has_times(variable: xr.Variable) -> bool:
    """Only whole seconds count."""
    if isinstance(variable.dtype, np.dtype) and (kind := variable.dtype.kind) in "mM":
        return np.array_equal(
            variable.values.astype(f"{kind}8[s]"), variable.values, equal_nan=True
        )
    dates = variable.values.flat if variable.dtype.kind == "O" and variable.size else [None]
    return all(getattr(date, "microsecond", None) == 0 for date in dates)


def _cells(variable: xr.Variable, encoded: ArrayNode) -> Cells:
    """A variable that is still a stored array, encoded as it was, is copied from that array."""
    values = encoded.cells
    with suppress(ShardwiseError):  # What only zarr-python can open, it reads.
        if (array := stored_original(variable)) is not None and _encodes_alike(array, encoded):
            return array
    if isinstance(values, _EncodedCells):
        return SlicedCells(values, values.shape, values.dtype, chunks_of(variable, values.dtype))
    return as_cells(values)


def _encodes_alike(array: Array, encoded: ArrayNode) -> bool:
    """Zarr v2 keeps its missing value elsewhere, so its attributes do not tell."""
    return (
        stored_of(array).metadata.zarr_format == 3
        and array.dtype.kind in "iuf"
        and (array.shape, array.dtype) == (encoded.cells.shape, encoded.cells.dtype)
        and all(array.attrs.get(key) == to_json(encoded.attributes.get(key)) for key in _VALUE_KEYS)
    )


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


def _encode(variables: dict[str, xr.Variable]) -> dict[str, ArrayNode]:
    variables = {name: _without_idle_marks(variable) for name, variable in variables.items()}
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
    with muted(UnstableSpecificationWarning):
        try:
            store.store(samples, {}, writer=writer)
        except TypeError as error:  # Such as an attribute that JSON cannot hold.
            raise ArgumentError(f"xarray cannot store this dataset: {error}") from error

    arrays = {}
    for name in variables:
        values, theirs = writer.arrays[name]
        packing = _Packing(name, variables[name], theirs.dtype)
        if name in streamed:
            values = _EncodedCells(variables[name], packing, store)
        elif packing.narrows:
            values = values.map_blocks(packing.checked, variables[name].data, dtype=theirs.dtype)
        elif values.dtype != theirs.dtype:
            values = values.astype(theirs.dtype)
        names = tuple(map(str, variables[name].dims))
        arrays[name] = ArrayNode(values, theirs.fill_value, names, _attributes(theirs))
    return arrays


def _without_idle_marks(variable: xr.Variable) -> xr.Variable:
    """A mark that the type cannot hold masks nothing, but cast to the type it would."""
    variable = variable.copy(deep=False)
    dtype = np.dtype(variable.encoding.get("dtype", variable.dtype))
    for terms in (variable.attrs, variable.encoding) if dtype.kind in "iuf" else ():
        for name in MARKS:
            if terms.get(name) is not None and mark_cell(name, dtype, terms) is None:
                del terms[name]
    return variable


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


class _Packing:
    """A variable's encoding, which may come from a file that held only some of its values."""

    def __init__(self, name: str, variable: xr.Variable, dtype: np.dtype[Any]) -> None:
        self.dtype, self._where = dtype, f"{name!r} (whose encoding drop_encoding() removes)"
        self._terms = {key: value for key, value in variable.encoding.items() if key in PACKING}
        changes = variable.dtype != dtype or bool(self._terms.keys() - MARKS)
        self.narrows = changes and variable.dtype.kind in "iuf" and dtype.kind in "iuf"

    def checked(self, theirs: NDArray[Any], values: NDArray[Any]) -> NDArray[Any]:
        """xarray's cells, unless a value does not fit: xarray would let that wrap around."""
        ours = encode(np.asarray(values), {}, self.dtype, self._terms, self._where)
        theirs = np.asarray(theirs, self.dtype)
        if self.dtype.kind == "f":
            return theirs
        # xarray may round in float32, which can take a value over the edge or onto a mark.
        decoding = parse_decoding(self.dtype, self._terms, self._where)
        is_near = abs(np.subtract(theirs, ours, dtype=np.float64)) <= 1
        return np.where(is_near & ~decoding.missing_in(theirs), theirs, ours)


class _EncodedCells:
    def __init__(self, variable: Any, packing: _Packing, store: ZarrStore) -> None:
        self._variable, self._packing, self._store = variable, packing, store
        self.shape, self.dtype = variable.shape, packing.dtype

    def __getitem__(self, box: Box) -> NDArray[Any]:
        part = self._variable[box].compute()
        cells = np.asarray(self._store.encode_variable(part).data)
        return self._packing.checked(cells, part.data) if self._packing.narrows else cells
