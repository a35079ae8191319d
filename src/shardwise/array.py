"""The array that users hold."""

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
    """A stored array. It can be shared between threads, pickled, and used after a fork."""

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
        return self._stored.geometry.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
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
        """The cells in one file, or None if each chunk is a file."""
        return self._stored.geometry.shards if self._stored.metadata.index else None

    @property
    def fill_value(self) -> Any:
        return self._stored.metadata.fill[()]

    @property
    def dimension_names(self) -> tuple[str | None, ...] | None:
        return self._stored.metadata.dimension_names

    @property
    def attrs(self) -> Attributes:
        return self._attrs

    @property
    def oindex(self) -> "Indexer":
        """Outer indexing: each list selects along its own axis."""
        return Indexer(self, "outer")

    @property
    def vindex(self) -> "Indexer":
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
        """`a[sel]`, into `out` if it is given. That must have the result's shape and dtype."""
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
        """Read crops of one `shape` from `(n, ndim)` corners, into an array of `(n, *shape)`.

        A chunk that several crops share is decoded once. With `pad`, crops may reach outside the
        array: "constant" gives the fill value there, and "edge" and "reflect" follow `np.pad`.
        """
        crop = shape_per_axis(shape, self.shape, self.dimension_names, "shape", least=0)
        return read_crops(self._stored, origins, crop, out, pad)

    def read_chunks(self, coords: whole_chunks.Coordinates) -> dict[Shape, NDArray[Any]]:
        """Chunks by their coordinates in the grid of chunks. Edge chunks end with the array."""
        return whole_chunks.read_chunks(self._stored, coords)

    def write_chunks(self, chunks: Mapping[Any, Any]) -> None:
        """Write `{coordinates: values}`, replacing each shard once."""
        if not isinstance(chunks, Mapping):
            raise ArgumentError("write_chunks takes a dict from chunk coordinates to values.")
        cells = {coords: in_stored_terms(self, values) for coords, values in chunks.items()}
        whole_chunks.write_chunks(self._stored, cells)

    def delete_chunks(self, coords: whole_chunks.Coordinates) -> None:
        """Return chunks to the fill value, replacing each shard once."""
        whole_chunks.delete_chunks(self._stored, coords)

    def resize(self, shape: int | Sequence[int] | Mapping[Any, int]) -> None:
        """Change the shape. Cells that are cut off are erased; new ones have the fill value."""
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
        """Grow the array along `axis` by `values`. Writers that race each get their own cells.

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
        """Count what `a[sel]` would touch and fetch, reading only shard indexes."""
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
