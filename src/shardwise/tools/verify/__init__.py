"""Check that stored data is whole, and that it equals its source."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from posixpath import dirname, join
from typing import Any

from shardwise.array import Array
from shardwise.copying.dataset import ArrayNode, Cells, Dataset
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import MetadataError
from shardwise.format.documents import Document, is_array, to_json
from shardwise.format.metadata import parse_array
from shardwise.format.ome import AXIS_ORDER, multiscales_of, read_image
from shardwise.group import Group, store_of
from shardwise.nodes.consolidated import below, steps_to
from shardwise.nodes.documents import check_not_a_file, find_node, read_catalog, read_node
from shardwise.nodes.walk import Fault, Flaw, LooseFile, Node, walk
from shardwise.sources import open_dataset
from shardwise.sources.joined import Arranged
from shardwise.sources.recalibrate import with_ome_axes
from shardwise.stores import StorageOptions, open_store
from shardwise.stores.base import Access, Store
from shardwise.stores.strays import is_temporary
from shardwise.stores.zip.store import ZipStore
from shardwise.threads import map_all
from shardwise.tools.verify.check_chunks import find_damage
from shardwise.tools.verify.compare import compare_arrays, same_bytes
from shardwise.tools.verify.report import Finding, Report, sort_findings


def verify(source: Any, *, against: Any = None, storage_options: StorageOptions = None) -> Report:
    """Decode every index and chunk of an array or a hierarchy. Damage is reported, not raised.

    Chunks are found as `convert` finds them. In an archive, names and CRC-32s are checked too.

    Args:
        source: A path, a URL, or an open array or group.
        against: Anything that `convert` takes. Each of its arrays must be here, with equal values.
        storage_options: Options for the URL of `source`.

    Returns:
        A report, which is true if everything was checked and nothing is damaged or different.

    Examples:
        >>> _ = sw.create_array("a.zarr", data=np.arange(1, 9), chunks=2, shards=4)
        >>> report = sw.verify("a.zarr")
        >>> report.ok, report.shards, report.chunks
        (True, 2, 4)
    """
    is_open = isinstance(source, Array | Group)
    store = store_of(source) if is_open else open_store(source, Access(), storage_options)
    report = Report()
    if isinstance(store, ZipStore):
        report.damaged += (Finding(key, reason) for key, reason in store.find_damage())
    tree = _Tree(store, report)
    original = None if against is None else _as_converted(open_dataset(against), tree)
    damaged = find_damage(tree.arrays, report)
    if original:
        _compare(tree, original, damaged, report)
    sort_findings(report)
    return report


class _Tree:
    """What a walk found below a store. What is wrong on the way goes into the report."""

    def __init__(self, root: Store, report: Report) -> None:
        self.root, self._report = root, report
        self.documents: dict[str, Document] = {}
        self.arrays: dict[str, StoredArray] = {}
        self.unusable: set[str] = set()
        check_not_a_file(root)
        groups = []
        for found in walk(root):
            if isinstance(found, Fault):
                self._add_fault(found)
            elif isinstance(found, LooseFile):
                report.leftovers += [found.path] if is_temporary(found.key) else []
            elif found.is_implied:
                continue
            elif is_array(found.document):
                self._add_array(found)
            else:
                self.documents[found.path] = found.document
                groups.append(found)
        if "" not in self.documents.keys() | self.unusable:
            read_node(root)
        if groups and not root.can_list:
            report._notes.append(
                Finding("", "only the members that metadata names were looked for")
            )
        self._paths = sorted(self.documents)
        for stale in map_all(lambda g: list(self._stale_entries(g)), groups, root.concurrency):
            report.damaged += stale

    def _add_fault(self, fault: Fault) -> None:
        finding, report = Finding(fault.path, fault.flaw.value), self._report
        if fault.error and fault.flaw is not Flaw.UNFINISHED:
            self.unusable.add(fault.path)
            report.damaged.append(Finding.of(fault.path, fault.error))
        elif fault.flaw in (Flaw.UNFINISHED, Flaw.REPLACEMENT, Flaw.NO_METADATA):
            report.damaged.append(finding)
        elif fault.flaw is not Flaw.STRAY_NAME:
            report._notes.append(finding)
        elif temporary := next(filter(is_temporary, steps_to(fault.path)), None):
            report.leftovers.append(temporary)
        else:
            report.unchecked.append(finding)

    def _add_array(self, node: Node) -> None:
        self.documents[node.path] = node.document
        try:
            stored = StoredArray.of(node.store, node.document)
            stored.coder()
            self.arrays[node.path] = stored
        except MetadataError as error:  # It may be ours: a codec or a type that other tools know.
            self.unusable.add(node.path)
            self._report.unchecked.append(Finding.of(node.path, error))

    def _stale_entries(self, group: Node) -> Iterator[Finding]:
        """Readers trust consolidated metadata, so where it is wrong they misread whole data."""
        try:
            catalog = read_catalog(group.store, group.document)
        except MetadataError as error:
            yield Finding.of(group.path, error)
            return
        if catalog is None:
            return
        inner = below(self.documents, self._paths, group.path) if group.path else self.documents
        actual: dict[str, Document] = {}
        for name, document in inner.items():  # Parents come first.
            is_member = name and (not (parent := dirname(name)) or parent in actual)
            if is_member and document["zarr_format"] == group.document["zarr_format"]:
                actual[name] = document
        for name in actual.keys() | catalog.keys():
            ours, theirs = actual.get(name), catalog.get(name)
            is_known = self.unusable.isdisjoint(steps_to(join(group.path, name)))
            if is_known and ours != theirs and _gist(ours) != _gist(theirs):
                yield Finding(group.path, f"its consolidated metadata is out of date for {name!r}")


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


def _as_converted(original: Dataset, tree: _Tree) -> Dataset:
    """A bare array that became an image may have had its axes put in OME's order."""
    reordered = with_ome_axes(original)
    names = {array.metadata.dimension_names for array in tree.arrays.values()}
    is_used = reordered is not original and reordered.arrays[""].dimension_names in names
    return reordered if is_used else original


