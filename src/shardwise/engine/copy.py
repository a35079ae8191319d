"""Fill whole shards from anything that can be sliced, a bounded block at a time."""

import math
import typing
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from shardwise.engine.commit import Cover, Encoded, commit_shard
from shardwise.engine.plans import box_request
from shardwise.engine.shards import Shard
from shardwise.engine.stored import StoredArray
from shardwise.engine.write import broadcast, cast, encode
from shardwise.format.geometry import Box, Shape, box_shape, split_box

_LARGE_BYTES = 8 << 20


def copy_shard(
    target: StoredArray,
    number: int,
    read_box: Callable[[Box], Any],
    block: Shape | list[Box],
    cover: Cover,
) -> None:
    """One block is in memory at a time.

    `block` is a multiple of the target's chunks, or lists the only blocks that hold anything.
    """
    whole = target.geometry.shard_box(number)

    def produce(old: Shard | None) -> Iterator[Encoded]:
        for box in block if isinstance(block, list) else split_box(whole, block):
            batches = encode_box(target, box, read_box(box), old)
            is_large = math.prod(box_shape(box)) * target.metadata.dtype.itemsize > _LARGE_BYTES
            yield from map(_detached, batches) if is_large else batches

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


def copy_block(target: StoredArray, nbytes: int) -> Shape:
    """The most chunks of a shard that fit in `nbytes` (at least one), filling last axes first."""
    geometry = target.geometry
    spans = tuple(map(min, geometry.chunks_per_shard, geometry.chunk_grid))
    counts = _counts(nbytes // target.metadata.chunk_nbytes, spans)
    axes = zip(counts, spans, geometry.chunks, geometry.shards, strict=True)
    return tuple(shard if count >= span else count * chunk for count, span, chunk, shard in axes)


def shard_block(target: StoredArray, nbytes: int) -> Shape:
    """The most whole shards that fit in `nbytes` (at least one), filling last axes first."""
    counts = _counts(nbytes // max(1, target.shard_nbytes), target.geometry.shard_grid)
    return tuple(n * shard for n, shard in zip(counts, target.geometry.shards, strict=True))


def _counts(total: int, grid: Shape) -> list[int]:
    """How many of a grid's blocks to take along each axis, for at most `total` or else one."""
    counts: list[int] = []
    for length in reversed(grid):
        counts.insert(0, max(1, min(total, length)))
        total //= counts[0]
    return counts
