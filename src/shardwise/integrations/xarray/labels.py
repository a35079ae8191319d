"""From dates and coordinates to indices."""

import datetime
import re
from collections.abc import Hashable
from typing import Any

import numpy as np
import xarray as xr

from shardwise.errors import ArgumentError, SelectionError
from shardwise.format.selection import Indices
from shardwise.stats.query.polygons import TURN

ZONE = r"\s*(?:[Zz]|UTC|GMT|(?P<sign>[+-])(?P<hours>\d\d)(?::?(?P<minutes>\d\d)(?!\d))?)"
_ZONED = re.compile(
    r"(?P<day>\d{4}-?\d\d-?\d\d)[Tt ](?P<clock>\d\d(?::?\d\d){0,2})(?P<fraction>\.\d+)?" + ZONE
)
# Numbers alone, without the year in front: 01.03.2021, 1/3/21, 010321 or 01032021.
_AMBIGUOUS = re.compile(r"\d\d?[./ -]+\d\d?(?![\d:])|\d{6}$|\d{4}(?:1[3-9]|[2-9]\d)\d\d$")


def is_latitude(coordinate: xr.DataArray) -> bool:
    return _is_named(coordinate, "latitude", r"degrees?_?n(orth)?")


def is_longitude(coordinate: xr.DataArray) -> bool:
    return _is_named(coordinate, "longitude", r"degrees?_?e(ast)?")


def _is_named(coordinate: xr.DataArray, name: str, units: str) -> bool:
    names = (str(coordinate.name).lower(), coordinate.attrs.get("standard_name"))
    has_units = re.fullmatch(units, str(coordinate.attrs.get("units")), re.IGNORECASE)
    return coordinate.dtype.kind in "iuf" and bool(has_units or name in names or name[:3] in names)


def positions_of(frame: xr.DataArray, dim: Hashable) -> xr.DataArray:
    indices = np.arange(frame.sizes[dim])
    return xr.DataArray(indices, {dim: frame[dim].variable} if dim in frame.indexes else {}, [dim])


def select_labels(frame: xr.DataArray, dim: Hashable, label: Any) -> Any:
    """One index or an array of them. Longitudes that cross the file's seam stay in one piece."""
    positions = positions_of(frame, dim)
    spans = label if isinstance(label, list | tuple) and label else [label]
    try:
        if not all(isinstance(span, slice) for span in spans):
            return _select_points(positions, label)
        found = [_select_span(positions, span) for span in spans]
    except ArgumentError:
        raise
    except (KeyError, IndexError, TypeError, ValueError) as error:
        if is_dates(positions.indexes.get(dim)):
            _check_dates(positions, spans)
        raise unselectable(frame, dim, label) from error
    if len(found) == 1:
        return found[0]
    cells = np.unique(np.concatenate(found))
    touches_seam = 1 < len(cells) < len(positions) and np.ptp(cells) == len(positions) - 1
    if touches_seam and is_longitude(positions[dim]):
        cells = np.roll(cells, -1 - np.diff(cells).argmax())
    return cells


def is_dates(index: Any) -> bool:
    return index is not None and (index.dtype.kind == "M" or isinstance(index, xr.CFTimeIndex))


def _check_dates(positions: xr.DataArray, spans: Any) -> None:
    """Name the label that is no date, since "no step matches" would hide the cause."""
    [index] = positions.indexes.values()
    for span in spans:
        for label in (span.start, span.stop) if isinstance(span, slice) else [span]:
            if not isinstance(label, str | int | float) or not index.is_monotonic_increasing:
                continue
            try:
                index.slice_indexer(plain(label, index), None)
            except (KeyError, TypeError, ValueError):
                raise SelectionError(
                    f"Cannot select {label!r} on {index.name}: it is no date in that calendar. "
                    'Write a date as text, such as "2021", "2021-03" or "2021-03-01".'
                ) from None


def unselectable(frame: xr.DataArray, dim: Hashable, label: Any) -> SelectionError:
    labels = frame[dim].to_index()
    reach = f"runs from {labels[0]} to {labels[-1]}" if len(labels) else "is empty"
    return SelectionError(
        f"Cannot select {_spell(label)} on {dim}, which {reach}. No step matches it."
    )


def _spell(label: Any) -> str:
    if isinstance(label, list | tuple):
        return ", ".join(map(_spell, label))
    if not isinstance(label, slice):
        return str(plain(label, None))
    start, stop = plain(label.start, None), plain(label.stop, None)
    return f"{'the start' if start is None else start} to {'the end' if stop is None else stop}"


