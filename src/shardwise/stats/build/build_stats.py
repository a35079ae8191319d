"""Build an array's statistics in one pass over it."""

import uuid
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any, Literal

import numpy as np
import xxhash

from shardwise.array import stored_of
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import ArgumentError, ExistsError
from shardwise.format.axes import Axis, PerAxis, per_axis
from shardwise.format.cf import decoding_of
from shardwise.format.documents import Document
from shardwise.format.geometry import whole_box
from shardwise.jobs.runner import Job
from shardwise.jobs.source import Source
from shardwise.jobs.target import Target, check_apart
from shardwise.nodes.documents import find_node
from shardwise.opening import open_array
from shardwise.stats.build.fill_nodes import count_workers, fill_nodes
from shardwise.stats.format.block_sizes import with_blocks, with_tiles
from shardwise.stats.format.manifest import KEEPABLE, KEY, AxisSet, Manifest, describe
from shardwise.stats.format.shard_versions import UNKNOWN, current_versions
from shardwise.stats.format.stats_group import (
    SUFFIX,
    StatsGroup,
    beside,
    origin_of,
    read_all,
    writable,
    write_all,
)
from shardwise.stats.query.arguments import axis_numbers
from shardwise.stats.query.snapshot import TreeSnapshot, renewed
from shardwise.stats.query.stats import Stats
from shardwise.stats.reductions import Weights, parse_weights
from shardwise.stats.zep5 import write
from shardwise.stores import StorageOptions, open_store
from shardwise.stores.base import Access
from shardwise.text import Size, parse_size

_MAX_BLOCK = 1 << 48


def build_stats(
    array: Any,
    *,
    over: Axis | Sequence[Axis | Sequence[Axis]],
    weights: Any = None,
    keep: str | Sequence[str] = ("mean",),
    block: PerAxis | Literal["auto"] = "auto",
    location: Any = None,
    zep5: bool = False,
    memory: Size = "1GB",
    scheduler: Any = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: bool | None = None,
    storage_options: StorageOptions = None,
    fsync: bool = True,
    locking: bool = True,
) -> Stats:
    """Store sums over blocks of an array, so that later queries need not scan it.

    `over` lists the sets of axes that queries will reduce, as in `[("time",), ("lat", "lon")]`;
    a lone tuple of axes is one set. `weights` is a dict by axis or by tuple of axes. `keep` may
    add "std", "min" and "max". The statistics go beside the array, or to `location`, and `zep5`
    also writes an accumulation group beside them. The array itself is only read.
    """
    options = storage_options if location is None else None
    data = renewed(stored_of(open_array(array, storage_options=options)))
    access = Access(True, fsync, locking)
    if location is None:
        store = writable(beside(data.store, SUFFIX), access)
    else:
        store = open_store(location, access, storage_options)
    check_apart(store, [data.store])
    if (found := find_node(store)) and KEY not in (found.get("attributes") or {}):
        raise ExistsError(f"{store} holds something other than statistics. Give another location.")

    job = Job(parse_size(memory, "memory"), scheduler, resume, overwrite, progress)
    factors = parse_weights(weights, data.geometry.shape, data.metadata.dimension_names)
    manifest = design(data, over, factors, keep, block, zep5, job.memory)
    count_workers(data, manifest, job.memory)
    target = Target(store, job)
    if zep5:
        write.check_room(data, store, job)
    document = _build(data, target, manifest, factors, job)
    return Stats(TreeSnapshot(data, store, document), check=True)


def _build(
    data: StoredArray, target: Target, manifest: Manifest, factors: Weights, job: Job
) -> Document:
    versions = current_versions(data)
    content = None if UNKNOWN in versions else xxhash.xxh3_64_hexdigest(versions.tobytes())
    digests = [xxhash.xxh3_64_hexdigest(factor.data) for factor in factors.factors.values()]
    settings = asdict(replace(manifest, tile=())) | {"weight values": digests}
    with target.claim(settings, [Source(data.store, None, content)]) as journal:
        # Tiles suit the cores and memory that a build began with, and it may go on with others.
        tile = tuple(journal.notes.setdefault("tile", manifest.tile))
        journal.save()
        group = StatsGroup(target.work, replace(manifest, tile=tile, revision=uuid.uuid4().hex))
        group.write_weights(factors)
        fill_nodes(data, group, [whole_box(manifest.shape)], job, journal, hashing=True)
        # Of a shard that changed meanwhile, the hash and the sums may be of different versions.
        changed = versions != current_versions(data)
        write_all(group.versions, np.where(changed, UNKNOWN, versions))
        if changed.any():
            write_all(group.hashes, np.where(changed, UNKNOWN, read_all(group.hashes)))
        if manifest.zep5:
            write.write_accumulations(data, group, job.memory)
        target.publish(group.documents())
    return group.manifest.document()


def design(
    data: StoredArray, over: Any, weights: Weights, keep: Any, block: Any, zep5: bool, memory: int
) -> Manifest:
    """Check the arguments, and settle what they leave open."""
    shape, names = data.geometry.shape, data.metadata.dimension_names
    decoding, sets = decoding_of(data), _sets(over, data)
    kept = {"mean", *([keep] if isinstance(keep, str) else keep or ())} - {"sum", "count"}
    if unknown := kept - set(KEEPABLE):
        raise ArgumentError(f"keep: {unknown.pop()!r} is none of {', '.join(KEEPABLE)}.")
    is_auto = isinstance(block, str) and block == "auto"
    given = per_axis({} if is_auto else block, len(shape), names, "block")
    if max(n or 0 for n in given) > _MAX_BLOCK:
        raise ArgumentError(f"block: {block!r} is past the limit of {_MAX_BLOCK:,} cells a side.")
    draft = Manifest(
        describe(data),
        origin_of(data.store),
        shape,
        decoding,
        sets,
        tuple(name for name in KEEPABLE if name in kept),
        tuple(weights.factors),
        block=(),
        tile=(),
        zep5=bool(zep5),
    )
    return with_tiles(with_blocks(draft, given), memory)


def _sets(over: Any, data: StoredArray) -> tuple[AxisSet, ...]:
    rank, names = len(data.geometry.shape), data.metadata.dimension_names
    is_nested = isinstance(over, tuple) and any(isinstance(axes, tuple | list) for axes in over)
    given = over if isinstance(over, list) or is_nested else [over]
    sets = [tuple(sorted(axis_numbers(axes, rank, names, "over"))) for axes in given]
    if not sets or not all(sets):
        raise ArgumentError(
            f'over: {over!r} lacks axes. Give sets such as [("time",), ("y", "x")].'
        )
    return tuple(dict.fromkeys(sets))
