"""Replace one shard in one step, as a stream: new chunks, untouched chunks, then the index."""

import enum
import functools
import itertools
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from shardwise.engine.commit_edges import replace_edge
from shardwise.engine.shards import Shard
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import CorruptDataError, StoreError
from shardwise.format.selection import Indices
from shardwise.kernel import DamagedChunk, build_index, crc32c
from shardwise.stores.base import ANY_VERSION, Commit, Part, Version
from shardwise.stores.local.files import File, FileRange, part_length, write_part
from shardwise.threads import stop_if_cancelled


class Encoded(NamedTuple):
    """Chunks of one shard, whose bytes follow each other in `parts`. Length 0 deletes a chunk."""

    slots: Indices
    lengths: Indices
    parts: Iterable[Part]


class Cover(enum.Enum):
    """How much of a shard a write replaces."""

    PART = enum.auto()
    # All that lies within the array's shape. Another writer may have appended beyond that.
    IN_BOUNDS = enum.auto()
    ALL = enum.auto()


# Given the old shard, yield each new chunk once. It runs again if another writer came between.
Producer = Callable[[Shard | None], Iterable[Encoded]]
# The slots and lengths of each batch of chunks, in the order of their bytes.
_Written = list[tuple[Indices, Indices]]


def commit_shard(stored: StoredArray, number: int, produce: Producer, cover: Cover) -> None:
    def step(commit: Commit) -> None:
        replace = functools.partial(_replace, stored, number, commit, produce)
        if cover is Cover.ALL:
            replace(ANY_VERSION)
        elif cover is Cover.PART or not replace_edge(stored, number, replace):
            old = _load_old(stored, number)
            replace(old.version if old else None, old)

    stored.check_writable()
    try:
        stored.store.update(stored.metadata.shard_key(number), step)
    except (CorruptDataError, DamagedChunk) as error:
        if cover is Cover.IN_BOUNDS:  # Writing all of a damaged shard must mend it.
            commit_shard(stored, number, produce, Cover.ALL)
        elif isinstance(error, DamagedChunk):
            raise stored.corruption(error) from error.__cause__
        else:
            raise
    finally:
        stored.forget(number)


def kept_parts(shard: Shard, slots: Indices) -> Encoded:
    """The stored chunks among `slots` as they are, with neighbours merged."""
    slots = slots[shard.index[slots, 1] > 0]
    slots = slots[np.argsort(shard.index[slots, 0], kind="stable")]
    offsets, lengths = shard.index[slots].T
    ends = offsets + lengths
    firsts = np.flatnonzero(offsets != np.append(-1, ends[:-1]))
    runs = zip(offsets[firsts].tolist(), np.add.reduceat(lengths, firsts).tolist(), strict=True)
    return Encoded(slots, lengths, itertools.starmap(shard.part, runs))


def _load_old(stored: StoredArray, number: int) -> Shard | None:
    limit, key = stored.store.max_conditional_bytes, stored.metadata.shard_key(number)
    if limit and stored.shard_nbytes > limit:
        entry = stored.store.stat(key)
        if entry and entry.size > limit:
            raise StoreError(
                f"{stored.store}: shard {key!r} has {entry.size:,} bytes, and only shards of up "
                f"to {limit:,} can be changed safely in part here. Write whole shards, or "
                "convert the array to smaller ones."
            )
    return stored.load_shard(number)


def _replace(
    stored: StoredArray,
    number: int,
    commit: Commit,
    produce: Producer,
    expected: Version,
    old: Shard | None = None,
    last_check: Callable[[], None] = lambda: None,
) -> bool:
    """Store the new shard, and return whether it has any chunks. `last_check` may forbid that."""
    written: _Written = []
    body = _chunk_parts(written, old, produce, last_check)
    if (head := next(body, None)) is not None:
        commit(_framed(stored, written, itertools.chain([head], body)), expected)
    elif expected is not None:
        _empty(stored, number, commit, expected)
    return head is not None


def _empty(stored: StoredArray, number: int, commit: Commit, expected: Version) -> None:
    """Delete a shard, or store one without chunks where a delete could race with a writer."""
    store = stored.store
    if expected is ANY_VERSION and not store.deletes_safely():
        if not store.stat(stored.metadata.shard_key(number)):
            return
    elif expected is ANY_VERSION or store.deletes_conditionally:
        commit(None, expected)
        return
    if stored.metadata.index:
        commit(_framed(stored, [], []), expected)
    else:
        fill = np.broadcast_to(stored.metadata.fill, stored.geometry.chunks)
        commit([stored.foreign_codec.encode(fill)], expected)


def _chunk_parts(
    written: _Written, old: Shard | None, produce: Producer, last_check: Callable[[], None]
) -> Iterator[Part]:
    """Yield the bytes of all chunks, and note them in `written`."""

    def batches() -> Iterator[Encoded]:
        yield from produce(old)
        last_check()
        if old:
            untouched = np.ones(len(old.index), bool)
            for slots, _ in written:
                untouched[slots] = False
            yield kept_parts(old, np.flatnonzero(untouched))

    for slots, lengths, parts in batches():
        written.append((slots, lengths))
        stop_if_cancelled()
        yield from filter(part_length, parts)


def _framed(stored: StoredArray, written: _Written, body: Iterable[Part]) -> Iterator[Part]:
    """`written` is complete only once `body` has run out."""
    layout = stored.metadata.index
    if layout is None or layout.at_end:
        yield from body
        if layout:
            yield layout.encode(build_index(stored.geometry.slots, written, 0), crc32c)
        return
    with tempfile.NamedTemporaryFile() as spool:
        for part in body:
            write_part(spool.fileno(), part)
        yield layout.encode(build_index(stored.geometry.slots, written, layout.nbytes), crc32c)
        file = File(spool.name)
        yield FileRange(file, 0, file.size)
