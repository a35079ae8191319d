"""New arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from shardwise.array import Array, stored_of
from shardwise.engine.copy import copy_block, copy_shard
from shardwise.engine.nodes import JOURNAL_KEY, create_node
from shardwise.engine.stored import StoredArray
from shardwise.engine.targets import check_apart, clear_node, holds_node
from shardwise.engine.threads import run_all
from shardwise.engine.write import cast, cover_of, shard_workers
from shardwise.errors import ArgumentError, ExistsError
from shardwise.format.axes import as_shape
from shardwise.format.compressors import Compressors
from shardwise.format.documents import Document, is_array
from shardwise.format.dtypes import storable_dtype
from shardwise.format.geometry import box_shape
from shardwise.format.layout import Chunks, Shards, choose_layout
from shardwise.format.metadata import ArrayMetadata, new_array, parse_array
from shardwise.stores import StorageOptions, open_store
from shardwise.stores.base import Access, Store

_COPY_BYTES = 256 << 20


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

    With `exist_ok`, many jobs may race to create the same array: one wins and writes any `data`,
    and the rest open it. `overwrite` replaces only a Zarr array or group.
    """
    store = open_store(target, Access(True, fsync, locking), storage_options)
    if data is not None:
        if not all(hasattr(data, name) for name in ("shape", "dtype", "__getitem__")):
            data = np.asarray(data) if dtype is None else cast(data, storable_dtype(dtype))
        if shape is not None and as_shape(shape) != tuple(data.shape):
            raise ArgumentError(f"shape is {shape}, but data has shape {tuple(data.shape)}.")
        shape, dtype = tuple(data.shape), data.dtype if dtype is None else dtype
        check_apart(store, _places_of(data))
    if shape is None or dtype is None:
        raise ArgumentError("create_array needs either data, or both shape and dtype.")

    extent, cell = as_shape(shape), storable_dtype(dtype)
    layout = choose_layout(extent, cell, chunks, shards, dimension_names)
    metadata = new_array(
        extent, cell, *layout, compressors, fill_value, dimension_names, attributes
    )
    stored = StoredArray(store, metadata)
    stored.coder(writing=True)  # Unknown codecs fail here, before anything is stored.
    if isinstance(data, np.ndarray):
        cast(data[(..., *[slice(1)] * data.ndim)], cell)

    if (existing := place_node(store, metadata.document, overwrite, exist_ok)) is not None:
        found = parse_array(existing, str(store))
        given = {"chunks": chunks, "shards": shards, "codecs": compressors}
        free = {name for name, value in given.items() if isinstance(value, str) and value == "auto"}
        _check_same(store, metadata, found, free)
        return Array(StoredArray(store, found))
    if data is not None:
        _fill(stored, data)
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
        elif not exist_ok and store.stat(JOURNAL_KEY):
            raise ExistsError(f"{store} holds an unfinished job. To replace it, use overwrite.")
    if (existing := create_node(store, document)) is None:
        return None
    kind = "an array" if is_array(existing) else "a group"
    if not exist_ok or is_array(existing) != is_array(document):
        raise ExistsError(f"{store} already holds {kind}. To replace it, pass overwrite=True.")
    for name, value in document["attributes"].items():
        if (found := (existing.get("attributes") or {}).get(name)) != value:
            raise ExistsError(f"{store} holds {kind} whose {name!r} is {found!r}, not {value!r}.")
    return existing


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


def _places_of(data: Any) -> list[Store]:
    """Where `data` is stored, as far as it tells."""
    if isinstance(data, Array):
        return [stored_of(data).store]
    if type(data).__module__.startswith("zarr."):
        root = getattr(data.store, "root", None)
        return [open_store(root / data.path, Access())] if root else []
    path = getattr(getattr(data, "file", data), "filename", None)  # h5py, or a memory map.
    return [open_store(path, Access())] if path else []


def _fill(stored: StoredArray, data: Any) -> None:
    workers = shard_workers(stored)
    block = copy_block(stored, _COPY_BYTES // workers)

    def copy(number: int) -> None:
        cells = int(np.prod(box_shape(stored.geometry.shard_box(number))))
        copy_shard(stored, number, data.__getitem__, block, cover_of(stored, number, cells))

    run_all(copy, range(stored.geometry.shard_count), workers)
