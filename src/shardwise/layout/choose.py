"""The chunks and shards of a new array: what "auto" means."""

import heapq
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from shardwise.errors import ArgumentError
from shardwise.format import limits
from shardwise.format.axes import Names, PerAxis, per_axis, whole_number
from shardwise.format.geometry import Geometry, Shape, ceil_div
from shardwise.layout.cost_model import StorageKind, storage_named
from shardwise.layout.read_patterns import Reads, likely_reads, resolve_reads
from shardwise.layout.search import (
    Lengths,
    Needs,
    extent_of,
    growing_shards,
    rank_chunks,
    size_class,
)

Chunks = PerAxis | Literal["auto"]
Shards = PerAxis | Literal["auto"] | None

# Below this, chunks compress badly and their index entries add up.
_MIN_CHUNK_BYTES = 4 << 10
# If reads are only guessed, so is the reader, and most pay far more for each chunk than we do.
_MIN_GUESSED_CHUNK_BYTES = 128 << 10
_MIN_GUESSED_CHUNK_CELLS = 256 * 256
# Smaller planes are samples or records, which are read many at a time.
_MIN_VIEWED_PLANE_CELLS = 64 * 64
_MIN_FILE_BYTES = 512 << 10
# Where huge shards are asked for, chunks grow to keep an index to about this many entries.
_MAX_INDEX_ENTRIES = 1 << 18
_MAX_FORCED_CHUNK_BYTES = 256 << 20
_RUNNERS_UP = 4


@dataclass(frozen=True)
class Layout:
    chunks: Shape
    shards: Shape | None
    needs: Needs

    @property
    def geometry(self) -> Geometry:
        return Geometry(self.needs.shape, self.chunks, self.shards or self.chunks)

    @property
    def files(self) -> int:
        """Of the array once it is full, with its `zarr.json`."""
        return self.geometry.shard_count + 1

    @property
    def chunk_nbytes(self) -> int:
        return math.prod(self.chunks) * self.needs.itemsize

    @property
    def shard_nbytes(self) -> int:
        """Of the largest shard, uncompressed."""
        return math.prod(map(min, self.geometry.shards, self.needs.extent)) * self.needs.itemsize

    @property
    def seconds(self) -> float:
        """The modelled mean time of a read."""
        return self.needs.seconds(self.chunks, self.geometry.shards)


def choose_layout(
    shape: Shape,
    dtype: np.dtype[Any],
    chunks: Chunks,
    shards: Shards,
    names: Names,
    storage: StorageKind = "local",
    *,
    reads: Reads = None,
    writes: PerAxis | None = None,
) -> tuple[Shape, Shape | None]:
    """Fill in whatever is "auto" or left out, and check the rest."""
    needs = gather_needs(shape, dtype, chunks, shards, names, storage, reads=reads, writes=writes)
    (layout,) = best_layouts([needs])
    return layout.chunks, layout.shards


def gather_needs(
    shape: Shape,
    dtype: np.dtype[Any],
    chunks: Chunks,
    shards: Shards,
    names: Names,
    storage: StorageKind,
    *,
    reads: Reads,
    writes: PerAxis | None,
) -> Needs:
    """Check what a user gave for one array, and put it in the terms of the search."""
    rank, itemsize, extent = len(shape), max(1, dtype.itemsize), extent_of(shape)
    if names is not None and (isinstance(names, str) or len(names) != rank):
        raise ArgumentError(f"dimension_names {names!r} is not one name for each of {rank} axes.")
    if math.prod(filter(None, shape)) > limits.MAX_CHUNKS * limits.MAX_CHUNK_BYTES:
        raise ArgumentError(f"shape {shape} takes over {limits.MAX_CHUNKS:,} chunks, the limit.")

    least = _MIN_CHUNK_BYTES
    if not (boxes := resolve_reads(reads, extent, names)):
        boxes = resolve_reads(likely_reads(shape, names), extent, names)
        least = min(_MIN_GUESSED_CHUNK_BYTES, _MIN_GUESSED_CHUNK_CELLS * itemsize)
        plane = math.prod(resolve_reads("planes", extent, names)[0].shape)
        if len(boxes) == 1 and plane >= _MIN_VIEWED_PLANE_CELLS:
            least = min(least, plane * itemsize)  # More would only add other planes to a view.
    units = zip(given_lengths(writes, rank, names, "writes"), extent, strict=True)
    needs = Needs(
        shape,
        itemsize,
        boxes,
        tuple(unit if unit and unit < length else None for unit, length in units),
        given_lengths(chunks, rank, names, "chunks"),
        None if shards is None else given_lengths(shards, rank, names, "shards"),
        storage_named(storage),
        _MIN_FILE_BYTES if shards is None else least,
    )
    _check_writes(needs)
    return _for_shards_of(math.prod(filter(None, needs.shards or ())) * itemsize, needs)


