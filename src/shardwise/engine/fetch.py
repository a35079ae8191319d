"""Run a plan against a store without files: by ranged requests, using each as it arrives."""

import math
import threading
from collections.abc import Callable

from shardwise.engine.shards import Shard
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import StoreError
from shardwise.format.geometry import box_shape, grid_shape
from shardwise.kernel import Plan
from shardwise.stores.base import Conflict
from shardwise.threads import run_all, stop_if_cancelled

# A shard of up to this many uncompressed bytes may be fetched in one piece.
_WHOLE_SHARD_BYTES = 128 << 20
# Half of a shard this small arrives in about the time of a request for its index.
_SMALL_SHARD_BYTES = 16 << 20
# What the shards that one read fetches in one piece may hold in memory, uncompressed.
_DOWNLOAD_BYTES = 512 << 20
_ATTEMPTS = 20

# Takes a plan's chunks `first` to `last` once their bytes are supplied, and lets go of those.
Use = Callable[[int, int], None]


def fetch_plan(stored: StoredArray, plan: Plan, use: Use) -> None:
    room = threading.Semaphore(max(1, _DOWNLOAD_BYTES // max(1, stored.shard_nbytes)))
    # Shards share the requests in flight. Twice their share allows for their being unequal.
    workers = max(2, stored.store.concurrency * 2 // max(2, len(plan.shards)))
    workers = min(workers, stored.store.concurrency)

    def fetch_shard(span: tuple[int, int, int]) -> None:
        whole = wants_whole_shard(stored, plan, *span, warm=bool(stored.cached_index(span[0])))
        if whole or not _by_ranges(stored, plan, use, workers, *span):
            with room:
                _in_one_piece(stored, plan, use, *span)

    run_all(fetch_shard, plan.shards, stored.store.concurrency)


def wants_whole_shard(
    stored: StoredArray, plan: Plan, number: int, first: int, last: int, *, warm: bool = False
) -> bool:
    """Whether one request for everything beats the index and ranges. `warm` has the index."""
    if stored.metadata.index is None or not stored.store.reads_ranges():
        return True
    shape = box_shape(stored.geometry.shard_box(number))
    chunk_share = (last - first) / math.prod(grid_shape(shape, stored.geometry.chunks))
    if chunk_share < 1 / 2 or stored.shard_nbytes > _WHOLE_SHARD_BYTES:
        return False
    cell_share = plan.cells(first, last) / math.prod(shape)
    if chunk_share == 1 and cell_share >= 1 / 2:
        return True
    is_small = stored.shard_nbytes <= _SMALL_SHARD_BYTES
    return is_small and not warm and last - first > 1 and cell_share >= 1 / 8


def _in_one_piece(
    stored: StoredArray, plan: Plan, use: Use, number: int, first: int, last: int
) -> None:
    stop_if_cancelled()
    if shard := stored.load_shard(number):
        shard.attach(plan, first, last)
        stored.remember(number, shard)
    else:
        plan.locate(first, last, None)
    use(first, last)


def _by_ranges(
    stored: StoredArray, plan: Plan, use: Use, workers: int, number: int, first: int, last: int
) -> bool:
    """False if the shard must come in one piece after all, as when writers keep replacing it."""
    store, key = stored.store, stored.metadata.shard_key(number)

    def fetch(shard: Shard, begin: int, end: int, start: int, stop: int) -> None:
        if stop > start:
            if (found := store.read(key, start, stop, shard.version)) is None:
                raise Conflict
            plan.supply(begin, end, found.data, start)
        use(begin, end)

    for attempt in range(_ATTEMPTS):
        cached = None if attempt else stored.cached_index(number)
        shard = cached or stored.fetch_index(number)
        if not store.reads_ranges():
            return False
        plan.locate(first, last, shard.index if shard else None)
        if shard is None:
            use(first, last)
            return True
        requests = plan.requests(first, last, store.gap, store.request_bytes)
        if cached and not any(stop > start for _, _, start, stop in requests):
            continue  # No request would show that the cached index is out of date.
        try:
            run_all(lambda r: fetch(*r), [(shard, *r) for r in requests], workers)
            return True
        except Conflict:
            plan.release(first, last)
            if attempt >= 2 and shard.size <= _WHOLE_SHARD_BYTES:
                return False
    raise StoreError(f"{store}: writers replaced {key!r} during each of {_ATTEMPTS} reads of it.")
