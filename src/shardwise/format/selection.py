"""What an index selects, by NumPy's rules.

A selection is a product of *factors*, each over its own axes of the array and its own dimensions
of the result. So rows by columns stay two short lists, and never become a list of cells.
"""

import operator
from dataclasses import dataclass
from typing import Any, Literal, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from shardwise.errors import SelectionError
from shardwise.format.geometry import Box, Shape

Style = Literal["numpy", "outer", "points"]
Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Stretch:
    """Evenly spaced cells along one axis. An integer index has no dimension in the result."""

    axis: int
    cells: range
    dim: int | None


@dataclass(frozen=True)
class Points:
    """Listed cells. Each array of `coords` has the result's shape along `dims`."""

    axes: tuple[int, ...]
    coords: tuple[Indices, ...]
    dims: tuple[int, ...]


@dataclass(frozen=True)
class Selection:
    shape: Shape
    factors: tuple[Stretch | Points, ...]
    is_scalar: bool


def select(key: Any, shape: Shape, style: Style = "numpy") -> Selection:
    """Under "outer" each list indexes its own axis; under "points" their dimensions come first."""
    items = [_classify(item) for item in (key if isinstance(key, tuple) else (key,))]
    ellipses = sum(item is ... for item in items)
    used = sum(map(_axes_used, items))
    if ellipses > 1:
        raise SelectionError("An index can have only one ellipsis ('...').")
    if used > len(shape):
        raise SelectionError(f"Too many indices: {used} for an array of shape {shape}.")

    result: list[int] = []
    factors: list[Stretch | Points] = []
    listed: list[tuple[int | None, Indices]] = []  # Arrays that broadcast together, by axis.
    positions: list[int] = []  # In the key, of those arrays and of integers.
    listed_dim = axis = 0
    for position, item in enumerate(items if ellipses else [*items, ...]):
        if isinstance(item, int | np.ndarray):
            listed_dim = listed_dim if positions else len(result)
            positions.append(position)
        if item is None:
            result.append(1)
        elif item is ... or isinstance(item, slice):
            for part in [slice(None)] * (len(shape) - used) if item is ... else [item]:
                cells = _cells(part, shape[axis])
                factors.append(Stretch(axis, cells, len(result)))
                result.append(len(cells))
                axis += 1
        elif isinstance(item, int):
            _check_range(item, item, axis, shape)
            factors.append(Stretch(axis, range(item % shape[axis], item % shape[axis] + 1), None))
            axis += 1
        elif style == "outer":
            if item.ndim != 1:
                raise SelectionError(f"oindex takes 1-d lists, not one of shape {item.shape}.")
            [(_, coords)] = _coordinates(item, axis, shape)
            factors.append(Points((axis,), (_wrapped(coords, axis, shape),), (len(result),)))
            result.append(len(coords))
            axis += 1
        else:
            listed += _coordinates(item, axis, shape)
            axis += _axes_used(item)

    if listed:
        adjacent = positions[-1] - positions[0] == len(positions) - 1
        at = listed_dim if adjacent and style == "numpy" else 0
        return _with_listed(listed, at, result, factors, shape)
    return Selection(tuple(result), tuple(factors), is_scalar=not result and not ellipses)


def select_ranges(key: Any, shape: Shape) -> tuple[tuple[range, ...], Selection]:
    """The cells along each axis, for an index of integers and slices."""
    selection = select(key, shape)
    ranges = tuple(factor.cells for factor in selection.factors if isinstance(factor, Stretch))
    if len(ranges) != len(shape) or len(ranges) != len(selection.factors):
        raise SelectionError(f"Expected integers and slices, but no lists or masks: {key!r:.80}.")
    return ranges, selection


def parse_box(key: Any, shape: Shape) -> tuple[Box, Shape]:
    """The cells that an index names, and the shape that NumPy would give them."""
    try:
        ranges, selection = select_ranges(key, shape)
    except SelectionError as error:
        raise SelectionError(f"This is no box of the array. {error}") from None
    adds_axes = len(selection.shape) > sum(
        isinstance(factor, Stretch) and factor.dim is not None for factor in selection.factors
    )
    if adds_axes or any(cells.step != 1 for cells in ranges):
        raise SelectionError(f"A box is made of integers and step-1 slices, unlike {key}.")
    box = tuple(slice(cells.start, cells.stop) if cells else slice(0, 0) for cells in ranges)
    return box, selection.shape


