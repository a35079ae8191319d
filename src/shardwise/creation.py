"""New arrays."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from shardwise.array import Array
from shardwise.copying.any_array import (
    SlicedCells,
    as_cells,
    dask_behind,
    is_sliceable,
    names_of,
    stored_behind,
)
from shardwise.copying.dataset import Cells
from shardwise.copying.lazy_reads import check_unread
from shardwise.copying.plan import plan_fill
from shardwise.copying.run import run_fills
from shardwise.copying.text_size import layout_dtype, text_nbytes
from shardwise.engine.requests import box_request
from shardwise.engine.stored_array import StoredArray
from shardwise.engine.write import cast, write
from shardwise.errors import ArgumentError, ExistsError
from shardwise.format.axes import as_shape
from shardwise.format.compressors import Compressors
from shardwise.format.documents import Document, dump_document, is_array
from shardwise.format.dtypes import has_fixed_size, storable_dtype
from shardwise.format.geometry import whole_box
from shardwise.format.metadata import ArrayMetadata, new_array, parse_array
from shardwise.jobs.journal import check_idle
from shardwise.jobs.runner import Job
from shardwise.jobs.session_target import copy_target
from shardwise.jobs.target import clear_node, create_in_turn, holds_node, unfinished_job
from shardwise.layout.choose import Chunks, Shards, choose_layout
from shardwise.nodes.changes import create_node
from shardwise.nodes.documents import find_node, is_unfinished, read_node
from shardwise.stores import StorageOptions, is_zarr_store, open_store
from shardwise.stores.base import Access, Store

_CAST_BYTES = 16 << 20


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

    An array from `data` cannot be opened until it is complete. It is copied as by `convert`,
    within about 1 GB of memory.

    Args:
        target: A path, a URL or a zarr-python store.
        shape: The length of each axis. `data` has its own.
        dtype: The type of the values, by default that of `data`.
        data: An array of any library, or the path of a Zarr array.
        chunks: The unit of compression and of reading.
        shards: The shape of one file, or None for a file for each chunk.
        compressors: The codecs, such as "zstd:3".
        fill_value: The value of elements that were never written; zero by default.
        dimension_names: A name for each axis, by default those of `data`.
        attributes: JSON values to store with the array.
        overwrite: Replace a Zarr array or group, but never one that `data` reads. Where a folder
            can be renamed, the old one stays until all of `data` is written.
        exist_ok: Open an equal array that is there. Many jobs may race to create it: one wins and
            writes any `data`, and the rest wait.
        storage_options: Options for a URL.
        fsync: Whether writes wait for the disk.
        locking: Whether writers take locks.

    Examples:
        >>> sw.create_array("ramp.zarr", data=np.arange(6), chunks=2)[2:5]
        array([2, 3, 4])
    """
    store = open_store(target, Access(True, fsync, locking), storage_options)
    cells, text = None, 0
    if data is not None:
        data = _opened(data, dtype)
        dimension_names = names_of(data) if dimension_names is None else dimension_names
        cells = as_cells(data)
        if shape is not None and as_shape(shape) != cells.shape:
            raise ArgumentError(f"shape is {shape}, but data has shape {cells.shape}.")
        if dtype is not None and dask_behind(cells) is None:  # Before anything is replaced.
            cast(cells[whole_box([min(1, n) for n in cells.shape])], storable_dtype(dtype))
        shape, dtype = cells.shape, cells.dtype if dtype is None else dtype
        text = text_nbytes(cells)
    if shape is None or dtype is None:
        raise ArgumentError("create_array needs either data, or both shape and dtype.")

    extent, cell = as_shape(shape), storable_dtype(dtype)
    sized = layout_dtype(cell, text)
    layout = choose_layout(extent, sized, chunks, shards, dimension_names, store.storage)
    metadata = new_array(
        extent, cell, *layout, compressors, fill_value, dimension_names, attributes
    )
    stored = StoredArray(store, metadata)
    stored.coder(writing=True)  # Unknown codecs fail here, before anything is stored.

    def create() -> Document | None:
        if cells is None or (exist_ok and (overwrite or find_node(store))):
            return place_node(store, metadata.document, overwrite, exist_ok)
        _copy(data, cells, stored, Job(overwrite=overwrite), text)
        return None

    if (existing := create_in_turn(store, create) if exist_ok else create()) is not None:
        found = parse_array(existing, str(store))
        given = {"chunks": chunks, "shards": shards, "codecs": compressors}
        free = {name for name, value in given.items() if isinstance(value, str) and value == "auto"}
        _check_same(store, metadata, found, free)
        return Array(StoredArray(store, found))
    return Array(stored)


