"""A query's `regions`: masks, and the scan that reduces the cells under them."""

import functools
import itertools
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwise.engine.stored_array import StoredArray
from shardwise.errors import ArgumentError
from shardwise.format.axes import Names
from shardwise.format.cf import Decoding
from shardwise.format.geometry import Box, Shape, box_shape, split_box, whole_box
from shardwise.format.selection import Indices
from shardwise.stats.format.blocks import AxisSet
from shardwise.stats.query.arguments import axis_numbers
from shardwise.stats.query.scan import Step, piece_cells
from shardwise.stats.reductions import Fields, Floats, Partial, Weights, summarise
from shardwise.stats.runs import (
    AxisPart,
    Piece,
    Region,
    Runs,
    blocks_of,
    cells_where,
    is_empty,
    piece_shape,
    pieces,
    read_outer,
)


class Footprint(NamedTuple):
    """The cells that one region touches, and the share of each that it covers."""

    axes: AxisSet
    cells: tuple[Indices, ...]  # Their coordinates along each of those axes.
    fractions: Floats


@dataclass(frozen=True)
class Footprints:
    each: list[Footprint]
    names: list[Any] | None  # None for a lone region, which adds no axis to the result.

    @property
    def axes(self) -> AxisSet:
        return self.each[0].axes


def is_geometry(given: Any) -> bool:
    is_geojson = isinstance(given, Mapping) and isinstance(given.get("type"), str)
    return is_geojson or hasattr(given, "__geo_interface__")


def footprints(given: Any, trace: Callable[[Any, str], Footprint]) -> Footprints:
    """Of one region or a dict of them. `trace` takes a region, and what messages call it."""
    if isinstance(given, Mapping) and not is_geometry(given):
        return named_footprints(list(given.items()), trace)
    return Footprints([trace(given, "regions")], None)


def named_footprints(
    regions: Sequence[tuple[Any, Any]], trace: Callable[[Any, str], Footprint]
) -> Footprints:
    if not regions:
        raise ArgumentError("regions: there is no region among them.")
    each = [trace(region, f"regions[{name!r}]") for name, region in regions]
    if len(axes := {footprint.axes for footprint in each}) > 1:
        raise ArgumentError(f"regions: all must lie over the same axes, not over {sorted(axes)}.")
    return Footprints(each, [name for name, _ in regions])


def trace_mask(shape: Shape, names: Names, reduced: AxisSet, mask: Any, what: str) -> Footprint:
    """A mask without dimension names lies over the reduced axes if it fits, or else the last."""
    if is_geometry(mask) or isinstance(mask, str | os.PathLike):
        raise ArgumentError(
            f"{what}: a polygon needs labels, as in DataArray.shardwise.mean(regions=...). "
            "By index, give a mask."
        )
    try:
        values = np.ma.filled(np.asanyarray(mask), 0)
    except ValueError:  # Its rows have different lengths.
        values = np.empty(0, object)
    if values.dtype.kind in "iu":
        raise ArgumentError(
            f"{what}: a mask of integers may mean one region or many. Give `mask != 0` for one, "
            "or a dict such as `{n: mask == n for n in np.unique(mask)}`."
        )
    if values.dtype.kind not in "bf":
        raise ArgumentError(f"{what}: {mask!r:.80} is neither a mask nor a polygon.")
    last = tuple(range(len(shape)))[-values.ndim :]
    if hasattr(mask, "dims"):
        given = axis_numbers(mask.dims, len(shape), names, what)
        values, fits = values.transpose(np.argsort(given)), [tuple(sorted(given))]
    elif values.ndim == len(shape):
        spanned = tuple(axis for axis, n in enumerate(values.shape) if n != 1) or last
        values, fits = values.reshape([values.shape[axis] for axis in spanned]), [spanned]
    else:
        fits = [tuple(sorted(reduced)), last]
    axes = next((a for a in fits if a and values.shape == tuple(shape[n] for n in a)), None)
    if axes is None:
        raise ArgumentError(
            f"{what}: a mask of shape {np.shape(mask)} does not fit the array's shape, {shape}. "
            "It must have the full length of each axis that it lies over."
        )
    cells = np.nonzero(values)
    fractions = values[cells].astype(np.float64)
    if (wrong := ~((fractions > 0) & (fractions <= 1))).any():
        raise ArgumentError(
            f"{what}: a mask holds fractions from 0 to 1, not {fractions[wrong][0]}."
        )
    return Footprint(axes, cells, fractions)


class _Members(NamedTuple):
    """Cells of a box, by their position in it, in the order of their regions."""

    positions: Indices
    fractions: Floats
    groups: AxisPart


