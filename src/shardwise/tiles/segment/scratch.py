"""The first pass: each tile's own labels, set aside until all tiles have been seen.

A tile has a *section* of runs for the cells that it keeps, and two for each joined axis: the
*faces* that it shares with the tiles before and after it. The tiles that the function is called on
are the *rows*. A file, or *pack*, holds the sections of some rows, after a table of them.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from shardwise.errors import ArgumentError, CorruptDataError
from shardwise.format.geometry import Box, ceil_div, intersect, relative_to
from shardwise.format.selection import Indices
from shardwise.jobs.shard_log import ShardLog
from shardwise.jobs.source import Source
from shardwise.kernel._runs import runs_of
from shardwise.stores.base import Part, Store
from shardwise.stores.local.files import joined
from shardwise.threads import Background, map_all
from shardwise.tiles.model import Model, place_of
from shardwise.tiles.segment.runs import LabelRuns, renumbered
from shardwise.tiles.tiling import Tile, TileGrid

FOLDER = ".shardwise-objects"

_PACK_CELLS, _PACK_TILES = 4 << 20, 4096
_CHECKSUM_BYTES = 8


def joined_axes(grid: TileGrid) -> list[int]:
    return [n for n, axis in enumerate(grid.axes) if axis.size > 1 and axis.count > 1]


@dataclass(frozen=True, eq=False)
class Scratch:
    """Of one image."""

    store: Store
    grid: TileGrid  # Of its labels.
    numbers: range | Indices  # The tile of each row.

    @property
    def pack_rows(self) -> int:
        return max(1, min(_PACK_TILES, _PACK_CELLS // math.prod(self.grid.tile)))

    @property
    def packs(self) -> range:
        return range(ceil_div(len(self.numbers), self.pack_rows))

    def numbers_in(self, pack: int) -> list[int]:
        return list(map(int, self.numbers[pack * self.pack_rows :][: self.pack_rows]))

    def fill(
        self,
        model: Model,
        sources: list[Source],
        packs: Iterable[int],
        log: ShardLog,
        advance: Callable[[int], None],
    ) -> None:
        """Call the function for those of the packs that are unfinished."""
        name, wanted = f"{model.image.path}/{FOLDER}", list(packs)
        left = log.left(name, wanted)
        advance(sum(len(self.numbers_in(pack)) for pack in set(wanted) - set(left)))

        def commit(pack: int, tiles: list[list[LabelRuns]]) -> None:
            parts = _packed(tiles)
            for source in sources:
                source.check()
            log.check()
            self.store.put(_key(pack), parts)
            log.finish(name, [pack], None)

        def labelled() -> Iterator[list[LabelRuns]]:
            ahead, behind = itertools.tee(itertools.chain.from_iterable(map(self.numbers_in, left)))
            for number, values in zip(behind, model.results(ahead), strict=True):
                assert values
                yield self._sections(model, number, values[0])

        encoded = labelled()
        workers = min(4, self.store.concurrency)
        committers = Background(workers, workers + 1)
        try:
            for pack in left:
                tiles = list(itertools.islice(encoded, len(self.numbers_in(pack))))
                advance(len(tiles))
                committers.submit(functools.partial(commit, pack, tiles))
            committers.wait()
        finally:
            committers.stop()

    def load(self) -> "Sections":
        width = 2 + 2 * (1 + 2 * len(joined_axes(self.grid)))

        def table(pack: int) -> Indices:
            data = self.read(pack, 0, 8 * width * len(self.numbers_in(pack)) + _CHECKSUM_BYTES)
            return np.frombuffer(data, "<i8").reshape(-1, width)

        tables = map_all(table, self.packs, self.store.concurrency)
        rows = np.concatenate([np.zeros((0, width), np.int64), *tables])
        spans = rows[:, 2:].reshape(len(rows), width // 2 - 1, 2)
        return Sections(self, np.asarray(self.numbers, np.int64), rows[:, 0], rows[:, 1], spans)

    def read(self, pack: int, start: int, stop: int) -> memoryview:
        found = self.store.read(_key(pack), start, stop)
        data = memoryview(found.data if found else b"")
        if xxhash.xxh3_64_digest(content := data[:-_CHECKSUM_BYTES]) != data[-_CHECKSUM_BYTES:]:
            raise CorruptDataError(
                f"{self.store}/{_key(pack)}, which held the objects of some tiles, is missing or "
                "damaged. Start again with overwrite."
            )
        return content

    def _sections(self, model: Model, number: int, labels: NDArray[Any]) -> list[LabelRuns]:
        """The function may reuse its memory, and finding the runs is quicker than a copy."""
        check_labels(labels.shape, labels.dtype, self.grid, lambda: model.name(number))
        tile = self.grid.numbered(number)
        boxes = (tile.target, *self._faces(tile))
        sections = [LabelRuns(*runs_of(labels[relative_to(box, tile.source)])) for box in boxes]
        if (least := min(runs.objects.min(initial=0) for runs in sections)) < 0:
            raise ArgumentError(
                f"fn returned the id {least} for {model.name(number)}. Expected 0 for background, "
                "and positive ids."
            )
        return sections

    def _faces(self, tile: Tile) -> Iterator[Box]:
        """Where there is no neighbour, the box is empty."""
        inside = self.grid.inside(tile)
        for number in joined_axes(self.grid):
            axis = self.grid.axes[number]
            for other in (tile.coords[number] - 1, tile.coords[number] + 1):
                if 0 <= other < axis.count:
                    yield intersect(
                        inside, (*inside[:number], axis.source(other), *inside[number + 1 :])
                    )
                else:
                    yield (slice(inside[0].start, inside[0].start), *inside[1:])


@dataclass(frozen=True, eq=False)
class Sections:
    """A finished scratch, with a row for each tile. Each numbers its own objects from 1."""

    scratch: Scratch
    numbers: Indices
    kept: Indices  # How many objects keep a cell. They come first.
    total: Indices
    spans: Indices  # The start and the stop of each section in its pack.

    def row_of(self, number: int) -> int | None:
        return place_of(number, self.numbers)

    def holds(self, row: int, section: int) -> bool:
        """A section of only background is not stored."""
        return bool(self.spans[row, section, 1])

    def runs(self, row: int, section: int = 0) -> LabelRuns:
        data = self.scratch.read(row // self.scratch.pack_rows, *self.spans[row, section].tolist())
        return LabelRuns(*np.frombuffer(data, "<u4").reshape(2, -1))


def check_labels(
    shape: tuple[int, ...], dtype: np.dtype[np.generic], grid: TileGrid, name: Callable[[], str]
) -> None:
    if dtype.kind not in "iu":
        raise ArgumentError(
            f"fn returned {dtype} for {name()}. Expected an integer for each object, and 0 for "
            "background; scipy.ndimage.label makes those from a mask."
        )
    if shape != grid.tile:
        raise ArgumentError(f"fn returned shape {shape} for {name()}; expected {grid.tile}.")


def _key(pack: int) -> str:
    return f"pack-{pack}"


def _packed(tiles: list[list[LabelRuns]]) -> list[Part]:
    width = 2 + 2 * len(tiles[0])
    table, parts, at = [], [], 8 * width * len(tiles) + _CHECKSUM_BYTES
    for kept, *faces in tiles:
        *counts, sections = renumbered(kept, faces)
        table += counts
        for runs in sections:
            if runs.objects.any():
                parts.append(_sealed(np.array(runs, "<u4").tobytes()))
                table += [at, at := at + len(parts[-1])]
            else:
                table += [0, 0]
    return list(joined([_sealed(np.array(table, "<i8").tobytes()), *parts]))


def _sealed(data: bytes) -> bytes:
    return data + xxhash.xxh3_64_digest(data)
