"""Cover ranges of blocks with few nodes of a tree, and add those up."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from shardwise.format.selection import Indices
from shardwise.stats.format.blocks import FAN_OUT, AxisSet, Blocks, BlockSet, TreeLevel
from shardwise.stats.format.stats_group import StatsGroup
from shardwise.stats.query.scan import Step, piece_cells
from shardwise.stats.reductions import PLAIN, WEIGHTED, Fields, Partial, merge_groups
from shardwise.stats.runs import Piece, Region, Runs, count_chunks, piece_shape, pieces

_UNWEIGHTED = dict(zip(WEIGHTED, PLAIN, strict=True))


@dataclass(frozen=True)
class NodeTree:
    """The nodes of one set of axes."""

    group: StatsGroup
    over: BlockSet

    @property
    def axes(self) -> AxisSet:
        return self.over.axes

    def offers(self, fields: Fields) -> bool:
        return set(self._stored(fields)) <= set(self.group.manifest.fields(self.axes))

    def inner(self, axis: int, runs: Runs) -> tuple[Indices, Indices]:
        length = self.group.manifest.shape[axis]
        return self.over.along[axis].inner(runs.starts, runs.stops, length)

    def count_sums(self, region: Region) -> int:
        return sum(math.prod(runs.size for runs in nodes) for _, nodes in self._cover(region))

    def nbytes(self, region: Region, fields: Fields) -> int:
        total = 0
        for level, nodes in self._cover(region):
            chunks = self.group.nodes(level).geometry.chunks[1:]
            total += count_chunks(nodes, chunks) * math.prod(chunks)
        return 8 * len(fields) * total

    def steps(self, region: Region, fields: Fields) -> Iterator[Step]:
        for level, nodes in self._cover(region):
            yield from self.node_steps(level, nodes, fields)

    def node_steps(self, level: TreeLevel, nodes: Region, fields: Fields) -> Iterator[Step]:
        chunks = self.group.nodes(level).geometry.chunks[1:]
        cells = piece_cells(self.group.store) // (2 * len(fields))
        for piece in pieces(nodes, piece_shape(nodes, chunks, cells)):
            yield Step(piece, functools.partial(self._merge, level, piece, fields))

    def _merge(self, level: TreeLevel, piece: Piece, fields: Fields) -> Partial:
        stored, cells = self._stored(fields), [part.cells for part in piece]
        part = self.group.read_nodes(level, cells, stored)
        part = merge_groups(
            part, [p.edges if n in self.axes else None for n, p in enumerate(piece)]
        )
        if stored != tuple(fields):
            weights = self.group.weights.of(cells)
            with np.errstate(all="ignore"):
                part = {name: part[_UNWEIGHTED[name]] * weights for name in fields}
        return merge_groups(
            part, [None if n in self.axes else p.edges for n, p in enumerate(piece)]
        )

    def _stored(self, fields: Fields) -> tuple[str, ...]:
        """Weights that are constant within each node can be applied afterwards."""
        if self.group.manifest.is_weighted(self.axes):
            return tuple(fields)
        return tuple(_UNWEIGHTED.get(name, name) for name in fields)

    def _cover(self, region: Region) -> Iterator[tuple[TreeLevel, Region]]:
        shape, along = self.group.manifest.shape, [(axis, region[axis]) for axis in self.axes]
        if self.over.whole and all(len(r.starts) == 1 and r.size == shape[a] for a, r in along):
            ones = {axis: Runs.of([0], [1], runs.places, False) for axis, runs in along}
            return iter([(TreeLevel(self.over, None), _with(region, ones))])
        return self.cover(region)

    def cover(self, region: Region) -> Iterator[tuple[TreeLevel, Region]]:
        """The nodes that make up a region of whole blocks, without the level for all of them."""
        along = self.over.along.items()
        covers = (_cover_runs(region[axis], blocks, self.over.rim) for axis, blocks in along)
        for choice in itertools.product(*covers):
            heights, runs = zip(*choice, strict=True)
            yield (
                TreeLevel(self.over, heights),
                _with(region, dict(zip(self.axes, runs, strict=True))),
            )


def _with(region: Region, others: dict[int, Runs]) -> Region:
    return tuple(others.get(axis, runs) for axis, runs in enumerate(region))


def _cover_runs(runs: Runs, blocks: Blocks, is_flat: bool) -> Iterator[tuple[int, Runs]]:
    """By height, the nodes that make up runs of whole blocks: fewer than FAN_OUT at each end."""
    nodes = Runs(blocks.holding(runs.starts), blocks.begun_before(runs.stops), runs.places, False)
    for height in itertools.count():
        if not len(nodes.starts):
            return
        starts = -(-nodes.starts // FAN_OUT)
        stops = starts if is_flat else nodes.stops // FAN_OUT
        if len((ends := nodes.without(starts * FAN_OUT, stops * FAN_OUT)).starts):
            yield height, ends
        nodes = Runs.of(starts, stops, nodes.places, False)
