"""The search for chunks and shards.

Each axis has a ladder of lengths that about double. A block starts at the foot of every ladder
and climbs one rung at a time, on the axis where that costs least. Costs are close to convex in
the logarithms of the lengths, so this ends beside the best block without trying them all.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from shardwise.format import limits
from shardwise.format.cached import cached_property
from shardwise.format.geometry import Geometry, Shape, ceil_div
from shardwise.layout.cost_model import Storage, mean_blocks, read_cost
from shardwise.layout.read_patterns import Read

Lengths = tuple[int | None, ...]
Ladders = list[list[int]]

# A shard's size is the geometric mean of this and the array's size. That minimises the sum of two
# costs: the number of files, and the bytes that a small write has to copy.
_BASE_SHARD_BYTES = 32 << 20
# Larger chunks compress better and suit slower readers, so they win if they are nearly as fast.
_NEAR = 1.05
_MAX_PADDING = 1.125
_EMPTY_AXIS_LENGTH = 1 << 20
_MAX_TRIAL_DIVISOR = 1 << 12


@dataclass(frozen=True)
class Needs:
    """All that a layout is chosen from. None stands for a length that is free."""

    shape: Shape
    itemsize: int
    reads: tuple[Read, ...]
    writes: Lengths
    chunks: Lengths
    shards: Lengths | None  # None for one file per chunk.
    storage: Storage
    min_chunk_bytes: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    @cached_property
    def extent(self) -> Shape:
        return extent_of(self.shape)

    def without_writes(self) -> "Needs":
        return replace(self, writes=(None,) * len(self.shape))

    def seconds(self, chunks: Shape, shards: Shape) -> float:
        """The mean time of a read."""
        geometry = Geometry(self.extent, chunks, shards)
        return sum(
            share * read_cost(geometry, self.itemsize, shape, self.storage).seconds
            for shape, share in self.reads
        )


def extent_of(shape: Shape) -> Shape:
    """The shape to plan for: an empty axis is there to grow."""
    return tuple(length or _EMPTY_AXIS_LENGTH for length in shape)


@functools.lru_cache(maxsize=256)
def rank_chunks(needs: Needs) -> tuple[Shape, ...]:
    """The chunks that the search came across, the best first."""
    given_shards = needs.shards or (None,) * len(needs.shape)
    units = [shard or write for shard, write in zip(given_shards, needs.writes, strict=True)]
    ladders = [
        [chunk] if chunk else _chunk_ladder(length, unit)
        for length, chunk, unit in zip(needs.extent, needs.chunks, units, strict=True)
    ]
    widest = tuple(unit or length for unit, length in zip(units, needs.extent, strict=True))

    @functools.cache
    def seconds(chunks: Shape) -> float:
        return needs.seconds(chunks, chunks if needs.shards is None else widest)

    least = needs.min_chunk_bytes / needs.itemsize
    most = max(needs.storage.max_chunk_bytes / needs.itemsize, 2 * least)
    # Lengths that are no powers of two rarely hit the least size, so somewhat less will do.
    least *= 0.9
    path, seen = [_foot(ladders)], set()
    while steps := [step for step in _steps(path[-1], ladders) if math.prod(step) <= most]:
        seen.update(steps)
        path.append(min(steps, key=seconds))
        if math.prod(path[-2]) >= least and seconds(path[-1]) > 1.5 * min(map(seconds, path)):
            break

    least = min(least, math.prod(path[-1]))
    ranked = sorted(
        (chunks for chunks in seen.union(path) if math.prod(chunks) >= least),
        key=lambda chunks: (seconds(chunks), chunks),
    )
    near = [chunks for chunks in ranked if seconds(chunks) <= _NEAR * seconds(ranked[0])]
    best = max(near, key=size_class)
    return (best, *(chunks for chunks in ranked if chunks != best))


def growing_shards(needs: Needs, chunks: Shape) -> Iterator[Shape]:
    """The shards to use for `chunks`, and then ever larger ones, for a budget of files."""
    if needs.shards is None:
        yield chunks
        return
    ladders = [
        [shard] if shard else _shard_ladder(length, chunk, write)
        for length, chunk, shard, write in zip(
            needs.extent, chunks, needs.shards, needs.writes, strict=True
        )
    ]

    def shards_per_read(shards: Shape) -> float:
        return sum(
            share * math.prod(map(mean_blocks, needs.extent, shape, shards))
            for shape, share in needs.reads
        )

    balanced = max(_BASE_SHARD_BYTES, math.isqrt(needs.nbytes * _BASE_SHARD_BYTES))
    usual = min(
        min(balanced, needs.storage.max_shard_bytes) // needs.itemsize,
        needs.storage.max_slots * math.prod(chunks),
    )
    most = limits.MAX_CHUNKS_PER_SHARD * math.prod(chunks)
    shards = _foot(ladders)
    while steps := [step for step in _steps(shards, ladders) if math.prod(step) <= most]:
        larger = min(steps, key=shards_per_read)
        if math.prod(larger) > usual:
            yield shards
        shards = larger
    yield shards


def size_class(block: Shape) -> int:
    return round(math.log2(math.prod(block)))


def _foot(ladders: Ladders) -> Shape:
    return tuple(ladder[0] for ladder in ladders)


def _steps(block: Shape, ladders: Ladders) -> Iterator[Shape]:
    """The blocks one rung up. Later axes come first and so win ties: writers go in C order."""
    for axis, ladder in reversed(list(enumerate(ladders))):
        if block[axis] < ladder[-1]:
            yield (*block[:axis], ladder[ladder.index(block[axis]) + 1], *block[axis + 1 :])


def _chunk_ladder(length: int, unit: int | None) -> list[int]:
    if unit:
        return _up_to(length, _divisor_ladder(unit))

    def evened(size: int) -> int:
        count = ceil_div(length, size)
        return size if count * size <= _MAX_PADDING * length else ceil_div(length, count)

    return _rungs(length, evened)


def _shard_ladder(length: int, chunk: int, write: int | None) -> list[int]:
    count = ceil_div(length, chunk)
    counts = _up_to(count, _divisor_ladder(write // chunk)) if write else _rungs(count, int)
    return [chunk * n for n in counts]


def _divisor_ladder(unit: int) -> list[int]:
    small = [n for n in range(1, min(math.isqrt(unit), _MAX_TRIAL_DIVISOR) + 1) if unit % n == 0]
    divisors = [*small, *(unit // n for n in small)]
    return _rungs(unit, lambda size: min(divisors, key=lambda n: max(n / size, size / n)))


def _rungs(top: int, adjust: Callable[[int], int]) -> list[int]:
    """A length for each power of two below `top`, and `top` itself."""
    return sorted({top, *(adjust(1 << power) for power in range((top - 1).bit_length()))})


def _up_to(length: int, ladder: list[int]) -> list[int]:
    """Without the rungs above the first that covers `length`."""
    return ladder[: 1 + sum(rung < length for rung in ladder)]
