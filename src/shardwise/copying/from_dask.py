"""Fill new arrays from other libraries' arrays, writing each shard once."""

import math
import threading
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwise.copying.any_array import library_of
from shardwise.copying.block_size import run_of_chunks, run_of_shards
from shardwise.copying.write_shard import copy_shard
from shardwise.engine.requests import box_request
from shardwise.engine.stored_array import StoredArray
from shardwise.engine.write import cover_of, shard_workers, write
from shardwise.format.geometry import Box, box_shape
from shardwise.threads import run_all

_COPY_BYTES = 256 << 20
# The most that Dask may have to hold to turn its own blocks into ours.
_RECHUNK_BYTES = 1 << 30
# A Dask task should be worth its overhead, however small the shards are.
_TASK_BYTES = 16 << 20
# Others, such as netCDF4, can crash when two threads read.
_THREAD_SAFE = ("dask", "numpy", "shardwise", "xarray", "zarr")


def fill_arrays(pairs: Sequence[tuple[StoredArray, Any]]) -> None:
    """Dask arrays are computed together, so that the work they share is done once."""
    together = []
    for stored, data in pairs:
        if library_of(data) == "dask" and _rechunks_in_bounds(stored, data):
            together.append((data.rechunk(run_of_shards(stored, _TASK_BYTES)), _Sink(stored)))
        else:
            _stream(stored, data)
    if together:
        import dask.array

        sources, sinks = map(list, zip(*together, strict=True))
        dask.array.store(sources, sinks, lock=False)


def _rechunks_in_bounds(stored: StoredArray, data: Any) -> bool:
    shard = map(min, stored.geometry.shards, stored.geometry.shape)
    held = math.prod(map(max, shard, data.chunksize)) * data.dtype.itemsize
    own = math.prod(data.chunksize) * data.dtype.itemsize
    return bool(data.ndim and data.size and held <= max(_RECHUNK_BYTES, 4 * own))


class _Sink:
    """Where Dask's tasks put their blocks."""

    def __init__(self, stored: StoredArray) -> None:
        self._stored = stored

    def __setitem__(self, box: Box, values: Any) -> None:
        write(self._stored, box_request(box), values)


def _stream(stored: StoredArray, data: Any) -> None:
    workers = min(shard_workers(stored), max(1, stored.geometry.shard_count))
    block = run_of_chunks(stored, _COPY_BYTES // workers)
    reading = nullcontext() if library_of(data) in _THREAD_SAFE else threading.Lock()

    def read_box(box: Box) -> NDArray[Any]:
        with reading:
            return np.asarray(data[box])

    def copy(number: int) -> None:
        cells = math.prod(box_shape(stored.geometry.shard_box(number)))
        copy_shard(stored, number, read_box, block, cover_of(stored, number, cells))

    run_all(copy, range(stored.geometry.shard_count), workers)
