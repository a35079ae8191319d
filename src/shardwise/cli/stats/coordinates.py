"""A query in dates and coordinates, as people type it."""

import re
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from shardwise.array import Array, stored_of
from shardwise.cli.stats.arguments import parse_axes, parse_names
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import ArgumentError, SelectionError
from shardwise.format.axes import axis_number
from shardwise.format.cf import decoding_of
from shardwise.integrations.xarray.labelled_query import LabelledQuery, labelled_query
from shardwise.integrations.xarray.labels import (
    ZONE,
    is_latitude,
    is_longitude,
    select_labels,
    unselectable,
)
from shardwise.stats.coordinates import neighbour
from shardwise.stats.format.stats_group import read_all
from shardwise.stats.query.polygons import TURN

_DESCRIPTIVE = ("units", "long_name", "standard_name", "calendar")
# A colon separates two labels, unless it lies within a time of day.
_TIME_OF_DAY = r"[T ]\d\d(?::\d\d(?!\d)){1,2}(?:\.\d+)?" + f"(?:{ZONE})?"


def parse_query(
    array: Array,
    over: list[str],
    sel: list[str],
    bins: list[str],
    regions: Path | None,
    groupby: str | None,
) -> LabelledQuery:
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
        parts = (
            value.strip("()[]").split(",") if coordinate.dtype.kind in "iuf" else value.split(",")
        )
        if len(parts) == 2 and coordinate.dtype.kind in "iuf" and not re.search(r"\.\.|:", value):
            name, (low, high) = coordinate.name, map(str.strip, parts)
            warnings.warn(
                f"--sel {name}={low},{high} takes these two points alone. For the range between "
                f"them, write {name}={low}..{high}",
                stacklevel=1,
            )
        for label in (_selection(coordinate, part) for part in parts):
            if not np.size(select_labels(frame, coordinate.name, label)):
                raise unselectable(frame, coordinate.name, label)
            chosen[coordinate.name].append(label)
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
    return labelled_query(
        frame, reduced or None, labels, rules, regions, groupby and groupby.strip()
    )


def _frame(array: Array) -> xr.DataArray:
    """The array's labels around no data. An axis without a coordinate is labelled by index."""
    names = array.dimension_names or [None] * array.ndim
    dims = [name or f"axis_{axis}" for axis, name in enumerate(names)]
    coords = {dim: _coordinate(array, dim, n) for dim, n in zip(dims, array.shape, strict=True)}
    nothing = np.broadcast_to(np.int8(0), array.shape)
    return xr.DataArray(
        nothing, coords, dims, stored_of(array).store.name, _described(stored_of(array))
    )


def _coordinate(array: Array, dim: str, length: int) -> Any:
    source = neighbour(stored_of(array), dim)
    if source is None or len(source.geometry.shape) != 1:
        return xr.Variable(dim, np.arange(length))
    if len(values := read_all(source)) != length:
        raise ArgumentError(
            f"{source.store} has {len(values)} labels for an axis of {length} cells."
        )
    if values.dtype.kind in "iuf":
        values = decoding_of(source).values(values)
    encoded = xr.Dataset(coords={dim: (dim, values, _described(source))})
    try:
        return xr.decode_cf(encoded, decode_timedelta=False)[dim].variable
    except ValueError:  # Such as "months since 1960", which names no dates in most calendars.
        return encoded[dim].variable


def _described(array: StoredArray) -> dict[str, str]:
    attributes = array.metadata.document.get("attributes") or {}
    return {name: str(attributes[name]) for name in _DESCRIPTIVE if name in attributes}


def _selection(coordinate: xr.DataArray, text: str) -> Any:
    """`A..B` or `A:B`, where either end may be left out, or one label."""
    if "..." in text or (
        "=" in text and coordinate.dtype.kind not in "UT"
    ):  # 0...5 would otherwise end at 0.5.
        raise ArgumentError(
            f"--sel: {text!r} is not of the form A..B, with two dots. Repeat --sel for each axis."
        )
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
    is_measured = (
        coordinate.dtype.kind == "f" or is_longitude(coordinate) or is_latitude(coordinate)
    )
    return _nearest(coordinate, label) if is_measured else label


def _nearest(coordinate: xr.DataArray, wanted: float) -> Any:
    """Nobody can type a float32 exactly. A number that lies in no cell stays as it is."""
    labels = coordinate.values.astype(np.float64)
    distances = labels - wanted
    if is_longitude(coordinate):
        labels, distances = np.unwrap(labels, period=TURN), (distances + TURN / 2) % TURN - TURN / 2
    reach, at = np.abs(np.diff(labels)).max(initial=0) / 2, np.abs(distances).argmin()
    return coordinate.values[at] if abs(distances[at]) <= reach else wanted


def _label(coordinate: xr.DataArray, text: str) -> Any:
    if coordinate.dtype.kind not in "iuf":
        return text
    try:
        return int(text) if re.fullmatch(r"[-+]?\d+", text) else float(text)
    except ValueError:
        raise ArgumentError(f"{coordinate.name} has numbers for labels, not {text!r}.") from None
