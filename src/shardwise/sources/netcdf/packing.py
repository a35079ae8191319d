"""Files that pack a variable or count its time differently cannot be joined as they are stored."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import timedelta
from posixpath import basename
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwise.copying.dataset import Cells
from shardwise.errors import ArgumentError, needs_extra
from shardwise.format.documents import to_json
from shardwise.format.geometry import Box, Shape
from shardwise.sources.netcdf.variables import Contents, Variable, json_attributes

_MARKS = ("_FillValue", "missing_value")
_PACKING = ("scale_factor", "add_offset", "_Unsigned", *_MARKS)
_IN_STORED_TERMS = (*_PACKING, "valid_range", "valid_min", "valid_max", "actual_range")
_CALENDARS = {"gregorian": "standard", "365_day": "noleap", "366_day": "all_leap"}
_TIME_UNITS = {
    word: timedelta(**{word: 1})
    for word in ("days", "hours", "minutes", "seconds", "milliseconds", "microseconds")
}


@dataclass(frozen=True)
class Unpacked:
    """Stored cells as floats, with NaN for missing values."""

    stored: Cells
    dtype: np.dtype[Any]
    marks: list[Any]
    kind: str  # As which the stored integers are meant: "i" or "u".
    steps: tuple[tuple[Any, Any], ...]  # Each is a factor and then an offset.

    @property
    def shape(self) -> Shape:
        return self.stored.shape

    @property
    def chunks(self) -> Shape:
        return self.stored.chunks

    def __getitem__(self, box: Box) -> NDArray[Any]:
        stored = self.stored[box]
        values: NDArray[Any] = stored.view(f"{self.kind}{stored.itemsize}").astype(self.dtype)
        values[np.isin(stored, self.marks)] = np.nan
        for factor, offset in self.steps:
            values *= factor
            values += offset
        return values


def is_time(attributes: Mapping[str, Any]) -> bool:
    return " since " in str(attributes.get("units"))


def unpacked(variable: Variable) -> Unpacked:
    attributes, kind = variable.attributes, str(variable.cells.dtype.kind)
    marks = [mark for key in _MARKS for mark in np.ravel(attributes.get(key, []))]
    if kind in "iu":
        kind = {"true": "u", "false": "i"}.get(to_json(attributes.get("_Unsigned")), kind)
    step = (
        np.ravel(attributes.get("scale_factor", 1))[0],
        np.ravel(attributes.get("add_offset", 0))[0],
    )
    return Unpacked(variable.cells, np.dtype("f8"), marks, kind, (step,))


def in_common_terms(files: list[Contents], name: str) -> list[Variable]:
    """A variable's part in each file, such that one set of attributes is true of all."""
    parts = [file.variables[name] for file in files]
    units, steps = _common_units(files, name)
    if not steps and all(_packing(part) == _packing(parts[0]) for part in parts):
        return parts
    for file, part in zip(files, parts, strict=True):
        if part.cells.dtype.kind not in "iuf":
            raise ArgumentError(
                f"Cannot join {file.path}: the files differ in the type of {name!r}."
            )
    warnings.warn(
        f"The files differ in the {'time units' if steps else 'packing'} of {name!r}, so it is "
        f"stored unpacked, as floats{f' in {units}' if steps else ''}.",
        stacklevel=2,
    )
    dtype = np.dtype("f8") if steps else np.result_type("f4", *map(_float_type, parts))
    common = []
    for number, part in enumerate(parts):
        cells = replace(unpacked(part), dtype=dtype)
        kept = {key: v for key, v in part.attributes.items() if key not in _IN_STORED_TERMS}
        if steps:
            cells = replace(cells, steps=(*cells.steps, steps[number]))
            kept |= {"units": units} if "units" in kept else {}
        common.append(Variable(cells, part.dimensions, kept | {"_FillValue": np.nan}))
    return common


def _packing(variable: Variable) -> tuple[Any, ...]:
    attributes = json_attributes(variable.attributes)
    return (variable.cells.dtype, *map(attributes.get, _PACKING))


def _float_type(variable: Variable) -> np.dtype[Any]:
    factors = [np.asarray(variable.attributes[k]) for k in _PACKING[:2] if k in variable.attributes]
    return np.result_type(variable.cells.dtype, *factors)


def _common_units(files: list[Contents], name: str) -> tuple[str, list[tuple[float, float]]]:
    """Time units for all files, and each file's step to them; no steps if all agree."""
    terms = [_units_and_calendar(file, name) for file in files]
    (first, calendar), lengths = terms[0], []
    if all(term == terms[0] for term in terms):
        return first, []
    with needs_extra("xarray"):
        import cftime

    for file, (units, own_calendar) in zip(files, terms, strict=True):
        if own_calendar != calendar:
            raise ArgumentError(
                f"Cannot join {file.path} to {files[0].path}: {name!r} has the calendars "
                f"{own_calendar!r} and {calendar!r}."
            )
        try:
            lengths.append(
                cftime.num2date(1, units, calendar) - cftime.num2date(0, units, calendar)
            )
        except ValueError as error:
            odd = next(number for number, term in enumerate(terms) if term != terms[0])
            raise ArgumentError(
                f"Cannot join {files[odd].path} to {files[0].path}: {name!r} has the units "
                f"{terms[odd][0]!r} and {first!r}."
            ) from error
    finest = terms[lengths.index(min(lengths))][0]
    origin = cftime.num2date(0, finest, calendar)
    starts = [cftime.num2date(0, units, calendar) - origin for units, _ in terms]
    # In a unit that divides them all, whole numbers stay whole, and so stay exact as floats.
    word, unit = next(
        (word, unit)
        for word, unit in _TIME_UNITS.items()
        if not any(span % unit for span in lengths + starts)
    )
    common = f"{word} {finest.split(maxsplit=1)[1]}"
    return common, [(n / unit, start / unit) for n, start in zip(lengths, starts, strict=True)]


def _units_and_calendar(file: Contents, name: str) -> tuple[str, str]:
    """Bounds take these from their coordinate."""
    attributes = file.variables[name].attributes
    for other in file.variables.values():
        if basename(name) in (str(other.attributes.get(k)) for k in ("bounds", "climatology")):
            attributes = other.attributes | attributes
    calendar = str(to_json(attributes.get("calendar", "standard"))).lower()
    return str(to_json(attributes.get("units", ""))), _CALENDARS.get(calendar, calendar)
