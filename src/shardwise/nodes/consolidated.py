"""Consolidated metadata: a group's copy of the documents of all nodes below it."""

import itertools
from bisect import bisect_left
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from shardwise.errors import MetadataError
from shardwise.format.documents import (
    V2_ARRAY_KEY,
    V2_ATTRIBUTES_KEY,
    V2_GROUP_KEY,
    Document,
    is_array,
)

# Documents by their path below a group.
Catalog = dict[str, Document]

_FIELD = "consolidated_metadata"


def v3_catalog(group: Document, where: str) -> Catalog | None:
    field = group.get(_FIELD)
    if not isinstance(field, dict) or field.get("kind") != "inline":
        return None
    return _checked(field.get("metadata"), where)


def v2_catalog(document: Document, where: str) -> Catalog:
    """The nodes in a `.zmetadata`, each with its `.zattrs` under "attributes"."""
    files, catalog = _checked(document.get("metadata"), where), {}
    for key, node in files.items():
        path, _, name = key.rpartition("/")
        if path and name in (V2_ARRAY_KEY, V2_GROUP_KEY):
            catalog[path] = node | {"attributes": files.get(f"{path}/{V2_ATTRIBUTES_KEY}", {})}
    return catalog


def with_catalog(group: Document, catalog: Catalog) -> Document:
    """zarr-python expects parents first, siblings together, and an empty catalog in each group."""
    paths = sorted(catalog, key=lambda path: (path.count("/"), path.split("/")))
    nodes = {p: catalog[p] if is_array(catalog[p]) else with_catalog(catalog[p], {}) for p in paths}
    return group | {_FIELD: {"kind": "inline", "must_understand": False, "metadata": nodes}}


def below(catalog: Catalog, ordered: Sequence[str], path: str) -> Catalog:
    """The catalog of the group at `path`. `ordered` is `sorted(catalog)`, which spares a scan."""
    first, end = (bisect_left(ordered, path + after) for after in "/0")  # "0" follows "/".
    return {key[len(path) + 1 :]: catalog[key] for key in ordered[first:end]}


def without(catalog: Catalog, paths: Collection[str]) -> Catalog:
    """Leave out `paths` and all that lies below them."""
    gone = set(paths)
    return {key: node for key, node in catalog.items() if gone.isdisjoint(steps_to(key))}


def steps_to(path: str) -> Iterator[str]:
    """For "a/b/c" these are "a", "a/b" and "a/b/c"."""
    return itertools.accumulate(path.split("/"), "{}/{}".format)


def _checked(entries: Any, where: str) -> Catalog:
    if not isinstance(entries, dict) or not all(isinstance(e, dict) for e in entries.values()):
        raise MetadataError(f"{where}: the consolidated metadata is not an object of objects.")
    for path in entries:
        if "\0" in path or {"", ".", ".."} & set(path.split("/")):
            raise MetadataError(
                f"{where}: the consolidated metadata names {path!r}, "
                "which is not a path inside the group."
            )
    return entries
