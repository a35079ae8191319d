"""One netCDF or HDF5 file, or many that are joined along time."""

import hashlib
import itertools
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from posixpath import basename
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwise.copying.block_size import run_of_cells
from shardwise.copying.dataset import Cells, Dataset
from shardwise.errors import ArgumentError
from shardwise.format.cf import PACKING, encode
from shardwise.format.cf_time import Clock, common_units, is_time, parse_clock, time_terms
from shardwise.format.geometry import Box, Shape, split_box, whole_box
from shardwise.sources.joined import Arranged, Joined
from shardwise.sources.netcdf.variables import Contents, Variable, json_attributes

_COMPARED_BYTES = 16 << 20
_REFERENCES = ("coordinates", "bounds", "grid_mapping")
_IN_STORED_TERMS = (*PACKING, "valid_range", "valid_min", "valid_max", "actual_range")


@dataclass(frozen=True)
class _Unpacked:
    """Stored cells as floats, with NaN for missing values."""

    stored: Cells
    attributes: dict[str, Any]
    dtype: np.dtype[Any]
    terms: dict[str, Any]  # The units and the calendar to count times in, if not their own.
    where: str

    @property
    def shape(self) -> Shape:
        return self.stored.shape

    @property
    def chunks(self) -> Shape:
        return self.stored.chunks

    def __getitem__(self, box: Box) -> NDArray[Any]:
        own = {key: v for key, v in self.attributes.items() if self.terms or key in PACKING}
        return encode(self.stored[box], own, self.dtype, self.terms, self.where)


def open_series(paths: list[str], read: Callable[[str], Contents]) -> Dataset:
    files = list(map(read, paths))
    contents = _joined(files) if len(files) > 1 else files[0]
    return Dataset(
        {path: variable.node() for path, variable in contents.variables.items()},
        {path: json_attributes(attributes) for path, attributes in contents.groups.items()},
    )


def _joined(files: list[Contents]) -> Contents:
    _check_same_variables(files)
    if (dimension := _time_dimension(files[0])) is None:
        files, dimension = list(map(_with_time_axis, files)), "time"
    columns = {name: _in_common_terms(files, name) for name in files[0].variables}
    order = _time_order(files, columns, dimension)
    files = [files[number] for number in order]
    columns = {name: [column[number] for number in order] for name, column in columns.items()}
    _warn_of_other_attributes(files, columns)
    variables = {name: _join(files, name, parts, dimension) for name, parts in columns.items()}
    return replace(files[0], variables=variables)


def _check_same_variables(files: list[Contents]) -> None:
    first = files[0]
    for file in files:
        if odd := sorted(file.variables.keys() ^ first.variables.keys()):
            raise ArgumentError(
                f"Cannot join {file.path} to {first.path}: only one has {odd[0]!r}. "
                "Pick the files of one series with a glob."
            )


def _time_dimension(file: Contents) -> str | None:
    """None if the file is one moment, with no axis for it."""
    dimensions = [name for variable in file.variables.values() for name in variable.dimensions]
    timed = [v.dimensions[0] for v in file.variables.values() if _is_clock(v)]
    coordinates = set(map(basename, file.variables))
    candidates = [
        *(name for name in dimensions if name and name.lower() == "time"),
        *(name for name in timed if name in file.unlimited),
        *(name for name in timed if name in coordinates),
        *(name for name in file.unlimited if name in dimensions),
    ]
    return candidates[0] if candidates else None


def _is_clock(variable: Variable) -> bool:
    return len(variable.dimensions) == 1 and is_time(variable.attributes)


def _with_time_axis(file: Contents) -> Contents:
    """Add the axis to the time, its bounds and the data, but not to other coordinates."""
    variables = file.variables
    times = {name for name, variable in variables.items() if is_time(variable.attributes)}
    fixed = {
        word
        for name, variable in variables.items()
        if name not in times
        for key in _REFERENCES
        for word in str(variable.attributes.get(key, "")).split()
    }

    def extended(name: str, variable: Variable) -> Variable:
        if variable.dimensions == (basename(name),) or basename(name) in fixed - times:
            return variable
        cells = Arranged(variable.cells, (None, *range(len(variable.dimensions))))
        return Variable(cells, ("time", *variable.dimensions), variable.attributes)

    return replace(file, variables={name: extended(name, v) for name, v in variables.items()})


def _in_common_terms(files: list[Contents], name: str) -> list[Variable]:
    """A variable's part in each file, such that one set of attributes is true of all."""
    parts = [file.variables[name] for file in files]
    own = [_with_inherited_units(file, name) for file in files]
    terms = _common_time_terms(files, name, own)
    if not terms and all(_packing(part) == _packing(parts[0]) for part in parts):
        return parts
    for file, part in zip(files, parts, strict=True):
        if part.cells.dtype.kind not in "iuf":
            raise ArgumentError(
                f"Cannot join {file.path}: the files differ in the type of {name!r}."
            )
    units = f" in {terms['units']}" if terms else ""
    warnings.warn(
        f"The files differ in the {'time units' if terms else 'packing'} of {name!r}, so it is "
        f"stored unpacked, as floats{units}.",
        stacklevel=2,
    )
    dtype = np.dtype("f8") if terms else np.result_type("f4", *map(_float_type, parts))
    common = []
    for file, part, attributes in zip(files, parts, own, strict=True):
        cells = _Unpacked(part.cells, attributes, dtype, terms, f"{name!r} in {file.path}")
        kept = {key: v for key, v in part.attributes.items() if key not in _IN_STORED_TERMS}
        kept |= {"units": terms["units"]} if terms and "units" in kept else {}
        common.append(Variable(cells, part.dimensions, kept | {"_FillValue": np.nan}))
    return common


