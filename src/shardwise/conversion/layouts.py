"""Chunks and shards for every array of a dataset."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from shardwise.array import Array
from shardwise.conversion.dataset import Dataset
from shardwise.errors import ArgumentError
from shardwise.format.axes import Names, PerAxis
from shardwise.format.costs import StorageKind
from shardwise.format.geometry import Shape
from shardwise.format.layout import Chunks, Layout, Shards, best_layouts, gather_needs
from shardwise.format.reads import Reads, weighted
from shardwise.format.search import Needs
from shardwise.format.sizes import format_size
from shardwise.format.tables import counted, text_table
from shardwise.format.text import printable


class _Outline(NamedTuple):
    shape: Shape
    dtype: np.dtype[Any]
    names: Names
    chunks: Chunks = "auto"  # What "keep" stands for.

    def takes(self, value: Any) -> bool:
        """A dict is for arrays with all of its axes, and a tuple for those of its rank."""
        rank = len(self.shape)
        if isinstance(value, Mapping):
            return all(axis in (*(self.names or ()), *range(-rank, rank)) for axis in value)
        is_shape = isinstance(value, Sequence | np.ndarray) and not isinstance(value, str)
        return not is_shape or len(value) == rank

    def __str__(self) -> str:
        return f"axes {tuple(self.names)}" if self.names else f"{len(self.shape)} unnamed axes"


def plan_dataset(
    dataset: Dataset,
    *,
    chunks: Chunks | Literal["keep"] = "auto",
    shards: Shards = "auto",
    reads: Reads = None,
    writes: PerAxis | None = None,
    max_files: int | None = None,
    storage: StorageKind = "local",
) -> dict[str, Layout]:
    """A layout for each array, derived ones too. `max_files` counts every file of the target."""
    outlines = _outlines(dataset)
    pairs = weighted(reads)
    given = [("chunks", chunks), ("shards", shards), ("writes", writes)]
    for what, value in [*given, *(("reads", shape) for shape, _ in pairs)]:
        if outlines and not any(outline.takes(value) for outline in outlines.values()):
            found = "; ".join(dict.fromkeys(map(str, outlines.values())))
            raise ArgumentError(f"{what}: {value!r} fits no array. The source has {found}.")

    def needs_of(outline: _Outline) -> Needs:
        keeps = isinstance(chunks, str) and chunks == "keep"
        wanted: Any = outline.chunks if keeps else chunks
        return gather_needs(
            outline.shape,
            outline.dtype,
            wanted if outline.takes(wanted) else "auto",
            shards if outline.takes(shards) else "auto",
            outline.names,
            storage,
            reads=[pair for pair in pairs if outline.takes(pair[0])],
            writes=writes if outline.takes(writes) else None,
        )

    needs = list(map(needs_of, outlines.values()))
    return dict(zip(outlines, best_layouts(needs, max_files, _other_files(dataset)), strict=True))


def count_files(dataset: Dataset, layouts: Mapping[str, Layout]) -> int:
    """The most files that the converted dataset can have."""
    return _other_files(dataset) + sum(layout.files for layout in layouts.values())


def describe_layouts(dataset: Dataset, layouts: Mapping[str, Layout]) -> str:
    """A table with one row for all arrays that are laid out alike."""
    alike: dict[Layout, list[str]] = {}
    for path, layout in layouts.items():
        alike.setdefault(layout, []).append(printable(path) or "/")
    rows: list[Sequence[object]] = [("array", "shape", "chunks", "shards", "shard size", "files")]
    for layout, (first, *others) in alike.items():
        name = f"{first} and {len(others):,} more" if others else first
        size, files = format_size(layout.shard_nbytes), layout.files * (1 + len(others))
        rows.append((name, layout.needs.shape, layout.chunks, layout.shards, size, f"{files:,}"))
    total = counted(count_files(dataset, layouts), "file")
    return f"{text_table(rows)}\nAt most {total} in all, metadata included."


def _other_files(dataset: Dataset) -> int:
    return len(dataset.groups) + len(dataset.files)


def _outlines(dataset: Dataset) -> dict[str, _Outline]:
    outlines = {}
    for path, node in dataset.arrays.items():
        cells = node.cells
        chunks: Chunks = cells.chunks if isinstance(cells, Array) else "auto"
        outlines[path] = _Outline(cells.shape, cells.dtype, node.dimension_names, chunks)
    for path, derived in dataset.derived.items():
        outlines[path] = outlines[derived.parent]._replace(shape=derived.shape, chunks="auto")
    return outlines
