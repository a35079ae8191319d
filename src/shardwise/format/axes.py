"""Axes and per-axis shapes, as users give them."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, TypeGuard

import numpy as np

from shardwise.errors import ArgumentError
from shardwise.format.geometry import Shape

Axis = int | str
Names = Sequence[str | None] | None

# A length for each axis in order, or for some axes by number or name. None leaves an axis out.
PerAxis = int | Sequence[int | None] | Mapping[Any, int | None]


def whole_number(value: Any) -> int | None:
    """None for anything else. Every NumPy array has an `__index__`, which most of them refuse."""
    try:
        return operator.index(value)
    except TypeError:
        return None


def is_sequence(value: Any) -> TypeGuard[Sequence[Any]]:
    """Whether `value` has an entry for each axis. A 0-d array is one number."""
    if isinstance(value, np.ndarray):
        return value.ndim > 0
    return isinstance(value, Sequence) and not isinstance(value, str)


def spelled(axis: Axis, names: Names) -> Axis:
    """An axis as `names` has it. "Y" still means the axis that became an image's "y"."""
    is_letter = isinstance(axis, str) and len(axis) == 1 and axis not in (names or ())
    return str(axis).lower() if is_letter and str(axis).lower() in (names or ()) else axis


def axis_number(axis: Axis, rank: int, names: Names, what: str = "axis") -> int:
    axis = spelled(axis, names)
    if isinstance(axis, str) and names and list(names).count(axis) == 1:
        return list(names).index(axis)
    if (number := whole_number(axis)) is not None and -rank <= number < rank:
        return number % rank
    known = f"axes {tuple(names)}" if names else f"{rank} axes and no dimension names"
    raise ArgumentError(f"{what}: there is no axis {axis!r}; the array has {known}.")


def per_axis(
    value: PerAxis, rank: int, names: Names, what: str, least: int = 1
) -> tuple[int | None, ...]:
    """One length for each axis, or None where `value` gives none. A number serves every axis."""
    lengths: list[Any]
    if isinstance(value, Mapping):
        by_number = {axis_number(axis, rank, names, what): n for axis, n in value.items()}
        if len(by_number) < len(value):
            raise ArgumentError(f"{what}: {dict(value)} names one axis twice.")
        lengths = [by_number.get(axis) for axis in range(rank)]
    else:
        lengths = _entries(value, rank)
    if len(lengths) != rank:
        raise ArgumentError(f"{what}: {value!r} has {len(lengths)} lengths for {rank} axes.")
    if not all(n is None or _is_length(n, least) for n in lengths):
        raise ArgumentError(f"{what}: {value!r} needs whole numbers of at least {least}.")
    return tuple(None if n is None else operator.index(n) for n in lengths)


def shape_per_axis(value: PerAxis, whole: Shape, names: Names, what: str, least: int = 1) -> Shape:
    """Like `per_axis`, with the length in `whole` for each axis that is left out."""
    lengths = per_axis(value, len(whole), names, what, least)
    return tuple(full if n is None else n for n, full in zip(lengths, whole, strict=True))


def as_shape(value: int | Sequence[int], what: str = "shape") -> Shape:
    lengths = _entries(value, 1)
    if not all(_is_length(n, 0) for n in lengths):
        raise ArgumentError(f"{what}: {value!r} needs whole numbers of at least 0.")
    return tuple(map(operator.index, lengths))


def _entries(value: Any, count: int) -> list[Any]:
    return list(value) if is_sequence(value) else [value] * count


def _is_length(value: Any, least: int) -> bool:
    return (number := whole_number(value)) is not None and number >= least
