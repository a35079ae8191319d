"""Bring statistics up to date, redoing only what has really changed."""

import uuid
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from shardwise.engine.stored_array import StoredArray
from shardwise.format.geometry import Box, Shape, whole_box
from shardwise.jobs.journal import Journal
from shardwise.jobs.runner import Job, progress_bar
from shardwise.kernel import thread_count
from shardwise.nodes.documents import publish_node
from shardwise.stats.build.fill_nodes import count_workers, fill_nodes
from shardwise.stats.build.summarise_blocks import blocks_of, cells_of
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
from shardwise.stats.regions import boxes_of
from shardwise.stats.zep5 import write as zep5_writing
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
        return _catch_up(snapshot, journal, job)


def _catch_up(snapshot: TreeSnapshot, journal: Journal, job: Job) -> Update:
    """At every step, what is stored gives right answers and lets a later update finish."""
    data, old, store = snapshot.data, snapshot.group, journal.store
    shape, grid = data.geometry.shape, data.geometry.shard_grid
    before = old.manifest
    now = replace(before, shape=shape, decoding=snapshot.decoding, origin=origin_of(data.store))
    old.weights.check_reach(shape, data.store)
    count_workers(data, now, job.memory)

    versions = current_versions(data)
    old_versions, old_hashes = (_resized(read_all(a), grid) for a in (old.versions, old.hashes))
    suspect = differ(old_versions, versions)
    if now == before and not suspect.any():
        return Update(0, 0)
    hashes = np.where(suspect, _hashes(data, suspect, versions, job), old_hashes)
    changed = differ(old_hashes, hashes) | (now.decoding != before.decoding)
    boxes = [cells_of(box, data.geometry.shards) for box in boxes_of(changed)]
    ends = _moved_ends(before.shape, shape, before.block)
    boxes += [*ends, *added_boxes(before.shape, shape)]

    group = StatsGroup(store, replace(now, revision=uuid.uuid4().hex))
    if boxes:
        # Queries keep away from the nodes that are about to change.
        unsettled = changed.copy()
        for box in ends:
            unsettled[blocks_of(box, data.geometry.shards)] = True
        write_all(group.hashes, np.where(unsettled, UNKNOWN, old_hashes))
        write_all(group.versions, np.where(unsettled, UNKNOWN, old_versions))
        common = tuple(map(min, before.shape, shape))
        publish_node(store, replace(before, shape=common, revision=uuid.uuid4().hex).document())
        fill_nodes(data, group, boxes, job, journal, hashing=False)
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


def _hashes(data: StoredArray, wanted: NDArray[np.bool_], versions: Digests, job: Job) -> Digests:
    hashes = np.full(wanted.shape, ABSENT, np.uint64)
    numbers = np.flatnonzero(wanted & (versions != ABSENT)).tolist()
    with progress_bar("Hashing shards", len(numbers), job.progress) as advance:

        def visit(number: int) -> None:
            hashes.flat[number] = content_hash(data, number)
            advance(1)

        run_all(visit, numbers, max(thread_count(), min(data.store.concurrency, 8)))
    return hashes


def _moved_ends(before: Shape, now: Shape, block: Shape) -> list[Box]:
    """The last cells that two shapes share along an axis, where their block gains or loses some."""
    common = whole_box(tuple(map(min, before, now)))
    return [
        (*common[:axis], slice(part.stop - 1, part.stop), *common[axis + 1 :])
        for axis, part in enumerate(common)
        if before[axis] != now[axis] and part.stop % block[axis]
    ]
