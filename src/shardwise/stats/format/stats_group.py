"""The arrays of a group of statistics, and where the group lies."""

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
from shardwise.nodes.documents import find_node, publish_node
from shardwise.stats.format.block_sizes import node_layout
from shardwise.stats.format.manifest import HALVES, AxisSet, Manifest, TreeLevel
from shardwise.stats.reductions import EXACT, PLAIN, WEIGHTED, Fields, Partial, Weights
from shardwise.stats.regions import AxisIndex, read_outer
from shardwise.stores.base import Access, Store
from shardwise.stores.zip.store import ZipStore

SUFFIX = "_stats"
# Sums hardly compress, and are read far more often than they are written.
_COMPRESSORS = ["blosc-lz4", "crc32c"]


class StatsGroup:
    """One revision of the group. Its arrays need no stored documents while they are filled."""

    def __init__(self, store: Store, manifest: Manifest) -> None:
        self.store, self.manifest = store, manifest
        self._arrays: dict[str, StoredArray] = {}

    @property
    def shard_grid(self) -> Shape:
        return grid_shape(self.manifest.shape, self.manifest.source["shards"])

    @property
    def versions(self) -> StoredArray:
        return self._array("versions", self.shard_grid, np.uint64)

    @property
    def hashes(self) -> StoredArray:
        """Each file holds about one tile's worth, so that few tasks meet in it."""
        per_tile = grid_shape(self.manifest.tile, self.manifest.source["shards"])
        chunks = tuple(
            min(n, max(1, most)) for n, most in zip(per_tile, self.shard_grid, strict=True)
        )
        return self._array("hashes", self.shard_grid, np.uint64, (chunks, chunks))

    def nodes(self, level: TreeLevel) -> StoredArray:
        if level.name in self._arrays:
            return self._arrays[level.name]
        layout = node_layout(self.manifest, level.axes)
        shape = (layout[1][0], *self.manifest.node_counts(level))
        return self._array(level.name, shape, np.float64, layout)

    def read_nodes(self, level: TreeLevel, indexes: list[AxisIndex], fields: Fields) -> Partial:
        """Lost files would read as NaN, which no count or weight ever is."""
        mass = WEIGHTED.mass if any(name in fields for name in WEIGHTED) else PLAIN.mass
        stored = self.manifest.stored_fields(level.axes)
        wanted = {mass, *fields, *(HALVES if EXACT in fields else ())}
        rows = [n for n, name in enumerate(stored) if name in wanted]
        adjacent = rows[-1] - rows[0] == len(rows) - 1
        index = slice(rows[0], rows[-1] + 1) if adjacent else np.array(rows)
        # Nodes are merged along these axes, which is fastest in long rows.
        outermost = [0, *(1 + axis for axis in level.axes)]
        planes = read_outer(self.nodes(level), [index, *indexes], outermost)
        found = {stored[n]: plane for n, plane in zip(rows, planes, strict=True)}
        if np.isnan(found[mass].max()):
            raise self._incomplete(level.name)
        if EXACT in fields:
            high, low = (found[name].astype(np.int64) for name in HALVES)
            found[EXACT] = high << 32 | low
        return {name: found[name] for name in fields}

    def write_nodes(self, level: TreeLevel, box: Box, part: Partial) -> None:
        if EXACT in part:
            part = part | dict(zip(HALVES, np.divmod(part[EXACT], 1 << 32), strict=True))
        planes = np.stack([part[name] for name in self.manifest.stored_fields(level.axes)])
        write(self.nodes(level), box_request((slice(0, len(planes)), *box)), planes)

    @cached_property
    def weights(self) -> Weights:
        factors = {}
        for axes in self.manifest.weights:
            store = self.store.child(name := _weights_name(axes))
            document = find_node(store)
            values = document and read_all(StoredArray(store, parse_array(document, str(store))))
            if not isinstance(values, np.ndarray) or np.isnan(values).any():
                raise self._incomplete(name)
            factors[axes] = values
        return Weights(factors)

    def write_weights(self, weights: Weights) -> None:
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
            if document := find_node(store):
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

    def _incomplete(self, name: str) -> CorruptDataError:
        return CorruptDataError(
            f"{self.store}/{name} has lost some of its files. Build the statistics again."
        )


def _weights_name(axes: AxisSet) -> str:
    return f"weights_{'_'.join(map(str, axes))}"


def read_all(stored: StoredArray) -> NDArray[Any]:
    return read_outer(stored, whole_box(stored.geometry.shape))


def write_all(stored: StoredArray, values: NDArray[Any]) -> None:
    write(stored, box_request(whole_box(values.shape)), values)


def name_of(array: Store) -> str:
    return str(array).rstrip("/").rpartition("/")[2]


def origin_of(array: Store) -> Document:
    return {"name": name_of(array), "place": xxhash.xxh3_64_hexdigest(ascii(str(array)).encode())}


def beside(array: Store, suffix: str) -> Store:
    if (parent := array.parent()) is None:
        raise ArgumentError(f"There is no place beside {array} for statistics. Give a location.")
    return parent.child(name_of(array) + suffix)


def writable(store: Store, access: Access) -> Store:
    """Statistics are written beside arrays that are only open for reading."""
    if not store.can_list or isinstance(store, ZipStore):
        raise ReadOnlyError(f"{store} can only be read. Keep the statistics at another location.")
    # `copy.copy` would pickle, and a store in memory then counts as another process's.
    twin = object.__new__(type(store))
    vars(twin).update(vars(store), access=access)
    return twin
