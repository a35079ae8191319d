"""Epochs that visit each origin of a grid once, in an order that takes no memory."""

import math
from numbers import Integral

import numpy as np
from numpy.typing import NDArray

from shardwise.crops.image import CropSource
from shardwise.crops.pool import Draw, Pool
from shardwise.errors import ArgumentError
from shardwise.format.axes import PerAxis, shape_per_axis
from shardwise.format.geometry import Shape, box_shape, ceil_div
from shardwise.format.selection import Indices

_MAX_ORIGINS = 1 << 62
_ROUNDS = 8


class StridedOrigins:
    """An epoch has `batches` for each rank. Its *steps* are the batches of all ranks in turn."""

    def __init__(self, pool: Pool, stride: PerAxis, batch_size: int, world_size: int) -> None:
        sources = pool.sources
        self._strides = np.array([_strides(stride, each) for each in sources], np.int64)
        spare = [np.subtract(box_shape(each.window), each.crop) for each in sources]
        self._last = np.maximum(0, spare)
        self._overhangs = np.array([each.overhang for each in sources])
        self._counts = 1 - (-self._last // self._strides)
        totals = [math.prod(counts) for counts in self._counts.tolist()]
        self._total = sum(totals)
        if self._total > _MAX_ORIGINS:
            raise ArgumentError(f"stride={stride!r} gives {self._total:,} crops; choose a larger.")
        self._firsts = np.cumsum([0, *totals[:-1]])
        self.batches = ceil_div(self._total, batch_size * world_size)
        self._batch_size, self._steps = batch_size, self.batches * world_size

    def draw(self, seed: int, epoch: int, step: int) -> Draw:
        keys = np.random.SeedSequence(seed, spawn_key=(epoch,)).generate_state(_ROUNDS, np.uint64)
        if self._total < self._steps:  # Only a repeat keeps a batch from being empty.
            turns = np.array([step % self._total])
        else:
            turns = np.arange(self._first_turn(step), self._first_turn(step + 1))
        numbers = _shuffled(turns, self._total, keys)
        picks = self._firsts.searchsorted(numbers, "right") - 1
        rest, counts = numbers - self._firsts[picks], self._counts[picks]
        coords = np.empty_like(counts)
        for axis in range(counts.shape[1]):
            rest, coords[:, axis] = np.divmod(rest, counts[:, axis])
        origins = np.minimum(coords * self._strides[picks], self._last[picks])
        return picks, origins + self._overhangs[picks]

    def _first_turn(self, step: int) -> int:
        """Batches are full for as long as an origin is left for each later one."""
        return min(step * self._batch_size, self._total - (self._steps - step))


def _strides(stride: PerAxis, source: CropSource) -> Shape:
    """One number must not step over planes or channels that are cropped one at a time."""
    steps = shape_per_axis(stride, source.crop, source.names, "stride")
    if isinstance(stride, Integral) and max(source.crop, default=1) > 1:
        return tuple(step if n > 1 else 1 for step, n in zip(steps, source.crop, strict=True))
    return steps


def _shuffled(turns: Indices, count: int, keys: NDArray[np.unsignedinteger]) -> Indices:
    """What a permutation of `range(count)` has at these places.

    A Feistel network permutes all numbers of so many bits. It is applied again to those that
    come out too large, which leaves a permutation of the others.
    """
    half = max(2, ceil_div(count.bit_length(), 2))
    numbers, pending = turns.astype(np.uint64), np.ones(len(turns), bool)
    while pending.any():
        high, low = np.divmod(numbers[pending], np.uint64(1 << half))
        for key in keys:
            mixed = (low ^ key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> 32)) * np.uint64(0xD6E8FEB86659FD93)
            high, low = low, high ^ (mixed >> (64 - half))
        numbers[pending] = (high << half) | low
        pending = numbers >= count
    return numbers.astype(np.int64)
