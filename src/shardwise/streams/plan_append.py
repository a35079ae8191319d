"""What an append does to each array of a dataset, or why it cannot. Nothing is written here."""

import functools
import math
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from posixpath import basename, dirname, join
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwise.copying.any_array import StoredCells, stored_behind
from shardwise.copying.dataset import ArrayNode, Cells, Dataset
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import ArgumentError
from shardwise.format.cf import MARKS, PACKING, encode, parse_decoding
from shardwise.format.cf_time import is_time, time_terms, with_inherited_units
from shardwise.format.documents import Document
from shardwise.format.geometry import Box, Shape, whole_box
from shardwise.format.selection import Indices
from shardwise.jobs.source import check_still_there
from shardwise.sources.joined import Arranged, Repeated
from shardwise.sources.netcdf.series import of_the_moment
from shardwise.sources.same_grid import digest_of, is_same_grid
from shardwise.streams.match_steps import check_steps, place_steps
from shardwise.text import first_of


@dataclass(frozen=True)
class Recoded:
    """Cells with their `own` attributes, in a target's type, packing and units."""

    cells: Cells
    own: Document
    dtype: np.dtype[Any]
    attributes: Document
    where: str

    @property
    def shape(self) -> Shape:
        return tuple(self.cells.shape)

    @property
    def chunks(self) -> Shape:
        return self.cells.chunks

    def __getitem__(self, box: Box) -> NDArray[Any]:
        values = np.asarray(self.cells[box])
        if source := stored_behind(self.cells):
            check_still_there(source, values)
        return self.recode(values)

    def recode(self, values: NDArray[Any]) -> NDArray[Any]:
        own, dtype, attributes = self.own, self.dtype, self.attributes
        if values.dtype.kind in "iuf" and dtype.kind in "iuf":
            is_alike = all(own.get(key) == attributes.get(key) for key in PACKING)
            if is_alike and values.dtype == dtype and time_terms(own) == time_terms(attributes):
                return values
            cells = encode(values, own, dtype, attributes, self.where)
            self._check_not_rounded(values, cells)
            return cells
        if not any(
            {values.dtype.kind, dtype.kind} <= set(kinds) for kinds in ("biu", "UT", dtype.kind)
        ):
            raise ArgumentError(f"{self.where} holds {dtype}, and the source {values.dtype}.")
        cells = values.astype(dtype)
        if dtype.kind != "c" and (lost := (cells != values) & (values == values)).any():
            raise ArgumentError(
                f"{self.where}: the value {values[lost][0]!r} does not fit {dtype}."
            )
        return cells

    def _check_not_rounded(self, values: NDArray[Any], cells: NDArray[Any]) -> None:
        """Only measurements are rounded, to floats or to a packing. A time could become another."""
        own, attributes = self.own, self.attributes
        if is_time(attributes):  # `encode` has checked those that it counted anew.
            is_exact = time_terms(own) == time_terms(attributes)
        else:
            is_exact = self.dtype.kind != "f" and not attributes.keys() & set(PACKING[:2])
        if is_exact:
            meant, kept = _meant(values, own, self.where), _meant(cells, attributes, self.where)
            if (lost := ~np.isclose(meant, kept, rtol=0, atol=1e-6, equal_nan=True)).any():
                raise ArgumentError(
                    f"{self.where}: the value {meant[lost][0]} does not fit {self.dtype}. It would "
                    f"be stored as {kept[lost][0].item()}."
                )


@dataclass(frozen=True)
class ArrayAppend:
    stored: StoredArray
    axis: int
    cells: Cells  # In the array's terms.
    places: Indices  # In the array, of each of their steps.

    @property
    def length(self) -> int:
        return self.stored.geometry.shape[self.axis]

    @property
    def added(self) -> int:
        return int((self.places >= self.length).sum())


