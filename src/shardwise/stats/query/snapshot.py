"""An array and its statistics at one moment, and which cells the statistics still describe."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardwise.engine.stored_array import StoredArray
from shardwise.errors import ArgumentError, MetadataError, NotFoundError
from shardwise.format.cf import decoding_of
from shardwise.format.documents import Document
from shardwise.format.geometry import Box, Shape, whole_box
from shardwise.format.selection import Indices
from shardwise.nodes.documents import find_node, is_unfinished, read_node
from shardwise.stats.format.manifest import KEY, describe, parse_manifest
from shardwise.stats.format.shard_versions import (
    ABSENT,
    Digests,
    content_hash,
    current_versions,
    differ,
)
from shardwise.stats.format.stats_group import StatsGroup, origin_of, read_all
from shardwise.stats.query.node_tree import NodeTree
from shardwise.stats.query.plan import Summary
from shardwise.stats.reductions import Fields, Statistic, Weights
from shardwise.stats.runs import Region, boxes_of, clip, count_chunks, is_empty, read_outer
from shardwise.stores.base import Store
from shardwise.text import format_size

# So many shards are compared before statistics from elsewhere count as another array's.
_SAMPLES = 8
_REMEMBERED_VERSIONS = 1 << 16


class Currency(NamedTuple):
    """A region in parts."""

    fresh: list[Region]
    stale: list[Region]
    stale_shards: int


class Snapshot(ABC):
    summaries: Sequence[Summary]

    def __init__(self, data: StoredArray, store: Store, document: Document) -> None:
        self.data, self.store, self.document = data, store, document
        self.decoding = decoding_of(data)

    def is_current(self) -> bool:
        """Whether the statistics are still these, as far as their format tells."""
        return True

    def renewed(self) -> "Snapshot":
        return self

    def advise(self, region: Region, statistic: Statistic, fields: Fields) -> None:  # noqa: B027
        """Hears of each query that stored sums could answer."""

    @abstractmethod
    def weights(self, *, for_data: bool) -> Weights:
        """Those of a weighted query, which may need them `for_data` that it reads raw."""

    @abstractmethod
    def currency(self, region: Region, check: bool) -> Currency: ...

    @abstractmethod
    def describe(self) -> str: ...


class TreeSnapshot(Snapshot):
    """Statistics in our own format."""

    def __init__(self, data: StoredArray, store: Store, document: Document) -> None:
        super().__init__(data, store, document)
        self.group = StatsGroup(store, manifest := parse_manifest(document, store))
        self.summaries: Sequence[NodeTree] = [NodeTree(self.group, over) for over in manifest.sets]
        self._recorded: tuple[list[slice], Digests] = [], np.empty(0, np.uint64)
        for name, ours in describe(data).items():
            if (theirs := manifest.source.get(name)) != ours:
                raise self._foreign(f"one with {name} {theirs}, not {ours}")

    def is_current(self) -> bool:
        document = read_group(self.store)
        return document is not None and document.get("attributes") == self.document["attributes"]

    def renewed(self) -> "TreeSnapshot":
        if (data := renewed(self.data)) is self.data and self.is_current():
            return self
        document = read_group(self.store)
        if document is None or KEY not in (document.get("attributes") or {}):
            raise NotFoundError(f"The statistics in {self.store} have been deleted.")
        return TreeSnapshot(data, self.store, document)

    def weights(self, *, for_data: bool) -> Weights:
        if not self.group.manifest.weights:
            raise ArgumentError(
                f"The statistics in {self.store} have no weights. Build them again with weights."
            )
        return self.group.weights

    def currency(self, region: Region, check: bool) -> Currency:
        manifest, geometry = self.group.manifest, self.data.geometry
        if self.decoding != manifest.decoding:
            return Currency([], [region], count_chunks(region, geometry.shards))
        known, fresh, stale = region, [], []
        if geometry.shape != manifest.shape:
            known = clip(region, whole_box(manifest.shape))
            stale = [clip(region, box) for box in added_boxes(manifest.shape, geometry.shape)]
        if not is_empty(known):
            fresh = [known]
            coords = [runs.touched(n) for runs, n in zip(known, geometry.shards, strict=True)]
            if check and (changed := self._changed(coords)).any():
                fresh = [clip(known, self._cells(box, coords)) for box in boxes_of(~changed)]
                stale += [clip(known, self._cells(box, coords)) for box in boxes_of(changed)]
        stale = [part for part in stale if not is_empty(part)]
        return Currency(fresh, stale, self._count_shards(stale))

    def _changed(self, coords: list[Indices]) -> np.ndarray:
        """A version that was once recorded holds until the revision changes, as the sums do."""
        box = [slice(int(along[0]), int(along[-1]) + 1) for along in coords]
        places, (known_box, recorded) = np.ix_(*(c - c[0] for c in coords)), self._recorded
        current = current_versions(self.data, coords)
        if known_box != box or (changed := differ(recorded[places], current)).any():
            recorded = read_outer(self.group.versions, box)
            changed = differ(recorded[places], current)
            if recorded.size <= _REMEMBERED_VERSIONS:
                self._recorded = box, recorded
        return changed

    def _cells(self, box: Box, coords: list[Indices]) -> Box:
        spans = zip(box, coords, self.data.geometry.shards, strict=True)
        return tuple(slice(c[part.start] * n, (c[part.stop - 1] + 1) * n) for part, c, n in spans)

    def _count_shards(self, regions: list[Region]) -> int:
        if not regions:
            return 0
        touched = np.zeros(self.data.geometry.shard_grid, bool)
        for region in regions:
            spans = zip(region, self.data.geometry.shards, strict=True)
            touched[np.ix_(*(runs.touched(n) for runs, n in spans))] = True
        return int(touched.sum())

    def check_origin(self, *, beside: bool) -> None:
        """Statistics that were built for another place must share some shard with this array."""
        theirs, ours = self.group.manifest.origin, origin_of(self.data.store)
        if theirs == ours or (beside and theirs.get("name") == ours["name"]):
            return
        hashes, grid = read_all(self.group.hashes), self.data.geometry.shard_grid
        versions = read_all(self.group.versions)
        stored = np.argwhere(hashes[whole_box(grid)] > ABSENT)
        samples = stored[:: max(1, len(stored) // _SAMPLES)]
        for coords in samples:
            [version] = current_versions(self.data, list(coords[:, None])).flat
            number = int(np.ravel_multi_index(coords, grid))
            if version == versions[*coords] or content_hash(self.data, number) == hashes[*coords]:
                return
        if len(samples):
            raise self._foreign(f"{theirs.get('name')!r}, which has other content")

    def _foreign(self, which: str) -> MetadataError:
        return MetadataError(
            f"The statistics in {self.store} do not belong to {self.data.store} but to another "
            f"array: {which}. Give the right location, or build them again with overwrite."
        )

    def describe(self) -> str:
        manifest = self.group.manifest
        names = self.data.metadata.dimension_names or [None] * len(manifest.shape)
        sets = (
            ", ".join(f"{names[axis] or axis}={blocks}" for axis, blocks in over.along.items())
            for over in manifest.sets
        )
        nbytes = sum(map(manifest.nbytes, manifest.sets))
        data_bytes = manifest.data_nbytes(manifest.shape)
        return (
            f"{', '.join(manifest.keep)} in blocks of {' and '.join(f'({s})' for s in sets)}: "
            f"{format_size(nbytes)} uncompressed, {nbytes / max(data_bytes, 1):.1%} of the data"
        )


def read_group(store: Store) -> Document | None:
    document = find_node(store)
    if document is None and is_unfinished(store):
        raise NotFoundError(
            f"The build of the statistics in {store} has not finished. "
            "Run it again with resume or overwrite."
        )
    return document


def renewed(data: StoredArray) -> StoredArray:
    """The array as it is now: someone may have appended to it, or changed its attributes."""
    document = read_node(data.store)
    if repr(document) == repr(data.metadata.document):  # Unlike ==, this finds NaN equal to NaN.
        return data
    return StoredArray.of(data.store, document)


def added_boxes(before: Shape, now: Shape) -> list[Box]:
    """The cells that an array has gained, each in one box."""
    common = whole_box(tuple(map(min, before, now)))
    return [
        (*common[:axis], slice(before[axis], length), *whole_box(now[axis + 1 :]))
        for axis, length in enumerate(now)
        if length > before[axis]
    ]
