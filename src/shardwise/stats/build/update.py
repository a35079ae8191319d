"""Bring statistics up to date, redoing only what has really changed."""

import uuid
from dataclasses import dataclass, replace

import numpy as np

from shardwise.engine.stored_array import StoredArray
from shardwise.errors import ShardwiseError
from shardwise.format.geometry import Box, Shape, whole_box
from shardwise.jobs.journal import Journal
from shardwise.jobs.runner import Job, progress_bar
from shardwise.jobs.target import SCRATCH
from shardwise.kernel import thread_count
from shardwise.nodes.changes import publish_node
from shardwise.stats.build.fill_nodes import fill_nodes
from shardwise.stats.build.sum_shards import ShardMask, ShardSums, Visits
from shardwise.stats.build.task_size import choose_tile, splits
from shardwise.stats.coordinates import Coordinate
from shardwise.stats.format.blocks import Blocks, BlockSet
from shardwise.stats.format.shard_versions import (
    ABSENT,
    UNKNOWN,
    Digests,
    content_hash,
    current_versions,
    differ,
)
from shardwise.stats.format.stats_group import StatsGroup, origin_of, read_all, writable, write_all
from shardwise.stats.query.snapshot import TreeSnapshot, added_boxes
from shardwise.stats.runs import blocks_of, cells_where
from shardwise.stats.zep5 import write as zep5_writing
from shardwise.stores.local.trees import remove_tree
from shardwise.threads import run_all


@dataclass(frozen=True)
class Update:
    """How many shards of the data had another version, and how many of them other content."""

    hashed: int
    changed: int

    def __str__(self) -> str:
        return f"Shards hashed: {self.hashed:,}. Shards summed again: {self.changed:,}."


def update(snapshot: TreeSnapshot, job: Job) -> Update:
    store = writable(snapshot.store, replace(snapshot.store.access, write=True))
    # One writer at a time: a slower one would put its older sums under the newer one's records.
    with Journal(store, rivals="wait", is_atomic=True) as journal:
        snapshot = snapshot.renewed()
        journal.start()
        remove_tree(store.child(SCRATCH))
        done = _catch_up(snapshot, journal, job)
        remove_tree(store.child(SCRATCH))
        return done


def _catch_up(snapshot: TreeSnapshot, journal: Journal, job: Job) -> Update:
    """At every step, what is stored gives right answers and lets a later update finish."""
    data, old, store = snapshot.data, snapshot.group, journal.store
    shape, grid = data.geometry.shape, data.geometry.shard_grid
    before = old.manifest
    sets = tuple(_grown(over, before.shape, data) for over in before.sets)
    now = replace(before, shape=shape, decoding=snapshot.decoding, origin=origin_of(data.store))
    now = replace(now, sets=sets)
    old.weights.check_reach(shape, data.store)

    versions = current_versions(data)
    old_versions, old_hashes = (_resized(read_all(a), grid) for a in (old.versions, old.hashes))
    suspect = differ(old_versions, versions)
    if now == before and not suspect.any():
        return Update(0, 0)
    group = StatsGroup(store, replace(now, revision=uuid.uuid4().hex))
    sums = ShardSums(data, group, choose_tile(now, job.memory), job.memory)
    visits = Visits(suspect, np.full(grid, now.decoding != before.decoding), old_hashes)
    if splits(now, sums.tile, data.geometry.shards):  # Each of their tiles must know the verdict.
        hashes = np.where(suspect, _hashes(data, suspect, versions, job), old_hashes)
        visits = Visits(np.zeros(grid, bool), visits.summed | differ(old_hashes, hashes), hashes)
    hashes = sums.compute(visits, job, journal)
    changed = visits.summed | differ(old_hashes, hashes)
    boxes = [*cells_where(changed, whole_box(shape), data.geometry.shards)]
    boxes += added_boxes(before.shape, shape)
    ends = _ends(before.shape, shape)

    if boxes or ends:
        # Queries keep away from the nodes that are about to change.
        unsettled = changed.copy()
        for box in (ends[axis] for over in sets for axis in over.axes if axis in ends):
            unsettled[blocks_of(box, data.geometry.shards)] = True
        write_all(group.hashes, np.where(unsettled, UNKNOWN, old_hashes))
        write_all(group.versions, np.where(unsettled, UNKNOWN, old_versions))
        common = tuple(map(min, before.shape, shape))
        publish_node(store, replace(before, shape=common, revision=uuid.uuid4().hex).document())
        for over in sets:
            # An axis that grows has new cells under each node that changes.
            cut = [ends[a] for a in over.axes if a in ends and shape[a] < before.shape[a]]
            fill_nodes(sums, changed, over, boxes + cut, job, journal)
        if now.zep5:
            zep5_writing.write_accumulations(data, group, job.memory)
    journal.settle()
    for path, document in group.documents().items():  # The group's own comes last.
        publish_node(store.child(path), document)
    settled = versions == current_versions(data)
    write_all(group.hashes, np.where(settled, hashes, UNKNOWN))
    write_all(group.versions, np.where(settled, versions, UNKNOWN))
    return Update(int(suspect.sum()), int(changed.sum()))


def _resized(digests: Digests, grid: Shape) -> Digests:
    common, result = whole_box(tuple(map(min, digests.shape, grid))), np.zeros(grid, np.uint64)
    result[common] = digests[common]
    return result


def _hashes(data: StoredArray, wanted: ShardMask, versions: Digests, job: Job) -> Digests:
    hashes = np.full(wanted.shape, ABSENT, np.uint64)
    numbers = np.flatnonzero(wanted & (versions != ABSENT)).tolist()
    with progress_bar("Hashing shards", len(numbers), job.progress) as advance:

        def visit(number: int) -> None:
            hashes.flat[number] = content_hash(data, number)
            advance(1)

        run_all(visit, numbers, max(thread_count(), min(data.store.concurrency, 8)))
    return hashes


def _ends(before: Shape, now: Shape) -> dict[int, Box]:
    """By each axis whose length has changed, the last cells that two shapes share along it."""
    common = whole_box(tuple(map(min, before, now)))
    return {
        axis: (*common[:axis], slice(max(0, part.stop - 1), part.stop), *common[axis + 1 :])
        for axis, part in enumerate(common)
        if before[axis] != now[axis]
    }


def _grown(over: BlockSet, before: Shape, data: StoredArray) -> BlockSet:
    """Blocks keep their starts, and those of new cells follow the coordinate."""

    def along(axis: int, blocks: Blocks) -> Blocks:
        old, new = before[axis], data.geometry.shape[axis]
        if not blocks.rule or new <= old:
            return blocks
        try:
            starts = Coordinate(data, axis).starts(blocks.rule)
        except ShardwiseError:
            if blocks.given:
                raise
            return blocks  # Blocks of even length go on from here.
        kept = blocks.start(np.arange(blocks.begun_before(old)))
        starts = np.concatenate([kept, starts[starts >= old]])
        return Blocks.from_starts(starts, new, blocks.rule, blocks.given)

    return replace(over, blocks=tuple(map(along, over.axes, over.blocks)))
