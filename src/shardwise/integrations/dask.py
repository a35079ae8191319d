"""Stored arrays as Dask arrays."""

from __future__ import annotations

import uuid
from typing import TYPE_CHECKING, Any

import numpy as np

from shardwise.array import Array, stored_of
from shardwise.copying.block_size import run_of_chunks, run_of_shards
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import needs_extra
from shardwise.format.geometry import Shape, box_shape, split_box
from shardwise.jobs.source import check_still_there
from shardwise.opening import open_array
from shardwise.stores import StorageOptions

if TYPE_CHECKING:
    import dask.array


def to_dask(array: Any, *, storage_options: StorageOptions = None) -> dask.array.Array:
    """Make a lazy Dask array whose blocks follow the layout, up to Dask's `array.chunk-size`.

    A block is whole shards, or whole chunks of one shard if a shard is larger than that.

    Args:
        array: An array, or its path.
        storage_options: Options for a URL.

    Examples:
        >>> int(sw.to_dask(sw.create_array("ramp.zarr", data=np.arange(5))).sum())
        10
    """
    with needs_extra("dask"):
        import dask.array
        from dask.utils import parse_bytes

    opened = open_array(array, storage_options=storage_options)
    lazy: dask.array.Array = dask.array.from_array(
        _Checked(opened),
        _blocks(stored_of(opened), parse_bytes(dask.config.get("array.chunk-size"))),
        # Stored values can change, so a scheduler must not take them for those it holds already.
        name=f"shardwise-{uuid.uuid4().hex}",
        meta=np.empty((0,) * opened.ndim, opened.dtype),
    )
    return lazy


class _Checked:
    """An array that cannot read as empty because it is gone."""

    def __init__(self, array: Array) -> None:
        self._array, self.shape, self.dtype, self.ndim = array, array.shape, array.dtype, array.ndim

    def __getitem__(self, key: Any) -> Any:
        check_still_there(stored_of(self._array), values := self._array[key])
        return values


def _blocks(stored: StoredArray, nbytes: int) -> tuple[Shape, ...]:
    outer = run_of_shards(stored, nbytes)
    inner = outer if stored.shard_nbytes <= nbytes else run_of_chunks(stored, nbytes)
    return tuple(map(_cuts, stored.geometry.shape, outer, inner))


def _cuts(length: int, outer: int, inner: int) -> Shape:
    """The lengths of blocks along one axis, which start afresh at each multiple of `outer`."""
    spans = (box_shape(box)[0] for box in split_box((slice(0, length),), [outer]))
    return tuple(min(inner, span - at) for span in spans for at in range(0, span, inner)) or (0,)
