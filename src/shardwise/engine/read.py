"""Run plans that read, or count what they would cost."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwise.engine.coders import Coder
from shardwise.engine.fetch import fetch_plan, wants_whole_shard
from shardwise.engine.requests import Request
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import ArgumentError, ShardwiseError
from shardwise.format.geometry import Shape
from shardwise.kernel import FILE_GAP, FILE_LIMIT, DamagedChunk, Plan, new_result, thread_count
from shardwise.text import counted, format_size

# The shards of one call to the kernel, which are all open at once.
_OPEN_SHARDS = 32
_ATTEMPTS = 5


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


def read_plan(stored: StoredArray, coder: Coder, plan: Plan) -> None:
    thread_count()
    try:
        if not stored.store.has_files:
            fetch_plan(stored, coder, plan)
            return
        for at in range(0, len(plan.shards), _OPEN_SHARDS):
            _read_files(stored, coder, plan, plan.shards[at : at + _OPEN_SHARDS])
    except DamagedChunk as damage:
        raise stored.corruption(damage) from damage.__cause__


def _read_files(
    stored: StoredArray,
    coder: Coder,
    plan: Plan,
    spans: list[tuple[int, int, int]],
    attempts: int = _ATTEMPTS,
) -> None:
    files = []  # They stay open while the kernel reads, even if the cache drops them.
    for number, first, last in spans:
        shard = stored.open_shard(number)
        if shard and (file := shard.file):
            plan.locate(first, last, shard.index, file.fd, file.base)
            files.append(file)
        else:
            plan.locate(first, last, None)
    try:
        coder.decode(plan, spans[0][1], spans[-1][2])
    except (DamagedChunk, OSError) as error:
        # On NFS a file that another machine replaces goes stale, even while it is open.
        if attempts > 1 and not all(file.is_current() for file in files):
            _read_files(stored, coder, plan, spans, attempts - 1)
        elif isinstance(error, DamagedChunk | ShardwiseError):
            raise
        else:
            raise stored.failure(spans[0][0], error) from error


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
