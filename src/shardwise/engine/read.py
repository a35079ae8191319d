"""Run plans that read, or count what they would cost."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwise.engine.fetch import wants_whole_shard
from shardwise.engine.requests import Request
from shardwise.engine.shard_reader import find_shards, read_plan
from shardwise.engine.shards import Shard
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import ArgumentError
from shardwise.format.geometry import Shape
from shardwise.kernel import FILE_MERGING, SERVER_MERGING, Plan, new_result
from shardwise.text import counted, format_size


def read(stored: StoredArray, request: Request, out: NDArray[Any] | None = None) -> NDArray[Any]:
    if out is not None:
        check_out(out, request.shape, stored.metadata.dtype)
    coder = stored.coder()
    direct = out is not None and out.dtype == coder.dtype
    cells = out if out is not None and direct else new_result(request.shape, coder.dtype)
    for plan in request.plans(coder, cells):
        read_plan(stored, coder, plan)
    if out is None:
        return coder.to_values(cells)
    if not direct:
        out[...] = coder.to_values(cells)
    return out


def check_out(out: object, shape: Shape, dtype: np.dtype[Any]) -> None:
    if not isinstance(out, np.ndarray):
        raise ArgumentError(f"out must be a NumPy array, not a {type(out).__name__}.")
    if out.shape != shape or out.dtype != dtype:
        raise ArgumentError(
            f"out has shape {out.shape} and dtype {out.dtype}, "
            f"but the result has shape {shape} and dtype {dtype}."
        )
    if not out.flags.writeable:
        raise ArgumentError("out is read-only.")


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
        spans = {span[0]: span for span in plan.shards}
        shards += len(spans)
        chunks += sum(last - first for _, first, last in plan.shards)
        for number, shard in find_shards(stored, list(spans)):
            sizes = _request_sizes(stored, plan, shard, *spans.pop(number))
            requests, nbytes = requests + len(sizes), nbytes + sum(sizes)
        requests += len(spans)  # One finds that a shard is absent.
    return Explanation(shards, chunks, requests, nbytes)


def _request_sizes(
    stored: StoredArray, plan: Plan, shard: Shard, number: int, first: int, last: int
) -> list[int]:
    store, index = stored.store, stored.metadata.index
    if not store.has_files and wants_whole_shard(stored, plan, number, first, last):
        return [shard.size]
    plan.locate(first, last, shard.index)
    merging = store.gap, store.request_bytes
    if store.has_files:
        merging = SERVER_MERGING if store.concurrency > 1 else FILE_MERGING
    sizes = [stop - start for _, _, start, stop in plan.requests(first, last, *merging)]
    return list(filter(None, [index.nbytes if index else 0, *sizes]))
