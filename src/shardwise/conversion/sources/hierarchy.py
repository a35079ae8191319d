"""Zarr v2 and v3 arrays and hierarchies."""

import re
import warnings
from dataclasses import replace
from posixpath import join

from shardwise.array import Array
from shardwise.conversion.dataset import ArrayNode, Dataset
from shardwise.conversion.sources.conventions import fill_value_attribute
from shardwise.conversion.sources.upgrade import upgraded
from shardwise.engine.nodes import JOURNAL_KEY, find_node, read_document, read_node
from shardwise.engine.stored import StoredArray
from shardwise.engine.targets import is_stray
from shardwise.engine.threads import run_all
from shardwise.errors import MetadataError
from shardwise.format.documents import METADATA_KEYS, V2_ATTRIBUTES_KEY, Document, is_array
from shardwise.format.metadata import parse_array
from shardwise.stores.base import Store

_CHUNK_NAME = re.compile(r"(c|\d+)(\.\d+)*")


def open_hierarchy(root: Store) -> Dataset:
    walk = _Walk(root)
    walk.visit("", root, ())
    if not walk.arrays and not walk.groups:
        read_node(root)
    arrays, groups = dict(sorted(walk.arrays.items())), dict(sorted(walk.groups.items()))
    return upgraded(Dataset(arrays, groups, files=walk.files, places=tuple(walk.places)))


class _Walk:
    def __init__(self, root: Store) -> None:
        self.arrays: dict[str, ArrayNode] = {}
        self.groups: dict[str, Document] = {}
        self.files: dict[str, tuple[Store, str]] = {}
        self.places = [root]

    def visit(self, path: str, store: Store, trail: tuple[str, ...]) -> bool:
        """Take in a node or a plain folder, and tell whether it holds any Zarr."""
        if str(store) in trail:
            raise MetadataError(f"{self.places[0]}/{path} is a link to a folder that holds it.")
        if not self.places[0].holds(store):
            self.places.append(store)
        document, names = find_node(store), store.names()
        if document is None and JOURNAL_KEY in names:
            read_node(store)
        names = [n for n in names if n not in (*METADATA_KEYS, JOURNAL_KEY) and not is_stray(n)]
        if document and is_array(document):
            self._add_array(path, store, document, names)
            return True
        found: list[bool] = []

        def visit_member(name: str) -> None:
            if store.stat(name):
                self.files[join(path, name)] = (store, name)
            else:
                found.append(self.visit(join(path, name), store.child(name), (*trail, str(store))))

        run_all(visit_member, names, store.concurrency)
        if document:
            self.groups[path] = document.get("attributes") or {}
        elif any(found):  # Some writers leave out the documents of groups, such as a plate's rows.
            attributes = read_document(store, V2_ATTRIBUTES_KEY)
            self.groups[path] = attributes[0] if attributes else {}
        return path in self.groups

    def _add_array(self, path: str, store: Store, document: Document, names: list[str]) -> None:
        chunk_names = [name for name in names if _CHUNK_NAME.fullmatch(name)]
        self.arrays[path] = _array_node(store, document, chunk_names)
        for name in set(names) - set(chunk_names):
            inner = [name] if store.stat(name) else _keys_below(store, name)
            self.files.update({join(path, key): (store, key) for key in inner})


def _keys_below(store: Store, name: str) -> list[str]:
    return [f"{name}/{e.key}" for e in store.child(name).entries() if not is_stray(e.key)]


def _array_node(store: Store, document: Document, chunk_names: list[str]) -> ArrayNode:
    metadata = parse_array(document, str(store))
    attributes = dict(document.get("attributes") or {})
    if metadata.zarr_format == 2:
        separator = _separator_in_use(chunk_names, len(metadata.geometry.shape))
        if separator and separator != metadata.key_separator:
            warnings.warn(
                f"{store}: its chunks' names use {separator!r}, though its metadata says "
                f"{metadata.key_separator!r}. They are read as they are named.",
                stacklevel=2,
            )
            document = document | {"dimension_separator": separator}
            metadata = replace(metadata, document=document, key_separator=separator)
        if metadata.dimension_names is not None:
            del attributes["_ARRAY_DIMENSIONS"]
            # xarray masks the fill value in v2, and in v3 only what this attribute names.
            if document.get("fill_value") is not None:
                attributes |= fill_value_attribute(metadata.fill)
    array = Array(StoredArray(store, metadata))
    return ArrayNode(array, array.fill_value, array.dimension_names, attributes)


def _separator_in_use(chunk_names: list[str], rank: int) -> str | None:
    """Old nested stores did not record their separator, and would read as all fill."""
    separators = {"." if "." in name else "/" for name in chunk_names}
    return separators.pop() if rank > 1 and len(separators) == 1 else None
