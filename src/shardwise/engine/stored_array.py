"""An array's metadata together with its store. It needs no stored `zarr.json`."""

import itertools
import math
import weakref
from collections.abc import Sequence
from typing import Self

import numpy as np

from shardwise.engine.coders import Coder, ForeignCodec, ForeignCoder, TextCoder
from shardwise.engine.index_cache import SHARDS
from shardwise.engine.shards import Shard
from shardwise.errors import CorruptDataError, ReadOnlyError, StoreError
from shardwise.format.cached import cached_property
from shardwise.format.documents import Document
from shardwise.format.dtypes import has_fixed_size
from shardwise.format.metadata import ArrayMetadata, parse_array
from shardwise.format.shard_index import Index
from shardwise.kernel import DamagedChunk, Plan, ShardFiles, UnreadShard, decode_index
from shardwise.kernel._files import Latency
from shardwise.stores.base import Store
from shardwise.stores.local.files import File, reason_of
from shardwise.stores.local.store import LocalStore
from shardwise.threads import map_all, run_all, stop_if_cancelled

# How often a read starts over on a file that is replaced meanwhile.
ATTEMPTS = 10

_numbers = itertools.count()
_kernels = weakref.WeakValueDictionary[object, Coder]()


def _kernel_of(metadata: ArrayMetadata) -> Coder | None:
    """A coder takes 2 kB and has no state, so arrays that are alike share one."""
    if (pipeline := metadata.pipeline) is None:
        return None
    key = (metadata.geometry, pipeline, metadata.dtype, metadata.fill.tobytes())
    return _kernels.get(key) or _kernels.setdefault(key, Coder(metadata, pipeline, metadata.fill))


