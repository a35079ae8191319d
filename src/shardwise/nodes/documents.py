"""The stored documents of arrays and groups.

Every change to one goes through this module, which repeats it in the consolidated metadata of the
groups above.
"""

import contextvars
import errno
import functools
import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress

from shardwise.errors import ExistsError, MetadataError, NotFoundError, ReadOnlyError, StoreError
from shardwise.format.documents import (
    METADATA_KEYS,
    NODE_KEYS,
    V2_ARRAY_KEY,
    V2_ATTRIBUTES_KEY,
    V2_CONSOLIDATED_KEY,
    V2_GROUP_KEY,
    V3_KEY,
    Document,
    dump_document,
    is_array,
    node_files,
    parse_document,
)
from shardwise.format.limits import MAX_METADATA_BYTES
from shardwise.nodes.consolidated import (
    Catalog,
    steps_to,
    v2_catalog,
    v3_catalog,
    with_catalog,
    without,
)
from shardwise.stores.base import Commit, Store, Version
from shardwise.stores.local.store import LocalStore
from shardwise.stores.strays import is_stray
from shardwise.threads import map_all

# While this is in a folder, a job or an overwrite there has not finished.
JOURNAL_KEY = ".shardwise-job.json"
RESHARD_NOTE = "reshard"
# The journals that name one of these among their settings lie in a node that can be opened.
STREAM, APPEND = "stream", "append_dim"

_FORBIDDEN = (errno.EACCES, errno.EPERM, errno.EROFS)

# Within `renewing_once`, the nodes that have changed.
_changed = contextvars.ContextVar[list[Store] | None]("changed", default=None)


def read_document(store: Store, key: str) -> tuple[Document, Version] | None:
    # Nearly every document fits the first read, and one past the limit is not fetched at all.
    found = store.read(key, 0, 16 << 20)
    if found and len(found.data) < found.size <= MAX_METADATA_BYTES:
        found = store.read(key, 0, MAX_METADATA_BYTES)
    if found is None:
        return None
    if found.size > MAX_METADATA_BYTES:
        raise MetadataError(
            f"{store}/{key} has {found.size:,} bytes; the limit is {MAX_METADATA_BYTES:,}."
        )
    data, version, found = bytes(found.data), found.version, None  # It is held once fewer.
    return parse_document(data, f"{store}/{key}"), version


def find_node(store: Store) -> Document | None:
    """The document of the array or group at the top of a store. Zarr v3 comes before v2."""
    try:
        found = read_document(store, V3_KEY)
    except StoreError as error:
        # A bucket that may not be listed answers 403 for a key that it lacks.
        if error.errno == errno.EACCES and (document := _find_v2(store, error)):
            return document
        raise
    return checked_node(found[0], 3, store) if found else _find_v2(store)


def _find_v2(store: Store, refusal: StoreError | None = None) -> Document | None:
    def look(key: str) -> Document | None:
        try:
            found = read_document(store, key)
        except StoreError as error:
            if not refusal or error.errno != refusal.errno:
                raise
            return None
        return found[0] if found else None

    for key in (V2_ARRAY_KEY, V2_GROUP_KEY):
        if (document := look(key)) is not None:
            return checked_node(document | {"attributes": look(V2_ATTRIBUTES_KEY) or {}}, 2, store)
    return None


def checked_node(document: Document, zarr_format: int, store: Store) -> Document:
    is_typed = document.get("node_type") in ("array", "group")
    if zarr_format == 3 and not (document.get("zarr_format") == 3 and is_typed):
        raise MetadataError(
            f"{store}/{V3_KEY} needs a zarr_format of 3 and a node_type of 'array' or 'group'."
        )
    if document.get("zarr_format") != zarr_format:
        raise MetadataError(f"{store}: its Zarr v2 metadata needs a zarr_format of 2.")
    if not isinstance(document.get("attributes") or {}, dict):
        raise MetadataError(f"{store}: the attributes are not a JSON object.")
    return document