def with_axis(dataset: Dataset, dim: str) -> Dataset:
    """Check that the source has a coordinate. One that is a single value becomes an axis."""
    coordinates = [path for path in dataset.arrays if path and basename(path) == dim]
    arrays = dict(dataset.arrays)
    if coordinates and not any(dim in _names(node) for node in arrays.values()):
        facts = {path: (_names(node), node.attributes) for path, node in arrays.items()}
        arrays |= {p: _repeated(arrays[p], dim, 1) for p in {*of_the_moment(facts), *coordinates}}
    if not (coordinates := [path for path in coordinates if _names(arrays[path]) == (dim,)]):
        known = [basename(p) for p, node in arrays.items() if _names(node) == (basename(p),)]
        raise ArgumentError(
            f"append_dim: the source has no coordinate {dim!r}, and steps are known by their "
            f"coordinate. It has {first_of(known, 5) if known else 'none'}."
        )
    for path in coordinates:
        cells, terms = arrays[path].cells, _terms(arrays[path])
        where = f"The source's {path!r}"
        check_steps(_labels(cells, terms, where), where, functools.partial(_describe, terms))
    return replace(dataset, arrays=arrays)


def with_dates_along(dataset: Dataset, dim: str) -> Dataset:
    """For a new dataset. A lone date, such as the start of its file, will differ in the next."""
    arrays = dataset.arrays
    dates = {
        path: _repeated(node, dim, arrays[coordinate].cells.shape[0])
        for path, node in arrays.items()
        if is_time(node.attributes) and math.prod(node.cells.shape) == 1 and dim not in _names(node)
        if (coordinate := _coordinate_of(path, dim, arrays))
    }
    if dates:
        warnings.warn(
            f"The date {first_of(list(dates))} may differ later, so it is stored along {dim}.",
            stacklevel=2,
        )
    return replace(dataset, arrays=arrays | dates)


def plan_append(
    dataset: Dataset, targets: Mapping[str, StoredArray], dim: str, where: str
) -> dict[str, ArrayAppend]:
    """For each of the `targets` that has the axis `dim`. The others must equal the source's."""
    for path in sorted(dataset.arrays.keys() ^ targets.keys()):
        holder = "the target" if path in targets else "the source"
        raise ArgumentError(f"Cannot append to {where}: only {holder} has the variable {path!r}.")
    nodes = {
        path: ArrayNode(StoredCells(t), None, t.metadata.dimension_names, _attributes(t))
        for path, t in targets.items()
    }
    own, theirs = (
        with_inherited_units({path: _terms(node) for path, node in side.items()})
        for side in (dataset.arrays, nodes)
    )
    given: dict[str, Recoded] = {}
    for path, node in dataset.arrays.items():
        name = f"{path!r} in {where}"
        terms = _comparable(own[path], theirs[path], name)
        given[path] = Recoded(node.cells, terms[0], nodes[path].cells.dtype, terms[1], name)
        given[path].recode(np.empty(0, node.cells.dtype))  # This refuses other units and types.

    @functools.cache
    def places_of(path: str) -> Indices:
        name, describe = f"{path!r} in {where}", functools.partial(_describe, theirs[path])
        stored, steps = (_labels(c, theirs[path], name) for c in (nodes[path].cells, given[path]))
        check_steps(steps, f"In the type of {name}, the source", describe)
        return place_steps(stored, steps, name, describe)

    appends, rounded = {}, []
    for path, target in nodes.items():
        source = replace(dataset.arrays[path], cells=given[path])
        refusal, grows = f"Cannot append to {where}: {path!r}", dim in _names(target)
        if grows or dim in _names(source):
            if not (coordinate := _coordinate_of(path, dim, nodes)):
                raise ArgumentError(f"{refusal} has no coordinate {dim!r} there.")
            steps = given[coordinate].shape[0]
            source, target = _repeated(source, dim, steps), _repeated(target, dim, steps)
        cells = _fitted(source, target, dim, refusal)
        if grows:
            axis, length = _names(target).index(dim), nodes[coordinate].cells.shape[0]
            if (target.cells.shape[axis], cells.shape[axis]) != (length, steps):
                raise ArgumentError(f"{refusal} has not as many steps as its coordinate.")
            appends[path] = ArrayAppend(targets[path], axis, cells, places_of(coordinate))
        elif digest_of(cells) != digest_of(target.cells):
            if is_time(theirs[path]) or not is_same_grid(target.cells, cells):
                raise ArgumentError(
                    f"{refusal} has other values in the source, and no axis {dim!r} in the target "
                    "to hold them. The grid, and all else without that axis, must stay the same."
                )
            rounded.append(path)
    if rounded:
        warnings.warn(
            f"The source's {first_of(rounded)} differs from the stored one within float32's "
            "precision. The stored grid is kept.",
            stacklevel=2,
        )
    return appends


