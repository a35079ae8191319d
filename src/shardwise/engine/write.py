"""Run plans that write."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwise.engine.coders import Coder, ForeignCoder
from shardwise.engine.commit import Cover, Encoded, commit_shard
from shardwise.engine.requests import Request
from shardwise.engine.shards import Shard
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import ArgumentError
from shardwise.format.geometry import Shape, box_shape
from shardwise.kernel import Plan, thread_count
from shardwise.threads import prefetched, run_all

# Uncompressed bytes that each thread encodes before they are written out.
_BATCH_BYTES = 2 << 20
# What the shards in flight to a store without files may hold in memory.
_UPLOAD_BYTES = 1 << 30


def write(stored: StoredArray, request: Request, values: Any) -> list[int]:
    """Assign `values` as NumPy would. Returns the shards that were rewritten in part."""
    stored.check_writable()
    coder = stored.coder(writing=True)
    cells = broadcast(coder.to_cells(cast(values, stored.metadata.dtype)), request.shape)
    rewritten = []

    def write_shard(task: tuple[Plan, int, int, int]) -> None:
        plan, number, first, last = task
        cover = cover_of(stored, number, plan.cells(first, last))
        commit_shard(
            stored, number, lambda old: encode(stored, coder, plan, first, last, old), cover
        )
        if cover is Cover.PART:
            rewritten.append(number)

    tasks = (
        (plan, *span)
        for plan in request.plans(coder, cells)
        for span in (stored.write_files(plan) if coder is stored.kernel else plan.shards)
    )
    head = list(itertools.islice(tasks, shard_workers(stored)))
    run_all(write_shard, itertools.chain(head, tasks), len(head))
    return rewritten


def encode(
    stored: StoredArray, coder: Coder, plan: Plan, first: int, last: int, old: Shard | None
) -> Iterator[Encoded]:
    """The plan's chunks `first` to `last`, all of one shard, laid over their `old` cells."""
    if old:
        old.attach(plan, first, last)
    else:
        plan.release(first, last)  # What an earlier attempt attached.
    step = thread_count() * max(1, _BATCH_BYTES // stored.metadata.chunk_nbytes)

    def batch(at: int) -> Encoded:
        end = min(at + step, last)
        return Encoded(plan.keys(at, end) % stored.geometry.slots, *coder.encode(plan, at, end))

    # A file takes one batch while the next is encoded. An upload has threads of its own, and a
    # foreign coder changes the plan, which the last batch of an abandoned attempt must not do.
    starts = range(first, last, step)
    overlaps = stored.store.has_files and len(starts) > 2 and not isinstance(coder, ForeignCoder)
    yield from prefetched(batch, starts, 1) if overlaps else map(batch, starts)
    # Not under `finally`: an abandoned attempt may be collected while the next one runs.
    plan.release(first, last)


def cover_of(stored: StoredArray, number: int, cells: int) -> Cover:
    """What a write of so many distinct cells does to a shard."""
    if cells == math.prod(stored.geometry.shards):
        return Cover.ALL
    in_bounds = math.prod(box_shape(stored.geometry.shard_box(number)))
    return Cover.IN_BOUNDS if cells == in_bounds else Cover.PART


def shard_workers(stored: StoredArray) -> int:
    """How many shards to commit at once, so that some encode while others wait for storage."""
    if stored.store.has_files:
        return max(min(2 * thread_count(), 16), stored.store.concurrency)
    return max(1, min(stored.store.concurrency, _UPLOAD_BYTES // (3 * stored.shard_nbytes + 1)))


def cast(values: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    """`values` as an array of `dtype`. Axes that only repeat are not expanded."""
    try:
        if not isinstance(values, np.ndarray) or values.dtype == dtype:
            return _converted(values, dtype)
        once = values[(..., *(slice(None) if step else slice(1) for step in values.strides))]
        return np.broadcast_to(_converted(once, dtype), values.shape)
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise ArgumentError(f"These values cannot be stored as {dtype}: {error}") from error


def _converted(values: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    """For two types, NumPy takes values that the stored array cannot hold."""
    array = np.asarray(values, dtype)
    if dtype.kind in "Mm" and array.dtype != dtype:
        raise TypeError(f"it has no unit, and they are {array.dtype}.")
    if dtype.kind == "O" and not all(isinstance(item, bytes) for item in array.flat):
        raise TypeError("it holds only bytes. Text needs an array with dtype=str.")
    return array


def broadcast(values: NDArray[Any], shape: Shape) -> NDArray[Any]:
    extra = max(0, values.ndim - len(shape))
    try:
        return np.broadcast_to(values.squeeze(tuple(range(extra))), shape)
    except ValueError as error:
        raise ArgumentError(
            f"Values of shape {values.shape} do not fit a selection of shape {shape}."
        ) from error
