"""What an append does to each array of a dataset, or why it cannot. Nothing is written here."""

import functools
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from posixpath import basename
from typing import Any

import numpy as np

from shardwise.copying.any_array import StoredCells, as_cells
from shardwise.copying.dataset import ArrayNode, Cells, Dataset
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import ArgumentError
from shardwise.format.cf_time import is_time, with_inherited_units
from shardwise.format.documents import Document, to_json
from shardwise.format.geometry import whole_box
from shardwise.format.selection import Indices
from shardwise.sources.joined import Arranged
from shardwise.sources.netcdf.series import of_the_moment
from shardwise.sources.same_grid import digest_of, is_same_grid
from shardwise.streams.growing_axis import coordinate_of, names_of, repeated
from shardwise.streams.match_steps import check_steps, place_steps
from shardwise.streams.recoded import Recoded, describe_step, is_duration, read_meant, terms_of
from shardwise.text import first_of

_FLAGS = ("flag_values", "flag_masks", "flag_meanings")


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
        with_inherited_units({path: terms_of(node) for path, node in side.items()})
        for side in (dataset.arrays, nodes)
    )
    _check_meanings(own, theirs, where)
    given: dict[str, Recoded] = {}
    for path, node in dataset.arrays.items():
        name = f"{path!r} in {where}"
        terms = _comparable(own[path], theirs[path], name)
        given[path] = Recoded(node.cells, terms[0], nodes[path].cells.dtype, terms[1], name)
        given[path].recode(np.empty(0, node.cells.dtype))  # This refuses other units and types.

    @functools.cache
    def places_of(path: str) -> Indices:
        name, describe = f"{path!r} in {where}", functools.partial(describe_step, theirs[path])
        stored, steps = (
            read_meant(c, theirs[path], name) for c in (nodes[path].cells, given[path])
        )
        check_steps(steps, f"In the type of {name}, the source", describe)
        return place_steps(stored, steps, given[path].rounding(), name, describe)

    appends, rounded = {}, []
    data = set(of_the_moment({path: (names_of(n), n.attributes) for path, n in nodes.items()}))
    for path, target in nodes.items():
        source = replace(dataset.arrays[path], cells=given[path])
        refusal, grows = f"Cannot append to {where}: {path!r}", dim in names_of(target)
        if grows or dim in names_of(source):
            if not (coordinate := coordinate_of(path, dim, nodes)):
                raise ArgumentError(f"{refusal} has no coordinate {dim!r} there.")
            steps = given[coordinate].shape[0]
            source, target = repeated(source, dim, steps), repeated(target, dim, steps)
        cells = _fitted(source, target, dim, refusal)
        if grows:
            axis, length = names_of(target).index(dim), nodes[coordinate].cells.shape[0]
            if (target.cells.shape[axis], cells.shape[axis]) != (length, steps):
                raise ArgumentError(f"{refusal} has not as many steps as its coordinate.")
            if path == coordinate:
                cells = _with_stored_labels(cells, target.cells, places_of(path))
            appends[path] = ArrayAppend(targets[path], axis, cells, places_of(coordinate))
        elif digest_of(cells) != digest_of(target.cells):
            is_grid = not is_time(theirs[path]) and (cells.shape or path not in data)
            if not is_grid or not is_same_grid(target.cells, cells):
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


def _attributes(stored: StoredArray) -> Document:
    return stored.metadata.document.get("attributes") or {}


def _check_meanings(
    own: Mapping[str, Document], theirs: Mapping[str, Document], where: str
) -> None:
    """The target's attributes stay, and some of them say where cells lie or what they stand for."""
    projections = {str(terms.get("grid_mapping")).split(":")[0] for terms in theirs.values()}
    for path, stored in theirs.items():
        given = to_json(own[path])
        odd = [key for key in stored if key in given and not _is_alike(stored[key], given[key])]
        if basename(path) in projections:
            # Texts such as WKT differ between the versions of a library.
            terms = [key for key in odd if key == "grid_mapping_name" or _is_numeric(stored[key])]
            if key := next((key for key in terms if not key.startswith("_")), None):
                raise ArgumentError(
                    f"Cannot append to {where}: {path!r} has another projection. Its {key} is "
                    f"{stored[key]!r}, and in the source {given[key]!r}."
                )
        if flags := [key for key in odd if key in _FLAGS]:
            warnings.warn(
                f"The source's {path!r} has other {' and '.join(flags)}. Its numbers are stored "
                f"as they are, under the attributes of {where}.",
                stacklevel=2,
            )


def _is_numeric(value: Any) -> bool:
    return all(
        isinstance(item, int | float) for item in (value if isinstance(value, list) else [value])
    )


def _is_alike(one: Any, other: Any) -> bool:
    if _is_numeric(one) and _is_numeric(other) and np.size(one) == np.size(other):
        return np.allclose(one, other, rtol=1e-7, atol=0, equal_nan=True)
    return bool(one == other)


def _with_stored_labels(given: Cells, stored: Cells, places: Indices) -> Cells:
    """A known step keeps its coordinate, which the source may have rounded."""
    labels, is_known = np.array(given[whole_box(given.shape)]), places < stored.shape[0]
    labels[is_known] = stored[whole_box(stored.shape)][places[is_known]]
    return as_cells(labels)


def _fitted(source: ArrayNode, target: ArrayNode, dim: str, refusal: str) -> Cells:
    """The source's cells with the target's order of axes."""
    cells, given, names = source.cells, names_of(source), names_of(target)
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
    if is_duration(own) and is_duration(theirs):
        # xarray chooses the unit of a duration by its values.
        own, theirs = (t | {"units": f"{t.get('units')} since 1970-01-01"} for t in (own, theirs))
    return own, theirs
