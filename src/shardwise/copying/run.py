"""Carry out fills: directly, through temporary arrays, or by Dask."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from shardwise.copying.any_array import StoredCells
from shardwise.copying.from_dask import compute_into
from shardwise.copying.passes import Pass, PassTasks
from shardwise.copying.plan import Fill
from shardwise.copying.sparse import Occupancy
from shardwise.copying.staging import Hop, Route
from shardwise.engine.stored_array import StoredArray
from shardwise.format.metadata import new_array
from shardwise.jobs.journal import Journal, digest
from shardwise.jobs.runner import Job
from shardwise.jobs.target import SCRATCH
from shardwise.stores.base import Store
from shardwise.stores.local.trees import remove_tree

_TEMPORARY_COMPRESSORS = "blosc-lz4,crc32c"


def run_fills(fills: Mapping[str, Fill], job: Job, journal: Journal, label: str = "") -> None:
    """Write the unfinished shards of new arrays that do not depend on each other.

    The journal knows each array by its key in `fills`.
    """
    direct, staged, lazy = defaultdict[int, list[Pass]](list), [], {}
    for name, fill in fills.items():
        if journal.log.done(name) == [range(fill.target.geometry.shard_count)]:
            continue
        if fill.by_dask:
            lazy[name] = fill
        elif (route := fill.route) and len(route.hops) > 1:
            staged.append((name, fill, route))
        elif route:
            direct[route.workers].append(_first_pass(name, fill, fill.target, route.hops[0]))
    for workers, passes in sorted(direct.items()):
        _run(passes, workers, job, journal, label)
    if lazy:
        compute_into([(fill.target, fill.cells) for fill in lazy.values()], job, journal)
        _note_whole(lazy, journal)
    if staged or job.resume:  # An earlier run may have left temporary arrays.
        _run_staged(staged, job, journal, label)


def _run(passes: Sequence[Pass], workers: int, job: Job, journal: Journal, label: str) -> None:
    if not (count := len(tasks := PassTasks(passes))):
        return
    if count < workers:
        tasks = PassTasks([each.among(count, job.memory) for each in passes])
    job.run(journal, tasks, count, min(workers, count), label)


def _note_whole(fills: Mapping[str, Fill], journal: Journal) -> None:
    journal.log.merge({name: [0, fill.target.geometry.shard_count] for name, fill in fills.items()})


def _first_pass(name: str, fill: Fill, target: StoredArray, hop: Hop) -> Pass:
    occupancy, source = fill.occupancy, fill.source
    if fill.parent:  # Only now is it written.
        occupancy = Occupancy.of(fill.parent, fill.factors)
        source = occupancy.origin
    copies_bytes = target is fill.target and fill.copies_bytes
    return Pass(name, target, fill.cells, hop, occupancy, source, copies_bytes)


def _run_staged(
    staged: Sequence[tuple[str, Fill, Route]], job: Job, journal: Journal, label: str
) -> None:
    """One array at a time, so that only one has temporary arrays."""
    scratch = journal.store.child(SCRATCH)
    folder = scratch.child("staged")
    for name, fill, route in staged:
        _stage(name, fill, route, folder, job, journal, label)
        # A resumed job must not look for the temporary arrays once they are gone.
        _note_whole({name: fill}, journal)
        journal.save()
        remove_tree(folder.child(digest(name)))
    remove_tree(folder)
    if not scratch.names():
        remove_tree(scratch)


def _stage(
    name: str, fill: Fill, route: Route, folder: Store, job: Job, journal: Journal, label: str
) -> None:
    final, count = fill.target.metadata, len(route.hops)
    layouts = [(hop.copy.target.chunks, hop.copy.target.shards) for hop in route.hops]
    before: StoredArray | None = None
    for n, (hop, layout) in enumerate(zip(route.hops, layouts, strict=True), 1):
        key, target = name, fill.target
        if n < count:  # A run with another budget has other temporary arrays.
            key = f"/{digest(name)}/{digest(layouts)}/{n}"
            shape, blank = final.geometry.shape, final.fill[()]
            metadata = new_array(shape, final.dtype, *layout, _TEMPORARY_COMPRESSORS, blank)
            target = StoredArray(folder.child(key[1:]), metadata)
        if before is None:
            each = _first_pass(key, fill, target, hop)
        else:
            held = Occupancy.of(before)
            each = Pass(key, target, StoredCells(before), hop, held, held.origin)
        _run([each], route.workers, job, journal, label and f"{label}, pass {n} of {count}")
        before = target
