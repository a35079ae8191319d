"""The arrays of a group of statistics, and where the group lies."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from shardwise.engine.requests import box_request
from shardwise.engine.stored_array import StoredArray
from shardwise.engine.write import write
from shardwise.errors import ArgumentError, CorruptDataError, ReadOnlyError
from shardwise.format.cached import cached_property
from shardwise.format.documents import Document
from shardwise.format.geometry import Box, Shape, grid_shape, whole_box
from shardwise.format.metadata import new_array, parse_array
from shardwise.layout.choose import choose_layout
from shardwise.nodes.changes import publish_node
from shardwise.nodes.documents import find_node
from shardwise.stats.format.blocks import AxisSet, TreeLevel
from shardwise.stats.format.manifest import HALVES, Manifest
from shardwise.stats.format.node_layout import node_layout, record_layout
from shardwise.stats.reductions import EXACT, PLAIN, WEIGHTED, Fields, Partial, Weights
from shardwise.stats.runs import AxisIndex, read_outer
from shardwise.stores.base import Access, Store
from shardwise.stores.zip.store import ZipStore

SUFFIX = "_stats"
# Sums hardly compress, and are read far more often than they are written.
_COMPRESSORS = ["blosc-lz4", "crc32c"]
_REMEMBERED_WEIGHT_BYTES = 1 << 20


@functools.lru_cache(32)
def _remembered(place: str, revision: str) -> dict[Any, Any]:
    """What never changes within a revision: documents by their name, and weights by their axes."""
    return {}


class StatsGroup:
    """One revision of the group. Its arrays need no stored documents while they are filled."""

    def __init__(self, store: Store, manifest: Manifest) -> None:
        self.store, self.manifest = store, manifest
        self._arrays: dict[str, StoredArray] = {}
        self._known = _remembered(str(store), manifest.revision)

    @property
    def shard_grid(self) -> Shape:
        return grid_shape(self.manifest.shape, self.manifest.source["shards"])

    @property
    def versions(self) -> StoredArray:
        return self._array("versions", self.shard_grid, np.uint64, record_layout(self.shard_grid))

    @property
    def hashes(self) -> StoredArray:
        return self._array("hashes", self.shard_grid, np.uint64, record_layout(self.shard_grid))

    def nodes(self, level: TreeLevel) -> StoredArray:
        if (name := level.name) in self._arrays:
            return self._arrays[name]
        layout = node_layout(self.manifest, level)
        shape = (layout[1][0], *level.node_counts(self.manifest.shape))
        return self._array(name, shape, np.float64, layout)

    def read_nodes(self, level: TreeLevel, indexes: list[AxisIndex], fields: Fields) -> Partial:
        # Nodes are merged along the axes of their set, which is fastest in long rows.
        names, axes = self.manifest.stored_fields(level.over.axes), level.over.axes
        return read_fields(self.nodes(level), names, indexes, fields, outermost=axes)

    def write_nodes(self, level: TreeLevel, box: Box, part: Partial) -> None:
        write_fields(self.nodes(level), self.manifest.stored_fields(level.over.axes), box, part)

    @cached_property
    def weights(self) -> Weights:
        return Weights({axes: self._factor(axes) for axes in self.manifest.weights})

    def _factor(self, axes: AxisSet) -> Any:
        if axes in self._known:
            return self._known[axes]
        store = self.store.child(_weights_name(axes))
        document = find_node(store)
        values = document and read_all(StoredArray.of(store, document))
        if not isinstance(values, np.ndarray) or np.isnan(values).any():
            raise _incomplete(store)
        if values.nbytes <= _REMEMBERED_WEIGHT_BYTES:
            self._known[axes] = values
        return values

    def write_weights(self, weights: Weights) -> None:
        self.weights = weights
        for axes, values in weights.factors.items():
            stored = self._array(_weights_name(axes), values.shape, np.float64)
            write_all(stored, values)
            publish_node(stored.store, stored.metadata.document)

    def documents(self) -> dict[str, Document]:
        """By path, those of the group and of all its arrays but the weights."""
        arrays = {level.name: self.nodes(level) for level in self.manifest.all_levels()}
        arrays |= {"versions": self.versions, "hashes": self.hashes}
        members = {name: stored.metadata.document for name, stored in arrays.items()}
        return members | {"": self.manifest.document()}

    def _array(
        self, name: str, shape: Shape, dtype: Any, layout: tuple[Shape, Shape] | None = None
    ) -> StoredArray:
        """As it is stored, if it is, but with the shape of this revision."""
        if name not in self._arrays:
            store = self.store.child(name)
            if document := self._known.get(name) or find_node(store):
                self._known[name] = document
                metadata = parse_array(document | {"shape": list(shape)}, str(store))
            else:
                cell = np.dtype(dtype)
                chunking = layout or choose_layout(shape, cell, "auto", "auto", None)
                fill = np.nan if cell.kind == "f" else 0
                # xarray wants a name for each dimension, and one length for each name.
                names = [f"{name}_dim_{n}" for n in range(len(shape))]
                metadata = new_array(shape, cell, *chunking, _COMPRESSORS, fill, names)
            self._arrays[name] = StoredArray(store, metadata)
        return self._arrays[name]


def read_fields(
    stored: StoredArray,
    names: Sequence[str],
    indexes: Sequence[AxisIndex],
    fields: Fields,
    outermost: AxisSet = (),
) -> Partial:
    """From an array with a plane for each of `names`. Lost files read as NaN, unlike any count."""
    mass = WEIGHTED.mass if any(name in fields for name in WEIGHTED) else PLAIN.mass
    wanted = {mass, *fields, *(HALVES if EXACT in fields else ())}
    rows = [n for n, name in enumerate(names) if name in wanted]
    adjacent = rows[-1] - rows[0] == len(rows) - 1
    index = slice(rows[0], rows[-1] + 1) if adjacent else np.array(rows)
    planes = read_outer(stored, [index, *indexes], [0, *(1 + axis for axis in outermost)])
    found = {names[n]: plane for n, plane in zip(rows, planes, strict=True)}
    if np.isnan(found[mass].max()):
        raise _incomplete(stored.store)
    if EXACT in fields:
        high, low = (found[name].astype(np.int64) for name in HALVES)
        found[EXACT] = high << 32 | low
    return {name: found[name] for name in fields}


def write_fields(stored: StoredArray, names: Sequence[str], box: Box, part: Partial) -> None:
    if EXACT in part:
        part = part | dict(zip(HALVES, np.divmod(part[EXACT], 1 << 32), strict=True))
    planes = np.stack([part[name] for name in names], dtype=np.float64)
    write(stored, box_request((slice(0, len(planes)), *box)), planes)


def _incomplete(store: Store) -> CorruptDataError:
    return CorruptDataError(f"{store} has lost some of its files. Build the statistics again.")


def _weights_name(axes: AxisSet) -> str:
    return f"weights_{'_'.join(map(str, axes))}"


def read_all(stored: StoredArray) -> NDArray[Any]:
    return read_outer(stored, whole_box(stored.geometry.shape))


def write_all(stored: StoredArray, values: NDArray[Any]) -> None:
    write(stored, box_request(whole_box(values.shape)), values)


def origin_of(array: Store) -> Document:
    return {"name": array.name, "place": xxhash.xxh3_64_hexdigest(ascii(str(array)).encode())}


def beside(array: Store, suffix: str) -> Store:
    if (parent := array.parent()) is None:
        raise ArgumentError(f"There is no place beside {array} for statistics. Give a location.")
    return parent.child(array.name + suffix)


def writable(store: Store, access: Access) -> Store:
    """Statistics are written beside arrays that are only open for reading."""
    if not store.can_list or isinstance(store, ZipStore):
        raise ReadOnlyError(f"{store} can only be read. Keep the statistics at another location.")
    # `copy.copy` would pickle, and a store in memory then counts as another process's.
    twin = object.__new__(type(store))
    vars(twin).update(vars(store), access=access)
    return twin
