"""`xr.open_dataset(path, engine="shardwise")`.

xarray's own Zarr backend interprets a copy of the metadata in memory, so that the two cannot
disagree. Only the values come from us.
"""

import json
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from xarray.backends import (
    AbstractDataStore,
    BackendArray,
    BackendEntrypoint,
    StoreBackendEntrypoint,
    ZarrStore,
)
from xarray.core import indexing

# xarray imports every backend when it opens any file, so the engine is imported only when used.
import shardwise

if TYPE_CHECKING:
    from shardwise import Array, Group


class Backend(BackendEntrypoint):
    description = "Open Zarr v2 and v3 groups with shardwise"
    supports_groups = True
    open_dataset_parameters = (
        *("filename_or_obj", "mask_and_scale", "decode_times", "concat_characters"),
        *("decode_coords", "drop_variables", "use_cftime", "decode_timedelta"),
    )

    def open_dataset(
        self,
        filename_or_obj: Any,
        *,
        drop_variables: str | Iterable[str] | None = None,
        group: str | None = None,
        storage_options: Any = None,
        consolidated: bool | None = None,
        **decoders: Any,
    ) -> xr.Dataset:
        root = _open_root(filename_or_obj, group, storage_options, consolidated)
        members = _members(root, consolidated)
        return _dataset(root, members, drop_variables=drop_variables, **decoders)

    def open_groups_as_dict(
        self,
        filename_or_obj: Any,
        *,
        group: str | None = None,
        storage_options: Any = None,
        consolidated: bool | None = None,
        **decoders: Any,
    ) -> dict[str, xr.Dataset]:
        def walk(node: "Group", path: str) -> Iterator[tuple[str, xr.Dataset]]:
            members = _members(node, consolidated)
            # As in xarray's backends, paths are relative if a group was named.
            name = (path[1:] or ".") if group else (path or "/")
            yield name, _dataset(node, members, **decoders)
            for name, member in members.items():
                if isinstance(member, shardwise.Group):
                    yield from walk(member, f"{path}/{name}")

        return dict(walk(_open_root(filename_or_obj, group, storage_options, consolidated), ""))

    def open_datatree(self, filename_or_obj: Any, **arguments: Any) -> xr.DataTree:
        return xr.DataTree.from_dict(self.open_groups_as_dict(filename_or_obj, **arguments))


class StoredValues(BackendArray):
    """A stored array under xarray's lazy indexing."""

    def __init__(self, array: "Array", dtype: np.dtype[Any]) -> None:
        self.array, self.shape, self.dtype = array, array.shape, dtype

    def __getitem__(self, key: indexing.ExplicitIndexer) -> NDArray[Any]:
        indexer = self.array.oindex
        if isinstance(key, indexing.VectorizedIndexer):
            indexer = self.array.vindex
        read = self.array if isinstance(key, indexing.BasicIndexer) else indexer
        return np.asarray(read[key.tuple], self.dtype)


class _Variables(AbstractDataStore):
    def __init__(self, group: "Group", arrays: dict[str, "Array"]) -> None:
        self._arrays, self._described = arrays, _described(group, arrays)

    def get_attrs(self) -> Any:
        return self._described.get_attrs()

    def get_variables(self) -> dict[str, Any]:
        from shardwise.group import store_of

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
) -> "Group":
    from shardwise.group import store_of

    root = shardwise.open_group(source, storage_options=storage_options)
    if not (group and group.strip("/")):
        return root
    member = store_of(root).child(group) if consolidated is False else root[group]
    return shardwise.open_group(member)


def _members(group: "Group", consolidated: bool | None) -> dict[str, "Array | Group"]:
    from shardwise.group import as_node, store_of
    from shardwise.nodes.documents import find_members

    if consolidated is not False:
        return dict(group)
    store = store_of(group)
    return {name: as_node(store.child(name), own) for name, own in find_members(store).items()}


def _dataset(
    group: "Group", members: dict[str, Any], drop_variables: Any = None, **decoders: Any
) -> xr.Dataset:
    dropped = {drop_variables} if isinstance(drop_variables, str) else set(drop_variables or ())
    arrays = {
        name: member
        for name, member in members.items()
        if isinstance(member, shardwise.Array) and name not in dropped
    }
    return StoreBackendEntrypoint().open_dataset(_Variables(group, arrays), **decoders)


def _described(group: "Group", arrays: dict[str, "Array"]) -> Any:
    """xarray's Zarr store over the documents alone."""
    from zarr.buffer.cpu import Buffer
    from zarr.storage import MemoryStore

    from shardwise.format import documents
    from shardwise.group import document_of

    files = {}
    nodes: dict[str, Array | Group] = {f"{name}/": array for name, array in arrays.items()}
    for prefix, node in (nodes | {"": group}).items():
        document = document_of(node)
        document.pop("consolidated_metadata", None)
        key = documents.V3_KEY
        if document["zarr_format"] == 2:
            files[prefix + documents.V2_ATTRIBUTES_KEY] = document.pop("attributes")
            key = documents.V2_ARRAY_KEY if prefix else documents.V2_GROUP_KEY
        files[prefix + key] = document
    store = MemoryStore({k: Buffer.from_bytes(json.dumps(v).encode()) for k, v in files.items()})
    version = document_of(group)["zarr_format"]
    return ZarrStore.open_group(store, mode="r", consolidated=False, zarr_format=version)
