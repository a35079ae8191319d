"""One netCDF or HDF5 file, or many that are joined along time or a dimension that is named."""

import itertools
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from posixpath import basename
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwise.copying.dataset import Cells, Dataset
from shardwise.errors import ArgumentError
from shardwise.format.cf import PACKING, encode
from shardwise.format.cf_time import (
    Clock,
    common_units,
    count_alike,
    is_time,
    parse_clock,
    time_terms,
    with_inherited_units,
)
from shardwise.format.geometry import Box, Shape, whole_box
from shardwise.sources.joined import Joined, Repeated
from shardwise.sources.netcdf.variables import Contents, Variable, json_attributes
from shardwise.sources.same_grid import digest_of, is_same_grid
from shardwise.text import first_of

_REFERENCES = ("coordinates", "bounds", "grid_mapping")
_IN_STORED_TERMS = (*PACKING, "valid_range", "valid_min", "valid_max", "actual_range")

# The dimensions and attributes of variables, by path.
_Facts = Mapping[str, tuple[tuple[str | None, ...], Mapping[str, Any]]]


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


def open_series(paths: list[str], read: Callable[[str], Contents], along: str | None) -> Dataset:
    files = list(map(read, paths))
    contents = _joined(files, along) if len(files) > 1 else files[0]
    return Dataset(
        {path: variable.node() for path, variable in contents.variables.items()},
        {path: json_attributes(attributes) for path, attributes in contents.groups.items()},
    )


def _joined(files: list[Contents], along: str | None) -> Contents:
    _check_same_variables(files)
    named = along if along and _differ_in(files, along) else None
    found = named or _time_dimension(files[0])
    dimension = "time" if found is None else found
    if found is None or named:
        files = [_with_axis(file, dimension) for file in files]
    meant = [with_inherited_units({n: v.attributes for n, v in f.variables.items()}) for f in files]
    columns = {
        name: _in_common_terms(files, name, [attributes[name] for attributes in meant])
        for name in files[0].variables
    }
    order = _time_order(files, columns, dimension, bool(named))
    files = [files[number] for number in order]
    columns = {name: [column[number] for number in order] for name, column in columns.items()}
    _warn_of_other_attributes(files, columns)
    return replace(files[0], variables=_joined_variables(files, columns, dimension))


def _check_same_variables(files: list[Contents]) -> None:
    first = files[0]
    for file in files:
        if odd := sorted(file.variables.keys() ^ first.variables.keys()):
            raise ArgumentError(
                f"Cannot join {file.path} to {first.path}: only one has {odd[0]!r}. "
                "Pick the files of one series with a glob."
            )


def _differ_in(files: list[Contents], dimension: str) -> bool:
    """Whether they have a coordinate of that name, or a single value, and not all the same."""
    return any(
        len({(digest_of(part.cells), str(part.attributes.get("units"))) for part in parts}) > 1
        for name in files[0].variables
        if basename(name) == dimension
        for parts in [[file.variables[name] for file in files]]
        if all(part.dimensions in ((), (dimension,)) for part in parts)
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


def of_the_moment(variables: _Facts) -> list[str]:
    """Those that get a time axis if there is none: times and data, but no other coordinates."""
    fixed = _coordinates(variables, but_for_times=True)
    axes = {name: facts[1] for name, facts in variables.items() if facts[0] == (basename(name),)}
    bounds = {str(attributes.get("bounds")) for attributes in axes.values()}
    return [
        name
        for name, (_, attributes) in variables.items()
        if name not in axes and basename(name) not in bounds
        if is_time(attributes) or name not in fixed
    ]


def _coordinates(variables: _Facts, *, but_for_times: bool = False) -> set[str]:
    """Those that others name as their coordinates, bounds or projection."""
    words = {
        word
        for _, attributes in variables.values()
        if not (but_for_times and is_time(attributes))
        for key in _REFERENCES
        for word in str(attributes.get(key, "")).split()
    }
    return {name for name in variables if basename(name) in words}


def _facts(file: Contents) -> _Facts:
    return {name: (v.dimensions, v.attributes) for name, v in file.variables.items()}


def _with_axis(file: Contents, dimension: str) -> Contents:
    """A file that lacks the dimension is one step along it."""
    if any(dimension in variable.dimensions for variable in file.variables.values()):
        return file
    names = [*of_the_moment(_facts(file)), *(n for n in file.variables if basename(n) == dimension)]
    timed = {name: _along(file.variables[name], dimension, 0, 1) for name in names}
    return replace(file, variables=file.variables | timed)


def _along(variable: Variable, dimension: str, axis: int, steps: int) -> Variable:
    """A variable that lacks the dimension holds for all of its file's steps."""
    if dimension in (names := variable.dimensions):
        return variable
    axis = min(axis, len(names))
    cells = Repeated(variable.cells, axis, steps)
    return Variable(cells, (*names[:axis], dimension, *names[axis:]), variable.attributes)


def _in_common_terms(files: list[Contents], name: str, own: list[dict[str, Any]]) -> list[Variable]:
    """A variable's part in each file, such that one set of attributes is true of all."""
    parts = [file.variables[name] for file in files]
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


def _common_time_terms(
    files: list[Contents], name: str, own: list[dict[str, Any]]
) -> dict[str, Any]:
    """Units and a calendar for all files. Empty if they agree already."""
    terms = list(map(time_terms, own))
    first, calendar = terms[0]
    clocks: dict[str, Clock] = {}
    for file, (units, other) in zip(files, terms, strict=True):
        refusal = f"Cannot join {file.path} to {files[0].path}: {name!r} has the"
        if other != calendar and not all(count_alike(u, calendar, other) for u in (first, units)):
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
    files: list[Contents], columns: dict[str, list[Variable]], dimension: str, is_named: bool
) -> list[int]:
    """Names such as "feb.nc" and "jan.nc" do not sort as their times do."""
    named_first = sorted(columns, key=lambda name: basename(name) != dimension)
    lines = [
        name
        for name in named_first
        if all(part.dimensions == (dimension,) for part in columns[name])
        and columns[name][0].cells.dtype.kind in "iuf"
    ]
    if is_named:
        lines = [name for name in lines if basename(name) == dimension]
    dated = [columns[name] for name in lines if _is_clock(columns[name][0])]
    clocks = dated or [columns[name] for name in lines if basename(name) == dimension]
    by_name = list(range(len(files)))
    if not clocks:
        return by_name
    times = [
        _Unpacked(p.cells, p.attributes, np.dtype("f8"), {}, file.path)[whole_box(p.cells.shape)]
        for file, p in zip(files, clocks[0], strict=True)
    ]
    if is_named and not dated and any(len(own) > 1 and own[0] > own[-1] for own in times):
        times = [-own for own in times]  # Such as pressure levels.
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


