"""Check that stored data is whole, and that it equals its source."""

import re
from collections.abc import Iterator
from typing import Any

from shardwise.array import Array
from shardwise.copying.dataset import Cells, Dataset
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import MetadataError
from shardwise.format.documents import NODE_KEYS, Document, is_array, to_json
from shardwise.format.limits import MAX_RANK
from shardwise.format.metadata import parse_array
from shardwise.group import Group, store_of
from shardwise.hierarchy.as_dataset import open_hierarchy
from shardwise.nodes.documents import JOURNAL_KEY, find_node, member_names, read_catalog, read_node
from shardwise.ome.metadata import multiscales_of, read_image
from shardwise.sources import open_dataset
from shardwise.stores import StorageOptions, open_store
from shardwise.stores.base import Access, Store
from shardwise.stores.strays import is_temporary
from shardwise.tools.verify.check_chunks import find_damage
from shardwise.tools.verify.compare import compare_arrays, same_bytes
from shardwise.tools.verify.report import Finding, Report, sort_findings

_CHUNK_NAME = re.compile(r"(c|\d+)(\.\d+)*")


def verify(source: Any, *, against: Any = None, storage_options: StorageOptions = None) -> Report:
    """Decode every index and chunk of an array or a hierarchy. Damage is reported, not raised.

    `against` is anything that `convert` takes: each of its arrays must be here, with equal values.
    """
    is_open = isinstance(source, Array | Group)
    store = store_of(source) if is_open else open_store(source, Access(), storage_options)
    report = Report()
    tree = _Tree(store, report)
    original = None if against is None else open_dataset(against)
    damaged = find_damage(tree.arrays, report)
    if original:
        _compare(tree, original, damaged, report)
    sort_findings(report)
    return report


class _Tree:
    """The nodes below a store, as their own documents describe them."""

    def __init__(self, root: Store, report: Report) -> None:
        self.root, self._report = root, report
        self.documents: dict[str, Document] = {}
        self.arrays: dict[str, StoredArray] = {}
        self.unusable: set[str] = set()
        if root.can_list:
            self._walk("", root, frozenset())
        else:
            known = open_hierarchy(root)
            for path in sorted({*known.groups, *known.arrays}):
                self._add(path, root.child(path))
        if "" not in self.documents.keys() | self.unusable:
            read_node(root)
        for path in self.documents.keys() - self.arrays.keys() - self.unusable:
            report.damaged += self._stale_entries(path)

    def _walk(self, path: str, store: Store, above: frozenset[str]) -> None:
        """Folders without metadata are entered too, since arrays in them can be opened."""
        if str(store) in above:  # A link leads back up.
            return
        is_node = self._add(path, store)
        if not (is_node or path):
            return
        if is_unfinished := store.stat(JOURNAL_KEY):
            self._report.damaged.append(Finding(path, "a job here has not finished"))
        if is_node:
            if path not in self.documents or is_array(self.documents[path]):
                return
        elif is_unfinished:
            return
        elif _has_chunks(store):
            self._report.damaged.append(Finding(path, "it holds chunks but no metadata"))
            return
        leftovers = filter(is_temporary, store.names())
        self._report.leftovers += (_joined(path, name) for name in leftovers)
        for name in member_names(store):
            if not store.stat(name):
                self._walk(_joined(path, name), store.child(name), above | {str(store)})

    def _add(self, path: str, store: Store) -> bool:
        findings = self._report.damaged
        try:
            if (document := find_node(store)) is None:
                return False
            # From here on the fault may be ours: a codec or a type that other tools know.
            self.documents[path], findings = document, self._report.unchecked
            if is_array(document):
                stored = StoredArray(store, parse_array(document, str(store)))
                stored.coder()
                self.arrays[path] = stored
        except MetadataError as error:
            self.unusable.add(path)
            findings.append(Finding(path, str(error).rstrip(".")))
        return True

    def _stale_entries(self, group: str) -> Iterator[Finding]:
        """Readers trust consolidated metadata, so where it is wrong they misread whole data."""
        try:
            catalog = read_catalog(self.root.child(group), self.documents[group])
        except MetadataError as error:
            yield Finding(group, str(error).rstrip("."))
            return
        if catalog is None:
            return
        prefix, zarr_format = _joined(group, ""), self.documents[group]["zarr_format"]
        actual: dict[str, Document] = {}
        for path, document in self.documents.items():  # Parents come first.
            parent = (name := path.removeprefix(prefix)).rpartition("/")[0]
            is_member = path.startswith(prefix) and name and (not parent or parent in actual)
            if is_member and document["zarr_format"] == zarr_format:
                actual[name] = document
        for name in actual.keys() | catalog.keys():
            is_unknown = any(f"{prefix}{name}/".startswith(f"{path}/") for path in self.unusable)
            if not is_unknown and _gist(actual.get(name)) != _gist(catalog.get(name)):
                yield Finding(group, f"its consolidated metadata is out of date for {name!r}")


