"""Build an array's statistics in one pass over it."""

from __future__ import annotations

import functools
import uuid
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import xxhash

from shardwise.array import Array, stored_of
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import ArgumentError, ExistsError
from shardwise.format.axes import Axis
from shardwise.format.documents import Document
from shardwise.format.geometry import whole_box
from shardwise.group import Group, store_of
from shardwise.jobs.journal import Journal
from shardwise.jobs.runner import Job
from shardwise.jobs.source import Source
from shardwise.jobs.target import Target, check_apart
from shardwise.nodes.changes import renewing_once
from shardwise.nodes.documents import find_node, is_unfinished
from shardwise.opening import open as open_node
from shardwise.stats.build.design import design, listed_sets
from shardwise.stats.build.fill_nodes import fill_nodes
from shardwise.stats.build.sum_shards import ShardSums, Visits
from shardwise.stats.build.task_size import allowance
from shardwise.stats.coordinates import weights_for
from shardwise.stats.format.manifest import KEY, Manifest, parse_manifest
from shardwise.stats.format.shard_versions import UNKNOWN, Digests, current_versions
from shardwise.stats.format.stats_group import SUFFIX, StatsGroup, beside, writable, write_all
from shardwise.stats.query.snapshot import TreeSnapshot, renewed
from shardwise.stats.query.stats import Stats
from shardwise.stats.reductions import Weights
from shardwise.stats.zep5 import write
from shardwise.stores import StorageOptions, open_store
from shardwise.stores.base import Access, Store
from shardwise.text import Size, first_of, parse_size


def build_stats(
    array: Any,
    *,
    over: Axis | Sequence[Axis | Sequence[Axis]],
    weights: Any = None,
    keep: str | Sequence[str] = ("mean",),
    block: Any = "auto",
    overhead: float = 0.05,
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
) -> Any:
    """Store sums over blocks of an array, so that later queries need not scan it.

    The array itself is only read. Returns its statistics; print them for what queries will cost.

    Args:
        array: An array, or its path or URL. For a group, every variable that has all the axes of
            `over` is built, and the result is a dict by name.
        over: The sets of axes that queries will reduce, as in `[("time",), ("lat", "lon")]`. A
            lone tuple of axes is one set.
        weights: A dict by axis or by tuple of axes, a DataArray, or an array that broadcasts.
        keep: The mean is always kept, with the sum and the count. Add "std", "min" and "max".
        block: By axis, a number of cells, a period such as "MS", or degrees such as "1deg"; or a
            list with one such dict for each set. What is left out is chosen within `overhead`.
        overhead: The share of the data's uncompressed size that the chosen blocks aim to take.
        location: Where the statistics go, if not beside the array. For a group, their folder.
        zep5: Also write a ZEP 5 accumulation group beside the statistics.
        memory: The memory to use.
        scheduler: A Dask client, or its scheduler's address.
        resume: Go on with an interrupted build.
        overwrite: Replace earlier statistics.
        progress: Show a bar; by default, on a terminal.
        storage_options: For the URL of `location`, or else of `array`.
        fsync: Wait until what is written is on the disk.
        locking: Keep other writers out.

    Examples:
        >>> array = sw.create_array("a.zarr", data=np.arange(600.0).reshape(300, 2), chunks=(10, 2))
        >>> stats = sw.build_stats(array, over=0, block=20)
        >>> stats.mean(np.s_[15:285], axis=0)
        array([299., 300.])
    """
    node = open_node(array, storage_options=storage_options if location is None else None)
    access = Access(True, fsync, locking)
    job = Job(parse_size(memory, "memory"), scheduler, resume, overwrite, progress)
    place = None if location is None else open_store(location, access, storage_options)
    arrays = variables_over(node, over) if isinstance(node, Group) else {"": node}

    builds = {}  # Every array's arguments are checked before any is built.
    too_large: list[tuple[float, str]] = []
    for name, member in arrays.items():
        data = renewed(stored_of(member))
        if place is None:
            store = writable(beside(data.store, SUFFIX), access)
        else:
            store = place.child(name + SUFFIX) if name else place
        factors = weights_for(data, _applicable(weights, member, arrays.values()))
        manifest, share = design(
            data,
            over,
            factors,
            keep=keep,
            block=block,
            overhead=overhead,
            zep5=zep5,
            memory=job.memory,
        )
        builds[name] = _prepare(data, store, manifest, factors, job, is_member=bool(name))
        if share > overhead:
            too_large.append((share, str(data.store)))
    if too_large:
        shares, places = zip(*sorted(too_large, reverse=True), strict=True)
        warnings.warn(
            f"Even the coarsest useful blocks take up to {shares[0]:.1%} of the size of "
            f"{first_of(places)}, more than the overhead of {100 * overhead:g}%. They are used.",
            stacklevel=2,
        )
    with renewing_once():
        built = {name: Stats(build(), check=True) for name, build in builds.items()}
    return built if isinstance(node, Group) else built[""]


