"""Zarr v2 and v3 arrays and hierarchies, as the nodes that a copy of them has."""

import warnings
from collections.abc import Callable
from posixpath import dirname, join
from typing import Any

import numpy as np

from shardwise.array import Array
from shardwise.copying.dataset import ArrayNode, Dataset
from shardwise.engine.stored_array import StoredArray
from shardwise.format.cf import mark_cell, with_mark
from shardwise.format.documents import Document, is_array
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
    array, attributes = Array(stored), dict(node.document.get("attributes") or {})
    fill = array.fill_value
    if metadata.zarr_format == 2 and metadata.dimension_names is not None:
        del attributes["_ARRAY_DIMENSIONS"]
        # xarray masks the fill value in v2, and in v3 only what this attribute names.
        if attributes.get("_FillValue", 0) is None:  # An export's sign that nothing is masked.
            del attributes["_FillValue"]
        elif node.document.get("fill_value") is not None:
            attributes = with_mark(attributes, metadata.fill)
        elif (mark := _plain_mark(metadata.dtype, attributes)) is not None:
            attributes = with_mark(attributes, mark)
            fill = fill if "_FillValue" in attributes else mark[()]
    return ArrayNode(array, fill, array.dimension_names, attributes)


def _plain_mark(dtype: np.dtype[Any], attributes: Document) -> Any:
    """netCDF-C writes `_FillValue` as it reads, which for these types xarray refuses in v3."""
    is_refused = dtype.kind in "fS" and "_FillValue" in attributes
    return mark_cell("_FillValue", dtype, attributes) if is_refused else None
