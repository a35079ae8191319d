"""How an array will be read: shapes with weights, from what users give or from its axes."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

from shardwise.errors import ArgumentError
from shardwise.format.axes import Names, PerAxis, per_axis, shape_per_axis, whole_number
from shardwise.format.geometry import Shape

# A shape or a preset's name, alone or as (shape, weight), or a list of these.
Reads = Any

PRESETS = ("views", "planes", "volumes", "series")

_VIEW_SIDE = 512
_VOLUME_SIDE = 64
_MAX_COLORS = 4
_ROW_NAMES = ("y", "lat", "latitude")
_COLUMN_NAMES = ("x", "lon", "longitude")


class Read(NamedTuple):
    """A box that may start anywhere, and its share of all reads."""

    shape: Shape
    share: float


def weighted(reads: Reads) -> list[tuple[PerAxis | str, float]]:
    """Each shape or preset in `reads`, with its weight."""
    if reads is None:
        return []
    is_list = isinstance(reads, list | tuple) and not all(map(_is_length, reads))
    entries = reads if is_list and not _has_weight(reads) else [reads]
    pairs = [entry if _has_weight(entry) else (entry, 1) for entry in entries if _is_given(entry)]
    for _, weight in pairs:
        if not 0 < weight < math.inf:
            raise ArgumentError(f"reads: the weight {weight!r} is not a number above 0.")
    return [(shape, float(weight)) for shape, weight in pairs]


def resolve_reads(reads: Reads, shape: Shape, names: Names) -> tuple[Read, ...]:
    """The boxes that `reads` stands for in an array of `shape`, cut to fit it."""
    pairs = weighted(reads)
    total = sum(weight for _, weight in pairs)
    return tuple(
        Read(tuple(map(min, _read_shape(read, shape, names), shape)), weight / total)
        for read, weight in pairs
    )


def likely_reads(shape: Shape, names: Names) -> list[str]:
    """Gridded fields are read as maps and as series; anything else is taken for an image."""
    lowered = _lowered(shape, names)
    plane, _ = _plane_and_colors(shape, lowered)
    # OME-Zarr calls its time axis "t". An array of no step, or of one, is about to grow by steps.
    is_field = 0 not in shape and any(
        "time" in name and shape[axis] > 1 and axis not in plane
        for axis, name in enumerate(lowered)
    )
    return ["planes", "series"] if is_field else ["views"]


def _lowered(shape: Shape, names: Names) -> list[str]:
    return [(name or "").lower() for name in names or [None] * len(shape)]


def _plane_and_colors(shape: Shape, lowered: list[str]) -> tuple[list[int], list[int]]:
    """The axes that span a picture or a map, and the one, if any, that holds a pixel's colors."""
    axes = list(range(len(shape)))
    rows = [axis for axis in axes if lowered[axis] in _ROW_NAMES]
    columns = [axis for axis in axes if lowered[axis] in _COLUMN_NAMES]
    has_colors = len(shape) >= 3 and shape[-1] <= _MAX_COLORS and axes[-1] not in rows + columns
    space, colors = (axes[:-1], axes[-1:]) if has_colors else (axes, [])
    return [rows[-1], columns[-1]] if rows and columns else space[-2:], colors


def _is_length(value: Any) -> bool:
    return value is None or isinstance(value, Real) or whole_number(value) is not None


def _is_given(entry: Any) -> bool:
    return not isinstance(entry, list) or bool(entry)


def _has_weight(entry: Any) -> bool:
    return (
        isinstance(entry, Sequence)
        and len(entry) == 2
        and not _is_length(entry[0])
        and isinstance(entry[1], Real)
    )


def _read_shape(read: PerAxis | str, shape: Shape, names: Names) -> Shape:
    if isinstance(read, str):
        return _preset(read, shape, names)
    if not isinstance(read, Mapping):
        return shape_per_axis(read, shape, names, "reads")
    # y=224,x=224 is a crop of one plane, while lat=1,lon=1 is a whole series.
    lengths = per_axis(read, len(shape), names, "reads")
    window = next((axis for axis, n in enumerate(lengths) if n and n > 1), 0)
    return tuple(n or (1 if axis < window else shape[axis]) for axis, n in enumerate(lengths))


def _preset(name: str, shape: Shape, names: Names) -> Shape:
    axes = list(range(len(shape)))
    lowered = _lowered(shape, names)
    plane, colors = _plane_and_colors(shape, lowered)

    match name.lower().replace("time", "").strip(" -_").removesuffix("s"):
        case "view" if len(shape) == 1:
            lengths = {0: _VIEW_SIDE**2}
        case "view":
            lengths = dict.fromkeys(plane, _VIEW_SIDE)
        case "plane" | "map":
            lengths = {axis: shape[axis] for axis in plane}
        case "volume":
            others = [axis for axis in axes if axis not in plane + colors]
            solid = [axis for axis in others + plane if lowered[axis] not in ("c", "channel")]
            lengths = dict.fromkeys(solid[-3:], _VOLUME_SIDE)
        case "serie":
            times = [axis for axis in axes if lowered[axis] == "t" or "time" in lowered[axis]]
            times.sort(key=lambda axis: -shape[axis])
            lengths, colors = {axis: shape[axis] for axis in (times or axes)[:1]}, []
        case _:
            raise ArgumentError(f"reads: {name!r} is no shape and none of {', '.join(PRESETS)}.")
    return tuple(shape[axis] if axis in colors else lengths.get(axis, 1) for axis in axes)