def _names(node: ArrayNode) -> tuple[str | None, ...]:
    return tuple(node.dimension_names or [None] * len(node.cells.shape))


def _attributes(stored: StoredArray) -> Document:
    return stored.metadata.document.get("attributes") or {}


def _terms(node: ArrayNode) -> Document:
    """Its attributes, and the mark that xarray uses for a missing time without naming it."""
    attributes = node.attributes
    is_timed = is_time(attributes) or _is_duration(attributes)
    if is_timed and node.cells.dtype == np.int64 and not attributes.keys() & set(MARKS):
        return attributes | {"_FillValue": np.iinfo(np.int64).min}
    return attributes


def _is_duration(attributes: Document) -> bool:
    return str(attributes.get("dtype")).startswith("timedelta")


def _coordinate_of(path: str, dim: str, arrays: Mapping[str, ArrayNode]) -> str:
    """The nearest one in an array's group or above it, or ""."""
    while path:
        coordinate = join(path := dirname(path), dim)
        if coordinate in arrays and _names(arrays[coordinate]) == (dim,):
            return coordinate
    return ""


def _repeated(node: ArrayNode, dim: str, steps: int) -> ArrayNode:
    if dim in _names(node):
        return node
    return replace(node, cells=Repeated(node.cells, 0, steps), dimension_names=(dim, *_names(node)))


def _fitted(source: ArrayNode, target: ArrayNode, dim: str, refusal: str) -> Cells:
    """The source's cells with the target's order of axes."""
    cells, given, names = source.cells, _names(source), _names(target)
    if given != names:
        if set(given) != set(names) or not len(given) == len(names) == len(set(names)):
            raise ArgumentError(f"{refusal} has the axes {names}, and in the source {given}.")
        cells = Arranged(cells, tuple(map(given.index, names)))
    for name, length, stored in zip(names, cells.shape, target.cells.shape, strict=True):
        if name != dim and length != stored:
            raise ArgumentError(
                f"{refusal} has another grid: {stored} along {name!r}, and in the source {length}."
            )
    return cells


def _comparable(own: Document, theirs: Document, where: str) -> tuple[Document, Document]:
    """The attributes of source and target, as `encode` needs them."""
    if is_time(own) != is_time(theirs):
        found = [repr(terms["units"]) if "units" in terms else "none" for terms in (theirs, own)]
        raise ArgumentError(f"The units of {where} are {found[0]}, and the source's {found[1]}.")
    if _is_duration(own) and _is_duration(theirs):
        # xarray chooses the unit of a duration by its values.
        own, theirs = (t | {"units": f"{t.get('units')} since 1970-01-01"} for t in (own, theirs))
    return own, theirs


def _labels(cells: Cells, attributes: Document, where: str) -> NDArray[Any]:
    return _meant(np.asarray(cells[whole_box(cells.shape)]), attributes, where)


def _meant(values: NDArray[Any], attributes: Document, where: str) -> NDArray[Any]:
    if values.dtype.kind not in "iuf":
        return values
    values = values.astype(values.dtype.newbyteorder("="), copy=False)
    decoding = parse_decoding(values.dtype, attributes, where)
    return decoding.floats(values) if decoding.missing_in(values).any() else decoding.values(values)


def _describe(attributes: Document, label: Any) -> str:
    if is_time(attributes):
        with suppress(ImportError, ValueError, OverflowError):  # Then the number has to do.
            import cftime

            return str(cftime.num2date(label, *time_terms(attributes)))
    return f"{label} ({attributes['units']})" if "units" in attributes else str(label)
