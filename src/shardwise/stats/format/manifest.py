"""What a group of statistics says about itself. `docs/stats-format.md` defines it."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from shardwise.engine.stored_array import StoredArray
from shardwise.errors import MetadataError
from shardwise.format.cf import Decoding
from shardwise.format.documents import Document, group_document, to_json
from shardwise.format.geometry import Shape, ceil_div
from shardwise.stats.reductions import EXACT, PLAIN, WEIGHTED

KEY = "shardwise_stats"
VERSION = 1
FAN_OUT = 4
KEEPABLE = ("mean", "std", "min", "max")
# The two halves of the exact sum, each of which a float64 can hold.
HALVES = ("exact_high", "exact_low")

AxisSet = tuple[int, ...]


@dataclass(frozen=True)
class TreeLevel:
    """One array of nodes. Along each of its axes, a node merges FAN_OUT ** height blocks."""

    axes: AxisSet
    heights: tuple[int, ...]

    @property
    def name(self) -> str:
        return f"over_{'_'.join(map(str, self.axes))}_level_{'_'.join(map(str, self.heights))}"


@dataclass(frozen=True)
class Manifest:
    source: Document  # What `describe` said of the array.
    origin: Document  # Its name, and a digest of its place.
    shape: Shape
    decoding: Decoding
    sets: tuple[AxisSet, ...]
    keep: tuple[str, ...]
    weights: tuple[AxisSet, ...]
    block: Shape  # 1 along axes that are in no set.
    tile: Shape  # The cells whose blocks share a shard.
    zep5: bool = False
    revision: str = ""  # New with each change, so that a query notices one that overlaps it.

    def is_weighted(self, axes: AxisSet) -> bool:
        return any(axis in axes for factor in self.weights for axis in factor)

    def fields(self, axes: AxisSet) -> tuple[str, ...]:
        moments = [PLAIN, WEIGHTED] if self.is_weighted(axes) else [PLAIN]
        return (
            *(name for names in moments for name in names[: 3 if "std" in self.keep else 2]),
            *(name for name in ("min", "max") if name in self.keep),
            *([EXACT] if self.decoding.gives_integers else []),
        )

    def stored_fields(self, axes: AxisSet) -> tuple[str, ...]:
        fields = self.fields(axes)
        return (*fields[:-1], *HALVES) if EXACT in fields else fields

    def levels(self, axes: AxisSet) -> Iterator[TreeLevel]:
        """Each comes after those that it is made from."""
        blocks = (max(1, ceil_div(self.shape[axis], self.block[axis])) for axis in axes)
        heights = (range(len(np.base_repr(count, FAN_OUT))) for count in blocks)
        return (TreeLevel(axes, combination) for combination in itertools.product(*heights))

    def all_levels(self) -> list[TreeLevel]:
        return [level for axes in self.sets for level in self.levels(axes)]

    def node_counts(self, level: TreeLevel) -> Shape:
        """Only the lowest level has a ragged last node."""
        counts = list(self.shape)
        for axis, height in zip(level.axes, level.heights, strict=True):
            counts[axis] = ceil_div(counts[axis], self.block[axis]) // FAN_OUT**height
        return tuple(counts)

    def node_size(self, level: TreeLevel) -> Shape:
        size = [1] * len(self.shape)
        for axis, height in zip(level.axes, level.heights, strict=True):
            size[axis] = self.block[axis] * FAN_OUT**height
        return tuple(size)

    def nbytes(self, axes: AxisSet) -> int:
        """Of all nodes of one set, uncompressed."""
        nodes = sum(math.prod(self.node_counts(level)) for level in self.levels(axes))
        return 8 * len(self.stored_fields(axes)) * nodes

    def document(self) -> Document:
        return group_document({KEY: {"version": VERSION, **asdict(self)}})


def lowest(axes: AxisSet) -> TreeLevel:
    return TreeLevel(axes, (0,) * len(axes))


def describe(stored: StoredArray) -> Document:
    """What stays the same while an array is written to, resized, or copied."""
    metadata = stored.metadata
    facts = {
        "dtype": metadata.dtype.name,
        "chunks": stored.geometry.chunks,
        "shards": stored.geometry.shards,
        "fill_value": metadata.fill,
    }
    return dict(to_json(facts))


def parse_manifest(document: Document, where: object) -> Manifest:
    found = (document.get("attributes") or {})[KEY]
    version = found.get("version") if isinstance(found, dict) else None
    if isinstance(version, int) and version > VERSION:
        raise MetadataError(
            f"The statistics in {where} have format version {version}, and this shardwise reads "
            f"version {VERSION}. Upgrade shardwise, or build them again."
        )
    try:
        if version != VERSION:
            raise ValueError(f"the version is {version!r}")
        return _parse(found)
    except (KeyError, TypeError, ValueError) as error:
        raise MetadataError(
            f"The description of the statistics in {where} is damaged ({error!r}). "
            "Build them again."
        ) from error


def _parse(found: Document) -> Manifest:
    rank, decoding = len(found["shape"]), found["decoding"]

    def lengths(values: Any, least: int) -> Shape:
        if len(values) != rank or not all(type(n) is int and least <= n < 2**62 for n in values):
            raise ValueError(f"{values} is not a length for each axis")
        return tuple(values)

    def axis_sets(name: str) -> tuple[AxisSet, ...]:
        if not all(axes and axes == [n for n in range(rank) if n in axes] for axes in found[name]):
            raise ValueError(f"{found[name]} are not sets of axes")
        return tuple(tuple(map(int, axes)) for axes in found[name])

    for name in ("chunks", "shards"):
        lengths(found["source"][name], 1)
    block, tile = lengths(found["block"], 1), lengths(found["tile"], 1)
    if any(cells % size for cells, size in zip(tile, block, strict=True)):
        raise ValueError(f"the tile {tile} is no multiple of the block {block}")
    missing = tuple(float(n) if isinstance(n, str) else n for n in decoding["missing"])
    return Manifest(
        dict(found["source"]),
        dict(found["origin"]),
        lengths(found["shape"], 0),
        Decoding(np.dtype(decoding["dtype"]).name, missing, decoding["scale"], decoding["offset"]),
        axis_sets("sets"),
        tuple(found["keep"]),
        axis_sets("weights"),
        block,
        tile,
        bool(found["zep5"]),
        str(found["revision"]),
    )
