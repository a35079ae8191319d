"""Zarr groups as lazy xarray datasets.

xarray's own Zarr backend interprets a copy of the metadata in memory, so that the two cannot
disagree. Only the values come from us.
"""

import json
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from xarray.backends import (
    AbstractDataStore,
    BackendArray,
    StoreBackendEntrypoint,
    ZarrStore,
)
from xarray.core import indexing

from shardwise.array import Array, stored_of
from shardwise.format.documents import Document, node_files
from shardwise.format.respell import respelled_document
from shardwise.group import Group, as_node, document_of, store_of
from shardwise.jobs.source import check_still_there
from shardwise.nodes.walk import walk_members
from shardwise.opening import open_group
from shardwise.threads import map_all


def open_groups(
    source: Any,
    *,
    deep: bool,
    group: str | None = None,
    storage_options: Any = None,
    consolidated: bool | None = None,
    **decoders: Any,
) -> dict[str, xr.Dataset]:
    root = _open_root(source, group, storage_options, consolidated)
    # As in xarray's backends, paths are relative if a group was named.
    return {
        (path or ".") if group else f"/{path}": _dataset(node, arrays, **decoders)
        for path, (node, arrays) in _groups(root, consolidated, deep=deep).items()
    }


class StoredValues(BackendArray):
    """A stored array under xarray's lazy indexing."""

    def __init__(self, array: Array, dtype: np.dtype[Any]) -> None:
        self.array, self.shape, self.dtype = array, array.shape, dtype

    def __getitem__(self, key: indexing.ExplicitIndexer) -> NDArray[Any]:
        indexer = self.array.oindex
        if isinstance(key, indexing.VectorizedIndexer):
            indexer = self.array.vindex
        read = self.array if isinstance(key, indexing.BasicIndexer) else indexer
        check_still_there(stored_of(self.array), values := read[key.tuple])
        return np.asarray(values, self.dtype)


class _Variables(AbstractDataStore):
    def __init__(self, group: Group, arrays: dict[str, Array]) -> None:
        self._arrays, self._described = arrays, _described(group, arrays)

    def get_attrs(self) -> Any:
        return self._described.get_attrs()

    def get_variables(self) -> dict[str, Any]:
        variables = {}
        for name, array in self._arrays.items():
            try:
                theirs = self._described.open_store_variable(name)
            except KeyError as error:
                error.add_note(f"The array is {store_of(array)}.")
                raise
            values = indexing.LazilyIndexedArray(StoredValues(array, theirs.dtype))
            encoding = theirs.encoding | {"source": str(store_of(array))}
            variables[name] = xr.Variable(theirs.dims, values, theirs.attrs, encoding)
        return variables


def _open_root(
    source: Any, group: str | None, storage_options: Any, consolidated: bool | None
) -> Group:
    root = open_group(source, storage_options=storage_options)
    if not (group and group.strip("/")):
        return root
    member = store_of(root).child(group) if consolidated is False else root[group]
    return open_group(member)


def _groups(
    root: Group, consolidated: bool | None, *, deep: bool
) -> dict[str, tuple[Group, dict[str, Array]]]:
    """`root`, and if `deep` the groups below it, each with its arrays."""
    store = store_of(root)
    catalog = None if consolidated is False else root._catalog
    if catalog is None:
        nodes = {n.path: as_node(n.store, n.document) for n in walk_members(store, deep=deep)}
    else:
        paths = sorted(path for path in catalog if deep or "/" not in path)
        nodes = dict(zip(paths, map_all(root.__getitem__, paths, store.concurrency), strict=True))
    groups: dict[str, tuple[Group, dict[str, Array]]] = {"": (root, {})}
    for path, node in nodes.items():
        parent, _, name = path.rpartition("/")
        if parent in groups and isinstance(node, Array):
            groups[parent][1][name] = node
        elif parent in groups and isinstance(node, Group) and deep:
            groups[path] = (node, {})
    return groups


def _dataset(
    group: Group, arrays: dict[str, Array], drop_variables: Any = None, **decoders: Any
) -> xr.Dataset:
    dropped = {drop_variables} if isinstance(drop_variables, str) else set(drop_variables or ())
    kept = {name: array for name, array in arrays.items() if name not in dropped}
    return StoreBackendEntrypoint().open_dataset(_Variables(group, kept), **decoders)


def _described(group: Group, arrays: dict[str, Array]) -> Any:
    """xarray's Zarr store over the documents alone."""
    from zarr.buffer.cpu import Buffer
    from zarr.storage import MemoryStore

    files: dict[str, Document] = {}
    nodes: dict[str, Array | Group] = {f"{name}/": array for name, array in arrays.items()}
    for prefix, node in (nodes | {"": group}).items():
        document = document_of(node)
        if isinstance(node, Array):
            attributes = {"attributes": document["attributes"]}
            document = respelled_document(stored_of(node).metadata) | attributes
        document.pop("consolidated_metadata", None)
        files |= {prefix + key: file for key, file in node_files(document).items()}
    store = MemoryStore({k: Buffer.from_bytes(json.dumps(v).encode()) for k, v in files.items()})
    version = document_of(group)["zarr_format"]
    return ZarrStore.open_group(store, mode="r", consolidated=False, zarr_format=version)
