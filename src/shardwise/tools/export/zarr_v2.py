"""Write a dataset as unsharded Zarr v2."""

import math
from posixpath import join

from shardwise.copying.block_size import largest_block
from shardwise.copying.copier import carry_files
from shardwise.copying.dataset import Dataset
from shardwise.copying.passes import PassTasks
from shardwise.copying.sparse import Occupancy
from shardwise.format import ome
from shardwise.format.documents import V2_CONSOLIDATED_KEY, dump_document
from shardwise.format.geometry import block_box, grid_shape, intersect, unravel, whole_box
from shardwise.format.selection import Indices
from shardwise.hierarchy.as_v2 import V2Array, V2Dataset, chunk_key
from shardwise.jobs.runner import Job
from shardwise.jobs.shard_log import ShardLog
from shardwise.jobs.source import Source
from shardwise.jobs.target import Target
from shardwise.stores.base import Store
from shardwise.threads import map_all, stop_if_cancelled
from shardwise.tools.export.budget import chunk_memory

_BLOCK_BYTES, _BLOCK_CHUNKS = 8 << 20, 64
_WORKERS = 16  # Each file costs a wait for the disk or the server.


def write_v2(dataset: Dataset, store: Store, job: Job) -> None:
    target, v2 = Target(store, job, dataset.places), V2Dataset.of(dataset)

    def plan(path: str) -> _ArrayExport:
        array = v2.arrays[path]
        need = chunk_memory(array.cells, job.memory, join(dataset.where, path))
        return _ArrayExport(array, target.work.child(path), need)

    copies = map_all(plan, list(v2.arrays), _WORKERS)
    most = max([_BLOCK_BYTES, *(copy.chunk_memory for copy in copies)])
    workers = max(1, min(_WORKERS, job.memory // most))
    tasks = PassTasks(copies)
    with target.claim() as journal:
        job.run(journal, tasks, len(tasks), workers, "Exporting")
        carry_files(dataset, target.work, job, journal, "Other files")
        for source in filter(None, (copy.source for copy in copies)):
            source.check()
        # xarray warns without consolidated metadata. Imaging tools add labels without renewing it.
        if dataset.groups and not any(map(ome.has_keys, dataset.groups.values())):
            journal.check()
            target.work.put(V2_CONSOLIDATED_KEY, [dump_document(v2.consolidated())])
        target.publish(v2.documents)


class _ArrayExport:
    """One array in numbered blocks, each of which is read at once."""

    def __init__(self, array: V2Array, store: Store, chunk_memory: int) -> None:
        self._array, self._store, self.chunk_memory = array, store, chunk_memory
        shape, chunks, stored = array.geometry.shape, array.geometry.chunks, array.source
        # What the source reads at once.
        counts = grid_shape([max(1, length) for length in array.cells.chunks], chunks)
        if stored:
            is_sharded = stored.geometry.slots > 1
            room = stored.geometry.chunks_per_shard if is_sharded else array.geometry.chunk_grid
            counts = largest_block(room, min(_BLOCK_CHUNKS, _BLOCK_BYTES // chunk_memory))
        self._block = tuple(n * length for n, length in zip(counts, chunks, strict=True))
        self.source = Source.unlisted(stored) if stored else None
        self._numbers: range | Indices = range(math.prod(grid_shape(shape, self._block)))
        if stored and array.is_sparse and shape and 0 not in shape:
            self._numbers = Occupancy.of(stored).tasks(shape, self._block)

    def numbers(self) -> range | Indices:
        return self._numbers

    def write(self, number: int, log: ShardLog) -> None:
        shape = self._array.geometry.shape
        box = block_box(unravel(number, grid_shape(shape, self._block)), self._block)
        for coords, data in self._array.chunks_in(intersect(box, whole_box(shape))):
            stop_if_cancelled()
            self._store.put(chunk_key(coords), [data])
