"""The stored documents of arrays and groups."""

from collections.abc import Callable

from shardwise.errors import MetadataError, NotFoundError, ReadOnlyError
from shardwise.format.documents import (
    V2_ARRAY_KEY,
    V2_ATTRIBUTES_KEY,
    V2_GROUP_KEY,
    V3_KEY,
    Document,
    dump_document,
    parse_document,
)
from shardwise.format.limits import MAX_METADATA_BYTES
from shardwise.stores.base import Commit, Store, Version

# While this is in a folder, a job or an overwrite there has not finished.
JOURNAL_KEY = ".shardwise-job.json"


def read_document(store: Store, key: str) -> tuple[Document, Version] | None:
    if (found := store.read(key, 0, MAX_METADATA_BYTES)) is None:
        return None
    if found.size > MAX_METADATA_BYTES:
        raise MetadataError(
            f"{store}/{key} has {found.size:,} bytes; the limit is {MAX_METADATA_BYTES:,}."
        )
    return parse_document(bytes(found.data), f"{store}/{key}"), found.version


def find_node(store: Store) -> Document | None:
    """The document of the array or group at the top of a store. Zarr v3 comes before v2."""
    if found := read_document(store, V3_KEY):
        document = found[0]
        if document.get("zarr_format") != 3 or document.get("node_type") not in ("array", "group"):
            raise MetadataError(
                f"{store}/{V3_KEY} needs a zarr_format of 3 and a node_type of 'array' or 'group'."
            )
    elif found := read_document(store, V2_ARRAY_KEY) or read_document(store, V2_GROUP_KEY):
        attributes = read_document(store, V2_ATTRIBUTES_KEY)
        document = found[0] | {"attributes": attributes[0] if attributes else {}}
        if document.get("zarr_format") != 2:
            raise MetadataError(f"{store}: its Zarr v2 metadata needs a zarr_format of 2.")
    else:
        return None
    if not isinstance(document.get("attributes") or {}, dict):
        raise MetadataError(f"{store}: the attributes are not a JSON object.")
    return document


def read_node(store: Store) -> Document:
    if (document := find_node(store)) is not None:
        return document
    if store.stat(JOURNAL_KEY):
        raise NotFoundError(f"{store} is unfinished. Run its job again with resume or overwrite.")
    raise NotFoundError(f"There is no Zarr array or group at {store}: it has no {V3_KEY}.")


def update_node(store: Store, change: Callable[[Document], Document]) -> Document:
    """Replace the current document by `change` of it, losing no other writer's change."""

    def step(commit: Commit) -> Document:
        if (found := read_document(store, V3_KEY)) is None:
            read_node(store)
            raise ReadOnlyError(f"{store} is Zarr v2, which shardwise only reads.")
        document = change(found[0])
        commit([dump_document(document)], found[1])
        return document

    return store.update(V3_KEY, step)


def create_node(store: Store, document: Document) -> Document | None:
    """Store a new document. If one is there, leave it and return it."""
    data = dump_document(document)

    def step(commit: Commit) -> Document | None:
        if (existing := find_node(store)) is None:
            commit([data], None)
        return existing

    return store.update(V3_KEY, step)
