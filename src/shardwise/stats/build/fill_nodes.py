"""Compute the nodes for boxes of the data: the lowest level from the data, the rest from below."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable

from shardwise.engine.stored_array import StoredArray
from shardwise.errors import ArgumentError
from shardwise.format.geometry import (
    Box,
    Shape,
    block_box,
    blocks_touched,
    box_shape,
    intersect,
    whole_box,
)
from shardwise.jobs.journal import Journal
from shardwise.jobs.runner import Job
from shardwise.jobs.shard_log import ShardLog
from shardwise.jobs.source import Source
from shardwise.kernel import thread_count
from shardwise.stats.build.summarise_blocks import blocks_of, cells_of, fill_leaves
from shardwise.stats.format.block_sizes import tile_node_bytes
from shardwise.stats.format.manifest import FAN_OUT, Manifest, TreeLevel
from shardwise.stats.format.stats_group import StatsGroup
from shardwise.stats.query.node_tree import Tree
from shardwise.stats.query.scan import add_up, piece_cells
from shardwise.stats.reductions import Totals
from shardwise.stats.regions import Runs
from shardwise.text import format_size

# A cell as it is stored, decoded, masked and weighted.
_BYTES_PER_CELL = 32


def _task_bytes(data: StoredArray, manifest: Manifest) -> int:
    """A task holds its nodes about three times over, and one piece of the data."""
    cells = max(piece_cells(data.store), math.prod(data.geometry.chunks))
    return 3 * tile_node_bytes(manifest, manifest.tile) + _BYTES_PER_CELL * cells


def count_workers(data: StoredArray, manifest: Manifest, memory: int) -> int:
    need = _task_bytes(data, manifest)
    if need > memory:
        raise ArgumentError(
            f"The statistics of {data.store} need {format_size(need)} of memory, "
            f"and {format_size(memory)} are allowed."
        )
    # While one task waits for a server, another can use its core.
    return min(thread_count() * (1 if data.store.has_files else 2), memory // need)


def fill_nodes(
    data: StoredArray,
    group: StatsGroup,
    boxes: list[Box],
    job: Job,
    journal: Journal,
    hashing: bool,
) -> None:
    """With `hashing`, record the hashes of the shards too, in the same pass."""
    manifest = group.manifest
    workers = count_workers(data, manifest, job.memory)

    def run(stage: str, fill: Callable[[Box], None], boxes: Iterable[Box], unit: Shape) -> None:
        shares = _by_block(boxes, unit)
        task = functools.partial(_fill_share, stage, fill, shares, Source.unlisted(data))
        job.run(journal, task, len(shares), workers, stage)

    whole = whole_box(manifest.shape)
    widened = (cells_of(blocks_of(box, manifest.block), manifest.block) for box in boxes)
    boxes = [intersect(box, whole) for box in widened]
    held_bytes = job.memory // workers - _task_bytes(data, manifest) if hashing else None
    fill = functools.partial(fill_leaves, data, group, held_bytes)
    run("Summing blocks", fill, boxes, manifest.tile)

    for level in filter(lambda level: any(level.heights), manifest.all_levels()):
        size, nodes = manifest.node_size(level), whole_box(manifest.node_counts(level))
        changed = (intersect(blocks_of(box, size), nodes) for box in boxes)
        fill = functools.partial(_fill_level, group, level)
        run(f"Merging {level.name}", fill, changed, group.nodes(level).geometry.shards[1:])


def _fill_share(
    stage: str,
    fill: Callable[[Box], None],
    shares: list[list[Box]],
    source: Source,
    number: int,
    log: ShardLog,
) -> None:
    for share in log.pending(stage, [number], source):
        for box in shares[share]:
            fill(box)


def _by_block(boxes: Iterable[Box], block: Shape) -> list[list[Box]]:
    """The shares of the boxes in each block of a grid that has any."""
    shares = defaultdict(list)
    distinct = {tuple((part.start, part.stop) for part in box): box for box in boxes}
    for box in distinct.values():
        for coords in blocks_touched(box, block):
            shares[coords].append(intersect(box, block_box(coords, block)))
    return list(shares.values())


def _fill_level(group: StatsGroup, level: TreeLevel, box: Box) -> None:
    at = max(n for n, height in enumerate(level.heights) if height)
    below = TreeLevel(level.axes, tuple(h - (n == at) for n, h in enumerate(level.heights)))
    children = tuple(
        Runs.blocks(slice(part.start * FAN_OUT, part.stop * FAN_OUT), FAN_OUT)
        if axis == level.axes[at]
        else Runs.blocks(part, None)
        for axis, part in enumerate(box)
    )
    fields = group.manifest.fields(level.axes)
    totals = Totals(box_shape(box), fields)
    add_up(totals, Tree(group, level.axes).node_steps(below, children, fields), workers=1)
    group.write_nodes(level, box, totals.result())