def _copy(data: Any, cells: Cells, stored: StoredArray, job: Job, text: int) -> None:
    dump_document(stored.metadata.document)  # One that is too large must fail before the work.
    source = stored_behind(cells)
    target = copy_target(stored.store, job, [source.store] if source else [])
    if job.overwrite and data is not cells:
        check_unread(stored.store, data, deleted_first=target.deletes_first)
    new = stored if target.work is stored.store else StoredArray(target.work, stored.metadata)
    is_ready = _needs_no_plan(cells, new)
    fill = None if is_ready else plan_fill(new, cells, job, text_nbytes=text, elastic=True)
    with target.claim() as journal:
        if new.store.is_session:
            target.publish({"": new.metadata.document})
        if fill:
            run_fills({"": fill}, job, journal)
        else:
            write(new, box_request(whole := whole_box(cells.shape)), cells[whole])
        target.publish({"": new.metadata.document})


def _needs_no_plan(cells: Cells, new: StoredArray) -> bool:
    """Values in memory are encoded where they lie, unless they must be cast and are many."""
    dtype = new.metadata.dtype
    if not (isinstance(cells, SlicedCells) and type(cells.data) is np.ndarray):
        return False
    is_small = cells.data.size * dtype.itemsize <= _CAST_BYTES
    return has_fixed_size(dtype) and (is_small or cells.dtype == dtype)


def place_node(
    store: Store, document: Document, overwrite: bool, exist_ok: bool
) -> Document | None:
    """Store a new node's document, or under `exist_ok` return the one that is there."""
    if overwrite and exist_ok:
        raise ArgumentError("overwrite and exist_ok contradict each other; pass only one.")
    if holds_node(store, for_group=not is_array(document) and not overwrite):
        if overwrite:
            clear_node(store)
        elif is_unfinished(store) and not (exist_ok and find_node(store)):
            check_idle(store)
            raise unfinished_job(store, Job())
    if (existing := create_node(store, document)) is None:
        return None
    if not exist_ok or is_array(existing) != is_array(document):
        check_idle(store)
        raise ExistsError(
            f"{store} already holds {_kind(existing)}. To replace it, pass overwrite=True."
        )
    for name, value in document["attributes"].items():
        if (found := (existing.get("attributes") or {}).get(name)) != value:
            raise ExistsError(
                f"{store} holds {_kind(existing)} whose {name!r} is {found!r}, not {value!r}."
            )
    return existing


def _kind(document: Document) -> str:
    return "an array" if is_array(document) else "a group"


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


def _opened(data: Any, dtype: DTypeLike | None) -> Any:
    """NumPy would take a path or a store for one cell, and a group for a list of its names."""
    is_path = isinstance(data, str | os.PathLike) and not isinstance(data, np.generic)
    if is_path or is_zarr_store(data):
        store = open_store(data, Access())
        if not is_array(document := read_node(store)):
            raise _not_one_array(f"the group {store}")
        return Array(StoredArray.of(store, document))
    if isinstance(data, Mapping) or type(data).__name__ == "Group":
        raise _not_one_array(f"a {type(data).__name__}")
    if is_sliceable(data):
        return data
    return np.asarray(data) if dtype is None else cast(data, storable_dtype(dtype))


def _not_one_array(what: str) -> ArgumentError:
    return ArgumentError(
        f"data must be one array, not {what}. Name an array in it, or copy all of it with "
        "sw.convert or sw.write_dataset."
    )
