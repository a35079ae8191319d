"""Change the documents of nodes, and repeat that in the consolidated metadata above them."""

import contextvars
import functools
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager

from shardwise.errors import ExistsError, MetadataError, ReadOnlyError, StoreError
from shardwise.format.documents import (
    NODE_KEYS,
    V2_CONSOLIDATED_KEY,
    V2_GROUP_KEY,
    V3_KEY,
    Document,
    dump_document,
    is_array,
    node_files,
)
from shardwise.nodes.consolidated import (
    Catalog,
    steps_to,
    v2_catalog,
    v3_catalog,
    with_catalog,
    without,
)
from shardwise.nodes.documents import (
    APPEND,
    FORBIDDEN,
    STREAM,
    find_node,
    job_settings,
    read_document,
    read_node,
)
from shardwise.nodes.walk import walk_members
from shardwise.stores.base import Commit, Store
from shardwise.threads import map_all

# Within `renewing_once`, the nodes that have changed.
_changed = contextvars.ContextVar[list[Store] | None]("changed", default=None)


def put_document(store: Store, document: Document, path: str = "") -> None:
    """Store the files of the node at `path`, and tell no group above."""
    for key, file in node_files(document).items():
        store.put(f"{path}/{key}" if path else key, [dump_document(file)])


def publish_node(store: Store, document: Document) -> None:
    """Store a node's document, whatever was there. A job ends with this, for its root last."""
    put_document(store, document)
    note_change(store)


def update_node(
    store: Store,
    change: Callable[[Document], Document],
    dump: Callable[[Document], bytes] = dump_document,
) -> Document:
    """Replace the current document by `change` of it, losing no other writer's change."""

    def step(commit: Commit) -> Document:
        if (found := read_document(store, V3_KEY)) is None:
            read_node(store)
            raise ReadOnlyError(f"{store} is Zarr v2, which shardwise only reads.")
        document = change(found[0])
        commit([dump(document)], found[1])
        return document

    document = store.update(V3_KEY, step)
    note_change(store)
    return document


def create_node(store: Store, document: Document) -> Document | None:
    """Store a new document. If one is there, leave it and return it."""
    data = dump_document(document)

    def step(commit: Commit) -> Document | None:
        if (existing := find_node(store)) is None:
            commit([data], None)
        return existing

    if (existing := store.update(V3_KEY, step)) is None:
        note_change(store)
    return existing


def withdraw_node(store: Store) -> None:
    """Delete a node's document, so that it no longer opens."""
    for key in NODE_KEYS:
        store.put(key, None)
    note_change(store)
    for group, _, paths in _groups_above([store], V2_GROUP_KEY):
        if group.stat(V2_CONSOLIDATED_KEY):
            group.update(V2_CONSOLIDATED_KEY, functools.partial(_drop_from_v2, group, paths))


@contextmanager
def renewing_once(*, on_failure: bool = True) -> Iterator[None]:
    """Renew consolidated metadata when the block ends, and not after each change within it.

    Each renewal rewrites a whole catalog, so a job that changes many nodes needs this. One whose
    changes must show together or not at all renews nothing `on_failure`.
    """
    changed: list[Store] = []
    token = _changed.set(changed)
    try:
        yield
    except BaseException:
        if not on_failure:
            changed.clear()
        raise
    finally:
        _changed.reset(token)
        _tell_groups_above(changed)


def note_change(store: Store) -> None:
    """Tell the groups above that a node's document was stored or deleted."""
    if (changed := _changed.get()) is None:
        _tell_groups_above([store])
    else:
        changed.append(store)


def check_not_growing(store: Store) -> None:
    """Refuse to change the shape of an array that may hold cells beyond it."""
    for group, _, _ in _groups_above([store], V3_KEY):
        if kinds := job_settings(group).keys() & {APPEND, STREAM}:
            job, option = ("an append", "append_dim") if APPEND in kinds else ("a stream", "resume")
            raise ExistsError(
                f"Cannot change the shape of {store}: {job} to {group} has not finished. "
                f"Wait for it or, if it was cut short, run it again with {option}."
            )


def _groups_above(
    stores: Iterable[Store], key: str
) -> Iterator[tuple[Store, Document, Collection[str]]]:
    """Each enclosing group, the innermost first, with the paths from it to `stores`."""
    groups: dict[str, tuple[Store, Document] | None] = {}
    parents: dict[str, Store | None] = {}
    paths = defaultdict(set)
    for store in stores:
        group = store.parent()
        while group is not None:
            if (name := str(group)) not in groups:
                document = _find_group(group, key)
                groups[name] = None if document is None else (group, document)
                parents[name] = None if document is None else group.parent()
            paths[name].add(str(store).removeprefix(name).strip("/"))
            group = parents[name]
    for name in sorted(groups, key=len, reverse=True):
        if found := groups[name]:
            yield *found, paths[name]


def _find_group(store: Store, key: str) -> Document | None:
    try:
        found = read_document(store, key)
    except MetadataError:
        return None
    except StoreError as error:
        # A writer's rights may end at its own folder or prefix.
        if error.errno in FORBIDDEN:
            return None
        raise
    return None if found is None or is_array(found[0]) else found[0]


def _tell_groups_above(stores: Iterable[Store]) -> None:
    for group, document, paths in _groups_above(stores, V3_KEY):
        try:
            if v3_catalog(document, str(group)) is not None:
                group.update(V3_KEY, functools.partial(_renew_in_v3, group, paths))
        except (MetadataError, StoreError) as error:
            if isinstance(error, StoreError) and error.errno not in FORBIDDEN:
                raise
            # Failing could not undo the change, and would leave an append without its values.
            warnings.warn(
                f"The consolidated metadata of {group} is now out of date for {min(paths)!r}, and "
                f"cannot be renewed. {error}",
                stacklevel=2,
            )


def _renew_in_v3(group: Store, paths: Collection[str], commit: Commit) -> None:
    """Nodes are read within the group's update, so of racing writers the last has the newest."""
    found = read_document(group, V3_KEY)
    if found is None or (catalog := v3_catalog(found[0], str(group))) is None:
        return

    def current(top: str) -> Catalog:
        if (document := find_node(store := group.child(top))) is None:
            return {}
        if top in catalog:
            return {top: document}
        nodes = () if is_array(document) else walk_members(store, deep=True)
        new = {top: document} | {f"{top}/{node.path}": node.document for node in nodes}
        return {path: node for path, node in new.items() if node["zarr_format"] == 3}

    tops = sorted({next((s for s in steps_to(p) if s not in catalog), p) for p in paths})
    parts = map_all(current, tops, group.concurrency)
    renewed = without(catalog, {top for top, part in zip(tops, parts, strict=True) if not part})
    for part in parts:
        renewed |= part
    commit([dump_document(with_catalog(found[0], renewed))], found[1])


def _drop_from_v2(group: Store, paths: Collection[str], commit: Commit) -> None:
    if found := read_document(group, V2_CONSOLIDATED_KEY):
        document, version = found
        v2_catalog(document, str(group))
        commit(
            [dump_document(document | {"metadata": without(document["metadata"], paths)})], version
        )