class StoredArray:
    def __init__(self, store: Store, metadata: ArrayMetadata) -> None:
        self.store, self.metadata, self.geometry = store, metadata, metadata.geometry
        self.kernel = _kernel_of(metadata)
        self.number = next(_numbers)
        # Whether writers may bet that a ragged shard in an object store does not exist yet.
        self.edges_seem_new = True

    @classmethod
    def of(cls, store: Store, document: Document) -> Self:
        return cls(store, parse_array(document, str(store)))

    def __reduce__(self) -> tuple[type["StoredArray"], tuple[Store, ArrayMetadata]]:
        return StoredArray, (self.store, self.metadata)

    @cached_property
    def foreign_codec(self) -> ForeignCodec:
        return ForeignCodec(self.metadata, str(self.store))

    @property
    def shard_nbytes(self) -> int:
        """Uncompressed, for the largest shard within the array's shape."""
        spans = map(min, self.geometry.chunks_per_shard, self.geometry.chunk_grid)
        return math.prod(spans) * self.metadata.chunk_nbytes

    def coder(self, *, writing: bool = False) -> Coder:
        """A coder for one call."""
        pipeline = self.metadata.pipeline
        if self.kernel and pipeline and (pipeline.can_encode or not writing):
            return self.kernel
        if has_fixed_size(self.metadata.dtype):
            return ForeignCoder(self.metadata, self.foreign_codec, self.metadata.fill)
        return TextCoder(self.metadata, self.foreign_codec)

    def check_writable(self) -> None:
        self.store.check_writable()
        if self.metadata.zarr_format == 2:
            raise ReadOnlyError(
                f"{self.store} is Zarr v2, which shardwise only reads. "
                "`shardwise convert` makes a v3 copy."
            )

    def read_files(self, plan: Plan, *, only_indexes: bool = False) -> None:
        """Have the kernel open, index and read a plan's shards, in a store that has files."""
        store = self.store
        entries = [] if isinstance(store, LocalStore) else self._open_entries(plan)
        places = [(file.fd, file.base, file.size) if file else None for file in entries]
        try:
            doubtful = plan.read_files(self._files, places or None, only_indexes)
        except (UnreadShard, DamagedChunk) as error:
            if entries:
                self._open_entries(plan)  # This tells if the archive was rewritten meanwhile.
            if isinstance(error, DamagedChunk):
                raise
            cause = error.cause
            if isinstance(cause, OSError):
                raise self.failure(error.number, cause) from cause
            raise self._damage(error.number, cause) from cause
        if doubtful:
            run_all(self._open, doubtful, store.concurrency)

    def write_files(self, plan: Plan) -> list[tuple[int, int, int]]:
        """Have the kernel commit a plan's small, whole shards in a folder. Returns the others."""
        store = self.store
        if len(plan.shards) < 2 or not (isinstance(store, LocalStore) and store.access.locking):
            return plan.shards
        store.mount.warn_if_locks_are_local()
        left = plan.write_files(self._files, store.access.fsync, stop_if_cancelled)
        store.was_there |= len(left) < len(plan.shards)
        return left

    def _open_entries(self, plan: Plan) -> list[File | None]:
        return map_all(self._open, [span[0] for span in plan.shards], self.store.concurrency)

    def _open(self, number: int) -> File | None:
        """None only if the shard is truly absent."""
        key = self.metadata.shard_key(number)
        if (file := self.store.open(key)) is None:
            self.store.check_reachable(key)
        return file

    @cached_property
    def _files(self) -> ShardFiles:
        store, metadata, grid = self.store, self.metadata, self.geometry.shard_grid
        separator = metadata.key_separator
        prefix = separator.join((*metadata.key_prefix, "")) if grid else metadata.shard_key(0)
        if isinstance(store, LocalStore):
            root, latency, on_server = store.root, store.latency, store.on_server
        else:
            root, latency, on_server = "", Latency(store.concurrency > 1), False
        return ShardFiles(root, prefix, separator, grid, metadata.index, latency, on_server)

    def load_shard(self, number: int, attempts: int = ATTEMPTS) -> Shard | None:
        """The shard as it is now, uncached and with its bytes at hand: an open file, or memory."""
        key = self.metadata.shard_key(number)
        if self.store.has_files:
            if (file := self._open(number)) is None:
                return None
            try:
                index = self._index(number, file.read(*self._index_range), file.size)
            except (OSError, CorruptDataError) as error:
                # On NFS a replaced file goes stale, and the tail of one that grows may be torn.
                if attempts > 1 and not file.is_current():
                    return self.load_shard(number, attempts - 1)
                if isinstance(error, CorruptDataError):
                    raise
                raise self.failure(number, error) from error
            return Shard(index, file.size, file.version, file=file)
        if (found := self.store.read(key)) is None:
            return None
        index = self._index(number, found.data[slice(*self._index_range)], found.size)
        return Shard(index, found.size, found.version, data=found.data)

    def fetch_index(self, number: int) -> Shard | None:
        """The shard as it is now, without its bytes, in a store that has no files."""
        key = self.metadata.shard_key(number)
        if (found := self.store.read(key, *self._index_range)) is None:
            self.forget(number)
            return None
        shard = Shard(self._index(number, found.data, found.size), found.size, found.version)
        self.remember(number, shard)
        return shard

    def find_shard(self, number: int) -> Shard | None:
        """The shard's current index, at the least cost in any store. It holds no file open."""
        return self.find_shards([number]).get(number)

    def find_shards(self, numbers: Sequence[int]) -> dict[int, Shard]:
        """`find_shard` for many at once, without those that are absent."""
        if not self.store.has_files:
            found = map_all(self.fetch_index, numbers, self.store.concurrency)
            return {n: shard for n, shard in zip(numbers, found, strict=True) if shard}
        plan = self.coder().grid.plan_chunks(np.array(numbers, np.int64) * self.geometry.slots)
        self.read_files(plan, only_indexes=True)
        return {n: Shard(index, size, None) for n, (index, size) in plan.indexes().items()}

    def cached_index(self, number: int) -> Shard | None:
        """This may be out of date: use it only together with its version."""
        return SHARDS.get((self.number, number))

    def remember(self, number: int, shard: Shard) -> None:
        """Cache the index alone, in a store that has no files."""
        SHARDS.add((self.number, number), Shard(shard.index, shard.size, shard.version))

    def forget(self, number: int) -> None:
        SHARDS.drop((self.number, number))
        if "_files" in vars(self):
            self._files.forget(number)

    def corruption(self, damage: DamagedChunk) -> CorruptDataError:
        key = self.metadata.shard_key(damage.key // self.geometry.slots)
        coords = tuple(self.geometry.chunk_coords(damage.key).tolist())
        return CorruptDataError(
            f"{self.store}: chunk {coords} in shard {key!r} is "
            f"damaged: {damage.reason}. Restore the shard, or write the chunk again."
        )

    def failure(self, number: int, error: OSError) -> StoreError:
        key = self.metadata.shard_key(number)
        return StoreError(error.errno, f"Cannot read {self.store}/{key}: {reason_of(error)}")

    @cached_property
    def _index_range(self) -> tuple[int, int | None]:
        if (index := self.metadata.index) is None:
            return 0, 0
        return (-index.nbytes, None) if index.at_end else (0, index.nbytes)

    def _index(self, number: int, data: memoryview, size: int) -> Index:
        try:
            return decode_index(self.metadata.index, data, size)
        except ValueError as error:
            raise self._damage(number, error) from error

    def _damage(self, number: int, error: ValueError) -> CorruptDataError:
        return CorruptDataError(
            f"{self.store}: shard {self.metadata.shard_key(number)!r} is damaged: {error}. "
            "It may be truncated; restore it, or write all of it again."
        )
