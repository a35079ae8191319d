"""How to cut a copy into blocks that fit in memory and reread the source as little as possible."""

import functools
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardwise.engine.stored_array import StoredArray
from shardwise.format.geometry import Geometry, Shape, c_strides, ceil_div, grid_shape

# Buffers that do not grow with the data may exceed the budget by this much, so that small budgets
# work. With the interpreter and the index cache, it stays under the 300 MB that we promise.
SLACK_BYTES = 100_000_000
# What the engine encodes per thread before writing, and keeps for each chunk and each slot.
_BATCH_BYTES, _BYTES_PER_CHUNK, _BYTES_PER_SLOT = 2 << 20, 200, 40


@dataclass(frozen=True)
class Copy:
    """All that decides the cost of filling one array from another."""

    target: Geometry
    source_chunks: Shape
    itemsize: int
    threads: int = 1
    in_parallel: bool = True  # Whether all threads decode source chunks, each into its own buffer.
    held_per_byte: int = 1  # What reading a block holds, for each of the block's bytes.
    comfortable_bytes: int = 1 << 20  # A larger block than this must save rereading.
    fixed_bytes: int = 0  # What a task holds whatever its block, such as parts of an upload.
    is_in_place: bool = False  # A task's shards need room, so it spans at most one source chunk.

    def nbytes(self, block: Shape) -> int:
        return self.itemsize * math.prod(map(min, block, self.target.shape))

    def memory(self, block: Shape, workers: int) -> int:
        """The smallest budget with which `workers` tasks can each hold such a block."""
        inside, nbytes = tuple(map(min, block, self.target.shape)), self.nbytes(block)
        decoded = self._most_source_chunks(inside) if self.in_parallel else 1
        encoded = math.prod(grid_shape(inside, self.target.chunks))
        lanes = min(self.threads, 1 + self.threads // workers)
        buffers = (
            2 * self.itemsize * math.prod(self.source_chunks) * min(lanes, decoded)
            + 3 * self.itemsize * math.prod(self.target.chunks) * min(lanes, encoded)
            + 2 * min(nbytes, self.threads * _BATCH_BYTES)
            + _BYTES_PER_CHUNK * (decoded + encoded)
            + _BYTES_PER_SLOT * self.target.slots
            + self.fixed_bytes
        )
        cells = workers * self.held_per_byte * nbytes
        total = cells + workers * buffers - SLACK_BYTES
        return total if block == self.target.chunks else max(total, cells)

    def rereads(self, block: Shape) -> float:
        """How often a source chunk is decoded, on average."""
        return math.prod(
            map(_rereads, self.target.shape, self.source_chunks, block, self.task(block))
        )

    def task(self, block: Shape) -> Shape:
        """The shards that one task owns: one, or those of a block that is larger."""
        return tuple(map(max, block, self.target.shards))

    def _most_source_chunks(self, block: Shape) -> int:
        return math.prod(
            min(ceil_div(length, chunk), ceil_div(size + chunk - math.gcd(size, chunk), chunk))
            for length, chunk, size in zip(
                self.target.shape, self.source_chunks, block, strict=True
            )
        )


@functools.lru_cache(256)
def choose_block(copy: Copy, memory: int, workers: int) -> Shape | None:
    """A part of a shard, or several whole shards. None if not even one chunk fits."""
    chunks, shards = copy.target.chunks, copy.target.shards
    if copy.memory(chunks, workers) > memory:
        return None
    part = _grown(copy, chunks, shards, memory, workers)
    if copy.memory(shards, workers) > memory or copy.rereads(part) < 1.1:
        return part
    most = copy.target.shape
    most = tuple(map(min, most, copy.source_chunks)) if copy.is_in_place else most
    several = _grown(copy, shards, tuple(map(round_up, most, shards)), memory, workers)
    return several if copy.rereads(several) < 0.9 * copy.rereads(part) else part


def round_up(length: int, unit: int) -> int:
    return max(1, ceil_div(length, unit)) * unit


def with_length(block: Shape, axis: int, length: int) -> Shape:
    return (*block[:axis], length, *block[axis + 1 :])


def _grown(copy: Copy, unit: Shape, limit: Shape, memory: int, workers: int) -> Shape:
    """Grow a block by the steps that save most rereading, then to a comfortable size."""

    def saving(larger: Shape) -> float:
        growth = math.log(copy.nbytes(larger) / copy.nbytes(block))
        return math.log(copy.rereads(block) / copy.rereads(larger)) / growth

    def is_comfortable(larger: Shape) -> bool:
        small = copy.nbytes(larger) <= max(
            copy.comfortable_bytes, _BATCH_BYTES * copy.threads // workers
        )
        return small and saving(larger) > -1e-9

    # While a block is as wide as the chunks on both sides, they lie whole and contiguous in it,
    # and the kernel decodes and encodes them in place.
    stays_narrow = copy.source_chunks[-1:] == unit[-1:]
    block = unit
    while True:
        steps = [
            larger
            for larger in _steps(copy, block, unit, limit)
            if copy.nbytes(larger) > copy.nbytes(block) and copy.memory(larger, workers) <= memory
        ]
        if steps and saving(best := max(steps, key=saving)) > 0.02:
            block = best
        elif comfortable := next(filter(is_comfortable, steps[:: -1 if stays_narrow else 1]), None):
            block = comfortable
        else:
            return block


def _steps(copy: Copy, block: Shape, unit: Shape, limit: Shape) -> Iterator[Shape]:
    """Larger blocks that are worth a look, last axes first."""
    for axis in reversed(range(len(block))):
        size, chunk = block[axis], copy.source_chunks[axis]
        lengths = (2 * size, size * 5 // 4, chunk, math.lcm(size, chunk), limit[axis])
        for length in dict.fromkeys(min(limit[axis], round_up(n, unit[axis])) for n in lengths):
            yield with_length(block, axis, length)


@functools.lru_cache(4096)
def _rereads(length: int, chunk: int, block: int, task: int) -> float:
    """Along one axis, where each border of a block or a task may cut a source chunk in two."""

    def cuts(step: int) -> int:
        return ceil_div(length, step) - ceil_div(length, math.lcm(step, chunk))

    return 1 + (cuts(block) + cuts(task) - cuts(math.lcm(block, task))) / ceil_div(length, chunk)


GAP_BYTES = 16 << 10  # Reading this much in vain costs about as much as one more call.


def largest_block(grid: Shape, count: int) -> Shape:
    """The largest block of at most `count` cells (at least one) that follow on in C order."""
    lengths = [max(1, length) for length in grid]
    spans = zip(lengths, c_strides(lengths), strict=True)
    return tuple(max(1, min(length, count // stride)) for length, stride in spans)


def run_of_cells(shape: Shape, dtype: np.dtype[Any], nbytes: int = GAP_BYTES) -> Shape:
    """The most cells that fit in `nbytes`."""
    return largest_block(shape, nbytes // max(1, dtype.itemsize))


def run_of_chunks(array: StoredArray, nbytes: int) -> Shape:
    """The most chunks of one shard that fit in `nbytes`."""
    geometry = array.geometry
    spans = tuple(map(min, geometry.chunks_per_shard, geometry.chunk_grid))
    counts = largest_block(spans, nbytes // array.metadata.chunk_nbytes)
    axes = zip(counts, spans, geometry.chunks, geometry.shards, strict=True)
    return tuple(shard if count >= span else count * chunk for count, span, chunk, shard in axes)


def run_of_shards(array: StoredArray, nbytes: int) -> Shape:
    """The most whole shards that fit in `nbytes`."""
    counts = largest_block(array.geometry.shard_grid, nbytes // max(1, array.shard_nbytes))
    return tuple(map(operator.mul, counts, array.geometry.shards))