class RegionScan:
    """Reads each chunk that a region touches within the selection once, and no other.

    Its sums have a place for each region along the first of their axes.
    """

    def __init__(self, data: StoredArray, selection: Region, regions: Footprints) -> None:
        self._data, self._selection, self._axes = data, selection, regions.axes
        self._shape, self._chunks = (
            tuple(lengths[axis] for axis in self._axes)
            for lengths in (data.geometry.shape, data.geometry.chunks)
        )
        cells = np.concatenate([footprint.cells for footprint in regions.each], axis=1)
        sizes = [len(footprint.fractions) for footprint in regions.each]
        selected = np.ones(sum(sizes), bool)
        for axis, along in zip(self._axes, cells, strict=True):
            runs = selection[axis]
            selected &= runs.starts.searchsorted(along, "right") > runs.stops.searchsorted(
                along, "right"
            )
        self._cells = cells[:, selected]
        self._owners = np.arange(len(sizes)).repeat(sizes)[selected]
        self._fractions = np.concatenate([footprint.fractions for footprint in regions.each])[
            selected
        ]
        self._in_chunk = tuple(
            along // n for along, n in zip(self._cells, self._chunks, strict=True)
        )
        self._touched = np.zeros([data.geometry.chunk_grid[axis] for axis in self._axes], bool)
        self._touched[self._in_chunk] = True

    @property
    def nbytes(self) -> int:
        spans = enumerate(zip(self._selection, self._data.geometry.chunks, strict=True))
        others = (runs.count_touched(n) for axis, (runs, n) in spans if axis not in self._axes)
        return int(self._touched.sum()) * math.prod(others) * self._data.metadata.chunk_nbytes

    def steps(self, decoding: Decoding, weights: Weights | None, fields: Fields) -> Iterator[Step]:
        if is_empty(self._selection):
            return
        budget = piece_cells(self._data.store)
        for box, members in self._boxes():
            spans = dict(zip(self._axes, box, strict=True))
            # With one cell along the regions' axes, the pieces only cut the other axes.
            others = tuple(
                Runs.of([0], [1], [0], False) if axis in spans else runs
                for axis, runs in enumerate(self._selection)
            )
            chunks = tuple(1 if a in spans else n for a, n in enumerate(self._data.geometry.chunks))
            rows = budget // max(math.prod(box_shape(box)), len(members.positions))
            for piece in pieces(others, piece_shape(others, chunks, rows)):
                first = self._axes[0]
                piece = (*piece[:first], members.groups, *piece[first + 1 :])
                yield Step(
                    piece,
                    functools.partial(
                        self._reduce, piece, spans, members, decoding, weights, fields
                    ),
                )

    def _boxes(self) -> Iterator[tuple[Box, _Members]]:
        """Boxes of touched chunks, each of which is a piece at one chunk along the other axes."""
        depth = math.prod(self._data.geometry.chunks) // math.prod(self._chunks)
        whole = whole_box(self._shape)
        plane = tuple(Runs.blocks(span, None) for span in whole)
        largest = piece_shape(plane, self._chunks, piece_cells(self._data.store) // depth)
        found = cells_where(self._touched, whole, self._chunks)
        boxes = [box for part in found for box in split_box(part, largest)]
        numbers = np.zeros(self._touched.shape, np.int64)
        for number, box in enumerate(boxes):
            numbers[blocks_of(box, self._chunks)] = number
        order = (of_cell := numbers[self._in_chunk]).argsort(kind="stable")
        bounds = of_cell[order].searchsorted(np.arange(len(boxes) + 1))
        for box, (start, stop) in zip(boxes, itertools.pairwise(bounds), strict=True):
            some = order[start:stop]
            within = self._cells[:, some] - [[span.start] for span in box]
            each = np.arange(len(some))
            groups = Runs(each, each + 1, self._owners[some], False).part
            yield (
                box,
                _Members(
                    np.ravel_multi_index(within, box_shape(box)), self._fractions[some], groups
                ),
            )

    def _reduce(
        self,
        piece: Piece,
        spans: dict[int, slice],
        members: _Members,
        decoding: Decoding,
        weights: Weights | None,
        fields: Fields,
    ) -> Partial:
        indexes = [spans.get(axis, part.cells) for axis, part in enumerate(piece)]
        first, lengths = self._axes[0], box_shape(tuple(spans.values()))

        def gathered(values: NDArray[Any]) -> NDArray[Any]:
            """The members along the first of the regions' axes, and length 1 along the others."""
            values = np.moveaxis(values, self._axes, range(first, first + len(lengths)))
            before, after = values.shape[:first], values.shape[first + len(lengths) :]
            flat = np.broadcast_to(values, (*before, *lengths, *after)).reshape(*before, -1, *after)
            return np.expand_dims(flat.take(members.positions, first, mode="clip"), self._axes[1:])

        factors = members.fractions.reshape([-1 if a == first else 1 for a in range(len(piece))])
        if weights:
            factors = factors * gathered(weights.of(indexes))
        cells = gathered(read_outer(self._data, indexes))
        return summarise(cells, decoding, factors, [part.edges for part in piece], fields)
