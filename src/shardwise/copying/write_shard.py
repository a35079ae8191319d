"""Write one shard from values that are read a block at a time."""

import math
import typing
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from shardwise.engine.commit import Cover, Encoded, commit_shard
from shardwise.engine.requests import box_request
from shardwise.engine.shards import Shard
from shardwise.engine.stored_array import StoredArray
from shardwise.engine.write import broadcast, cast, encode
from shardwise.format.geometry import Box, Shape, box_shape, split_box

_LARGE_BYTES = 8 << 20


def copy_shard(
    target: StoredArray,
    number: int,
    read_box: Callable[[Box], Any],
    block: Shape | list[Box],
    cover: Cover,
    check: Callable[[], None] = lambda: None,
) -> None:
    """One block is in memory at a time.

    `block` is a multiple of the target's chunks, or lists the only blocks that hold anything.
    `check` runs once all is read, and keeps the shard from being stored if it raises.
    """
    whole = target.geometry.shard_box(number)

    def produce(old: Shard | None) -> Iterator[Encoded]:
        for box in block if isinstance(block, list) else split_box(whole, block):
            batches = encode_box(target, box, read_box(box), old)
            is_large = math.prod(box_shape(box)) * target.metadata.dtype.itemsize > _LARGE_BYTES
            yield from map(_detached, batches) if is_large else batches
        check()

    commit_shard(target, number, produce, cover)


def _detached(batch: Encoded) -> Encoded:
    """A part keeps its block in memory, and its writer may hold it while the next one is read."""
    return batch._replace(parts=[b"".join(typing.cast("Iterable[memoryview]", batch.parts))])


def encode_box(target: StoredArray, box: Box, values: Any, old: Shard | None) -> Iterator[Encoded]:
    """The chunks of a box that lies within one shard."""
    coder, request = target.coder(writing=True), box_request(box)
    cells = broadcast(coder.to_cells(cast(values, target.metadata.dtype)), request.shape)
    for plan in request.plans(coder, cells):
        for _, first, last in plan.shards:
            yield from encode(target, coder, plan, first, last, old)
