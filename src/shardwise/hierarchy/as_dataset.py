"""Zarr v2 and v3 arrays and hierarchies, as the nodes that a copy of them has."""

import warnings
from collections.abc import Callable
from posixpath import dirname, join

from shardwise.array import Array
from shardwise.copying.dataset import ArrayNode, Dataset
from shardwise.engine.stored_array import StoredArray
from shardwise.format.cf import fill_value_attribute
from shardwise.format.documents import is_array
from shardwise.hierarchy.upgrade_ome import upgraded
from shardwise.nodes.documents import read_node
from shardwise.nodes.walk import Fault, Flaw, LooseFile, Node, walk
from shardwise.stores.base import Store
from shardwise.stores.strays import is_stray

_WARNINGS = {
    Flaw.LOOP: "{} links to its own folder; left out.",
    Flaw.STRAY_NAME: "{} is left out, since its path looks like a stray file's. Rename it.",
    Flaw.REPLACEMENT: f"{{}} is left out: {Flaw.REPLACEMENT.value}.",
    Flaw.SEPARATOR: f"{{}}: {Flaw.SEPARATOR.value}. They are read as they are named.",
}


def open_hierarchy(root: Store, skips: Callable[[Store], bool] = lambda _: False) -> Dataset:
    """`skips` is asked of each folder in which a job has not finished."""
    arrays, groups, files = {}, {}, {}
    links: dict[str, Store] = {}  # Places outside the root.
    for found in walk(root, skips):
        if isinstance(found, Fault):
            if found.error:
                raise found.error
            if warning := _WARNINGS.get(found.flaw):
                place = join(str(root), found.path).rstrip("/")
                warnings.warn(warning.format(place), stacklevel=2)
            continue
        if not root.holds(found.store):
            links[str(found.store)] = found.store
        if isinstance(found, LooseFile):
            if not is_stray(found.key):
                files[found.path] = (found.store, found.key)
        elif is_array(found.document):
            arrays[found.path] = _array_node(found)
        else:
            groups[found.path] = found.document.get("attributes") or {}
    if not arrays and not groups:
        read_node(root)
    return upgraded(
        Dataset(
            dict(sorted(arrays.items())),
            dict(sorted(groups.items())),
            files=dict(sorted(files.items())),
            places=(root, *(links[name] for name in sorted(links) if dirname(name) not in links)),
        )
    )


def _array_node(node: Node) -> ArrayNode:
    metadata = (stored := StoredArray.of(node.store, node.document)).metadata
    attributes = dict(node.document.get("attributes") or {})
    if metadata.zarr_format == 2 and metadata.dimension_names is not None:
        del attributes["_ARRAY_DIMENSIONS"]
        # xarray masks the fill value in v2, and in v3 only what this attribute names.
        if attributes.get("_FillValue", 0) is None:  # An export's sign that nothing is masked.
            del attributes["_FillValue"]
        elif node.document.get("fill_value") is not None:
            attributes |= fill_value_attribute(metadata.fill)
    array = Array(stored)
    return ArrayNode(array, array.fill_value, array.dimension_names, attributes)
