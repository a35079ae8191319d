"""Put the tiles of images into their targets, on one machine or on a cluster.

On one machine an image's tiles form one stream, so each is made once. On a cluster a task is a
*region* of whole shards, and the tiles on its border are made on both sides. All targets of an
image have the same lengths along the tiled axes, and a *span* is a box on those axes alone.
"""

import functools
import itertools
from bisect import bisect_right
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np

from shardwise.engine.list_shards import list_array
from shardwise.engine.stored_array import StoredArray
from shardwise.format.geometry import Box, Geometry, box_shape, ceil_div, ravel
from shardwise.format.selection import Indices
from shardwise.jobs.journal import Journal
from shardwise.jobs.runner import Job, progress_bar
from shardwise.jobs.shard_log import ShardLog
from shardwise.jobs.source import Source
from shardwise.tiles.blending import Blend, BlendName, Patch
from shardwise.tiles.shard_assembly import ShardAssembler
from shardwise.tiles.targets import TiledResult
from shardwise.tiles.tiling import AxisTiles

# A region is at least this many tiles long, so that most of its tiles are its own.
_REGION_TILES = 3

# For each tile's number a piece for each output, or None for the fill value.
Produce = Callable[[Iterable[int]], Iterator[list[Patch] | None]]


@dataclass(frozen=True)
class Output:
    name: str  # In the journal.
    stored: StoredArray
    blend: Blend
    shards: frozenset[int] | None  # The only ones that need writing. None for all.
    check: Callable[[], None] | None = None  # Raises if a claim besides the journal's is lost.

    @classmethod
    def of(
        cls,
        name: str,
        placed: TiledResult,
        blend: BlendName,
        live: Indices | None,
        check: Callable[[], None] | None = None,
    ) -> "Output":
        """Tiles that are not `live` hold the fill value."""
        stored, shards = placed.stored, None
        mixing = Blend(blend, placed.grid, stored.metadata.dtype)
        if live is not None:
            boxes = (mixing.reach(placed.grid.numbered(number)) for number in live.tolist())
            old = [] if placed.is_new else list_array(stored).shards.tolist()
            touched = itertools.chain.from_iterable(map(stored.geometry.shards_touched, boxes))
            shards = frozenset(itertools.chain(old, touched))
        return cls(name, stored, mixing, shards, check)

    @property
    def tiled_axes(self) -> list[AxisTiles]:
        grid = self.blend.grid
        return [axis for axis, whole in zip(grid.axes, grid.whole_axes, strict=True) if not whole]

    def span(self, box: Box) -> Box:
        axes = zip(box, self.blend.grid.whole_axes, strict=True)
        return tuple(part for part, whole in axes if not whole)

    def box(self, span: Box) -> Box:
        grid, parts = self.blend.grid, iter(span)
        axes = zip(grid.shape, grid.whole_axes, strict=True)
        return tuple(slice(0, length) if whole else next(parts) for length, whole in axes)

    def shards_under(self, span: Box) -> Iterator[int]:
        return self.stored.geometry.shards_touched(self.box(span))

    def blank(self, number: int) -> Patch:
        tile = self.blend.grid.numbered(number)
        box = self.blend.reach(tile)
        return Patch(box, np.broadcast_to(self.stored.metadata.fill, box_shape(box)), tile.coords)


@dataclass(frozen=True)
class _Unfinished:
    """An output's shards that are left, of which there may be millions."""

    output: Output
    log: ShardLog

    def __contains__(self, shard: object) -> bool:
        shards = self.output.shards
        assert isinstance(shard, int)
        return (shards is None or shard in shards) and bool(
            self.log.left(self.output.name, [shard])
        )


