"""Plan how to fill an empty array from anything that is read by box, within a memory budget."""

from dataclasses import dataclass, replace

from shardwise.array import Array, stored_of
from shardwise.conversion.blocks import Copy
from shardwise.conversion.dataset import Cells
from shardwise.conversion.frames import same_chunks
from shardwise.conversion.occupancy import Occupancy
from shardwise.conversion.routes import Route, choose_route
from shardwise.engine.jobs import Job
from shardwise.engine.stored import StoredArray
from shardwise.engine.write import shard_workers
from shardwise.errors import ArgumentError
from shardwise.format.sizes import format_size
from shardwise.kernel import thread_count

# The parts of one shard that are on their way to an object store.
_UPLOAD_BYTES = 112 << 20
# Derived cells read their parent in pieces of this size.
_PARENT_BYTES = 8 << 20


@dataclass(frozen=True)
class Fill:
    """How one array will be written."""

    target: StoredArray
    cells: Cells
    route: Route | None  # None if the array has no cells.
    occupancy: Occupancy | None = None
    parent: StoredArray | None = None  # What `cells` are derived from.

    @property
    def copies_bytes(self) -> bool:
        source = self.occupancy.source if self.occupancy else None
        return source is not None and same_chunks(source.metadata, self.target.metadata)


def plan_fill(
    target: StoredArray, cells: Cells, job: Job, parent: StoredArray | None = None
) -> Fill:
    """Plan, or refuse, without writing. Cells derived from a `parent` have a `parent_box`."""
    if 0 in target.geometry.shape:
        return Fill(target, cells, None)
    route = _plan_route(target, cells, job, parent)
    occupancy = None
    if isinstance(cells, Array) and cells.ndim:
        source = stored_of(cells)
        if _absent_means_same(source, target):
            occupancy = Occupancy.of(source)
    return Fill(target, cells, route, occupancy, parent)


def _plan_route(target: StoredArray, cells: Cells, job: Job, parent: StoredArray | None) -> Route:
    # Other libraries assemble a box from pieces, and so may hold it twice.
    held = 1 if isinstance(cells, Array) else 2
    fixed = 0 if target.store.has_files else min(2 * target.shard_nbytes, _UPLOAD_BYTES)
    if parent:
        fixed += 4 * max(parent.metadata.chunk_nbytes, min(Array(parent).nbytes, _PARENT_BYTES))
    copy = Copy(
        target.geometry,
        tuple(max(1, length) for length in cells.chunks),
        target.metadata.dtype.itemsize,
        thread_count(),
        in_parallel=isinstance(cells, Array),
        held_per_byte=held,
        comfortable_bytes=_comfortable_bytes(cells),
        fixed_bytes=fixed,
    )
    if route := choose_route(copy, job.memory, _most_workers(target, cells, job)):
        return route
    least = replace(copy, in_parallel=False).memory(copy.target.chunks, 1)
    raise ArgumentError(
        f"Writing {target.store} needs {format_size(1.01 * least)} "
        f"of memory, and {format_size(job.memory)} are allowed: the source's chunks are "
        f"{copy.source_chunks} and the target's {copy.target.chunks}, {copy.target.slots:,} to a "
        "shard. Allow more memory, or choose smaller chunks."
    )


def _most_workers(target: StoredArray, cells: Cells, job: Job) -> int:
    if job.scheduler is not None:
        return 1  # Each of the cluster's tasks has the whole budget.
    stores = [target.store, *([stored_of(cells).store] if isinstance(cells, Array) else [])]
    waits = target.store.access.fsync or any(store.concurrency > 1 for store in stores)
    return shard_workers(target) if waits else min(shard_workers(target), thread_count())


def _comfortable_bytes(cells: Cells) -> int:
    """Small blocks stay in the processor's cache; large ones keep many requests in flight."""
    if not isinstance(cells, Array):
        return 4 << 20
    return 2 << 20 if stored_of(cells).store.has_files else 64 << 20


def _absent_means_same(source: StoredArray, target: StoredArray) -> bool:
    theirs, ours = source.metadata.fill, target.metadata.fill
    return bool(theirs == ours) if ours.dtype.hasobject else theirs.tobytes() == ours.tobytes()
