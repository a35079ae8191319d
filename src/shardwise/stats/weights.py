"""A cell's weight is the product of factors that each vary along some axes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardwise.errors import ArgumentError
from shardwise.format.axes import Names
from shardwise.format.geometry import Shape
from shardwise.stats.partials import Floats
from shardwise.stats.questions import axis_numbers
from shardwise.stats.regions import Index, outer


@dataclass(frozen=True, eq=False)
class Weights:
    factors: dict[tuple[int, ...], Floats]  # By their axes, in rising order.

    def of(self, indexes: Sequence[Index]) -> Floats:
        """The weights of a product of cells, with length 1 along the axes that they ignore."""
        found = (
            np.expand_dims(
                values[outer([indexes[axis] for axis in axes])],
                tuple(axis for axis in range(len(indexes)) if axis not in axes),
            )
            for axes, values in self.factors.items()
        )
        return math.prod(found, start=np.ones([1] * len(indexes)))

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
