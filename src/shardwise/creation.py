"""New arrays."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from shardwise.array import Array
from shardwise.copying.any_array import library_of
from shardwise.copying.from_dask import fill_arrays
from shardwise.copying.lazy_reads import check_unread
from shardwise.engine.stored_array import StoredArray
from shardwise.engine.write import cast
from shardwise.errors import ArgumentError, ExistsError
from shardwise.format.axes import as_shape
from shardwise.format.compressors import Compressors
from shardwise.format.documents import Document, dump_document, is_array
from shardwise.format.dtypes import storable_dtype
from shardwise.format.metadata import ArrayMetadata, new_array, parse_array
from shardwise.jobs.target import clear_node, create_in_turn, holds_node
from shardwise.layout.choose import Chunks, Shards, choose_layout
from shardwise.nodes.documents import JOURNAL_KEY, create_node, find_node, publish_node, read_node
from shardwise.stores import StorageOptions, open_store
from shardwise.stores.base import Access, Commit, Store


def create_array(
    target: Any,
    *,
    shape: int | Sequence[int] | None = None,
    dtype: DTypeLike | None = None,
    data: Any = None,
    chunks: Chunks = "auto",
    shards: Shards = "auto",
    compressors: Compressors = "auto",
    fill_value: Any = None,
    dimension_names: Sequence[str | None] | None = None,
    attributes: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    exist_ok: bool = False,
    storage_options: StorageOptions = None,
    fsync: bool = True,
    locking: bool = True,
) -> Array:
    """Create a Zarr v3 array from `shape` and `dtype`, or from `data`, which is streamed.

    `data` is an array of any library, or the path of a Zarr array.

    An array from `data` cannot be opened until it is complete. With `exist_ok`, many jobs may
    race to create the same array: one wins and writes any `data`, and the rest wait and open it.
    `overwrite` replaces only a Zarr array or group, and never one that `data` refers to.
    """
    store = open_store(target, Access(True, fsync, locking), storage_options)
    if data is not None:
        data = _opened(data)
        dimension_names = _names_of(data) if dimension_names is None else dimension_names
        data, dtype = _as_source(data, dtype)
        if shape is not None and as_shape(shape) != tuple(data.shape):
            raise ArgumentError(f"shape is {shape}, but data has shape {tuple(data.shape)}.")
        shape = tuple(data.shape)
        if overwrite or isinstance(data, Array):
            check_unread(store, data)
    if shape is None or dtype is None:
        raise ArgumentError("create_array needs either data, or both shape and dtype.")

    extent, cell = as_shape(shape), storable_dtype(dtype)
    layout = choose_layout(extent, cell, chunks, shards, dimension_names, store.storage)
    metadata = new_array(
        extent, cell, *layout, compressors, fill_value, dimension_names, attributes
    )
    stored = StoredArray(store, metadata)
    stored.coder(writing=True)  # Unknown codecs fail here, before anything is stored.

    def create() -> Document | None:
        if data is None or (exist_ok and (overwrite or find_node(store))):
            return place_node(store, metadata.document, overwrite, exist_ok)
        with unfinished_node(store, metadata.document, overwrite):
            fill_arrays([(stored, data)])
        return None

    if (existing := create_in_turn(store, create) if exist_ok else create()) is not None:
        found = parse_array(existing, str(store))
        given = {"chunks": chunks, "shards": shards, "codecs": compressors}
        free = {name for name, value in given.items() if isinstance(value, str) and value == "auto"}
        _check_same(store, metadata, found, free)
        return Array(StoredArray(store, found))
    return Array(stored)


def place_node(
    store: Store, document: Document, overwrite: bool, exist_ok: bool
) -> Document | None:
    """Store a new node's document, or under `exist_ok` return the one that is there."""
    if overwrite and exist_ok:
        raise ArgumentError("overwrite and exist_ok contradict each other; pass only one.")
    if holds_node(store, for_group=not is_array(document) and not overwrite):
        if overwrite:
            clear_node(store)
        elif store.stat(JOURNAL_KEY) and not (exist_ok and find_node(store)):
            raise _taken(store, None)
    if (existing := create_node(store, document)) is None:
        return None
    if not exist_ok or is_array(existing) != is_array(document):
        raise _taken(store, existing)
    for name, value in document["attributes"].items():
        if (found := (existing.get("attributes") or {}).get(name)) != value:
            raise ExistsError(
                f"{store} holds {_kind(existing)} whose {name!r} is {found!r}, not {value!r}."
            )
    return existing


