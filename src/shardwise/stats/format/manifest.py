"""What a group of statistics says about itself. `docs/stats-format.md` defines it."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from shardwise.engine.stored_array import StoredArray
from shardwise.errors import MetadataError
from shardwise.format.cf import Decoding
from shardwise.format.documents import Document, group_document, to_json
from shardwise.format.geometry import Shape
from shardwise.stats.format.blocks import AxisSet, Blocks, BlockSet, TreeLevel
from shardwise.stats.reductions import EXACT, PLAIN, WEIGHTED

KEY = "shardwise_stats"
VERSION = 2
KEEPABLE = ("mean", "std", "min", "max")
# The two halves of the exact sum, each of which a float64 can hold.
HALVES = ("exact_high", "exact_low")

_MAX_LENGTH = 1 << 62


@dataclass(frozen=True)
class Manifest:
    source: Document  # What `describe` said of the array.
    origin: Document  # Its name, and a digest of its place.
    shape: Shape
    decoding: Decoding
    sets: tuple[BlockSet, ...]
    keep: tuple[str, ...]
    weights: tuple[AxisSet, ...]
    tile: Shape  # About so many cells have their blocks in one shard of nodes.
    zep5: bool = False
    revision: str = ""  # New with each change, so that a query notices one that overlaps it.
    version: int = VERSION  # An update keeps it, so that older programs go on reading.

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

    def all_levels(self) -> list[TreeLevel]:
        return [level for over in self.sets for level in over.levels(self.shape)]

    def node_nbytes(self, axes: AxisSet) -> int:
        return 8 * len(self.stored_fields(axes))

    def nbytes(self, over: BlockSet) -> int:
        """Of all nodes of one set, uncompressed."""
        nodes = sum(math.prod(level.node_counts(self.shape)) for level in over.levels(self.shape))
        return self.node_nbytes(over.axes) * nodes

    def data_nbytes(self, shape: Sequence[int]) -> int:
        """Of the array's cells in a box of this shape at its origin, uncompressed."""
        return math.prod(map(min, shape, self.shape)) * np.dtype(self.decoding.dtype).itemsize

    def document(self) -> Document:
        facts = asdict(self)
        if self.version == 1:
            sizes = {axis: blocks.size for over in self.sets for axis, blocks in over.along.items()}
            facts["block"] = [sizes.get(axis, 1) for axis in range(len(self.shape))]
            facts["sets"] = [over.axes for over in self.sets]
        return group_document({KEY: facts})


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
            f"up to version {VERSION}. Upgrade shardwise, or build them again."
        )
    try:
        if version not in (1, VERSION):
            raise ValueError(f"the version is {version!r}")
        return _parse(found)
    except (KeyError, TypeError, ValueError) as error:
        raise MetadataError(
            f"The description of the statistics in {where} is damaged ({error!r}). "
            "Build them again."
        ) from error


def _parse(found: Document) -> Manifest:
    rank, decoding = len(found["shape"]), found["decoding"]

    def lengths(values: Any, least: int, count: int = rank) -> Shape:
        are_lengths = all(type(n) is int and least <= n < _MAX_LENGTH for n in values)
        if len(values) != count or not are_lengths:
            raise ValueError(f"{values} are not {count} lengths")
        return tuple(values)

    def axis_set(axes: Any) -> AxisSet:
        if not axes or axes != [n for n in range(rank) if n in axes]:
            raise ValueError(f"{axes} is not a set of axes")
        return tuple(map(int, axes))

    def blocks(given: Document) -> Blocks:
        listed = [lengths(run, 1, 2) for run in given["listed"]]
        size, _ = lengths([given["size"], 1 + sum(map(math.prod, listed))], 1, 2)
        runs = tuple((length, count) for length, count in listed)
        return Blocks(size, runs, str(given["rule"]), bool(given["given"]))

    def block_set(given: Any) -> BlockSet:
        if found["version"] == 1:
            axes, sizes = axis_set(given), lengths(found["block"], 1)
            return BlockSet(axes, tuple(Blocks(sizes[axis]) for axis in axes))
        axes, along = axis_set(given["axes"]), tuple(map(blocks, given["blocks"]))
        if len(along) != len(axes):
            raise ValueError(f"the set {axes} has blocks for {len(along)} axes")
        return BlockSet(axes, along, bool(given["rim"]), bool(given["whole"]))

    for name in ("chunks", "shards"):
        lengths(found["source"][name], 1)
    missing = tuple(float(n) if isinstance(n, str) else n for n in decoding["missing"])
    return Manifest(
        dict(found["source"]),
        dict(found["origin"]),
        lengths(found["shape"], 0),
        Decoding(np.dtype(decoding["dtype"]).name, missing, decoding["scale"], decoding["offset"]),
        tuple(map(block_set, found["sets"])),
        tuple(found["keep"]),
        tuple(map(axis_set, found["weights"])),
        lengths(found["tile"], 1),
        bool(found["zep5"]),
        str(found["revision"]),
        found["version"],
    )