def within(needs: Needs, unit: Mapping[int, int]) -> Needs:
    """Keep files within a `unit` of lengths by axis, wherever the given lengths leave that open."""
    writes = list(needs.writes)
    for axis, length in unit.items():
        is_open = not (needs.shards and needs.shards[axis])
        if is_open and length < needs.extent[axis] and length % (needs.chunks[axis] or 1) == 0:
            writes[axis] = length
    return replace(needs, writes=tuple(writes)) if unit else needs


def best_layouts(
    arrays: Sequence[Needs], max_files: int | None = None, other_files: int = 0
) -> list[Layout]:
    """A layout for each array. Together with `other_files` they stay within `max_files`."""
    if max_files is not None:
        if (whole_number(max_files) or 0) < 1:
            raise ArgumentError(f"max_files is {max_files!r}; expected a whole number above 0.")
        mean_nbytes = sum(needs.nbytes for needs in arrays) // max_files
        arrays = [_for_shards_of(min(mean_nbytes, needs.nbytes), needs) for needs in arrays]
    copies = Counter(arrays)  # The wells of a plate are planned once, and stay alike.
    layouts = {needs: layout_with(needs, rank_chunks(needs)[0]) for needs in copies}
    if max_files is not None:
        layouts = _within_budget(layouts, copies, max_files, other_files)
    return [layouts[needs] for needs in arrays]


def layout_with(needs: Needs, chunks: Shape) -> Layout:
    """The best layout that has these chunks."""
    if needs.shards is None:
        return Layout(chunks, None, needs)
    shards = next(growing_shards(needs, chunks))
    pairs = list(zip(shards, chunks, strict=True))
    if any(shard % chunk for shard, chunk in pairs):
        below = tuple(max(1, shard // chunk) * chunk for shard, chunk in pairs)
        above = tuple(ceil_div(shard, chunk) * chunk for shard, chunk in pairs)
        nearby = " or ".join(map(str, dict.fromkeys([below, above])))
        raise ArgumentError(
            f"shards {shards} are no multiple of chunks {chunks}. Try shards {nearby}."
        )
    return Layout(chunks, shards, needs)


def with_fewer_files(layout: Layout) -> list[Layout]:
    """Layouts with the same chunks, in ever larger shards."""
    shards = growing_shards(layout.needs, layout.chunks)
    grown = (replace(layout, shards=shape) for shape in shards if layout.shards)
    return [other for other in grown if other.files < layout.files]


def runners_up(layout: Layout) -> list[Shape]:
    """The best other chunks, no two of about the same size."""
    by_size: dict[int, Shape] = {}
    for chunks in rank_chunks(layout.needs):
        if chunks != layout.chunks:
            by_size.setdefault(size_class(chunks), chunks)
    return list(by_size.values())[:_RUNNERS_UP]


def given_lengths(value: Any, rank: int, names: Names, what: str) -> Lengths:
    return (None,) * rank if is_auto(value) else per_axis(value, rank, names, what)


def is_auto(value: Any) -> bool:
    return isinstance(value, str) and value == "auto"


def _for_shards_of(nbytes: int, needs: Needs) -> Needs:
    least = min(nbytes // _MAX_INDEX_ENTRIES, _MAX_FORCED_CHUNK_BYTES)
    return replace(needs, min_chunk_bytes=least) if least > needs.min_chunk_bytes else needs


def _check_writes(needs: Needs) -> None:
    for what, lengths in [("chunks", needs.chunks), ("shards", needs.shards or ())]:
        for axis, (length, unit) in enumerate(zip(lengths, needs.writes, strict=False)):
            if length and unit and unit % length:
                raise ArgumentError(
                    f"writes has {unit} elements on axis {axis}, which {what} of {length} do not "
                    f"divide, so two writers would share a file. Change {what} or leave them auto."
                )


def _within_budget(
    layouts: dict[Needs, Layout], copies: Counter[Needs], max_files: int, other_files: int
) -> dict[Needs, Layout]:
    """Enlarge shards, the smallest first, until the files are few enough."""
    layouts = dict(layouts)
    files = other_files + sum(layouts[needs].files * count for needs, count in copies.items())
    steps = heapq.merge(*map(with_fewer_files, layouts.values()), key=lambda s: s.shard_nbytes)
    while files > max_files:
        if (step := next(steps, None)) is None:
            is_bound = any(n.shards is None or any(n.shards) or any(n.writes) for n in layouts)
            advice = ", or drop what fixes the shards (shards or writes)" if is_bound else ""
            raise ArgumentError(
                f"max_files is {max_files:,}, but this takes at least {files:,} files, "
                f"metadata included. Raise max_files{advice}."
            )
        files -= (layouts[step.needs].files - step.files) * copies[step.needs]
        layouts[step.needs] = step
    return layouts
