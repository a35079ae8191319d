"""Change an array's shape."""

import json
import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from shardwise.engine.chunks import filled
from shardwise.engine.commit import Cover, commit_shard
from shardwise.engine.list_shards import list_array
from shardwise.engine.requests import boxes_request
from shardwise.engine.stored_array import StoredArray
from shardwise.engine.write import shard_workers
from shardwise.errors import ArgumentError, MetadataError
from shardwise.format.documents import Document, dump_document
from shardwise.format.geometry import Box, Shape, block_box, box_shape, unravel, whole_box
from shardwise.format.metadata import parse_array
from shardwise.nodes.changes import check_not_growing, update_node
from shardwise.stores.base import Store
from shardwise.stores.local.store import LocalStore
from shardwise.stores.strays import LOCK_SUFFIX, TEMPORARY_SUFFIX
from shardwise.threads import run_all

# Up to this many shards are visited without asking the store which ones exist.
_UNLISTED_SHARDS = 256


def resize(stored: StoredArray, new_shape: Callable[[StoredArray], Shape]) -> StoredArray:
    """Give the array the shape that `new_shape` makes of it as it is stored now."""
    stored.check_writable()
    check_not_growing(store := stored.store)

    def change(document: Document) -> Document:
        current = StoredArray.of(store, document)
        shape = new_shape(current)
        document = document | {"shape": list(shape)}
        try:
            parse_array(document, str(store))
        except MetadataError as error:
            raise ArgumentError(f"Cannot resize to {shape}. {error}") from error
        # Clearing comes first, so that no crash leaves cells behind that growing brings back.
        run_all(
            lambda n: _cut(current, n, shape), _cut_shards(current, shape), shard_workers(current)
        )
        return document

    return StoredArray.of(store, update_node(store, change))


def set_shape(store: Store, shape: Sequence[int], *, in_haste: bool = False) -> None:
    """Publish cells that a job has written beyond the shape.

    `in_haste` leaves the document without indentation, which takes half of the time.
    """
    dump = (lambda document: json.dumps(document).encode()) if in_haste else dump_document
    update_node(store, lambda document: document | {"shape": list(shape)}, dump)


def with_length(stored: StoredArray, axis: int, length: int) -> StoredArray:
    """The array as if it had another length. Nothing is stored."""
    shape = list(stored.geometry.shape)
    shape[axis] = length
    document = stored.metadata.document | {"shape": shape}
    return StoredArray.of(stored.store, document)


def erase_beyond(stored: StoredArray, axis: int, length: int) -> None:
    """Erase what a job left from `length` on, up to the shape of `stored`, and its hidden files."""
    store, listing = stored.store, list_array(stored)
    if isinstance(store, LocalStore):
        store.remove(*(key for key in listing.others if key.endswith(TEMPORARY_SUFFIX)))
        for key in (key for key in listing.others if key.endswith(LOCK_SUFFIX)):
            with store.transaction(key.removesuffix(LOCK_SUFFIX)):
                pass  # A lock goes with its last holder.
    shape = with_length(stored, axis, length).geometry.shape
    cut = [n for n in listing.shards.tolist() if _beyond(stored.geometry.shard_box(n), shape)]
    run_all(lambda number: _cut(stored, number, shape), cut, shard_workers(stored))


def _beyond(box: Box, shape: Shape) -> list[Box]:
    """Boxes that hold, once each, the cells of `box` that lie outside `shape`."""
    boxes, rest = [], list(box)
    for axis, (part, length) in enumerate(zip(box, shape, strict=True)):
        boxes.append((*rest[:axis], slice(max(part.start, length), part.stop), *rest[axis + 1 :]))
        rest[axis] = slice(part.start, min(part.stop, length))
    return [box for box in boxes if 0 not in box_shape(box)]


def _cut_shards(stored: StoredArray, shape: Shape) -> Iterable[int]:
    geometry = stored.geometry
    boxes = _beyond(whole_box(geometry.shape), shape)
    spans = (zip(box_shape(box), geometry.shards, strict=True) for box in boxes)
    if sum(math.prod(n // size + 2 for n, size in span) for span in spans) <= _UNLISTED_SHARDS:
        touched = {number for box in boxes for number in geometry.shards_touched(box)}
        return [n for n in touched if stored.store.stat(stored.metadata.shard_key(n))]
    return [n for n in list_array(stored).shards.tolist() if _beyond(geometry.shard_box(n), shape)]


def _cut(stored: StoredArray, number: int, shape: Shape) -> None:
    geometry = stored.geometry
    whole = block_box(unravel(number, geometry.shard_grid), geometry.shards)
    if any(part.start >= length for part, length in zip(whole, shape, strict=True)):
        commit_shard(stored, number, lambda _: [], Cover.ALL)
        return
    boxes = _beyond(whole, shape)
    starts, stops = ([[getattr(p, end) for p in box] for box in boxes] for end in ("start", "stop"))
    request = boxes_request(starts, stops, np.zeros_like(starts), geometry.shards)
    commit_shard(stored, number, lambda old: filled(stored, request, old), Cover.PART)
