"""Coders run a plan's chunks through their codecs, once the stored bytes are at hand."""

import math
import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwise.engine.foreign import ForeignCodec
from shardwise.format.codecs import Pipeline
from shardwise.format.geometry import Shape
from shardwise.format.metadata import ArrayMetadata
from shardwise.format.selection import Indices
from shardwise.kernel import DamagedChunk, Grid, Plan


class Coder:
    """The kernel does everything. Plans are made by `grid`, over arrays of `dtype`."""

    def __init__(
        self, metadata: ArrayMetadata, pipeline: Pipeline, fill: NDArray[Any], foreign: bool = False
    ) -> None:
        self.geometry, self.dtype = metadata.geometry, fill.dtype
        self.grid = Grid(self.geometry, pipeline, fill.dtype, fill.tobytes(), foreign)
        self.chunk_strides = self.geometry.strides(pipeline.order, fill.itemsize)

    def to_cells(self, values: NDArray[Any]) -> NDArray[Any]:
        """What plans move in place of `values`."""
        return values

    def to_values(self, cells: NDArray[Any]) -> NDArray[Any]:
        return cells

    def decode(self, plan: Plan, first: int, last: int) -> None:
        plan.read(first, last)

    def encode(self, plan: Plan, first: int, last: int) -> tuple[Indices, list[memoryview]]:
        return plan.encode(first, last)


class ForeignCoder(Coder):
    """zarr-python runs the codecs, and the kernel sees uncompressed chunks."""

    def __init__(self, metadata: ArrayMetadata, codec: ForeignCodec, fill: NDArray[Any]) -> None:
        super().__init__(metadata, Pipeline(tuple(range(len(metadata.geometry.shape)))), fill, True)
        self._codec = codec
        self._cell_count = metadata.chunk_nbytes // metadata.dtype.itemsize
        self._uncompressed = np.tile(
            [0, self._cell_count * fill.itemsize], (self.geometry.slots, 1)
        )

    def decode(self, plan: Plan, first: int, last: int) -> None:
        for n in range(first, last):
            self._unpack(plan, n)
            plan.read(n, n + 1)
            plan.release(n, n + 1)

    def encode(self, plan: Plan, first: int, last: int) -> tuple[Indices, list[memoryview]]:
        lengths, parts = np.zeros(last - first, np.int64), []
        for n in range(first, last):
            if plan.cells(n, n + 1) < self._cell_count:
                self._unpack(plan, n)
            for part in plan.encode(n, n + 1)[1]:
                cells = np.frombuffer(part, self.dtype).reshape(self.geometry.chunks)
                parts.append(memoryview(self._codec.encode(self.to_values(cells))))
                lengths[n - first] = len(parts[-1])
            plan.release(n, n + 1)
        return lengths, parts

    def _unpack(self, plan: Plan, n: int) -> None:
        if (data := plan.stored(n)) is None:
            return
        try:
            values = self._codec.decode(data)
        except MemoryError:
            raise
        except Exception as error:  # Each codec has its own kinds.
            key = int(plan.keys(n, n + 1)[0])
            raise DamagedChunk(key, f"its codecs cannot decode it ({error})") from error
        plan.locate(n, n + 1, self._uncompressed)
        plan.supply(n, n + 1, self.to_cells(values).tobytes())


class TextCoder(ForeignCoder):
    """Values of no fixed size. Plans move their numbers in a table, which serves one call."""

    def __init__(self, metadata: ArrayMetadata, codec: ForeignCodec) -> None:
        super().__init__(metadata, codec, np.zeros((), np.int64))
        self._fill = metadata.fill
        self._table, self._used = metadata.fill.reshape(1).copy(), 1
        self._growing = threading.Lock()

    def to_cells(self, values: NDArray[Any]) -> NDArray[Any]:
        with self._growing:
            start, self._used = self._used, self._used + values.size
            if self._used > len(self._table):
                spare = np.empty(self._used, self._table.dtype)
                self._table = np.concatenate([self._table, spare])
            self._table[start : self._used] = values.ravel()
        return np.where(values == self._fill, 0, _numbers(start, values.shape))

    def to_values(self, cells: NDArray[Any]) -> NDArray[Any]:
        return np.reshape(self._table[cells.ravel()], cells.shape)


def _numbers(start: int, shape: Shape) -> Indices:
    return np.arange(start, start + math.prod(shape)).reshape(shape)
