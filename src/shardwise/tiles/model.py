"""Read tiles ahead, pass them through a function, and write them behind."""

import math
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwise.engine.crops import read_crops
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import ArgumentError
from shardwise.format.geometry import Box, Shape
from shardwise.jobs.shard_log import ShardLog
from shardwise.jobs.source import Source
from shardwise.text import format_size
from shardwise.threads import batched, prefetched
from shardwise.tiles.blending import Blend, as_numpy
from shardwise.tiles.shard_assembly import Assembler
from shardwise.tiles.tiling import Tile

# Small batches are read several at a time, so that the chunks which they share are decoded once.
_READ_BYTES = 4 << 20
_READS_AHEAD = 2

Results = Iterator[tuple[Tile, NDArray[Any]]]


@dataclass(frozen=True)
class Model:
    """The user's function, and the tiles of the source that it is given."""

    fn: Callable[[NDArray[Any]], Any]
    source: StoredArray
    tile: Shape
    batch_size: int
    memory: int

    def __post_init__(self) -> None:
        if self.nbytes > self.memory:
            raise ArgumentError(
                f"Batches of {self.batch_size} tiles of {self.tile} need {format_size(self.nbytes)}"
                f", but memory is {format_size(self.memory)}. Allow more, or use smaller ones."
            )

    @property
    def nbytes(self) -> int:
        """What is being read, what the function has, and as much again for its result."""
        return (_READS_AHEAD + 2) * self._batches_per_read * self._batch_nbytes

    def results(self, tiles: Iterable[Tile]) -> Results:
        """The function runs in the caller's thread, where `torch.no_grad` and its like hold."""
        groups = batched(tiles, self._batches_per_read * self.batch_size)
        with closing(prefetched(self._read, groups, _READS_AHEAD)) as reads:
            for group, stack in reads:
                for at in range(0, len(group), self.batch_size):
                    batch = group[at : at + self.batch_size]
                    yield from zip(batch, self._call(batch, stack[at:][: len(batch)]), strict=True)

    @property
    def _batch_nbytes(self) -> int:
        return self.batch_size * math.prod(self.tile) * self.source.metadata.dtype.itemsize

    @property
    def _batches_per_read(self) -> int:
        return max(1, min(_READ_BYTES, self.memory // 16) // self._batch_nbytes)

    def _read(self, tiles: list[Tile]) -> tuple[list[Tile], NDArray[Any]]:
        origins = np.array([[part.start for part in tile.source] for tile in tiles], np.int64)
        return tiles, read_crops(self.source, origins, self.tile, None, "reflect")

    def _call(self, tiles: list[Tile], stack: NDArray[Any]) -> NDArray[Any]:
        try:
            result = as_numpy(self.fn(stack))
        except Exception as error:
            error.add_note(f"map_tiles: fn failed on the batch that starts with {tiles[0]}.")
            raise
        if result.ndim != stack.ndim or len(result) != len(stack):
            raise ArgumentError(
                f"fn returned shape {result.shape} for the batch of shape {stack.shape} that "
                f"starts with {tiles[0]}. It must keep every axis, the batch's included."
            )
        return result


@dataclass(frozen=True)
class Stitcher:
    """The model, and where its results go."""

    model: Model
    target: StoredArray
    blend: Blend
    source: Source

    def tiles_for(
        self, shards: Container[int], box: Box | None = None, *, backward: bool = False
    ) -> Iterator[Tile]:
        """The tiles that these shards need, all of which lie in `box`."""
        touched = self.target.geometry.shards_touched
        return (
            tile
            for tile in self.blend.grid.tiles(box, backward=backward)
            if any(shard in shards for shard in touched(self.blend.reach(tile)))
        )

    def write(self, results: Results, shards: Container[int], log: ShardLog) -> None:
        @contextmanager
        def committing(shard: int) -> Iterator[None]:
            self.source.check()  # First, since an opened target holds values that must not be lost.
            log.check()
            yield
            log.finish("", [shard], None)

        memory = self.model.memory - self.model.nbytes
        with Assembler(self.target, memory, self.blend, shards, committing) as assembler:
            for tile, values in results:
                assembler.add(self.blend.piece(tile, values))