def _packing(variable: Variable) -> tuple[Any, ...]:
    return (variable.cells.dtype, *map(json_attributes(variable.attributes).get, PACKING))


def _float_type(variable: Variable) -> np.dtype[Any]:
    factors = [np.asarray(variable.attributes[k]) for k in PACKING[:2] if k in variable.attributes]
    return np.result_type(variable.cells.dtype, *factors)


def _with_inherited_units(file: Contents, name: str) -> dict[str, Any]:
    """A variable's attributes. Bounds take their units and calendar from their coordinate."""
    attributes = file.variables[name].attributes
    for other in file.variables.values():
        if basename(name) in (str(other.attributes.get(k)) for k in ("bounds", "climatology")):
            units, calendar = time_terms(other.attributes)
            attributes = {"units": units, "calendar": calendar} | attributes
    return attributes


def _common_time_terms(
    files: list[Contents], name: str, own: list[dict[str, Any]]
) -> dict[str, Any]:
    """Units and a calendar for all files. Empty if they agree already."""
    terms = list(map(time_terms, own))
    first, calendar = terms[0]
    clocks: dict[str, Clock] = {}
    for file, (units, other) in zip(files, terms, strict=True):
        refusal = f"Cannot join {file.path} to {files[0].path}: {name!r} has the"
        if other != calendar:
            raise ArgumentError(f"{refusal} calendars {other!r} and {calendar!r}.")
        if units != first:
            try:
                clocks |= {text: parse_clock(text, calendar, name) for text in (first, units)}
            except ArgumentError as error:
                raise ArgumentError(f"{refusal} units {units!r} and {first!r}.") from error
            if any(clock.tick == 1 for clock in clocks.values()):
                raise ArgumentError(f"{refusal} units {units!r}, and floats lose nanoseconds.")
    return {"units": common_units(clocks), "calendar": calendar} if clocks else {}


def _time_order(
    files: list[Contents], columns: dict[str, list[Variable]], dimension: str
) -> list[int]:
    """Names such as "feb.nc" and "jan.nc" do not sort as their times do."""
    named_first = sorted(columns, key=lambda name: basename(name) != dimension)
    lines = [
        name
        for name in named_first
        if columns[name][0].dimensions == (dimension,)
        and columns[name][0].cells.dtype.kind in "iuf"
    ]
    dated = [columns[name] for name in lines if _is_clock(columns[name][0])]
    clocks = dated or [columns[name] for name in lines if basename(name) == dimension]
    by_name = list(range(len(files)))
    if not clocks:
        return by_name
    times = [
        _Unpacked(p.cells, p.attributes, np.dtype("f8"), {}, file.path)[whole_box(p.cells.shape)]
        for file, p in zip(files, clocks[0], strict=True)
    ]
    order = sorted(by_name, key=lambda number: times[number].min(initial=np.inf))
    for before, after in itertools.pairwise(order):
        if times[after].min(initial=np.inf) <= times[before].max(initial=-np.inf):
            warnings.warn(
                f"The times of {files[before].path} and {files[after].path} overlap. All are kept.",
                stacklevel=2,
            )
            # Times with no date in their units may count from the start of each file.
            return order if dated else by_name
    return order


def _join(files: list[Contents], name: str, parts: list[Variable], dimension: str) -> Variable:
    first = parts[0]
    axis = first.dimensions.index(dimension) if dimension in first.dimensions else None

    def facts(part: Variable) -> dict[str, Any]:
        lengths = [n if number != axis else None for number, n in enumerate(part.cells.shape)]
        found = {"dimensions": part.dimensions, "shape": lengths}
        return found | {"values": _digest(part.cells) if axis is None else None}

    expected = facts(first)
    for file, part in zip(files[1:], parts[1:], strict=True):
        if odd := [fact for fact, value in facts(part).items() if value != expected[fact]]:
            raise ArgumentError(
                f"Cannot join {file.path} to {files[0].path} along {dimension or 'axis 0'}: "
                f"they differ in the {odd[0]} of {name!r}."
            )
    return first if axis is None else replace(first, cells=Joined([p.cells for p in parts], axis))


def _digest(cells: Cells) -> bytes:
    digest = hashlib.sha256()
    for box in split_box(
        whole_box(cells.shape), run_of_cells(cells.shape, cells.dtype, _COMPARED_BYTES)
    ):
        values = cells[box]
        digest.update(
            repr(values.tolist()).encode() if values.dtype.kind == "T" else values.tobytes()
        )
    return digest.digest()


def _warn_of_other_attributes(files: list[Contents], columns: dict[str, list[Variable]]) -> None:
    holders = [[part.attributes for part in column] for column in columns.values()]
    holders += [[file.groups.get(path, {}) for file in files] for path in files[0].groups]
    differing = set()
    for holder in holders:
        first, *others = map(json_attributes, holder)
        differing |= {key for o in others for key in o if o[key] != first.get(key)}
    if differing:
        warnings.warn(
            f"The files differ in the attributes {', '.join(sorted(differing))}. "
            f"Those of {files[0].path} are kept.",
            stacklevel=2,
        )