@dataclass(frozen=True)
class Stitcher:
    """The tiles of one image, and where they go."""

    produce: Produce
    outputs: list[Output]
    sources: list[Source]
    memory: int  # For what waits to be written.
    # A last tile shifts onto cells of those before it, so in place it must be read first.
    backward: bool = False

    @property
    def tile_count(self) -> int:
        return len(self.outputs[0].blend.grid)

    @property
    def regions(self) -> Geometry:
        """The tiled axes, as if regions were their shards."""
        alike = list(zip(*(output.tiled_axes for output in self.outputs), strict=True))
        lengths = tuple(
            max(
                a.shard * ceil_div(1 if a.size == 1 else _REGION_TILES * a.size, a.shard)
                for a in axes
            )
            for axes in alike
        )
        return Geometry(tuple(axes[0].length for axes in alike), lengths, lengths)

    def stream(self, log: ShardLog, advance: Callable[[int], None]) -> None:
        """Write all that is left."""
        left = [_Unfinished(output, log) for output in self.outputs]
        is_all = all(out.shards is None and not log.done(out.name) for out in self.outputs)
        if is_all:
            grid = self.outputs[0].blend.grid
            numbers = (ravel(at, grid.counts) for at in grid.order(backward=self.backward))
            self._write(numbers, [None] * len(left), log, advance)
        else:
            advance(self.tile_count - sum(1 for _ in self._tiles(left)))
            self._write(self._tiles(left), left, log, advance)

    def write_region(self, number: int, log: ShardLog) -> None:
        """A region has the shards that start in it."""
        region, left = self.regions.shard_box(number), []
        for output in self.outputs:
            own = tuple(
                slice(*(ceil_div(end, axis.shard) * axis.shard for end in (part.start, part.stop)))
                for part, axis in zip(
                    self.regions.shard_box(number), output.tiled_axes, strict=True
                )
            )
            left.append(
                set(filter(_Unfinished(output, log).__contains__, output.shards_under(own)))
            )
            region = tuple(
                slice(a.start, max(a.stop, b.stop)) for a, b in zip(region, own, strict=True)
            )
        if any(left):
            self._write(self._tiles(left, region), left, log, lambda _: None)

    def _tiles(self, shards: Sequence[Container[int]], span: Box | None = None) -> Iterator[int]:
        """The numbers of the tiles that these shards of each output need. They lie in `span`."""
        first = self.outputs[0]

        def is_wanted(box: Box) -> bool:
            return any(
                shard in wanted
                for output, wanted in zip(self.outputs, shards, strict=True)
                for shard in output.shards_under(first.span(box))
            )

        grid, box = first.blend.grid, None if span is None else first.box(span)
        tiles = map(grid.at, grid.order(box, backward=self.backward, is_wanted=is_wanted))
        return (ravel(t.coords, grid.counts) for t in tiles if is_wanted(first.blend.reach(t)))

    def _write(
        self,
        numbers: Iterable[int],
        shards: Sequence[Container[int] | None],
        log: ShardLog,
        advance: Callable[[int], None],
    ) -> None:
        @contextmanager
        def committing(output: Output, shard: int) -> Iterator[None]:
            for source in self.sources:
                source.check()  # First, since an opened target holds values that must not be lost.
            log.check()
            if output.check:
                output.check()
            yield
            log.finish(output.name, [shard], None)

        with ExitStack() as stack:
            memory, assemblers = self.memory // len(self.outputs), []
            for out, owned in zip(self.outputs, shards, strict=True):
                guard = functools.partial(committing, out)
                assembler = ShardAssembler(out.stored, memory, out.blend, owned, guard)
                assemblers.append(stack.enter_context(assembler))
            ahead, behind = itertools.tee(numbers)
            for number, pieces in zip(behind, self.produce(ahead), strict=True):
                pieces = pieces or [output.blank(number) for output in self.outputs]
                for assembler, piece in zip(assemblers, pieces, strict=True):
                    assembler.add(piece)
                advance(1)


def stitch(stitchers: list[Stitcher], job: Job, journal: Journal, label: str) -> None:
    stitchers = [stitcher for stitcher in stitchers if stitcher.tile_count]
    if job.scheduler is None:
        with progress_bar(label, sum(s.tile_count for s in stitchers), job.progress) as advance:
            job.run(journal, lambda n, log: stitchers[n].stream(log, advance), len(stitchers), 1)
    else:
        firsts = [0, *itertools.accumulate(s.regions.shard_count for s in stitchers)]
        task = functools.partial(_write_region, stitchers, firsts)
        job.run(journal, task, firsts[-1], 1, "regions")


def _write_region(stitchers: list[Stitcher], firsts: list[int], number: int, log: ShardLog) -> None:
    image = bisect_right(firsts, number) - 1
    stitchers[image].write_region(number - firsts[image], log)
