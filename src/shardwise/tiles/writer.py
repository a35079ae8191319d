"""Write an array in small pieces, and each of its shards once."""

from __future__ import annotations

import operator
import os
import threading
import warnings
import weakref
from typing import Any, Self

import numpy as np

from shardwise.array import in_stored_terms, stored_of
from shardwise.engine.resize import with_length
from shardwise.engine.write import broadcast, cast
from shardwise.errors import ArgumentError
from shardwise.format.geometry import box_shape, ceil_div
from shardwise.format.selection import parse_box
from shardwise.opening import open_array
from shardwise.stores import StorageOptions
from shardwise.text import Size, parse_size
from shardwise.tiles.blending import Blend, BlendName, Patch, as_numpy, check_blend
from shardwise.tiles.shard_assembly import ShardAssembler
from shardwise.tiles.tiling import MAX_TILES, Tile, Tiling, grid_for


class TileWriter:
    """Write many boxes or tiles into an array, and store each shard only once.

    Pieces may come in any order and from any thread. They are copied, so you may reuse a buffer.
    Elements that nothing covers keep their values. Use it in a `with` block, or call `close`.

    Args:
        array: An array that is open for writing, or its path.
        tiling: The tiles that `add` will take. Plain boxes need none.
        blend: How overlapping tiles are joined, as in `map_tiles`.
        memory: What waits beyond this budget goes to a temporary file.
        storage_options: Options for a URL.
        fsync: Whether writes wait for the disk.
        locking: Whether writers take locks.

    Examples:
        >>> array = sw.create_array("out.zarr", shape=(4, 6), dtype="uint8")
        >>> with sw.TileWriter(array) as writer:
        ...     writer[:, :2] = 1
        ...     writer[:, 2:5] = 2
        >>> array[0].tolist()
        [1, 1, 2, 2, 2, 0]
    """

    def __init__(
        self,
        array: Any,
        *,
        tiling: Tiling | None = None,
        blend: BlendName = "crop",
        memory: Size = "1GB",
        storage_options: StorageOptions = None,
        fsync: bool = True,
        locking: bool = True,
    ) -> None:
        check_blend(blend)
        self._array = open_array(
            array, "r+", storage_options=storage_options, fsync=fsync, locking=locking
        )
        self._stored = stored = stored_of(self._array)
        self._tiling, self._blend, owned = tiling, None, None
        if tiling is not None:
            grid, owned = grid_for(tiling, stored.geometry)
            self._blend = Blend(blend, grid, stored.metadata.dtype)
            grid.check_size(MAX_TILES)
            self._added = np.zeros(grid.counts, bool)
        elif blend != "crop":
            raise ArgumentError(f"blend={blend!r} needs a tiling, to know which tiles overlap.")
        self._owned = owned
        self._memory, self._room = parse_size(memory, "memory"), stored.geometry.shape
        self._assembler = ShardAssembler(stored, self._memory, self._blend, owned)
        self._process, self._closed = os.getpid(), False
        self._writes, self._idle = 0, threading.Condition()
        # Unlike `__del__`, this runs no code for a closed writer, and so swallows no Ctrl-C.
        self._warning = weakref.finalize(self, _warn_unclosed, str(stored.store), self._process)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        elif os.getpid() == self._process and self._stop_writes():
            self._assembler.abandon()

    def __setitem__(self, box: Any, values: Any) -> None:
        """Assign to integers and step-1 slices as NumPy would. The last write wins."""
        if self._blend and self._blend.mixes:
            raise ArgumentError(f"With blend={self._blend.name!r}, use add(tile, values).")
        if self._tiling is None and stored_of(self._array) is not self._stored:
            self._follow_resize()
        cells, shape = parse_box(box, self._stored.geometry.shape)
        if (owned := self._owned) is not None and not all(
            shard in owned for shard in self._stored.geometry.shards_touched(cells)
        ):
            raise ArgumentError(f"The box {box} reaches outside the shards of this partition.")
        values = as_numpy(values) if hasattr(values, "detach") else values
        values = cast(in_stored_terms(self._array, values), self._stored.metadata.dtype)
        if values.shape != shape or len(shape) < len(cells):
            values = broadcast(values, shape).reshape(box_shape(cells))
        self._write(Patch(cells, values))

    def add(self, tile: Tile, values: Any) -> None:
        """Write one tile of the tiling.

        Args:
            tile: Which tile it is. Each is added once.
            values: The whole tile, with its overlap.

        Examples:
            >>> array = sw.create_array("out.zarr", shape=(4, 6), dtype="uint8")
            >>> tiling = sw.Tiling(array, tile=(4, 4), overlap=2)
            >>> with sw.TileWriter(array, tiling=tiling) as writer:
            ...     for number, tile in enumerate(tiling, 1):
            ...         writer.add(tile, np.full((4, 4), number))
            >>> array[0].tolist()
            [1, 1, 1, 2, 2, 2]
        """
        if (blend := self._blend) is None:
            raise ArgumentError("add needs a writer with a tiling: TileWriter(array, tiling=...).")
        if not (
            isinstance(tile, Tile)
            and len(tile.coords) == self._added.ndim
            and all(map(operator.lt, tile.coords, self._added.shape))
            and tile == blend.grid.at(tile.coords)
        ):
            raise ArgumentError(f"The writer's tiling has no {tile}.")
        piece = blend.piece(tile, as_numpy(values))
        self._write(piece, tile)

    def close(self) -> None:
        """Commit what is left, and wait until all is stored.

        Examples:
            >>> array = sw.create_array("out.zarr", shape=(4, 6), dtype="uint8")
            >>> writer = sw.TileWriter(array)
            >>> writer[0, 0] = 7
            >>> writer.close()
            >>> int(array[0, 0])
            7
        """
        if not self._stop_writes():
            return
        self._assembler.close()
        if self._tiling and self._blend and self._blend.mixes:
            missing = (tile for tile in self._tiling if not self._added[tile.coords])
            if first := next(missing, None):
                raise ArgumentError(
                    f"Blending needs every tile, but {1 + sum(1 for _ in missing):,} never came, "
                    f"starting with {first}. The shards that they touch were left as they were."
                )

    def _follow_resize(self) -> None:
        """Axes that grow get room to spare, so that their shards are still written about once."""
        self._check_process()
        with self._idle:
            self._idle.wait_for(lambda: not self._writes)
            self._stored = roomy = stored_of(self._array)
            shape, shards = roomy.geometry.shape, roomy.geometry.shards
            if self._closed or all(map(operator.le, shape, self._room)):
                return
            for axis, (length, room, shard) in enumerate(
                zip(shape, self._room, shards, strict=True)
            ):
                spare = ceil_div(2 * length, shard) * shard
                roomy = with_length(roomy, axis, spare if length > room else room)
            self._assembler.close()
            self._assembler, self._room = ShardAssembler(roomy, self._memory), roomy.geometry.shape

    def _write(self, piece: Patch, tile: Tile | None = None) -> None:
        self._check_process()
        with self._idle:
            if self._closed:
                raise ArgumentError(f"The TileWriter for {self._stored.store} is closed.")
            if tile:
                if self._added[tile.coords]:
                    raise ArgumentError(f"The {tile} was added twice.")
                self._added[tile.coords] = True
            self._writes += 1
        try:
            self._assembler.add(piece)
        finally:
            with self._idle:
                self._writes -= 1
                self._idle.notify_all()

    def _check_process(self) -> None:
        if os.getpid() != self._process:
            raise ArgumentError("A TileWriter serves one process. Open one in each.")

    def _stop_writes(self) -> bool:
        """Wait for the writes of other threads. False if the writer was closed before."""
        self._check_process()
        with self._idle:
            was_open, self._closed = not self._closed, True
            self._warning.detach()
            self._idle.wait_for(lambda: not self._writes)
        return was_open


def _warn_unclosed(place: str, process: int) -> None:
    if process == os.getpid():
        warnings.warn(
            f"The TileWriter for {place} was never closed, so its incomplete shards were not "
            "written. Use it in a `with` block.",
            stacklevel=3,
        )
