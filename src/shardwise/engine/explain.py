"""What a read would cost."""

from dataclasses import dataclass

import numpy as np

from shardwise.engine.fetch import wants_whole_shard
from shardwise.engine.plans import Request
from shardwise.engine.stored import StoredArray
from shardwise.format.sizes import format_size
from shardwise.format.tables import counted
from shardwise.kernel import FILE_GAP, FILE_LIMIT, Plan


@dataclass(frozen=True)
class Explanation:
    """The shards and chunks that a read touches, and its requests while no index is cached."""

    shards: int
    chunks: int
    requests: int
    bytes_read: int

    def __str__(self) -> str:
        return (
            f"{counted(self.chunks, 'chunk')} in {counted(self.shards, 'shard')}: "
            f"{counted(self.requests, 'request')} for {format_size(self.bytes_read)}"
        )


def explain(stored: StoredArray, request: Request) -> Explanation:
    """This reads shard indexes, and no chunks."""
    coder = stored.coder()
    shards = chunks = requests = nbytes = 0
    for plan in request.plans(coder, np.broadcast_to(np.zeros((), coder.dtype), request.shape)):
        for number, first, last in plan.shards:
            sizes = _request_sizes(stored, plan, number, first, last)
            shards, chunks = shards + 1, chunks + last - first
            requests, nbytes = requests + len(sizes), nbytes + sum(sizes)
    return Explanation(shards, chunks, requests, nbytes)


def _request_sizes(
    stored: StoredArray, plan: Plan, number: int, first: int, last: int
) -> list[int]:
    store, index = stored.store, stored.metadata.index
    if (shard := stored.find_shard(number)) is None:
        return [0]
    if not store.has_files and wants_whole_shard(stored, plan, number, first, last):
        return [shard.size]
    plan.locate(first, last, shard.index)
    merging = (FILE_GAP, FILE_LIMIT) if store.has_files else (store.gap, store.request_bytes)
    sizes = [stop - start for _, _, start, stop in plan.requests(first, last, *merging)]
    return list(filter(None, [index.nbytes if index else 0, *sizes]))
