"""The array that users hold."""

from __future__ import annotations

import math
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from shardwise.engine import chunks as whole_chunks
from shardwise.engine.crops import Pad, read_crops
from shardwise.engine.read import Explanation, explain, read
from shardwise.engine.requests import selection_request
from shardwise.engine.resize import resize
from shardwise.engine.shard_reader import read_plan
from shardwise.engine.stored_array import StoredArray
from shardwise.engine.write import cast, write
from shardwise.errors import ArgumentError
from shardwise.format.axes import Axis, PerAxis, as_shape, axis_number, shape_per_axis
from shardwise.format.cf import PACKING, cf_attributes, encode
from shardwise.format.cf_time import is_time
from shardwise.format.geometry import Shape
from shardwise.format.selection import Style, select
from shardwise.html import array_html
from shardwise.nodes.attributes import Attributes

# Assignments to parts of one shard before we suggest a better way.
_REWRITES_TO_WARN = 20


class Array:
    """A stored array, which `open` and `create_array` give. Index it as you would in NumPy.

    A read decodes only the chunks that it touches, and an assignment replaces each shard that it
    touches in one step. An array can be shared between threads, pickled, and used after a fork.

    Examples:
        >>> array = sw.create_array("grid.zarr", data=np.arange(16).reshape(4, 4), chunks=2)
        >>> array[0, :2] = -1
        >>> array[:2, 1].tolist()
        [-1, 5]
    """

    def __init__(self, stored: StoredArray) -> None:
        self._stored = stored
        self._attrs = Attributes(stored.store, stored.metadata.document)
        self._rewrites: Counter[int] | None = Counter()

    def __repr__(self) -> str:
        return (
            f"<shardwise.Array {str(self._stored.store)!r} shape={self.shape} dtype={self.dtype} "
            f"chunks={self.chunks} shards={self.shards}>"
        )

    def _repr_html_(self) -> str:
        return array_html(str(self._stored.store), self._stored.metadata, self._attrs)

    @property
    def shape(self) -> Shape:
        """The length of each axis."""
        return self._stored.geometry.shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size in memory, uncompressed."""
        return self.size * self.dtype.itemsize

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the values that reads return, always in native byte order."""
        return self._stored.metadata.dtype

    @property
    def chunks(self) -> Shape:
        """The unit of compression and of reading."""
        return self._stored.geometry.chunks

    @property
    def shards(self) -> Shape | None:
        """The shape of one file, or None if each chunk is a file."""
        return self._stored.geometry.shards if self._stored.metadata.index else None

    @property
    def fill_value(self) -> Any:
        """What elements read as that were never written."""
        return self._stored.metadata.fill[()]

    @property
    def dimension_names(self) -> tuple[str | None, ...] | None:
        """The name of each axis, or None if the array has no names."""
        return self._stored.metadata.dimension_names

    @property
    def attrs(self) -> Attributes:
        """A dict of JSON values. Each change is stored at once."""
        return self._attrs

    @property
    def oindex(self) -> Indexer:
        """Outer indexing: each list selects along its own axis."""
        return Indexer(self, "outer")

    @property
    def vindex(self) -> Indexer:
        """Point indexing: lists broadcast together, and their dimensions come first."""
        return Indexer(self, "points")

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A 0-d array has no length.")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        """Reads a chunk's depth at a time, where that fits in 256 MB."""
        fitting = (256 << 20) * len(self) // max(1, self.nbytes)
        depth = max(1, min(self.chunks[0], fitting))
        return (item for at in range(0, len(self), depth) for item in self[at : at + depth])

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ArgumentError("A stored array cannot become a NumPy array without a copy.")
        return np.asarray(self[...], dtype)

    def __getitem__(self, sel: Any) -> Any:
        stored = self._stored
        if (kernel := stored.kernel) and (plan := kernel.grid.plan_key(sel)):
            read_plan(stored, kernel, plan)
            return plan.array if plan.array.ndim else plan.array[()]
        return self._read(sel, "numpy")

    def __setitem__(self, sel: Any, values: Any) -> None:
        self._write(sel, "numpy", values)

    def read(self, sel: Any = ..., out: NDArray[Any] | None = None) -> Any:
        """Read as `array[sel]` does, into memory that you already have.

        Args:
            sel: Any index of NumPy's, which `np.s_[...]` lets you write with colons.
            out: Where the values go. It must have the result's shape and dtype.

        Examples:
            >>> array = sw.create_array("grid.zarr", data=np.arange(16).reshape(4, 4), chunks=2)
            >>> array.read(np.s_[1], out=np.empty(4, array.dtype))
            array([4, 5, 6, 7])
        """
        if out is None:
            return self[sel]
        stored = self._stored
        fits = isinstance(out, np.ndarray) and out.dtype == self.dtype and out.flags.writeable
        if fits and (kernel := stored.kernel) and (plan := kernel.grid.plan_key(sel, out)):
            read_plan(stored, kernel, plan)
            return out
        return read(stored, selection_request(select(sel, self.shape)), out)

    def read_crops(
        self,
        origins: ArrayLike,
        shape: PerAxis,
        *,
        out: NDArray[Any] | None = None,
        pad: Pad | None = None,
    ) -> NDArray[Any]:
        """Read many crops of one shape in one call, as an array of `(n, *shape)`.

        This is the fastest way to read many boxes. All cores work on them, and a chunk that
        several crops share is decoded once.

        Args:
            origins: The first corner of each crop, as `(n, ndim)` integers.
            shape: The shape of a crop, as a tuple or by axis.
            out: Where the crops go. It must have the result's shape and dtype.
            pad: Lets crops reach outside the array. "constant" gives the fill value there, and
                "edge" and "reflect" follow `np.pad`.

        Examples:
            >>> array = sw.create_array("grid.zarr", data=np.arange(16).reshape(4, 4), chunks=2)
            >>> array.read_crops([(0, 0), (3, 3)], (1, 2), pad="edge").tolist()
            [[[0, 1]], [[15, 15]]]
        """
        crop = shape_per_axis(shape, self.shape, self.dimension_names, "shape", least=0)
        return read_crops(self._stored, origins, crop, out, pad)

    def read_chunks(self, coords: whole_chunks.Coordinates) -> dict[Shape, NDArray[Any]]:
        """Read whole chunks, as a dict by coordinates. Chunks at an edge end with the array.

        Args:
            coords: The place of each chunk in the grid of chunks.

        Examples:
            >>> array = sw.create_array("grid.zarr", data=np.arange(16).reshape(4, 4), chunks=2)
            >>> array.read_chunks([(0, 1)])[0, 1].tolist()
            [[2, 3], [6, 7]]
        """
        return whole_chunks.read_chunks(self._stored, coords)

    def write_chunks(self, chunks: Mapping[Any, Any]) -> None:
        """Write whole chunks, and replace each of their shards once.

        Args:
            chunks: The values of each chunk, by its place in the grid of chunks.

        Examples:
            >>> array = sw.create_array("grid.zarr", data=np.arange(16).reshape(4, 4), chunks=2)
            >>> array.write_chunks({(0, 0): 9, (0, 1): [[1, 2], [3, 4]]})
            >>> array[0].tolist()
            [9, 9, 1, 2]
        """
        if not isinstance(chunks, Mapping):
            raise ArgumentError("write_chunks takes a dict from chunk coordinates to values.")
        cells = {coords: in_stored_terms(self, values) for coords, values in chunks.items()}
        whole_chunks.write_chunks(self._stored, cells)

    def delete_chunks(self, coords: whole_chunks.Coordinates) -> None:
        """Return whole chunks to the fill value, and replace each of their shards once.

        Args:
            coords: The place of each chunk in the grid of chunks.

        Examples:
            >>> array = sw.create_array("grid.zarr", data=np.arange(16).reshape(4, 4), chunks=2)
            >>> array.delete_chunks([(0, 1)])
            >>> array[1].tolist()
            [4, 5, 0, 0]
        """
        whole_chunks.delete_chunks(self._stored, coords)

    def resize(self, shape: int | Sequence[int] | Mapping[Any, int]) -> None:
        """Change the shape. What is cut off is erased, and new elements have the fill value.

        Args:
            shape: The new shape, or a dict with the new lengths of some axes.

        Examples:
            >>> array = sw.create_array("grid.zarr", data=np.arange(16).reshape(4, 4), chunks=2)
            >>> array.resize((1, 5))
            >>> array[...].tolist()
            [[0, 1, 2, 3, 0]]
        """
        lengths = shape if isinstance(shape, Mapping) else as_shape(shape)
        self._renew(
            resize(
                self._stored,
                lambda now: shape_per_axis(
                    lengths, now.geometry.shape, self.dimension_names, "shape", least=0
                ),
            )
        )

    def append(self, values: Any, axis: Axis = 0) -> None:
        """Grow the array along `axis` by `values`. Writers that race each get their own place.

        Args:
            values: What to add, with the array's lengths on the other axes. Plain numbers are
                stored as they are. An xarray `DataArray`, and dates, are first put in the array's
                packing, time units and order of axes; values that do not fit are refused.
            axis: The number or name of the axis that grows.

        Examples:
            >>> array = sw.create_array("steps.zarr", data=np.arange(3))
            >>> array.append([7, 8])
            >>> array[...].tolist()
            [0, 1, 2, 7, 8]
        """
        names = self.dimension_names
        if names and hasattr(values, "encoding") and Counter(values.dims) == Counter(names):
            values = values.transpose(*names)
        along, block = (
            axis_number(axis, self.ndim, names),
            cast(in_stored_terms(self, values), self.dtype),
        )

        def grown(now: StoredArray) -> Shape:
            shape = list(now.geometry.shape)
            across = [n for axis, n in enumerate(block.shape) if axis != along]
            if block.ndim == len(shape) and across == shape[:along] + shape[along + 1 :]:
                shape[along] += block.shape[along]
                return tuple(shape)
            raise ArgumentError(
                f"Cannot append values of shape {block.shape} to an array of shape "
                f"{now.geometry.shape} along axis {along}: all other axes must match."
            )

        stored = resize(self._stored, grown)
        self._renew(stored)
        shape = stored.geometry.shape
        end = select(
            (*[slice(None)] * along, slice(shape[along] - block.shape[along], None)), shape
        )
        write(stored, selection_request(end), block)

    def explain(self, sel: Any = ...) -> Explanation:
        """Count the shards, chunks, requests and bytes of a read. This reads only shard indexes.

        Args:
            sel: The index that you would read.

        Examples:
            >>> array = sw.create_array("grid.zarr", data=np.arange(16).reshape(4, 4), chunks=2)
            >>> array.explain(np.s_[1:3, 0]).chunks
            2
        """
        return explain(self._stored, selection_request(select(sel, self.shape)))

    def _renew(self, stored: StoredArray) -> None:
        self._stored, self._attrs = stored, Attributes(stored.store, stored.metadata.document)

    def _read(self, sel: Any, style: Style) -> Any:
        stored = self._stored
        selection = select(sel, stored.geometry.shape, style)
        values = read(stored, selection_request(selection))
        return values[()] if selection.is_scalar else values

    def _write(self, sel: Any, style: Style, values: Any) -> None:
        stored = self._stored
        request = selection_request(select(sel, stored.geometry.shape, style), writing=True)
        rewritten = write(stored, request, in_stored_terms(self, values))
        if (rewrites := self._rewrites) is None or stored.geometry.slots == 1:
            return
        if len(rewrites) > 10_000:
            rewrites.clear()
        rewrites.update(rewritten)
        if any(rewrites[number] >= _REWRITES_TO_WARN for number in rewritten):
            self._rewrites = None
            warnings.warn(
                f"{stored.store}: {_REWRITES_TO_WARN} assignments have each rewritten the same "
                "shard. Write the pieces through shardwise.TileWriter, which writes it once.",
                stacklevel=3,
            )


