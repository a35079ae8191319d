"""A query in dates and coordinates, as people type it."""

import re
from collections import defaultdict
from typing import Any

import numpy as np
import xarray as xr

from shardwise.array import Array, stored_of
from shardwise.cli.stats.arguments import neighbour, parse_axes, parse_names
from shardwise.errors import ArgumentError, SelectionError
from shardwise.format.axes import axis_number
from shardwise.format.cf import decoding_of
from shardwise.integrations.xarray.labelled_query import LabelledQuery, labelled_query
from shardwise.stats.format.stats_group import name_of

_DESCRIPTIVE = ("units", "long_name", "standard_name", "calendar")
# A colon separates two labels, unless it lies within a time of day.
_TIME_OF_DAY = r"[T ]\d\d(?::\d\d(?!\d)){1,2}"


def parse_query(array: Array, over: list[str], sel: list[str], bins: list[str]) -> LabelledQuery:
    frame = _frame(array)

    def dimension(axis: str | int, option: str) -> Any:
        return frame.dims[axis_number(axis, frame.ndim, list(map(str, frame.dims)), option)]

    def assignment(text: str, option: str) -> tuple[xr.DataArray, str]:
        name, _, value = text.partition("=")
        if not value.strip() or len(axes := parse_axes(name, array)) != 1:
            raise ArgumentError(f"{option}: {text!r} is not of the form AXIS=VALUE.")
        return frame[dimension(axes[0], option)], value.strip()

    chosen: dict[Any, list[Any]] = defaultdict(list)
    for coordinate, value in (assignment(text, "--sel") for text in sel):
        chosen[coordinate.name] += [_selection(coordinate, part) for part in value.split(",")]
    labels = {
        dim: some[0]
        if len(some) == 1
        else [s if isinstance(s, slice) else slice(s, s) for s in some]
        for dim, some in chosen.items()
    }
    rules = {
        coordinate.name: [_label(coordinate, n) for n in parse_names(rule)] if "," in rule else rule
        for coordinate, rule in (assignment(text, "--bins") for text in bins)
    }
    reduced = [dimension(axis, "--over") for text in over for axis in parse_axes(text, array)]
    return labelled_query(frame, reduced or None, rules, labels)


def _frame(array: Array) -> xr.DataArray:
    """The array's labels around no data. An axis without a coordinate is labelled by index."""
    names = array.dimension_names or [None] * array.ndim
    dims = [name or f"axis_{axis}" for axis, name in enumerate(names)]
    coords = {dim: _coordinate(array, dim, n) for dim, n in zip(dims, array.shape, strict=True)}
    nothing = np.broadcast_to(np.int8(0), array.shape)
    return xr.DataArray(nothing, coords, dims, name_of(stored_of(array).store), _described(array))


def _coordinate(array: Array, dim: str, length: int) -> Any:
    source = neighbour(array, dim)
    if source is None or source.ndim != 1:
        return xr.Variable(dim, np.arange(length))
    if len(source) != length:
        raise ArgumentError(
            f"{stored_of(source).store} has {len(source)} labels for an axis of {length} cells."
        )
    values = source[...]
    if values.dtype.kind in "iuf":
        values = decoding_of(stored_of(source)).values(values)
    encoded = xr.Dataset(coords={dim: (dim, values, _described(source))})
    try:
        return xr.decode_cf(encoded, decode_timedelta=False)[dim].variable
    except ValueError:  # Such as "months since 1960", which names no dates in most calendars.
        return encoded[dim].variable


def _described(array: Array) -> dict[str, str]:
    return {name: str(array.attrs[name]) for name in _DESCRIPTIVE if name in array.attrs}


def _selection(coordinate: xr.DataArray, text: str) -> Any:
    """`A..B` or `A:B`, where either end may be left out, or one label."""
    hidden = re.sub(_TIME_OF_DAY, lambda found: "_" * len(found[0]), text)
    if cut := re.search(r"\.\.", text) or re.search(":", hidden):
        ends = (text[: cut.start()].strip(), text[cut.end() :].strip())
        start, stop = (_label(coordinate, end) if end else None for end in ends)
        if coordinate.dtype.kind in "iuf":  # On a falling axis too, an open end means "up to".
            start = coordinate.min().item() if start is None else start
            stop = coordinate.max().item() if stop is None else stop
            if start > stop and "" in ends:
                raise SelectionError(f"--sel: {text} lies outside {coordinate.name}.")
        return slice(start, stop)
    label = _label(coordinate, text.strip())
    return _nearest(coordinate.values, label) if coordinate.dtype.kind == "f" else label


def _nearest(labels: Any, wanted: float) -> Any:
    """Nobody can type a float32 exactly. A number that lies in no cell stays as it is."""
    nearest = labels[np.abs(labels - wanted).argmin()]
    reach = np.abs(np.diff(labels)).max(initial=0) / 2
    return nearest if abs(nearest - wanted) <= reach else wanted


def _label(coordinate: xr.DataArray, text: str) -> Any:
    if coordinate.dtype.kind not in "iuf":
        return text
    try:
        return int(text) if re.fullmatch(r"[-+]?\d+", text) else float(text)
    except ValueError:
        raise ArgumentError(f"{coordinate.name} has numbers for labels, not {text!r}.") from None
