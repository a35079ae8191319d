"""Zarr v2 and v3 arrays and hierarchies."""

import itertools
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from posixpath import join

from shardwise.array import Array
from shardwise.copying.dataset import ArrayNode, Dataset
from shardwise.engine.stored_array import StoredArray
from shardwise.format.cf import fill_value_attribute
from shardwise.format.documents import METADATA_KEYS, V2_ATTRIBUTES_KEY, Document, is_array
from shardwise.format.metadata import parse_array
from shardwise.nodes.documents import JOURNAL_KEY, find_node, read_catalog, read_document, read_node
from shardwise.ome import metadata as ome
from shardwise.ome.upgrade import upgraded
from shardwise.stores.base import Store, clean_path
from shardwise.stores.strays import is_stray
from shardwise.threads import run_all

_OME_XML = "METADATA.ome.xml"
_CHUNK_NAME = re.compile(r"(c|\d+)(\.\d+)*")


def open_hierarchy(root: Store, skips: Callable[[Store], bool] = lambda _: False) -> Dataset:
    """`skips` is asked of each folder in which a job has not finished."""
    walk = _Walk(root, skips) if root.can_list else _BlindWalk(root, skips)
    walk.visit("", root, ())
    if not walk.arrays and not walk.groups:
        read_node(root)
    if walk.groups and not root.can_list:
        if not walk.arrays:
            root.names()  # This raises, and says what can be done.
        warnings.warn(
            f"{root} cannot be listed, so only what its OME or consolidated metadata names is "
            "found.",
            stacklevel=2,
        )
    arrays, groups = dict(sorted(walk.arrays.items())), dict(sorted(walk.groups.items()))
    places = (root, *sorted(walk.links, key=str))
    return upgraded(Dataset(arrays, groups, files=dict(sorted(walk.files.items())), places=places))


class _Walk:
    def __init__(self, root: Store, skips: Callable[[Store], bool]) -> None:
        self.arrays: dict[str, ArrayNode] = {}
        self.groups: dict[str, Document] = {}
        self.files: dict[str, tuple[Store, str]] = {}
        self.links: list[Store] = []  # Places outside the root.
        self._root, self._skips = root, skips

    def visit(self, path: str, store: Store, trail: tuple[str, ...]) -> bool:
        """Take in a node or a plain folder, and tell whether it holds any Zarr."""
        if str(store) in trail:
            warnings.warn(f"{self._root}/{path} links to its own folder; left out.", stacklevel=2)
            return False
        if not self._root.holds(store):
            self.links.append(store)
        document = find_node(store)
        names = self._names(path, store, document)
        if JOURNAL_KEY in names:
            if self._skips(store):
                return False
            read_node(store)
        if document and is_array(document):
            self._add_array(path, store, document, names)
            return True
        names = _members(names)
        found: list[bool] = []

        def visit_member(name: str) -> None:
            if self._is_file(store, name):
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

    def _names(self, path: str, store: Store, document: Document | None) -> list[str]:
        return store.names()

    def _is_file(self, store: Store, name: str) -> bool:
        return store.stat(name) is not None

    def _add_array(self, path: str, store: Store, document: Document, names: list[str]) -> None:
        chunk_names = list(filter(_CHUNK_NAME.fullmatch, names))
        self.arrays[path] = _array_node(store, document, chunk_names)
        for name in _members(set(names).difference(chunk_names)):
            inner = [name] if store.stat(name) else _keys_below(store, name)
            self.files.update({join(path, key): (store, key) for key in inner})


class _BlindWalk(_Walk):
    """A web server offers no listing, so this visits what metadata names."""

    def __init__(self, root: Store, skips: Callable[[Store], bool]) -> None:
        super().__init__(root, skips)
        self._named: dict[str, set[str]] = defaultdict(set)  # Members, by their group.

    def _names(self, path: str, store: Store, document: Document | None) -> list[str]:
        if document and is_array(document):
            nested = "/".join("0" * len(parse_array(document, str(store)).geometry.shape))
            is_unsaid = document["zarr_format"] == 2 and "dimension_separator" not in document
            return ["0"] if is_unsaid and store.stat(nested) else []
        if document:
            members = [*(read_catalog(store, document) or ()), *_ome_members(store, document)]
            for member in members:
                parent = path
                for name in filter(None, clean_path(member).split("/")):
                    self._named[parent].add(name)
                    parent = join(parent, name)
        return sorted(self._named[path])

    def _is_file(self, store: Store, name: str) -> bool:
        # A server may answer for a folder too, with a page.
        return name == _OME_XML and store.stat(name) is not None


def _members(names: Iterable[str]) -> list[str]:
    return [n for n in names if n not in (*METADATA_KEYS, JOURNAL_KEY) and not is_stray(n)]


def _ome_members(store: Store, group: Document) -> Iterator[str]:
    attributes = group.get("attributes") or {}
    for multiscale in ome.multiscales_of(attributes):
        yield from ("labels", *ome.level_paths(multiscale))
    yield from (*ome.label_paths(attributes), *ome.well_paths(attributes))
    yield from ome.field_paths(attributes)
    if "bioformats2raw.layout" in ome.ome_of(attributes):
        yield f"OME/{_OME_XML}"
        numbers = map(str, itertools.count())
        yield from itertools.takewhile(lambda name: find_node(store.child(name)), numbers)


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
