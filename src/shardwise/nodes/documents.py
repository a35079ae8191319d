"""Read the documents of arrays and groups, and what a job that has not finished left there."""

import errno
import os
from collections.abc import Callable, Collection
from contextlib import suppress

from shardwise.errors import MetadataError, NotFoundError, StoreError
from shardwise.format.documents import (
    METADATA_KEYS,
    V2_ARRAY_KEY,
    V2_ATTRIBUTES_KEY,
    V2_CONSOLIDATED_KEY,
    V2_GROUP_KEY,
    V3_KEY,
    Document,
    parse_document,
)
from shardwise.format.limits import MAX_METADATA_BYTES
from shardwise.nodes.consolidated import (
    Catalog,
    v2_catalog,
    v3_catalog,
)
from shardwise.stores.base import Store, Version
from shardwise.stores.local.store import LocalStore
from shardwise.stores.strays import is_stray

# While this is in a folder, a job or an overwrite there has not finished.
JOURNAL_KEY = ".shardwise-job.json"
RESHARD_NOTE = "reshard"
# The journals that name one of these among their settings lie in a node that can be opened.
STREAM, APPEND = "stream", "append_dim"

FORBIDDEN = (errno.EACCES, errno.EPERM, errno.EROFS)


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


def find_node(store: Store, listed: Collection[str] = METADATA_KEYS) -> Document | None:
    """The document of the array or group at the top of a store. Zarr v3 comes before v2.

    What a folder has just `listed` spares a file server most calls for the keys that it lacks.
    """

    def read(key: str) -> tuple[Document, Version] | None:
        # A listing can miss a document while a writer replaces it.
        return read_document(store, key) if key in listed or store.stat(key) else None

    try:
        found = read(V3_KEY)
    except StoreError as error:
        # A bucket that may not be listed answers 403 for a key that it lacks.
        if error.errno == errno.EACCES and (document := _find_v2(store, read, error)):
            return document
        raise
    return checked_node(found[0], 3, store) if found else _find_v2(store, read)


def _find_v2(
    store: Store,
    read: Callable[[str], tuple[Document, Version] | None],
    refusal: StoreError | None = None,
) -> Document | None:
    def look(key: str) -> Document | None:
        try:
            found = read(key)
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
    return kind in job_settings(store)


def job_settings(store: Store) -> Document:
    try:
        found = read_document(store, JOURNAL_KEY)
    except MetadataError:
        return {}
    except StoreError as error:
        if error.errno in FORBIDDEN:  # A bucket that may not be listed says so of an absent key.
            return {}
        raise
    return given if found and isinstance(given := found[0].get("settings"), dict) else {}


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
