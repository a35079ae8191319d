"""One pass over shards gives their hashes, and their shares of the blocks of every set.

A block may lie in several tiles, so the shares wait in scratch arrays until they are merged.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwise.engine.requests import box_request
from shardwise.engine.shard_reader import read_held
from shardwise.engine.shards import Shard
from shardwise.engine.stored_array import StoredArray
from shardwise.engine.write import write
from shardwise.format.geometry import (
    Box,
    Shape,
    block_box,
    box_shape,
    ceil_div,
    grid_shape,
    intersect,
    relative_to,
    split_box,
    unravel,
    whole_box,
)
from shardwise.format.metadata import new_array
from shardwise.jobs.journal import Journal
from shardwise.jobs.runner import Job
from shardwise.jobs.shard_log import ShardLog
from shardwise.jobs.source import Source
from shardwise.jobs.target import SCRATCH
from shardwise.stats.build.task_size import allowance
from shardwise.stats.format.blocks import BlockSet
from shardwise.stats.format.node_layout import node_layout
from shardwise.stats.format.shard_versions import (
    UNKNOWN,
    Digests,
    content_hash,
    differ,
    fetched_hash,
)
from shardwise.stats.format.stats_group import StatsGroup, read_fields, write_fields
from shardwise.stats.query.scan import piece_cells
from shardwise.stats.reductions import Partial, Totals, summarise
from shardwise.stats.runs import Runs, blocks_of, boxes_of, cells_where, piece_shape, read_outer
from shardwise.threads import batched, map_all, run_all

Reader = Callable[[Box], NDArray[Any]]
ShardMask = NDArray[np.bool_]


class Visits(NamedTuple):
    """What to do with each shard. One that is hashed is summed too, unless its hash is `known`."""

    hashed: ShardMask
    summed: ShardMask
    known: Digests


class ShardSums:
    """The sums over the shards that were summed, for each tile and set."""

    def __init__(self, data: StoredArray, group: StatsGroup, tile: Shape, memory: int) -> None:
        self.data, self.group, self.tile = data, group, tile
        self.allowance = allowance(data, group.manifest, tile, memory)
        self._tiles = grid_shape(data.geometry.shape, tile)
        self._shares = {over.lowest.name: self._share_array(over) for over in group.manifest.sets}
        per_tile = grid_shape(tuple(map(min, tile, data.geometry.shape)), data.geometry.shards)
        per_tile = tuple(max(1, n) for n in per_tile)
        self._hashes = self._scratch("hashes", group.shard_grid, UNKNOWN, per_tile, per_tile)

    def compute(self, visits: Visits, job: Job, journal: Journal) -> Digests:
        """Returns the hashes, with the known ones for the shards that were not hashed."""
        wanted, shards = visits.hashed | visits.summed, self.data.geometry.shards
        every = (unravel(number, self._tiles) for number in range(math.prod(self._tiles)))
        tiles = [at for at in every if wanted[blocks_of(self.cells_in(at), shards)].any()]
        workers = self.allowance.workers
        task = functools.partial(
            self._run, visits, tiles, workers // max(1, min(workers, len(tiles)))
        )
        job.run(journal, task, len(tiles), workers, "Summing shards")

        hashes = visits.known.copy()

        def collect(box: Box) -> None:
            hashes[box] = read_outer(self._hashes, box)

        run_all(collect, list(boxes_of(visits.hashed)), self.group.store.concurrency)
        return hashes

    def cells_in(self, tile: Shape) -> Box:
        return intersect(block_box(tile, self.tile), whole_box(self.data.geometry.shape))

    def read(self, over: BlockSet, tile: Shape, nodes: Box) -> Partial:
        """A tile's share of some of the nodes that it touches."""
        manifest, (array, box) = self.group.manifest, self._place(over, tile, nodes)
        return read_fields(
            array, manifest.stored_fields(over.axes), box, manifest.fields(over.axes)
        )

    def _run(
        self, visits: Visits, tiles: list[Shape], threads: int, number: int, log: ShardLog
    ) -> None:
        for at in log.pending("Summing shards", [number], Source.unlisted(self.data)):
            self.sum_tile(visits, tiles[at], threads)

    def sum_tile(self, visits: Visits, tile: Shape, threads: int) -> None:
        """A shard is hashed by the tile that holds its first cell, just before it is summed.

        So a file comes from the disk once, and an object that fits in memory from the server once.
        """
        manifest, shards, box = self.group.manifest, self.data.geometry.shards, self.cells_in(tile)
        spans = zip(box, shards, strict=True)
        own = tuple(slice(ceil_div(part.start, n), ceil_div(part.stop, n)) for part, n in spans)
        hashes = np.zeros(box_shape(own), np.uint64)
        nodes = [over.lowest.nodes_of(box) for over in manifest.sets]
        totals: list[Totals] = []
        shape = self._piece_shape(box, self.data.geometry.chunks)
        for span in split_box(box, self._piece_shape(box, shards)):
            chosen, read = self._hash(visits, span, own, hashes)
            parts = cells_where(chosen, span, shards)
            for pieces in batched(
                (p for part in parts for p in split_box(part, shape)), 2 * threads
            ):
                totals = totals or [
                    Totals(box_shape(some), manifest.fields(over.axes))
                    for over, some in zip(manifest.sets, nodes, strict=True)
                ]
                for found in map_all(functools.partial(self._sum_piece, read), pieces, threads):
                    for total, among, (some, part) in zip(totals, nodes, found, strict=True):
                        total.add(relative_to(some, among), part)
            del read  # It may hold shards, which must go before the next ones come.
        for over, some, total in zip(manifest.sets, nodes, totals, strict=False):
            array, place = self._place(over, tile, some)
            write_fields(array, manifest.stored_fields(over.axes), place, total.result())
        if hashes.any():
            write(self._hashes, box_request(own), hashes)

    def _hash(
        self, visits: Visits, span: Box, own: Box, hashes: Digests
    ) -> tuple[ShardMask, Reader]:
        """Fill in the hashes of the `own` shards. Returns which shards to sum, and their reader."""
        data, geometry = self.data, self.data.geometry
        touched = blocks_of(span, geometry.shards)
        chosen, hashed = visits.summed[touched].copy(), visits.hashed[touched]
        owned = np.zeros_like(chosen)
        owned[relative_to(intersect(touched, own), touched)] = True
        if not (hashed & owned).any():
            return chosen, functools.partial(read_outer, data)
        held: dict[int, Shard | None] = {}
        holds = self.allowance.holds_shards

        def visit(at: tuple[int, ...]) -> None:
            coords = tuple(n + part.start for n, part in zip(at, touched, strict=True))
            number = int(np.ravel_multi_index(coords, geometry.shard_grid))
            if holds:
                held[number] = data.load_shard(number)
            if hashed[at] and owned[at]:
                found = fetched_hash(held[number]) if holds else content_hash(data, number)
                hashes[*(n - part.start for n, part in zip(coords, own, strict=True))] = found
                chosen[at] |= differ(visits.known[coords], np.array(found, np.uint64))

        run_all(
            visit, list(map(tuple, np.argwhere(hashed | chosen).tolist())), data.store.concurrency
        )
        if holds:
            return chosen, lambda box: read_held(data, box_request(box), held)
        return chosen, functools.partial(read_outer, data)

    def _sum_piece(self, read: Reader, piece: Box) -> list[tuple[Box, Partial]]:
        manifest, cells, weights = self.group.manifest, read(piece), self.group.weights.of(piece)
        found = []
        for over in manifest.sets:
            edges = [
                over.along[axis].edges(span) - span.start if axis in over.axes else None
                for axis, span in enumerate(piece)
            ]
            part = summarise(cells, manifest.decoding, weights, edges, manifest.fields(over.axes))
            found.append((over.lowest.nodes_of(piece), part))
        return found

    def _piece_shape(self, box: Box, unit: Shape) -> Shape:
        summed = {axis for over in self.group.manifest.sets for axis in over.axes}
        region = tuple(
            Runs.of([span.start], [span.stop], [0], kept=axis not in summed)
            for axis, span in enumerate(box)
        )
        # A piece costs a round of calls for each set, so it is larger than a query's.
        most = self.allowance.piece_cells
        return piece_shape(region, unit, min(2 * piece_cells(self.data.store), most), most)

    def _share_array(self, over: BlockSet) -> StoredArray:
        """Each tile has a shard, with room for as many nodes as any tile touches."""
        shape = self.data.geometry.shape
        counts = list(map(min, self.tile, shape))
        for axis, blocks in over.along.items():
            starts = np.arange(0, shape[axis], self.tile[axis])
            stops = np.minimum(starts + self.tile[axis], shape[axis])
            counts[axis] = int((blocks.begun_before(stops) - blocks.holding(starts)).max(initial=1))
        (_, *wanted), (fields, *_) = node_layout(self.group.manifest, over.lowest)
        pieces = [max(1, n) for n in grid_shape(counts, wanted)]
        chunks = [max(1, n) for n in grid_shape(counts, pieces)]
        shards = np.multiply(chunks, pieces).tolist()
        whole = np.multiply(shards, self._tiles).tolist()
        return self._scratch(
            over.lowest.name, (fields, *whole), np.nan, (1, *chunks), (fields, *shards)
        )

    def _scratch(
        self, name: str, shape: Shape, fill: Any, chunks: Shape, shards: Shape
    ) -> StoredArray:
        dtype = np.dtype(np.float64 if np.isnan(fill) else np.uint64)
        metadata = new_array(shape, dtype, chunks, shards, ["crc32c"], fill)
        return StoredArray(self.group.store.child(f"{SCRATCH}/{name}"), metadata)

    def _place(self, over: BlockSet, tile: Shape, nodes: Box) -> tuple[StoredArray, Box]:
        array = self._shares[over.lowest.name]
        within = relative_to(nodes, over.lowest.nodes_of(self.cells_in(tile)))
        spans = zip(within, block_box(tile, array.geometry.shards[1:]), strict=True)
        return array, tuple(slice(s.start + p.start, s.start + p.stop) for p, s in spans)