def variables_over(group: Group, over: Any) -> dict[str, Array]:
    """The arrays of real numbers that have all these axes, and do not describe others."""
    sets = (s if isinstance(s, list | tuple | set) else [s] for s in listed_sets(over))
    axes = list(dict.fromkeys(axis for axes in sets for axis in axes))
    arrays = {name: member for name, member in group.items() if isinstance(member, Array)}
    labels = {name for array in arrays.values() for name in array.dimension_names or ()}
    for attributes in [group.attrs, *(array.attrs for array in arrays.values())]:
        for key in ("bounds", "climatology", "coordinates"):
            labels.update(str(attributes.get(key, "")).split())
    found = {
        name: array
        for name, array in arrays.items()
        if name not in labels and array.dtype.kind in "biuf"
        if all(axis in (array.dimension_names or ()) for axis in axes)
    }
    if not found:
        raise ArgumentError(f"over: no variable in {store_of(group)} has dimensions named {axes}.")
    return found


def _applicable(weights: Any, array: Array, among: Collection[Array]) -> Any:
    """Without the weights over axes that only other variables have."""

    def has(variable: Array, key: Any) -> bool:
        return {*(key if isinstance(key, tuple) else [key])} <= {*(variable.dimension_names or ())}

    by_axes = {tuple(weights.dims): weights} if hasattr(weights, "dims") else weights
    if not isinstance(by_axes, Mapping):
        return weights
    return {
        key: values
        for key, values in by_axes.items()
        if has(array, key) or not any(has(other, key) for other in among)
    }


def _prepare(
    data: StoredArray, store: Store, manifest: Manifest, factors: Weights, job: Job, is_member: bool
) -> Callable[[], TreeSnapshot]:
    """Refuse what cannot work, and return what builds."""
    check_apart(store, [data.store])
    if (found := find_node(store)) and KEY not in (found.get("attributes") or {}):
        raise ExistsError(f"{store} holds something other than statistics. Give another location.")
    if found and is_member and job.resume and not job.overwrite and not is_unfinished(store):
        done = parse_manifest(found, store)  # The interrupted run had got past this variable.
        is_alike = replace(done, tile=manifest.tile, revision="") == manifest
        if is_alike and factors.equal(StatsGroup(store, done).weights):
            return functools.partial(TreeSnapshot, data, store, found)
    allowance(data, manifest, manifest.tile, job.memory)
    target = Target(store, job)
    if manifest.zep5:
        write.check_room(data, store, job)
    return lambda: TreeSnapshot(data, store, _build(data, target, manifest, factors, job))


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
        # Publishing deletes the scratch arrays, so a run that is killed then must not need them.
        if not journal.notes.get("is filled"):
            group.write_weights(factors)
            _fill(ShardSums(data, group, tile, job.memory), versions, job, journal)
            journal.notes = journal.notes | {"is filled": True}
        if manifest.zep5:
            write.write_accumulations(data, group, job.memory)
        target.publish(group.documents())
    return group.manifest.document()


def _fill(sums: ShardSums, versions: Digests, job: Job, journal: Journal) -> None:
    group, every = sums.group, np.ones(versions.shape, bool)
    hashes = sums.compute(Visits(every, every, np.full_like(versions, UNKNOWN)), job, journal)
    for over in group.manifest.sets:
        fill_nodes(sums, every, over, [whole_box(group.manifest.shape)], job, journal)
    # Of a shard that changed meanwhile, the hash and the sums may be of different versions.
    changed = versions != current_versions(sums.data)
    write_all(group.versions, np.where(changed, UNKNOWN, versions))
    write_all(group.hashes, np.where(changed, UNKNOWN, hashes))
