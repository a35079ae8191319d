"""Answer from a ZEP 5 accumulation group, which holds running sums.

These are subtracted, so a huge value or an infinity spoils the ranges after it. The group records
no versions either, so nothing notices when the data changes.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardwise.engine.stored_array import StoredArray
from shardwise.errors import ArgumentError, MetadataError
from shardwise.format.documents import Document
from shardwise.format.geometry import Shape, ceil_div
from shardwise.format.selection import Indices
from shardwise.nodes.documents import read_node
from shardwise.stats.coordinates import weights_for
from shardwise.stats.format.blocks import AxisSet
from shardwise.stats.query.scan import Step
from shardwise.stats.query.snapshot import Currency, Snapshot
from shardwise.stats.reductions import (
    PLAIN,
    WEIGHTED,
    Fields,
    Floats,
    Partial,
    Weights,
    merge_groups,
)
from shardwise.stats.runs import (
    AxisIndex,
    Piece,
    Region,
    Runs,
    listed,
    piece_shape,
    pieces,
    read_outer,
)
from shardwise.stores.base import Store

SUFFIX = "_accumulation_group"
KEY = "_ACCUMULATION_GROUP"
DIMENSIONS, STRIDE = "_ARRAY_DIMENSIONS", "_ACCUMULATION_STRIDE"
# Ours: the stride in cells, since the draft does not say whether a shard counts as a chunk.
STEP = "shardwise_step"
UNWEIGHTED_SUMS, WEIGHTED_SUMS, WEIGHTS = "_DATA_UNWEIGHTED", "_DATA_WEIGHTED", "_WEIGHTS"

# NASA's generator stores differences along the accumulated axis under this private filter.
_DELTA_FILTER = "accumulation_delta_filter"
_PIECE_CELLS = 1 << 16
_RUNS_PER_PIECE = 8


class RunningSums:
    """One array of the group, seen with the axes of the data."""

    def __init__(self, store: Store, data: StoredArray, axes: AxisSet) -> None:
        document = read_node(store)
        filters = document.get("filters") or []
        others = [codec for codec in filters if codec.get("id") != _DELTA_FILTER]
        self._holds_differences = others != filters
        document |= {"filters": others} if filters else {}
        self._stored = StoredArray.of(store, document)

        attributes, names = document["attributes"], list(data.metadata.dimension_names or ())
        dimensions = attributes.get(DIMENSIONS) or self._stored.metadata.dimension_names or ()
        if len(dimensions) != len(names) or set(dimensions) != set(names):
            raise ValueError(f"{store} has the dimensions {dimensions}, not {names}")
        self._order = [dimensions.index(name) for name in names]
        self.shape, self.chunks = map(
            self._in_order, (self._stored.geometry.shape, self._stored.geometry.chunks)
        )
        strides = self._in_order(attributes[STRIDE])
        if tuple(axis for axis, stride in enumerate(strides) if stride > 0) != axes:
            raise ValueError(f"the strides of {store} are not those of its place in {KEY}")
        self.axes, self.steps = axes, self._find_steps(strides, attributes.get(STEP), data)

    def _in_order(self, values: Any) -> Shape:
        return tuple(int(values[n]) for n in self._order)

    def _find_steps(self, strides: Shape, recorded: Any, data: StoredArray) -> Shape:
        geometry = data.geometry
        guesses = [
            tuple(stride * size or 1 for stride, size in zip(strides, unit, strict=True))
            for unit in (geometry.shards, geometry.chunks)
        ]
        for steps in [tuple(n or 1 for n in self._in_order(recorded))] if recorded else guesses:
            lengths = zip(self.shape, geometry.shape, steps, strict=True)
            if all(have in (n // step, ceil_div(n, step)) for have, n, step in lengths):
                return steps
        raise ValueError(
            f"the shape {self.shape} of {self._stored.store} does not fit the array's, "
            f"{geometry.shape}; it may have been resized since"
        )

    @np.errstate(all="ignore")
    def between(self, cells: list[AxisIndex], ranges: dict[int, Runs]) -> Floats:
        """The sums over ranges of steps. An entry is the sum up to the end of its step."""
        ends = {axis: np.union1d(r.starts[r.starts > 0], r.stops) for axis, r in ranges.items()}
        indexes = list(cells)
        for axis, along in ends.items():
            indexes[axis] = slice(0, int(along[-1])) if self._holds_differences else along - 1
        stored_order = [indexes[axis] for axis in np.argsort(self._order)]
        sums = read_outer(self._stored, stored_order).transpose(self._order)
        for axis, runs in ranges.items():
            if self._holds_differences:
                sums = sums.cumsum(axis, np.float64).take(ends[axis] - 1, axis)
            sums = np.insert(sums.astype(np.float64), 0, 0, axis)
            high, low = (ends[axis].searchsorted(n, "right") for n in (runs.stops, runs.starts))
            sums = sums.take(high, axis) - sums.take(low, axis)
        return sums


@dataclass(frozen=True)
class Accumulation:
    """The arrays of one set of axes, by the field that they hold."""

    axes: AxisSet
    arrays: dict[str, RunningSums]
    shape: Shape

    @property
    def _any(self) -> RunningSums:
        return next(iter(self.arrays.values()))

    def offers(self, fields: Fields) -> bool:
        return set(fields) <= self.arrays.keys()

    def inner(self, axis: int, runs: Runs) -> tuple[Indices, Indices]:
        step, length = self._any.steps[axis], self.shape[axis]
        reach = min(length, step * min(sums.shape[axis] for sums in self.arrays.values()))
        stops = np.where(runs.stops == length, reach, runs.stops // step * step)
        return -(-runs.starts // step) * step, stops

    def count_sums(self, region: Region) -> int:
        counts = (
            2 * len(runs.starts) if axis in self.axes else runs.size
            for axis, runs in enumerate(region)
        )
        return math.prod(counts)

    def nbytes(self, region: Region, fields: Fields) -> int:
        return 8 * len(fields) * self.count_sums(region)

    def steps(self, region: Region, fields: Fields) -> Iterator[Step]:
        # With one cell along each accumulated axis, the pieces only cut the other axes.
        others = tuple(
            Runs.blocks(slice(0, 1), None) if axis in self.axes else runs
            for axis, runs in enumerate(region)
        )
        chunks = tuple(1 if axis in self.axes else n for axis, n in enumerate(self._any.chunks))
        for batch in itertools.product(*(self._batches(region[a], a) for a in self.axes)):
            ranges = dict(zip(self.axes, batch, strict=True))
            for piece in pieces(others, piece_shape(others, chunks, _PIECE_CELLS)):
                parts = dict(enumerate(piece))
                for axis, runs in ranges.items():
                    each = np.arange(len(runs.starts))
                    parts[axis] = Runs(each, each + 1, runs.places, False).part
                piece = tuple(parts.values())
                yield Step(piece, functools.partial(self._subtract, piece, ranges, fields))

    def _batches(self, runs: Runs, axis: int) -> Iterator[Runs]:
        step = self._any.steps[axis]
        for at in range(0, len(runs.starts), _RUNS_PER_PIECE):
            some = slice(at, at + _RUNS_PER_PIECE)
            yield Runs(
                runs.starts[some] // step, -(-runs.stops[some] // step), runs.places[some], False
            )

    def _subtract(self, piece: Piece, ranges: dict[int, Runs], fields: Fields) -> Partial:
        cells = [part.cells for part in piece]
        sums = {name: self.arrays[name].between(cells, ranges) for name in fields}
        for axis in ranges:  # Into the order of their groups.
            sums = {name: values.take(listed(cells[axis]), axis) for name, values in sums.items()}
        return merge_groups(sums, [part.edges for part in piece])


class AccumulationSnapshot(Snapshot):
    def __init__(self, data: StoredArray, store: Store, document: Document, weights: Any) -> None:
        super().__init__(data, store, document)
        self._weights = weights_for(data, weights)
        try:
            self.summaries = list(self._sets(document["attributes"][KEY], ()))
        except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise MetadataError(
                f"Cannot use the ZEP 5 group {store} for {data.store}: {reason}."
            ) from error

    def _sets(self, branch: Document, axes: AxisSet) -> Iterator[Accumulation]:
        # One array serves as the mass: of the weighted sums if there are any, else the count.
        mass = WEIGHTED.mass if WEIGHTED_SUMS in branch else PLAIN.mass
        fields = {UNWEIGHTED_SUMS: PLAIN.total, WEIGHTED_SUMS: WEIGHTED.total, WEIGHTS: mass}
        names, arrays = self.data.metadata.dimension_names or (), {}
        for key, value in branch.items():
            if key in fields and axes:
                arrays[fields[key]] = RunningSums(self.store.child(value), self.data, axes)
            elif key in names:
                yield from self._sets(value, tuple(sorted((*axes, names.index(key)))))
            else:
                raise ValueError(f"{key!r} is none of the array's dimensions, {names}")
        if len({sums.steps for sums in arrays.values()}) > 1:
            raise ValueError("the arrays of one set of dimensions have different strides")
        if arrays:
            yield Accumulation(axes, arrays, self.data.geometry.shape)

    def weights(self, *, for_data: bool) -> Weights:
        if for_data and not self._weights.factors:
            raise ArgumentError(
                f"This query needs the weights that {self.store} was made with, which ZEP 5 does "
                "not record. Pass them to open_stats as weights."
            )
        return self._weights

    def currency(self, region: Region, check: bool) -> Currency:
        return Currency([region], [], 0)

    def describe(self) -> str:
        names = self.data.metadata.dimension_names or ()
        sets = (", ".join(str(names[axis]) for axis in s.axes) for s in self.summaries)
        return f"ZEP 5 running sums over {' and '.join(f'({axes})' for axes in sets)}"
