"""Compute the nodes over boxes of cells: the lowest from the shards' sums, the rest from below."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from shardwise.format.geometry import (
    Box,
    Shape,
    block_box,
    blocks_touched,
    box_shape,
    intersect,
    relative_to,
    whole_box,
)
from shardwise.jobs.journal import Journal
from shardwise.jobs.runner import Job
from shardwise.jobs.shard_log import ShardLog
from shardwise.jobs.source import Source
from shardwise.stats.build.sum_shards import ShardMask, ShardSums
from shardwise.stats.format.blocks import FAN_OUT, BlockSet, TreeLevel
from shardwise.stats.format.stats_group import StatsGroup
from shardwise.stats.query.node_tree import NodeTree
from shardwise.stats.query.scan import add_up, raw_steps
from shardwise.stats.reductions import Totals
from shardwise.stats.runs import Runs, blocks_of, cells_where, clip


def fill_nodes(
    sums: ShardSums,
    summed: ShardMask,
    over: BlockSet,
    boxes: Sequence[Box],
    job: Job,
    journal: Journal,
) -> None:
    """Those of one set. The shards under them that were not `summed` are read now, in part."""
    group, shape = sums.group, sums.group.manifest.shape
    boxes = [box for box in boxes if all(box_shape(box))]
    for level in over.levels(shape):
        if level == over.lowest:
            fill = functools.partial(fill_leaves, sums, summed, over)
        else:
            fill = functools.partial(_fill_level, group, level)
        nodes = whole_box(level.node_counts(shape))
        changed = (intersect(level.nodes_of(box), nodes) for box in boxes)
        shares = _by_block(changed, group.nodes(level).geometry.shards[1:])
        stage = f"Merging {level.name}"
        task = functools.partial(_fill_share, stage, fill, shares, Source.unlisted(sums.data))
        job.run(journal, task, len(shares), sums.allowance.workers, stage)


def _fill_share(
    stage: str,
    fill: Callable[[Box], None],
    shares: list[list[Box]],
    source: Source,
    number: int,
    log: ShardLog,
) -> None:
    for share in log.pending(stage, [number], source):
        for box in _disjoint(shares[share]):
            fill(box)


def _by_block(boxes: Iterable[Box], block: Shape) -> list[list[Box]]:
    """The shares of the boxes in each block of a grid that has any."""
    shares = defaultdict(list)
    for box in boxes:
        for coords in blocks_touched(box, block):
            shares[coords].append(intersect(box, block_box(coords, block)))
    return list(shares.values())


def _disjoint(boxes: list[Box]) -> Iterator[Box]:
    if len(boxes) == 1:
        return iter(boxes)
    sides = zip(*boxes, strict=True)
    bounds = tuple(slice(min(p.start for p in side), max(p.stop for p in side)) for side in sides)
    mask = np.zeros(box_shape(bounds), bool)
    for box in boxes:
        mask[relative_to(box, bounds)] = True
    return cells_where(mask, bounds, (1,) * len(bounds))


def fill_leaves(sums: ShardSums, summed: ShardMask, over: BlockSet, nodes: Box) -> None:
    data, group, manifest = sums.data, sums.group, sums.group.manifest
    shards, fields = data.geometry.shards, manifest.fields(over.axes)
    cells = intersect(over.cells_of(nodes), whole_box(manifest.shape))
    totals = Totals(box_shape(nodes), fields)
    for tile in blocks_touched(cells, sums.tile):
        common = intersect(cells, sums.cells_in(tile))
        if summed[blocks_of(common, shards)].any():
            some = over.lowest.nodes_of(common)
            totals.add(relative_to(some, nodes), sums.read(over, tile, some))
    region = tuple(
        Runs.between(over.along[axis].edges(span)) if axis in over.axes else Runs.blocks(span, None)
        for axis, span in enumerate(cells)
    )
    for rest in cells_where(~summed[blocks_of(cells, shards)], cells, shards):
        most = sums.allowance.piece_cells
        steps = raw_steps(data, manifest.decoding, group.weights, clip(region, rest), fields, most)
        add_up(totals, steps, workers=1)
    group.write_nodes(over.lowest, nodes, totals.result())


def _fill_level(group: StatsGroup, level: TreeLevel, box: Box) -> None:
    over, tree = level.over, NodeTree(group, level.over)
    fields = group.manifest.fields(over.axes)
    region = [Runs.blocks(part, None) for part in box]
    if level.heights is None:
        for axis in over.axes:
            region[axis] = Runs.of([0], [group.manifest.shape[axis]], [0], kept=False)
        sources = list(tree.cover(tuple(region)))
    else:
        at = max(n for n, height in enumerate(level.heights) if height)
        part = box[over.axes[at]]
        region[over.axes[at]] = Runs.blocks(
            slice(part.start * FAN_OUT, part.stop * FAN_OUT), FAN_OUT
        )
        below = TreeLevel(over, tuple(h - (n == at) for n, h in enumerate(level.heights)))
        sources = [(below, tuple(region))]
    totals = Totals(box_shape(box), fields)
    for below, nodes in sources:
        add_up(totals, tree.node_steps(below, nodes, fields), workers=1)
    group.write_nodes(level, box, totals.result())
