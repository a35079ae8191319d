"""A statistic is three steps: summarise some cells, merge summaries by adding, and finish."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from shardwise.errors import ArgumentError
from shardwise.format.axes import Names
from shardwise.format.cf import Decoding
from shardwise.format.geometry import Shape
from shardwise.format.selection import Indices
from shardwise.kernel import _reduce
from shardwise.stats.query.arguments import axis_numbers
from shardwise.stats.runs import AxisIndex, outer

Statistic = Literal["sum", "mean", "count", "std", "min", "max"]
STATISTICS: tuple[Statistic, ...] = get_args(Statistic)
Floats = NDArray[np.float64]
# Arrays of one shape, by the name of their field.
Partial = dict[str, NDArray[Any]]
Fields = Collection[str]
# For each axis, where its groups begin and the last one ends. None leaves an axis as it is.
Edges = Sequence[Indices | None]


class Moments(NamedTuple):
    """The names of three fields. The spread is the sum of squared distances from the mean."""

    mass: str
    total: str
    spread: str


PLAIN = Moments("count", "sum", "spread")
WEIGHTED = Moments("weight", "weighted_sum", "weighted_spread")
# The sum of integers modulo 2**64. The sum in floats beside it tells whether it wrapped around.
EXACT = "exact_sum"

_EXTREMES = {"min": np.minimum, "max": np.maximum}
_EMPTY = {"min": np.inf, "max": -np.inf}
# Rounding errors grow with the length of a chain of additions, so longer ones are cut.
_CHAIN = 1024


def fields_for(statistic: Statistic, weighted: bool, decoding: Decoding) -> tuple[str, ...]:
    moments = WEIGHTED if weighted else PLAIN
    exact = (EXACT,) if decoding.gives_integers and not weighted else ()
    needs = {
        "count": moments[:1],
        "sum": (moments.total, *exact),
        "mean": moments[:2],
        "std": tuple(moments),
        "min": (PLAIN.mass, "min"),
        "max": (PLAIN.mass, "max"),
    }
    if statistic not in needs:
        raise ArgumentError(f"The statistic {statistic!r} is none of {', '.join(needs)}.")
    return needs[statistic]


@np.errstate(all="ignore")
def summarise(
    cells: NDArray[Any], decoding: Decoding, weights: Floats | None, edges: Edges, fields: Fields
) -> Partial:
    """The kernel reduces one axis, and the much smaller result is merged along the others."""
    axis, shape = _first_axis(cells.shape, edges), cells.shape
    groups = np.arange(shape[axis] + 1) if (given := edges[axis]) is None else given
    cuts = np.union1d(groups, range(0, shape[axis], _CHAIN)) if shape[axis] > _CHAIN else groups
    folded = (math.prod(shape[:axis]), shape[axis], -1)
    values = decoding.floats(cells).reshape(folded)

    found: Partial = {}
    for moments in (PLAIN, WEIGHTED):
        if any(name in fields for name in moments):
            factors = None
            if moments is WEIGHTED and weights is not None:
                factors = np.broadcast_to(weights, shape).reshape(folded)
            mass, total = _reduce.sums(values, cuts, factors)
            found |= {moments.mass: mass, moments.total: total}
            if moments.spread in fields:
                found[moments.spread] = _reduce.spread(values, cuts, factors, _ratio(total, mass))
    if "min" in fields or "max" in fields:
        found["min"], found["max"] = _reduce.extremes(values, cuts)
    if EXACT in fields:
        found[EXACT] = np.add.reduceat(decoding.integers(cells).reshape(folded), cuts[:-1], 1)

    part = {name: found[name].reshape(*shape[:axis], -1, *shape[axis + 1 :]) for name in fields}
    return merge_groups(part, [*edges[:axis], np.searchsorted(cuts, groups), *edges[axis + 1 :]])


def _first_axis(shape: Shape, edges: Edges) -> int:
    """The outermost that shrinks well and leaves rows worth vectorising, else the best."""
    shrinks = [1 if e is None else n / (len(e) - 1) for n, e in zip(shape, edges, strict=True)]
    good = (a for a, n in enumerate(shrinks) if n >= 8 and not 1 < math.prod(shape[a + 1 :]) < 8)
    return next(good, shrinks.index(max(shrinks)))


@np.errstate(all="ignore")
def merge_groups(part: Partial, edges: Edges) -> Partial:
    for axis, groups in enumerate(edges):
        if groups is None or len(groups) - 1 == groups[-1]:
            continue
        merged = {name: _fold(name, values, groups, axis) for name, values in part.items()}
        for mass, total, spread in (PLAIN, WEIGHTED):
            if spread in part:
                means = _ratio(merged[total], merged[mass]).repeat(np.diff(groups), axis)
                distance = _ratio(part[total], part[mass]) - means
                merged[spread] += _fold(spread, part[mass] * distance * distance, groups, axis)
        part = merged
    return part


def _fold(name: str, values: NDArray[Any], groups: Indices, axis: int) -> Any:
    merge = _EXTREMES.get(name, np.add)
    if len(groups) == 2 and groups[1] <= _CHAIN:  # Faster, but it adds rows one after another.
        return merge.reduce(values, axis, keepdims=True)
    return merge.reduceat(values, groups[:-1], axis)


def _ratio(above: Floats, below: Floats) -> Floats:
    return np.where(below == 0, 0, above / below)


class Totals:
    """A summary that grows as others are added to parts of it."""

    def __init__(self, shape: Shape, fields: Fields) -> None:
        self._shape, self._fields = shape, fields
        self._older: Totals | None = None
        self._restart()

    def _restart(self) -> None:
        self._added = 0
        self._part: Partial = {
            name: np.full(self._shape, _EMPTY.get(name, 0), np.int64 if name == EXACT else float)
            for name in self._fields
        }

    @np.errstate(all="ignore")
    def add(self, place: Any, part: Partial) -> None:
        ours = self._part
        for mass, total, spread in (PLAIN, WEIGHTED):
            if spread in ours:
                before = ours[mass][place]
                distance = _ratio(ours[total][place], before) - _ratio(part[total], part[mass])
                share = _ratio(before * part[mass], before + part[mass])
                ours[spread][place] += share * distance * distance
        for name, values in ours.items():
            if name in _EXTREMES:
                values[place] = _EXTREMES[name](values[place], part[name])
            else:
                values[place] += part[name]
        self._added += part[name].size
        if self._added > _CHAIN * values.size:
            self._older = self._older or Totals(self._shape, self._fields)
            self._older.add(..., ours)
            self._restart()

    def result(self) -> Partial:
        if self._older is None:
            return self._part
        self._older.add(..., self._part)
        self._restart()
        return self._older.result()


@np.errstate(all="ignore")
def finish(part: Partial, statistic: Statistic, weighted: bool, decoding: Decoding) -> Any:
    mass, total, spread = WEIGHTED if weighted else PLAIN
    match statistic:
        case "count":
            return part[mass] if weighted else part[mass].astype(np.int64)
        case "sum":
            return _exact_sum(part, decoding) if EXACT in part else part[total]
        case "mean":
            return np.where(part[mass] == 0, np.nan, part[total] / part[mass])
        case "std":
            return np.where(part[mass] == 0, np.nan, np.sqrt(part[spread] / part[mass]))
    return np.where(part[PLAIN.mass] == 0, np.nan, part[statistic])


def _exact_sum(part: Partial, decoding: Decoding) -> NDArray[Any]:
    exact = part[EXACT].view(np.uint64 if decoding.result_dtype.kind == "u" else np.int64)
    wrapped = np.abs(part[PLAIN.total] - exact) > 2.0**63
    if wrapped.any():
        raise ArgumentError(
            f"A sum of about {part[PLAIN.total][wrapped][0]:.3g} does not fit in {exact.dtype}. "
            "Sum a smaller range, or multiply the mean by the count."
        )
    return exact


@dataclass(frozen=True, eq=False)
class Weights:
    factors: dict[tuple[int, ...], Floats]  # By their axes, in rising order.

    def of(self, indexes: Sequence[AxisIndex]) -> Floats:
        """The weights of a product of cells, with length 1 along the axes that they ignore."""
        found = (
            np.expand_dims(
                values[outer([indexes[axis] for axis in axes])],
                tuple(axis for axis in range(len(indexes)) if axis not in axes),
            )
            for axes, values in self.factors.items()
        )
        return math.prod(found, start=np.ones([1] * len(indexes)))

    def equal(self, other: "Weights") -> bool:
        return self.factors.keys() == other.factors.keys() and all(
            np.array_equal(values, other.factors[axes]) for axes, values in self.factors.items()
        )

    def check_reach(self, stops: Sequence[int], where: object) -> None:
        for axes, values in self.factors.items():
            for axis, length in zip(axes, values.shape, strict=True):
                if stops[axis] > length:
                    raise ArgumentError(
                        f"{where} has grown past the {length} weights of its axis {axis}. "
                        "Build the statistics again, with weights for all of it."
                    )


def parse_weights(given: Any, shape: Shape, names: Names) -> Weights:
    """From a dict by axis or by tuple of axes, a DataArray, or an array that broadcasts."""
    factors: dict[tuple[int, ...], Floats] = {}
    for key, values in _by_axes(given, shape).items():
        axes = axis_numbers(key, len(shape), names, "weights")
        if len(axes) > 1 and set(getattr(values, "dims", ())) == set(key):
            values = values.transpose(*key)
        factor, wanted = _numbers(values), tuple(shape[axis] for axis in axes)
        if not axes or factor.shape != wanted:
            raise ArgumentError(
                f"weights: those for {key!r} have shape {factor.shape}, "
                f"but the array has {wanted or shape} there."
            )
        if not np.isfinite(factor).all():
            raise ArgumentError(
                f"weights: those for {key!r} hold NaN or an infinity. To leave a cell out, give 0."
            )
        ordered = tuple(sorted(axes))
        factor = np.ascontiguousarray(factor.transpose(np.argsort(axes)))
        factors[ordered] = factor * factors.get(ordered, 1)
    return Weights(factors)


def _by_axes(given: Any, shape: Shape) -> Mapping[Any, Any]:
    if given is None or isinstance(given, Mapping):
        return given or {}
    if hasattr(given, "dims"):
        return {tuple(given.dims): given}
    values = _numbers(given)
    if values.ndim != len(shape):
        raise ArgumentError(
            f"weights: an array of shape {values.shape} does not say which of the {len(shape)} "
            'axes it covers. Give a dict such as {"lat": w} or {("lat", "lon"): area}.'
        )
    axes = tuple(axis for axis, length in enumerate(values.shape) if length != 1)
    return {axes: values.squeeze()}


def _numbers(values: Any) -> Floats:
    try:
        if np.iscomplexobj(values):
            raise TypeError
        return np.ma.filled(np.asanyarray(values, np.float64), np.nan)
    except (TypeError, ValueError):
        raise ArgumentError(f"weights: {values!r:.80} is not an array of real numbers.") from None