@contextmanager
def unfinished_node(store: Store, document: Document, overwrite: bool) -> Iterator[None]:
    """Claim a place, and store its document last, so that a write cut short never looks whole."""
    dump_document(document)  # One that is too large fails here, before anything is replaced.

    def claim(commit: Commit) -> None:
        if store.stat(JOURNAL_KEY):
            raise _taken(store, None)
        if existing := find_node(store):
            raise _taken(store, existing)
        commit([b"{}"], None)

    if holds_node(store) and overwrite:
        clear_node(store)
    store.update(JOURNAL_KEY, claim)
    yield
    publish_node(store, document)
    store.put(JOURNAL_KEY, None)


def _kind(document: Document) -> str:
    return "an array" if is_array(document) else "a group"


def _taken(store: Store, existing: Document | None) -> ExistsError:
    what = f"already holds {_kind(existing)}" if existing else "holds an unfinished job"
    return ExistsError(f"{store} {what}. To replace it, pass overwrite=True.")


def _check_same(store: Store, wanted: ArrayMetadata, found: ArrayMetadata, free: set[str]) -> None:
    def facts(metadata: ArrayMetadata) -> dict[str, Any]:
        return {
            "shape": metadata.geometry.shape,
            "dtype": metadata.dtype,
            "chunks": metadata.geometry.chunks,
            "shards": metadata.geometry.shards if metadata.index else None,
            "codecs": metadata.pipeline or metadata.codecs,
            "fill_value": str(metadata.fill),
            "dimension_names": metadata.dimension_names,
        }

    for (name, ours), theirs in zip(facts(wanted).items(), facts(found).values(), strict=True):
        if name not in free and ours != theirs:
            raise ExistsError(f"{store} holds an array with {name} {theirs}, not {ours}.")


def _opened(data: Any) -> Any:
    """NumPy would take a path for one cell of text, and a group for a list of its names."""
    if isinstance(data, str | os.PathLike) and not isinstance(data, np.generic):
        store = open_store(data, Access())
        if not is_array(document := read_node(store)):
            raise _not_one_array(f"the group {store}")
        return Array(StoredArray(store, parse_array(document, str(store))))
    if isinstance(data, Mapping) or type(data).__name__ == "Group":
        raise _not_one_array(f"a {type(data).__name__}")
    if library_of(data) == "h5py" and (data.dtype.metadata or {}).get("vlen") is str:
        return data.asstr()
    return data


def _not_one_array(what: str) -> ArgumentError:
    return ArgumentError(
        f"data must be one array, not {what}. Name an array in it, or copy all of it with "
        "sw.convert or sw.write_dataset."
    )


def _names_of(data: Any) -> Sequence[str | None] | None:
    if library_of(data) == "xarray":
        return list(map(str, data.dims))
    return getattr(getattr(data, "metadata", data), "dimension_names", None)


def _as_source(data: Any, dtype: DTypeLike | None) -> tuple[Any, DTypeLike]:
    """Something that can be read by box, and the type to store it as."""
    if library_of(data) == "xarray":
        # Without Dask, `data.data` would load all of a lazy variable.
        data = getattr(data, "variable", data) if data.chunks is None else data.data
    if library_of(data) == "dask":
        if any(map(math.isnan, data.shape)):
            raise ArgumentError("data has an unknown shape. Call its compute_chunk_sizes() first.")
        return data, data.dtype if dtype is None else dtype
    is_sliceable = all(hasattr(data, name) for name in ("shape", "dtype", "__getitem__"))
    if not is_sliceable or library_of(data) == "pandas":
        data = np.asarray(data) if dtype is None else cast(data, storable_dtype(dtype))
    # A first cell shows that the source can be read, before anything is replaced. It also has the
    # true type, which for a packed netCDF variable is not its `dtype`.
    first = np.asarray(data[(slice(1),) * len(data.shape)])
    if dtype is None:
        dtype = first.dtype if first.dtype.kind in "biufc" else data.dtype
        if dtype == np.dtype(object) and first.size and isinstance(first.flat[0], str):
            dtype = np.dtypes.StringDType()
    cast(first, storable_dtype(dtype))
    return data, dtype
