"""Write a ZEP 5 accumulation group from the lowest level of our own statistics."""

import math
from typing import Any

import numpy as np

from shardwise.engine.requests import box_request
from shardwise.engine.stored_array import StoredArray
from shardwise.engine.write import write
from shardwise.errors import ArgumentError, ExistsError
from shardwise.format.documents import Document, group_document
from shardwise.format.geometry import Box, Shape, box_shape, split_box, whole_box
from shardwise.format.metadata import new_array
from shardwise.jobs.runner import Job
from shardwise.jobs.target import Target
from shardwise.nodes.documents import find_node
from shardwise.stats.format.blocks import AxisSet
from shardwise.stats.format.stats_group import StatsGroup
from shardwise.stats.query.node_tree import NodeTree
from shardwise.stats.query.scan import add_up
from shardwise.stats.reductions import PLAIN, WEIGHTED, Totals
from shardwise.stats.runs import Runs
from shardwise.stats.zep5 import read as zep5
from shardwise.stores.base import Store

_CHUNK_CELLS = 1 << 14
_SHARD_CELLS = 1 << 23


def check_room(data: StoredArray, stats: Store, job: Job) -> None:
    names = data.metadata.dimension_names or [None]
    if None in names or len(set(names)) < len(names):
        raise ArgumentError(f"ZEP 5 needs a distinct name for each dimension of {data.store}.")
    replaces = Job(overwrite=job.overwrite or bool(job.resume))
    Target(_place(data, stats), replaces, [data.store, stats])


def _place(data: StoredArray, stats: Store) -> Store:
    if (parent := stats.parent()) is None:
        raise ArgumentError(f"There is no place beside {stats} for a ZEP 5 group.")
    store = parent.child(data.store.name + zep5.SUFFIX)
    if (found := find_node(store)) and zep5.KEY not in (found.get("attributes") or {}):
        raise ExistsError(f"{store} holds something other than a ZEP 5 group.")
    return store


def write_accumulations(data: StoredArray, group: StatsGroup, memory: int) -> None:
    """One change moves all later running sums, so the group is always written afresh."""
    target = Target(_place(data, group.store), Job(overwrite=True))
    names = data.metadata.dimension_names or ()
    listing: dict[Any, Any] = {}
    arrays = {}
    with target.claim():
        for over in group.manifest.sets:
            axes, branch = over.axes, listing
            for axis in axes:
                branch = branch.setdefault(names[axis], {})
            fields = {zep5.UNWEIGHTED_SUMS: PLAIN.total, zep5.WEIGHTS: PLAIN.mass}
            if group.manifest.weights:
                fields |= {zep5.WEIGHTED_SUMS: WEIGHTED.total, zep5.WEIGHTS: WEIGHTED.mass}
            for key, field in fields.items():
                branch[key] = name = f"{field}_over_{'_'.join(map(str, axes))}"
                store = target.work.child(name)
                arrays[name] = _write_sums(data, NodeTree(group, over), field, store, memory)
        target.publish(arrays | {"": group_document({zep5.KEY: listing})})


def _write_sums(
    data: StoredArray, tree: NodeTree, field: str, store: Store, memory: int
) -> Document:
    manifest, shards = tree.group.manifest, data.geometry.shards
    sizes = [tree.over.along[a].size if a in tree.axes else 1 for a in range(len(shards))]
    steps = [math.lcm(n, shards[axis]) if axis in tree.axes else 0 for axis, n in enumerate(sizes)]
    shape = tuple(n // (step or 1) for n, step in zip(manifest.shape, steps, strict=True))
    names = data.metadata.dimension_names or ()
    attributes = {
        zep5.DIMENSIONS: names,
        zep5.STRIDE: [step // size for step, size in zip(steps, shards, strict=True)],
        zep5.STEP: steps,
    }
    # xarray refuses a tree in which a name has another length than in the group above.
    distinct = [f"{name}_accumulated" if s else name for name, s in zip(names, steps, strict=True)]
    layout = _layout(shape, tree.axes, min(_SHARD_CELLS, memory // 64))
    metadata = new_array(shape, np.dtype(float), *layout, "auto", 0, distinct, attributes)
    target = StoredArray(store, metadata)
    for box in split_box(whole_box(shape), target.geometry.shards):
        blocks = [step // size for step, size in zip(steps, sizes, strict=True)]
        write(target, box_request(box), _running_sums(tree, field, box, blocks))
    return metadata.document


def _layout(shape: Shape, axes: AxisSet, cells: int) -> tuple[Shape, Shape]:
    """A shard spans the accumulated axes, so that each is summed on its own."""
    shards = [max(1, n) for n in shape]
    others = [axis for axis in range(len(shape)) if axis not in axes]

    def too_large() -> bool:
        return (
            math.prod(shards[axis] for axis in others) > _CHUNK_CELLS or math.prod(shards) > cells
        )

    while too_large() and any(shards[axis] > 1 for axis in others):
        longest = max(others, key=shards.__getitem__)
        shards[longest] = -(-shards[longest] // 2)
    return tuple(1 if axis in axes and others else n for axis, n in enumerate(shards)), tuple(
        shards
    )


@np.errstate(all="ignore")
def _running_sums(tree: NodeTree, field: str, box: Box, blocks_per_step: list[int]) -> Any:
    leaves = tuple(
        Runs.blocks(slice(0, part.stop * count), count) if count else Runs.blocks(part, None)
        for part, count in zip(box, blocks_per_step, strict=True)
    )
    totals = Totals(box_shape(box), [field])
    add_up(totals, tree.node_steps(tree.over.lowest, leaves, [field]), workers=1)
    sums = totals.result()[field]
    for axis in tree.axes:
        sums = sums.cumsum(axis)
    return sums