def read_node(store: Store) -> Document:
    if (document := find_node(store)) is not None:
        return document
    if is_unfinished(store):
        raise unfinished_error(store)
    check_not_a_file(store)
    raise NotFoundError(f"There is no Zarr array or group at {store}: it has no {V3_KEY}.")


def check_not_a_file(store: Store) -> None:
    if isinstance(store, LocalStore) and os.path.isfile(store.root):
        raise NotFoundError(
            f"There is no Zarr array or group at {store}: it is a file. "
            "`shardwise convert` makes Zarr of TIFF, netCDF and other formats."
        )


def is_unfinished(store: Store) -> bool:
    """Whether a job there is at work, has failed or was killed."""
    return store.stat(JOURNAL_KEY) is not None


def has_journal_of(store: Store, kind: str) -> bool:
    """Whether a STREAM or an APPEND there is at work, has failed or was killed."""
    return kind in _job_settings(store)


def _job_settings(store: Store) -> Document:
    try:
        found = read_document(store, JOURNAL_KEY)
    except MetadataError:
        return {}
    except StoreError as error:
        if error.errno in _FORBIDDEN:  # A bucket that may not be listed says so of an absent key.
            return {}
        raise
    return given if found and isinstance(given := found[0].get("settings"), dict) else {}


def check_not_growing(store: Store) -> None:
    """Refuse to change the shape of an array that may hold cells beyond it."""
    for group, _, _ in _groups_above([store], V3_KEY):
        if kinds := _job_settings(group).keys() & {APPEND, STREAM}:
            job, option = ("an append", "append_dim") if APPEND in kinds else ("a stream", "resume")
            raise ExistsError(
                f"Cannot change the shape of {store}: {job} to {group} has not finished. "
                f"Wait for it or, if it was cut short, run it again with {option}."
            )


def is_resharding(journal: Document | None) -> bool:
    """Whether this is the record of a job that no other may replace, since it holds the data."""
    return isinstance(notes := (journal or {}).get("notes"), dict) and RESHARD_NOTE in notes


def resharding_advice(store: Store) -> str | None:
    """What to say in place of the usual advice to overwrite, if `store` is being resharded."""
    with suppress(MetadataError):
        if (found := read_document(store, JOURNAL_KEY)) and is_resharding(found[0]):
            return (
                f"{store} is being resharded, and that has not finished. If it was interrupted, "
                "run the same `shardwise reshard` again. Delete nothing in this folder."
            )
    return None


def unfinished_error(store: Store) -> NotFoundError:
    if advice := resharding_advice(store):
        return NotFoundError(advice)
    return NotFoundError(f"{store} is unfinished. Run its job again with resume or overwrite.")


def read_catalog(store: Store, group: Document) -> Catalog | None:
    """A group's consolidated metadata, if it has any."""
    if group["zarr_format"] == 3:
        return v3_catalog(group, str(store))
    found = read_document(store, V2_CONSOLIDATED_KEY)
    return v2_catalog(found[0], str(store)) if found else None


def member_names(store: Store) -> list[str]:
    """The names in a group's store that may be arrays or groups."""
    return sorted(n for n in store.names() if n not in METADATA_KEYS and not is_stray(n))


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
        if error.errno in _FORBIDDEN:
            return None
        raise
    return None if found is None or is_array(found[0]) else found[0]


def _tell_groups_above(stores: Iterable[Store]) -> None:
    for group, document, paths in _groups_above(stores, V3_KEY):
        try:
            if v3_catalog(document, str(group)) is not None:
                group.update(V3_KEY, functools.partial(_renew_in_v3, group, paths))
        except (MetadataError, StoreError) as error:
            if isinstance(error, StoreError) and error.errno not in _FORBIDDEN:
                raise
            # Failing could not undo the change, and would leave an append without its values.
            warnings.warn(
                f"The consolidated metadata of {group} is now out of date for {min(paths)!r}, and "
                f"cannot be renewed. {error}",
                stacklevel=2,
            )


def _renew_in_v3(group: Store, paths: Collection[str], commit: Commit) -> None:
    """Nodes are read within the group's update, so of racing writers the last has the newest."""
    from shardwise.nodes.walk import walk_members  # It reads its documents through this module.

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