def _compare(tree: _Tree, original: Dataset, damaged: set[str], report: Report) -> None:
    pairs: dict[str, tuple[Array, Cells]] = {}
    report.skipped = sorted(_replaced_levels(tree, original))
    written = original.groups.get("", {}).get("tiff")
    is_export = isinstance(written, dict) and written.get("software") == "shardwise"
    if is_export and "" in tree.arrays and "0" in original.arrays:  # It has gained levels.
        report.skipped = sorted(original.arrays.keys() - {"0"})
        original = replace(original, arrays={"0": original.arrays["0"]})
    for name in sorted(original.arrays.keys() - report.skipped):
        path = _counterpart(tree, original, name)
        if path in tree.unusable:  # It is listed already, and is not missing.
            continue
        if path not in tree.arrays:
            report.different.append(Finding(path, "the source has this array, but it is missing"))
        elif path in damaged:
            report.different.append(Finding(path, "it is damaged, so it was not compared"))
        else:
            ours = Array(tree.arrays[path])
            pairs[path] = (ours, _fitted(original.arrays[name], ours))
    report.different += compare_arrays(pairs, may_widen=is_export)
    report.compared = len(pairs)
    files, workers = sorted(original.files), tree.root.concurrency
    verdicts = map_all(lambda p: same_bytes(tree.root, p, *original.files[p]), files, workers)
    for path, is_same in zip(files, verdicts, strict=True):
        if not is_same:
            report.different.append(Finding(path, "this file is missing or not the source's"))


def _fitted(source: ArrayNode, ours: Array) -> Cells:
    """Image files are read in OME's order, and without their t, c and z of length 1."""
    cells, names = source.cells, tuple(source.dimension_names or ())
    is_image = names[-2:] == ("y", "x") and set(names) <= set(AXIS_ORDER)
    own = [str(name).lower() for name in ours.dimension_names or ()]
    in_order = [axis for axis in AXIS_ORDER if axis in own]
    is_permuted = own != in_order and len(own) == len(in_order)
    if is_image and is_permuted and list(names) == [axis for axis in in_order if axis in names]:
        return Arranged(cells, tuple(names.index(a) if a in names else None for a in own))
    if not is_image or ours.ndim == len(names):
        return cells
    kept, places = (
        [axis for axis, length in enumerate(shape) if length != 1 or axis >= len(shape) - 2]
        for shape in (cells.shape, ours.shape)
    )
    if [cells.shape[axis] for axis in kept] != [ours.shape[axis] for axis in places]:
        return cells
    by_place = dict(zip(places, kept, strict=True))
    return Arranged(cells, tuple(map(by_place.get, range(ours.ndim))))


def _replaced_levels(tree: _Tree, original: Dataset) -> Iterator[str]:
    """The source's coarser levels, in images whose metadata says that they have others now."""
    for path, attributes in original.groups.items():
        ours = _multiscales(tree.documents.get(path))
        if not ours or ours == to_json(multiscales_of(attributes)):
            continue
        # `attributes` are upgraded and repaired, and a copy file by file has them as they were.
        if all(ours != _multiscales(find_node(root.child(path))) for root in original.places[:1]):
            image = read_image(attributes, path)
            yield from (join(path, level.path) for level in (image.levels[1:] if image else ()))


def _multiscales(group: Document | None) -> list[Document]:
    return multiscales_of((group or {}).get("attributes") or {})


def _counterpart(tree: _Tree, original: Dataset, name: str) -> str:
    """A lone array may have become an image's first level, or that level may stand alone."""
    if len(original.arrays) == 1 and "" in tree.arrays.keys() | tree.unusable:
        return ""
    attributes = tree.documents.get(name, {}).get("attributes") or {}
    image = None if name in tree.arrays else read_image(attributes, str(tree.root))
    return join(name, image.levels[0].path) if image else name