def _gist(document: Document | None) -> object:
    """What a document says, however it is spelled: zarr-python fills in defaults as it copies."""
    if document is None:
        return None
    attributes = to_json(document.get("attributes") or {})
    try:
        array = parse_array(document, "")
    except MetadataError:
        return attributes
    return attributes, array.geometry, array.dtype, str(array.fill), array.pipeline, array.index


def _has_chunks(folder: Store) -> bool:
    """Whether names as in `c/0/1`, `0/1` or `0.1` lead to a file, and through no node."""
    for _ in range(MAX_RANK + 1):
        names = folder.names()
        name = min(filter(_CHUNK_NAME.fullmatch, names), default=None)
        if name is None or any(key in names for key in NODE_KEYS):
            break
        if folder.stat(name):
            return True
        folder = folder.child(name)
    return False


def _compare(tree: _Tree, original: Dataset, damaged: set[str], report: Report) -> None:
    pairs: dict[str, tuple[Array, Cells]] = {}
    report.skipped = sorted(_replaced_levels(tree, original))
    for name in sorted(original.arrays.keys() - report.skipped):
        path = _counterpart(tree, original, name)
        if path in tree.unusable:  # It is listed already, and is not missing.
            continue
        if path not in tree.arrays:
            report.different.append(Finding(path, "the source has this array, but it is missing"))
        elif path in damaged:
            report.different.append(Finding(path, "it is damaged, so it was not compared"))
        else:
            pairs[path] = (Array(tree.arrays[path]), original.arrays[name].cells)
    report.different += compare_arrays(pairs)
    report.compared = len(pairs)
    for path, (store, key) in sorted(original.files.items()):
        if not same_bytes(tree.root, path, store, key):
            report.different.append(Finding(path, "this file is missing or not the source's"))


def _replaced_levels(tree: _Tree, original: Dataset) -> Iterator[str]:
    """The source's coarser levels, in images whose metadata says that they have others now."""
    for path, attributes in original.groups.items():
        ours = _multiscales(tree.documents.get(path))
        if not ours or ours == to_json(multiscales_of(attributes)):
            continue
        # `attributes` are upgraded and repaired, and a copy file by file has them as they were.
        if all(ours != _multiscales(find_node(root.child(path))) for root in original.places[:1]):
            image = read_image(attributes, path)
            yield from (_joined(path, level.path) for level in (image.levels[1:] if image else ()))


def _multiscales(group: Document | None) -> list[Document]:
    return multiscales_of((group or {}).get("attributes") or {})


def _counterpart(tree: _Tree, original: Dataset, name: str) -> str:
    """A lone array may have become an image's first level, or that level may stand alone."""
    if len(original.arrays) == 1 and "" in tree.arrays.keys() | tree.unusable:
        return ""
    attributes = tree.documents.get(name, {}).get("attributes") or {}
    image = None if name in tree.arrays else read_image(attributes, str(tree.root))
    return _joined(name, image.levels[0].path) if image else name


def _joined(path: str, name: str) -> str:
    return f"{path}/{name}" if path else name
