"""Replace a shard at the array's edge in an object store, and keep what others have appended."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from shardwise.engine.stored_array import StoredArray
from shardwise.errors import StoreError
from shardwise.format.documents import V3_KEY
from shardwise.format.geometry import box_shape
from shardwise.nodes.documents import read_document
from shardwise.stores.base import ANY_VERSION, Conflict, UnknownOutcome, Version


class Replace(Protocol):
    def __call__(self, expected: Version, *, last_check: Callable[[], None] = ...) -> bool:
        """Store the new chunks alone over the `expected` version. False if there are none."""


def replace_edge(stored: StoredArray, number: int, replace: Replace) -> bool:
    """Replace a ragged shard in an object store without fetching it. False if that is unsafe."""
    store, key = stored.store, stored.metadata.shard_key(number)
    if not store.max_conditional_bytes:
        return False
    cells = math.prod(box_shape(stored.geometry.shard_box(number)))
    if cells * stored.metadata.dtype.itemsize > store.max_conditional_bytes // 2:
        return _stream_edge(stored, number, replace)
    if stored.edges_seem_new and not stored.cached_index(number):
        with suppress(Conflict, UnknownOutcome):  # Storing the same cells twice does no harm.
            if replace(None) or not store.stat(key):
                return True
        stored.edges_seem_new = False  # A wrong guess costs an upload.
    # In this order: whoever wrote beyond our shape in this version had grown the array before.
    found = store.read(key, 0, 0)
    if found and _has_grown(stored, number):
        return False
    replace(found.version if found else None)
    return True


def _stream_edge(stored: StoredArray, number: int, replace: Replace) -> bool:
    """Upload an edge shard in parts, and raise if the array grew meanwhile.

    A multipart upload takes no condition, so the shape is the only sign of an append.
    """

    def refuse_if_grown() -> None:
        if _has_grown(stored, number):
            raise Conflict

    if _has_grown(stored, number):
        return False
    replace(ANY_VERSION, last_check=refuse_if_grown)
    if _has_grown(stored, number):
        raise StoreError(
            f"{stored.store} grew into shard {stored.metadata.shard_key(number)!r} just as this "
            "write replaced it, so values appended there may be lost. Shards of this size cannot "
            "be shared between writers here; write the appended values again."
        )
    return True


def _has_grown(stored: StoredArray, number: int) -> bool:
    """Whether the stored shape takes in more of a shard than the shape that we know."""
    found = read_document(stored.store, V3_KEY)
    shape = found[0].get("shape", ()) if found else ()
    axes = zip(stored.geometry.shard_box(number), stored.geometry.shards, shape, strict=False)
    return any(min(length, part.start + size) > part.stop for part, size, length in axes)