def plain(label: Any, index: Any) -> Any:
    """A label as `index` has them. It may be taken from a coordinate, or be a time with a zone."""
    if isinstance(label, xr.DataArray):
        return label.values[()]
    if not is_dates(index):
        return label
    if isinstance(label, datetime.datetime) and label.tzinfo:
        label = label.isoformat()
    if not isinstance(label, str):
        return label
    if _AMBIGUOUS.match(label.strip()):
        raise ArgumentError(
            f"The date {label!r} is ambiguous, since its day or its month may come first. "
            "Write it as year-month-day, such as 2021-03-01 for the 1st of March."
        )
    zoned = _ZONED.fullmatch(label.strip())
    return _in_utc(zoned, index) if zoned and not getattr(index, "tz", None) else label


def _in_utc(zoned: re.Match[str], index: Any) -> str:
    """CF times are in UTC. The text keeps its precision, which says how long a time it means."""
    digits = re.sub(r"\D", "", zoned["day"] + zoned["clock"])
    fields = [int(digits[:4]), *(int(digits[at : at + 2]) for at in range(4, len(digits), 2))]
    date_type: Any = index.date_type if isinstance(index, xr.CFTimeIndex) else datetime.datetime
    offset = datetime.timedelta(hours=int(zoned["hours"] or 0), minutes=int(zoned["minutes"] or 0))
    time = date_type(*fields) + (offset if zoned["sign"] == "-" else -offset)
    clock = [time.hour, time.minute, time.second][: max(len(fields) - 3, 2 * bool(time.minute))]
    day = f"{time.year:04}-{time.month:02}-{time.day:02}"
    return f"{day}T{':'.join(f'{n:02}' for n in clock)}{zoned['fraction'] or ''}"


def _select_points(positions: xr.DataArray, label: Any) -> Any:
    [dim] = positions.dims
    index = positions.indexes.get(dim)
    if isinstance(label, list | tuple):
        label = [plain(point, index) for point in label]
    elif np.ndim(label) == 0:
        label = plain(label, index)
    if index is not None and is_longitude(positions[dim]) and np.asarray(label).dtype.kind in "iuf":
        turned = np.add.outer(np.asarray(label), [0, -TURN, TURN])
        inside = (index.min() <= turned + 1e-4) & (turned - 1e-4 <= index.max())
        label = np.asarray(label) + np.array([0, -TURN, TURN])[inside.argmax(axis=-1)]
    found = positions.sel({dim: label}).values
    if not found.size and np.ndim(label) == 0:  # Such as a day between two steps.
        raise KeyError(label)
    return found[()]


def _select_span(positions: xr.DataArray, span: slice) -> Indices:
    """Numbers may come in either order, except that longitudes run eastward around the globe."""
    [dim] = positions.dims

    def between(start: Any, stop: Any) -> Indices:
        return positions.sel({dim: slice(start, stop)}).values

    index = positions.indexes.get(dim)
    start, stop = plain(span.start, index), plain(span.stop, index)
    if index is not None and index.dtype.kind in "iuf" and None not in (start, stop):
        if is_longitude(positions[dim]):
            if index.is_monotonic_decreasing and start > stop:
                start, stop = stop, start
            return _eastward(index.values, start, stop)[:: span.step]
        start, stop = sorted((start, stop), reverse=not index.is_monotonic_increasing)
    found = between(start, stop)
    if not len(found) and not (len(between(start, None)) and len(between(None, stop))):
        raise KeyError(span)
    if not len(found) and index is not None and len(between(stop, start)):
        raise KeyError(span)  # Dates in the wrong order.
    return found[:: span.step]


def _eastward(longitudes: Any, west: float, east: float) -> Indices:
    """In the file's order or, across its seam, from west to east."""
    east += TURN * (east < west)
    turns = np.full(len(longitudes), np.nan)
    for turn in (TURN, -TURN, 0):
        turns[(west + turn <= longitudes) & (longitudes <= east + turn)] = turn
    cells = np.flatnonzero(~np.isnan(turns))
    if not len(cells) and not longitudes.min() <= west <= longitudes.max():
        raise KeyError(west)
    if len(np.unique(turns[cells])) > 1 or (np.diff(cells) > 1).any():
        return cells[np.argsort((longitudes - turns)[cells], kind="stable")]
    return cells