def _classify(item: Any) -> Any:
    if item is None or item is ... or isinstance(item, slice):
        return item
    try:
        array = np.asarray(item)
    except ValueError as error:
        raise SelectionError(f"The index {item!r} is not a regular array.") from error
    if not array.ndim and array.dtype.kind in "iuO" and isinstance(item, SupportsIndex):
        return operator.index(item)
    if not array.size and not isinstance(item, np.ndarray):
        return array.astype(np.int64)
    if array.dtype.kind not in "biu":
        raise SelectionError(
            f"Cannot index with {item!r:.80}. Use integers, slices, '...', None, "
            "and arrays of integers or booleans."
        )
    return array


def _axes_used(item: Any) -> int:
    if item is None or item is ...:
        return 0
    return item.ndim if isinstance(item, np.ndarray) and item.dtype == bool else 1


def _cells(part: slice, length: int) -> range:
    try:
        cells = range(length)[part]
    except (TypeError, ValueError) as error:
        raise SelectionError(f"Cannot index with {part}: {error}.") from error
    return cells if len(cells) > 1 else range(cells.start, cells.start + len(cells))


def _check_range(least: int, most: int, axis: int, shape: Shape) -> None:
    for index in (least, most):
        if not -shape[axis] <= index < shape[axis]:
            raise SelectionError(
                f"Index {index} is out of range for axis {axis} of length {shape[axis]}."
            )


def _wrapped(coords: NDArray[Any], axis: int, shape: Shape) -> Indices:
    if not coords.size:
        return coords.astype(np.int64)
    least = int(coords.min())
    _check_range(least, int(coords.max()), axis, shape)
    wide = coords.astype(np.int64, copy=False)
    return wide % shape[axis] if least < 0 else wide


def _coordinates(item: NDArray[Any], axis: int, shape: Shape) -> list[tuple[int | None, Indices]]:
    if item.dtype != bool:
        return [(axis, item)]
    if not item.ndim:  # True and False index no axis, and add a dimension of length 1 or 0.
        return [(None, np.zeros(int(item), np.int64))]
    if item.shape != shape[axis : axis + item.ndim]:
        raise SelectionError(
            f"A mask of shape {item.shape} does not fit an array of shape {shape} at axis {axis}."
        )
    return list(enumerate(np.nonzero(item), axis))


def _with_listed(
    listed: list[tuple[int | None, Indices]],
    at: int,
    result: list[int],
    factors: list[Stretch | Points],
    shape: Shape,
) -> Selection:
    """Insert the dimensions of the index arrays at `at`."""
    shapes = [coords.shape for _, coords in listed]
    try:
        common = np.broadcast_shapes(*shapes)
    except ValueError as error:
        raise SelectionError(f"Index arrays of shapes {shapes} do not broadcast.") from error
    result[at:at] = common
    if 0 in common:
        return Selection(tuple(result), (), is_scalar=False)
    factors = [
        Stretch(f.axis, f.cells, f.dim + len(common))
        if isinstance(f, Stretch) and f.dim is not None and f.dim >= at
        else f
        for f in factors
    ]

    # Arrays that vary along no common dimension are independent factors.
    groups: list[tuple[set[int], dict[int, Indices]]] = []
    for axis, coords in listed:
        if axis is None:
            continue
        coords = _wrapped(coords, axis, shape)[(None,) * (len(common) - coords.ndim)]
        dims, members = {dim for dim, n in enumerate(coords.shape) if n > 1}, {axis: coords}
        for other_dims, others in groups:
            if other_dims & dims:
                dims, members = dims | other_dims, others | members
        groups = [group for group in groups if not group[0] & dims] + [(dims, members)]
    for dims, members in groups:
        extent = [common[dim] for dim in sorted(dims)]
        arrays = tuple(a.reshape(extent) for a in np.broadcast_arrays(*members.values()))
        factors.append(Points(tuple(members), arrays, tuple(at + dim for dim in sorted(dims))))
    return Selection(tuple(result), tuple(factors), is_scalar=False)
