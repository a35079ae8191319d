"""Run a plan against a store without files: by ranged requests, decoding each as it arrives."""

import math

from shardwise.engine.coding import Coder
from shardwise.engine.shards import Shard
from shardwise.engine.stored import StoredArray
from shardwise.engine.threads import run_all
from shardwise.errors import StoreError
from shardwise.format.geometry import box_shape, grid_shape
from shardwise.kernel import Plan
from shardwise.stores.base import Conflict

# A shard of up to this many uncompressed bytes may be fetched in one piece.
_WHOLE_SHARD_BYTES = 128 << 20
_ATTEMPTS = 20


def fetch_plan(stored: StoredArray, coder: Coder, plan: Plan) -> None:
    def fetch_shard(span: tuple[int, int, int]) -> None:
        if not wants_whole_shard(stored, plan, *span) and _by_ranges(stored, coder, plan, *span):
            return
        number, first, last = span
        if shard := stored.load_shard(number):
            shard.attach(plan, first, last)
        coder.decode(plan, first, last)
        plan.release(first, last)

    run_all(fetch_shard, plan.shards, stored.store.concurrency)


def wants_whole_shard(stored: StoredArray, plan: Plan, number: int, first: int, last: int) -> bool:
    """Whether one request for everything beats the index and ranges."""
    if stored.metadata.index is None:
        return True
    shape = box_shape(stored.geometry.shard_box(number))
    return (
        stored.shard_nbytes <= _WHOLE_SHARD_BYTES
        and last - first == math.prod(grid_shape(shape, stored.geometry.chunks))
        and 2 * plan.cells(first, last) >= math.prod(shape)
    )


def _by_ranges(
    stored: StoredArray, coder: Coder, plan: Plan, number: int, first: int, last: int
) -> bool:
    """False if writers keep replacing a shard that is small enough to fetch in one piece."""
    store, key = stored.store, stored.metadata.shard_key(number)

    def fetch(shard: Shard, begin: int, end: int, start: int, stop: int) -> None:
        if stop > start:
            if (found := store.read(key, start, stop, shard.version)) is None:
                raise Conflict
            plan.supply(begin, end, found.data, start)
        coder.decode(plan, begin, end)
        plan.release(begin, end)

    for attempt in range(_ATTEMPTS):
        cached = None if attempt else stored.cached_index(number)
        shard = cached or stored.fetch_index(number)
        plan.locate(first, last, shard.index if shard else None)
        if shard is None:
            coder.decode(plan, first, last)
            return True
        requests = plan.requests(first, last, store.gap, store.request_bytes)
        if cached and not any(stop > start for _, _, start, stop in requests):
            continue  # No request would show that the cached index is out of date.
        try:
            run_all(lambda r: fetch(*r), [(shard, *r) for r in requests], store.concurrency)
            return True
        except Conflict:
            plan.release(first, last)
            if attempt >= 2 and shard.size <= _WHOLE_SHARD_BYTES:
                return False
    raise StoreError(f"{store}: writers replaced {key!r} during each of {_ATTEMPTS} reads of it.")
