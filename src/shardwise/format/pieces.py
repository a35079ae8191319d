"""Cut a selection into pieces, one for each chunk, as a table for the kernel.

A piece is a nest of loops, one for each factor of the selection. Its row holds the chunk's key,
byte offsets in the chunk and in the array in memory, each loop's count, and each loop's first
place in its tables. All of these add up over the factors, so the table is an outer sum.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from shardwise.format.geometry import Geometry
from shardwise.format.selection import Indices, Points, Selection, Stretch

# Steps in bytes through the chunk and through the array, or tables of offsets in both.
Loop = tuple[int, int] | tuple[Indices, Indices]
# The kernel's `Grid.sort_points`.
SortPoints = Callable[[Sequence[int], Sequence[Indices], Indices], Indices]

_KEY, _IN_CHUNK, _IN_ARRAY, _COUNT, _FIRST = range(5)
_MAX_ROWS = 1 << 16


@dataclass(frozen=True)
class _CutFactor:
    """One factor cut at chunk borders, with a row for each part, ordered by shard."""

    parts: Indices
    loop: Loop
    stride: int  # Its finest stride in the chunk.


def piece_tables(
    selection: Selection,
    geometry: Geometry,
    chunk_strides: Sequence[int],
    array_strides: Sequence[int],
    sort_points: SortPoints,
    *,
    last_wins: bool = False,
) -> Iterator[tuple[Indices, list[Loop]]]:
    """Tables of bounded size, each for whole shards. With `last_wins` no cell comes twice."""
    if 0 in selection.shape:
        return
    cuts = [
        _cut_stretch(factor, geometry, chunk_strides, array_strides)
        if isinstance(factor, Stretch)
        else _cut_points(factor, sort_points, chunk_strides, array_strides, last_wins)
        for factor in selection.factors
    ]
    cuts.sort(key=lambda cut: -cut.stride)
    loops = [cut.loop for cut in cuts]
    for parts in _split([cut.parts for cut in cuts], geometry.slots):
        yield _outer_sum(parts), loops


def _keys(chunks: Indices, axis: int, geometry: Geometry) -> Indices:
    shards, slots = np.divmod(chunks, geometry.chunks_per_shard[axis])
    return np.asarray(shards * geometry.shard_keys[axis] + slots * geometry.slot_keys[axis])


def _cut_stretch(
    stretch: Stretch, geometry: Geometry, chunk_strides: Sequence[int], array_strides: Sequence[int]
) -> _CutFactor:
    cells, size, stride = stretch.cells, geometry.chunks[stretch.axis], chunk_strides[stretch.axis]
    array_step, origin = 0 if stretch.dim is None else array_strides[stretch.dim], 0
    if cells.step < 0:
        cells, origin, array_step = cells[::-1], (len(cells) - 1) * array_step, -array_step
    if cells.step >= size:
        firsts = np.arange(len(cells))
    else:
        borders = np.arange(cells[0] // size, cells[-1] // size + 1) * size
        firsts = np.maximum(0, -((cells.start - borders) // cells.step))
    chunks, inside = np.divmod(cells.start + firsts * cells.step, size)

    parts = np.zeros((len(firsts), 5), np.int64)
    parts[:, _KEY] = _keys(chunks, stretch.axis, geometry)
    parts[:, _IN_CHUNK] = inside * stride
    parts[:, _IN_ARRAY] = origin + firsts * array_step
    parts[:, _COUNT] = np.diff(firsts, append=len(cells))
    return _CutFactor(parts, (min(cells.step, size) * stride, array_step), stride)


def _cut_points(
    points: Points,
    sort_points: SortPoints,
    chunk_strides: Sequence[int],
    array_strides: Sequence[int],
    last_wins: bool,
) -> _CutFactor:
    # Only one thread works here, so nothing is copied that need not be.
    lines = np.ix_(*map(np.arange, points.coords[0].shape))
    for dim, line in zip(points.dims, lines, strict=True):
        line *= array_strides[dim]
    places = functools.reduce(np.add, lines or [np.zeros(1, np.int64)]).ravel()
    coords = [along.reshape(-1) for along in points.coords]
    keys, in_chunk, in_array = sort_points(points.axes, coords, places)
    if last_wins:
        last = np.append((keys[1:] != keys[:-1]) | (in_chunk[1:] != in_chunk[:-1]), True)
        keys, in_chunk, in_array = keys[last], in_chunk[last], in_array[last]

    firsts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))
    parts = np.zeros((len(firsts), 5), np.int64)
    parts[:, _KEY] = keys[firsts]
    parts[:, _COUNT] = np.diff(firsts, append=len(keys))
    parts[:, _FIRST] = firsts
    return _CutFactor(parts, (in_chunk, in_array), min(chunk_strides[axis] for axis in points.axes))


def _split(factors: list[Indices], slots: int) -> Iterator[list[Indices]]:
    """Halve the product at shard borders until each part is small, or is one shard."""
    if math.prod(map(len, factors)) > _MAX_ROWS:
        for n, parts in enumerate(factors):
            borders = np.flatnonzero(np.diff(parts[:, _KEY] // slots)) + 1
            if len(borders):
                for half in np.split(parts, [borders[len(borders) // 2]]):
                    yield from _split([*factors[:n], half, *factors[n + 1 :]], slots)
                return
    yield factors


def _outer_sum(factors: list[Indices]) -> Indices:
    depth = len(factors)
    table = np.zeros((1, _COUNT + 2 * depth), np.int64)
    for n, parts in enumerate(factors):
        rows = np.zeros((len(parts), table.shape[1]), np.int64)
        rows[:, [_KEY, _IN_CHUNK, _IN_ARRAY, _COUNT + n, _COUNT + depth + n]] = parts
        table = (table[:, None] + rows).reshape(-1, table.shape[1])
    return table