def _joined_variables(
    files: list[Contents], columns: dict[str, list[Variable]], dimension: str
) -> dict[str, Variable]:
    """A variable without the dimension stays so only if it is the same in all files."""
    steps, coordinates = [_steps(file, dimension) for file in files], _coordinates(_facts(files[0]))
    variables, rounded, varying = {}, [], []
    for name, parts in columns.items():
        first = parts[0]
        axes = [p.dimensions.index(dimension) for p in parts if dimension in p.dimensions]
        timed = [_along(p, dimension, [*axes, 0][0], n) for p, n in zip(parts, steps, strict=True)]
        axis = timed[0].dimensions.index(dimension)
        _check_alike(files, name, timed, axis)
        if not axes:
            is_axis, is_date = first.dimensions == (basename(name),), is_time(first.attributes)
            is_grid = not is_date and (is_axis or name in coordinates)
            digest = digest_of(first.cells)
            odd = [n for n in range(1, len(parts)) if digest_of(parts[n].cells) != digest]
            far = [n for n in odd if not (is_grid and is_same_grid(first.cells, parts[n].cells))]
            if not far:
                variables[name] = first
                rounded += [name] if odd else []
                continue
            if is_axis and not (is_date and first.cells.shape == (1,)):
                raise _differ(files[0], files[far[0]], dimension, "values", name)
        varying += [name] if len(axes) < len(parts) else []
        variables[name] = replace(timed[0], cells=Joined([part.cells for part in timed], axis))
    if rounded:
        warnings.warn(
            f"The files differ in {first_of(rounded, 5)} only within float32's precision. The grid "
            f"of {files[0].path} is kept.",
            stacklevel=2,
        )
    if varying:
        warnings.warn(
            f"The files differ in {first_of(varying, 5)}, so that is joined along "
            f"{dimension or 'axis 0'} too, with a file's values at each of its steps.",
            stacklevel=2,
        )
    return variables


def _steps(file: Contents, dimension: str) -> int:
    timed = (v for v in file.variables.values() if dimension in v.dimensions)
    return max((v.cells.shape[v.dimensions.index(dimension)] for v in timed), default=1)


def _check_alike(files: list[Contents], name: str, parts: list[Variable], axis: int) -> None:
    def facts(part: Variable) -> dict[str, Any]:
        lengths = [n for number, n in enumerate(part.cells.shape) if number != axis]
        return {"dimensions": part.dimensions, "shape": lengths}

    expected = facts(parts[0])
    for file, part in zip(files, parts, strict=True):
        if odd := [fact for fact, value in facts(part).items() if value != expected[fact]]:
            raise _differ(files[0], file, parts[0].dimensions[axis], odd[0], name)


def _differ(
    first: Contents, other: Contents, dimension: str | None, fact: str, name: str
) -> ArgumentError:
    return ArgumentError(
        f"Cannot join {other.path} to {first.path} along {dimension or 'axis 0'}: "
        f"they differ in the {fact} of {name!r}."
    )


def _warn_of_other_attributes(files: list[Contents], columns: dict[str, list[Variable]]) -> None:
    holders = [[part.attributes for part in column] for column in columns.values()]
    holders += [[file.groups.get(path, {}) for file in files] for path in files[0].groups]
    differing = set()
    for holder in holders:
        first, *others = map(json_attributes, holder)
        for other in others:
            same = {"units"} if "units" in first and time_terms(other) == time_terms(first) else ()
            differing |= {key for key in other if other[key] != first.get(key) and key not in same}
    if differing:
        warnings.warn(
            f"The files differ in the attributes {', '.join(sorted(differing))}. "
            f"Those of {files[0].path} are kept.",
            stacklevel=2,
        )
