"""A layout together with its reasons."""

from __future__ import annotations

import math
from collections.abc import Sequence

from numpy.typing import DTypeLike

from shardwise.errors import ArgumentError
from shardwise.format import limits
from shardwise.format.axes import Names, PerAxis, as_shape
from shardwise.format.dtypes import storable_dtype
from shardwise.format.geometry import Geometry, Shape
from shardwise.layout.choose import Layout, best_layouts, gather_needs, layout_with, runners_up
from shardwise.layout.cost_model import StorageKind, read_cost
from shardwise.layout.read_patterns import Reads
from shardwise.text import counted, format_size, text_table


class LayoutPlan:
    """Pass `chunks` and `shards` to `create_array`. Print the plan to see why."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout

    @property
    def chunks(self) -> Shape:
        return self._layout.chunks

    @property
    def shards(self) -> Shape:
        return self._layout.geometry.shards

    @property
    def files(self) -> int:
        """Of the array once it is full, with its `zarr.json`."""
        return self._layout.files

    def __repr__(self) -> str:
        return describe_layout(self._layout)


def plan_layout(
    shape: int | Sequence[int],
    dtype: DTypeLike,
    *,
    reads: Reads = None,
    writes: PerAxis | None = None,
    storage: StorageKind = "local",
    max_files: int | None = None,
    dimension_names: Names = None,
) -> LayoutPlan:
    """Choose chunks and shards for how an array will be read. Print the plan for the reasons.

    Nothing is read or written.

    Args:
        shape: The length of each axis.
        dtype: The type of the values.
        reads: A list of shapes or presets ("views", "planes", "maps", "volumes", "series"), each
            alone or as `(shape, weight)`.
        writes: What one writer owns. No shard spans two of those.
        storage: "local" for a disk or a file server, or "remote" for a bucket or a web server.
        max_files: The most files in all, metadata included.
        dimension_names: A name for each axis, so that shapes can be given by axis.

    Examples:
        >>> plan = sw.plan_layout((100, 4096, 4096), "uint16", writes=(1, 4096, 4096))
        >>> plan.shards, plan.files
        ((1, 4096, 4096), 101)
    """
    return LayoutPlan(
        layout_for(shape, dtype, reads, writes, storage, max_files, names=dimension_names)
    )


def layout_for(
    shape: int | Sequence[int],
    dtype: DTypeLike,
    reads: Reads,
    writes: PerAxis | None,
    storage: StorageKind,
    max_files: int | None,
    names: Names,
) -> Layout:
    lengths, cell = as_shape(shape), storable_dtype(dtype)
    if len(lengths) > limits.MAX_RANK or any(n > limits.MAX_AXIS_LENGTH for n in lengths):
        raise ArgumentError(f"shape: the limit is {limits.MAX_RANK} axes, each 2**61 long.")
    needs = gather_needs(lengths, cell, "auto", "auto", names, storage, reads=reads, writes=writes)
    return best_layouts([needs], max_files)[0]


def describe_layout(layout: Layout) -> str:
    needs, geometry = layout.needs, layout.geometry
    unsharded = counted(math.prod(geometry.chunk_grid) + 1, "file")
    facts = [
        ("array", needs.shape, f"{format_size(needs.nbytes)}, {needs.storage.kind} storage"),
        ("chunks", layout.chunks, f"{format_size(layout.chunk_nbytes)} each"),
        ("shards", layout.shards, f"{format_size(layout.shard_nbytes)} each"),
        ("files", f"{layout.files:,}", f"with zarr.json; {unsharded} without shards"),
    ]
    sections = [text_table(facts), _reads(layout), _runners_up(layout), _writes(layout)]
    return "\n\n".join([*filter(None, sections), "Sizes are before compression."])


def _reads(layout: Layout) -> str:
    needs = layout.needs
    geometry = Geometry(needs.extent, layout.chunks, layout.geometry.shards)
    rows: list[Sequence[object]] = [("read", "share", "chunks", "shards", "requests", "decodes")]
    for shape, share in needs.reads:
        cost = read_cost(geometry, needs.itemsize, shape, needs.storage)
        excess = cost.bytes_decoded / (math.prod(shape) * needs.itemsize)
        counts = (f"{count:,.1f}" for count in (cost.chunks, cost.shards, cost.requests))
        decoded = f"{format_size(cost.bytes_decoded)}, {excess:,.1f}× its own bytes"
        rows.append((shape, f"{share:.0%}", *counts, decoded))
    return text_table(rows)


def _runners_up(layout: Layout) -> str:
    others = [layout_with(layout.needs, chunks) for chunks in runners_up(layout)]
    rows = [
        (other.chunks, format_size(other.chunk_nbytes), f"{other.seconds / layout.seconds:.2f}×")
        for other in others
    ]
    return text_table([("runners-up", "size", "read time"), *rows]) if rows else ""


def _writes(layout: Layout) -> str:
    needs = layout.needs
    lines = [
        f"A write to part of a shard rewrites all of it, up to {format_size(layout.shard_nbytes)}."
    ]
    if any(needs.writes):
        lines = [_without_alignment(layout)]
    if needs.storage.kind == "remote" and layout.shard_nbytes > needs.storage.max_shard_bytes:
        lines.append("An object store may refuse to update part of so large a shard.")
    return "\n".join(lines)


def _without_alignment(layout: Layout) -> str:
    """What the same writers would rewrite in the layout that ignores them."""
    needs = layout.needs
    unit = tuple(n or length for n, length in zip(needs.writes, needs.extent, strict=True))
    (other,) = best_layouts([needs.without_writes()])
    shards = math.prod(map(_blocks_per_unit, needs.extent, unit, other.geometry.shards))
    nbytes = math.prod(unit) * needs.itemsize
    rewritten = max(nbytes, shards * other.shard_nbytes)
    return (
        f"Each writer of {unit} owns whole shards, and stores its {format_size(nbytes)} once.\n"
        f"Otherwise there would be {counted(other.files, 'file')}, in shards of {other.shards}, "
        f"and each write would rewrite {format_size(rewritten)} ({rewritten / nbytes:,.1f}×)."
    )


def _blocks_per_unit(length: int, unit: int, block: int) -> float:
    """How many blocks one of the units that tile an axis touches, on average."""
    borders = (length - 1) // block - (length - 1) // math.lcm(unit, block)
    return 1 + borders / math.ceil(length / unit)
