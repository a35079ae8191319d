"""The one way from stored shards to cells, to undecoded chunks, or to indexes.

The kernel reads files. Other stores are asked by `fetch`, and the kernel decodes what arrives.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shardwise.engine.coders import Coder
from shardwise.engine.fetch import fetch_plan
from shardwise.engine.requests import Request
from shardwise.engine.shards import Shard
from shardwise.engine.stored_array import ATTEMPTS, StoredArray
from shardwise.errors import ShardwiseError
from shardwise.format.selection import Indices
from shardwise.format.shard_index import ABSENT
from shardwise.kernel import DamagedChunk, Plan, thread_count
from shardwise.threads import batched, run_all

# What the indexes that are looked up together may hold, and how many they may be.
_INDEX_BYTES, _MAX_INDEXES = 16 << 20, 256
# What the shards that Python decodes side by side may hold.
_FOREIGN_BYTES = 64 << 20


class StoredChunks(NamedTuple):
    """Undecoded chunks, whose bytes follow each other in `data`."""

    keys: Indices
    lengths: Indices
    data: memoryview


def read_plan(stored: StoredArray, coder: Coder, plan: Plan) -> None:
    """Decode a plan's chunks into its array, each shard from one version."""
    thread_count()
    try:
        if not stored.store.has_files:
            fetch_plan(stored, plan, lambda first, last: _decode(coder, plan, first, last))
        elif coder is stored.kernel:
            stored.read_files(plan)
        else:
            _read_foreign(stored, coder, plan)
    except DamagedChunk as damage:
        raise stored.corruption(damage) from damage.__cause__


def read_held(
    stored: StoredArray, request: Request, shards: Mapping[int, Shard | None]
) -> NDArray[Any]:
    """Read from shards that the caller has loaded or made, by their numbers."""
    coder = stored.coder()
    cells = np.empty(request.shape, coder.dtype)
    try:
        for plan in request.plans(coder, cells):
            for span in plan.shards:
                _decode_shard(stored, coder, plan, shards.get, span)
    except DamagedChunk as damage:
        raise stored.corruption(damage) from damage.__cause__
    return coder.to_values(cells)


def read_stored(stored: StoredArray, keys: ArrayLike) -> StoredChunks:
    """The chunks with these keys that are stored, shard by shard. They are held twice at most."""
    thread_count()
    plan = stored.coder().grid.plan_chunks(np.ascontiguousarray(keys, np.int64))
    try:
        if stored.store.has_files:
            stored.read_files(plan)
        else:
            fetch_plan(stored, plan, plan.compact)
        count = plan.shards[-1][2] if plan.shards else 0
        lengths, data = plan.stored(0, count)
    except DamagedChunk as damage:
        raise stored.corruption(damage) from damage.__cause__
    present = lengths != ABSENT
    return StoredChunks(plan.keys(0, count)[present], lengths[present], memoryview(data))


def find_shards(stored: StoredArray, numbers: Iterable[int]) -> Iterator[tuple[int, Shard]]:
    """The indexes of those shards that are stored, in order, with many requests in flight."""
    step = max(1, min(_MAX_INDEXES, _INDEX_BYTES // (16 * stored.geometry.slots)))
    for some in batched(numbers, step):
        found = stored.find_shards(some)
        yield from ((number, found[number]) for number in some if number in found)


def _read_foreign(stored: StoredArray, coder: Coder, plan: Plan) -> None:
    """Python decodes these chunk by chunk, from a file that stays open meanwhile."""

    def read_shard(span: tuple[int, int, int]) -> None:
        _decode_shard(stored, coder, plan, stored.load_shard, span)

    held = 3 * stored.metadata.chunk_nbytes + 16 * stored.geometry.slots
    run_all(read_shard, plan.shards, min(stored.store.concurrency, max(1, _FOREIGN_BYTES // held)))


def _decode_shard(
    stored: StoredArray,
    coder: Coder,
    plan: Plan,
    load: Callable[[int], Shard | None],
    span: tuple[int, int, int],
) -> None:
    number, first, last = span
    for attempts_left in reversed(range(ATTEMPTS)):
        if shard := load(number):
            shard.attach(plan, first, last)
        try:
            return _decode(coder, plan, first, last)
        except (DamagedChunk, OSError) as error:
            # On NFS a file that another machine replaces goes stale, even while it is open.
            if attempts_left and shard and shard.file and not shard.file.is_current():
                plan.release(first, last)
            elif isinstance(error, DamagedChunk | ShardwiseError):
                raise
            else:
                raise stored.failure(number, error) from error


def _decode(coder: Coder, plan: Plan, first: int, last: int) -> None:
    coder.decode(plan, first, last)
    plan.release(first, last)
