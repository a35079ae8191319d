"""The limit of a read: decoding each distinct chunk that it touches, whole and from memory."""

import numpy as np

import shardwise as sw
from bench.harness import Contender
from shardwise.array import stored_of
from shardwise.engine.list_shards import list_array
from shardwise.engine.requests import boxes_request
from shardwise.format.geometry import blocks_touched
from shardwise.kernel import thread_count

_RING_BYTES = 2 << 20


def decoding(path, calls):
    """`calls` holds the boxes of each call. All cores decode into a small ring of buffers."""
    stored = stored_of(sw.open(path))
    chunks, coder = stored.geometry.chunks, stored.coder()
    slots = max(2 * thread_count() + 1, _RING_BYTES // stored.metadata.chunk_nbytes)
    ring = np.ones((slots, *chunks), coder.dtype)
    keys = {n: stored.metadata.shard_key(n) for n in list_array(stored).shards.tolist()}
    data = {n: stored.store.read(key).data for n, key in keys.items()}

    plans = []
    for boxes in calls:
        touched = {coords for box in boxes for coords in blocks_touched(box, chunks)}
        starts = np.array(sorted(touched, key=stored.geometry.chunk_key)) * chunks
        places = np.column_stack([np.arange(len(starts)) % slots, np.zeros_like(starts)])
        [plan] = boxes_request(starts, starts + chunks, places, ring.shape).plans(coder, ring)
        for number, first, last in plan.shards:
            plan.locate(first, last, stored.find_shard(number).index)
            plan.supply(first, last, data[number])
        plans.append((plan, len(starts)))
    return Contender(lambda: (plan.read(0, count) for plan, count in plans))