class Indexer:
    """An array under other rules of indexing."""

    def __init__(self, array: Array, style: Style) -> None:
        self._array, self._style = array, style

    def __getitem__(self, sel: Any) -> Any:
        return self._array._read(sel, self._style)

    def __setitem__(self, sel: Any, values: Any) -> None:
        self._array._write(sel, self._style, values)


def in_stored_terms(array: Array, values: Any) -> Any:
    """Put xarray's variables, and dates, in the array's CF terms. All else is cells already."""
    is_labelled = hasattr(values, "encoding") and hasattr(values, "dims")
    kind = getattr(getattr(values, "dtype", None), "kind", "?")
    if kind not in ("iufmMO" if is_labelled else "mM") or array.dtype.kind not in "iuf":
        return values
    attributes = cf_attributes(array._stored.metadata) | dict(array.attrs)
    given = values.attrs if is_labelled else {}
    names = (*PACKING, "units", "calendar") if is_time(given) and is_time(attributes) else PACKING
    own = {name: given[name] for name in names if name in given}
    if kind in "mMO":
        needs_encoding = "units" in attributes
    else:
        # Decoding never gives integers of the stored type, so without attributes those are cells.
        is_raw = kind != "f" and values.dtype == array.dtype
        needs_encoding = bool(own or (attributes.keys() & PACKING and not is_raw))
    if not needs_encoding:
        return values
    return encode(np.asarray(values), own, array.dtype, attributes, str(array._stored.store))


def stored_of(array: Array) -> StoredArray:
    """The engine's view of an array, for the layers above this one."""
    return array._stored
