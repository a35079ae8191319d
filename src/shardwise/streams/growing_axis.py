"""Prepare a source for the axis along which its dataset grows."""

import functools
import math
import re
import warnings
from collections.abc import Mapping
from dataclasses import replace
from posixpath import basename, dirname, join

import numpy as np

from shardwise.copying.dataset import ArrayNode, Dataset
from shardwise.errors import ArgumentError
from shardwise.format.cf_time import is_time, with_inherited_units
from shardwise.format.geometry import whole_box
from shardwise.sources.joined import Repeated
from shardwise.sources.netcdf.series import of_the_moment
from shardwise.streams.match_steps import check_steps
from shardwise.streams.recoded import Recoded, describe_step, read_meant, terms_of
from shardwise.text import first_of


def with_axis(dataset: Dataset, dim: str) -> Dataset:
    """Check that the source has a coordinate. One that is a single value becomes an axis."""
    coordinates = [path for path in dataset.arrays if path and basename(path) == dim]
    arrays = dict(dataset.arrays)
    if coordinates and not any(dim in names_of(node) for node in arrays.values()):
        if names_of(arrays[coordinates[0]]) == ("time",) and "time" not in map(basename, arrays):
            # Files with one such value each were joined along an axis that they do not name.
            arrays = {path: _renamed(node, "time", dim) for path, node in arrays.items()}
        else:
            facts = {path: (names_of(node), node.attributes) for path, node in arrays.items()}
            arrays |= {
                p: repeated(arrays[p], dim, 1) for p in {*of_the_moment(facts), *coordinates}
            }
    if not (coordinates := [path for path in coordinates if names_of(arrays[path]) == (dim,)]):
        known = [basename(p) for p, node in arrays.items() if names_of(node) == (basename(p),)]
        raise ArgumentError(
            f"append_dim: the source has no coordinate {dim!r}, and steps are known by their "
            f"coordinate. It has {first_of(known, 5) if known else 'none'}."
        )
    for path in coordinates:
        cells, terms = arrays[path].cells, terms_of(arrays[path])
        where = f"The source's {path!r}"
        check_steps(read_meant(cells, terms, where), where, functools.partial(describe_step, terms))
    return replace(dataset, arrays=arrays)


def for_new_dataset(dataset: Dataset, dim: str) -> Dataset:
    """Store the first steps so that later ones fit."""
    dataset = _with_dates_along(dataset, dim)
    terms = with_inherited_units({path: terms_of(node) for path, node in dataset.arrays.items()})
    arrays = dict(dataset.arrays)
    for path, node in dataset.arrays.items():
        if dim not in names_of(node):
            continue
        own, dtype = terms[path], node.cells.dtype
        if dtype.kind == "U":  # Its width is only that of the longest text so far.
            cells = Recoded(node.cells, own, np.dtypes.StringDType(), own, repr(path))
            arrays[path] = replace(node, cells=cells)
        elif (
            dtype.kind in "iuf"
            and (coordinate := coordinate_of(path, dim, dataset.arrays))
            and own.get("units") == terms[coordinate].get("units")
            and _counts_from_itself(dataset.arrays[coordinate])
        ):
            units = {"units": own["units"].replace("days", "seconds", 1)}
            wider = np.dtype("f8" if dtype.kind == "f" else "i8")
            cells = Recoded(node.cells, own, wider, own | units, repr(path))
            attributes = node.attributes | (units if "units" in node.attributes else {})
            arrays[path] = replace(node, cells=cells, attributes=attributes)
    return replace(dataset, arrays=arrays)


def _counts_from_itself(coordinate: ArrayNode) -> bool:
    """xarray writes a lone date as 0 days since that date, and no later hour would fit."""
    cells, units = coordinate.cells, str(coordinate.attributes.get("units"))
    return (
        tuple(cells.shape) == (1,)
        and cells.dtype == np.int64
        and re.fullmatch(r"days since \S+ [\d:.]+", units) is not None
        and not np.any(cells[whole_box(cells.shape)])
    )


def _with_dates_along(dataset: Dataset, dim: str) -> Dataset:
    """A lone date, such as the start of its file, will differ in the next."""
    arrays = dataset.arrays
    dates = {
        path: repeated(node, dim, arrays[coordinate].cells.shape[0])
        for path, node in arrays.items()
        if is_time(node.attributes)
        and math.prod(node.cells.shape) == 1
        and dim not in names_of(node)
        if (coordinate := coordinate_of(path, dim, arrays))
        # The members of an ensemble share their time axis, however short it is.
        if names_of(node) != (basename(path),) or is_time(arrays[coordinate].attributes)
    }
    if dates:
        warnings.warn(
            f"The date {first_of(list(dates))} may differ later, so it is stored along {dim}.",
            stacklevel=2,
        )
    return replace(dataset, arrays=arrays | dates)


def names_of(node: ArrayNode) -> tuple[str | None, ...]:
    return tuple(node.dimension_names or [None] * len(node.cells.shape))


def coordinate_of(path: str, dim: str, arrays: Mapping[str, ArrayNode]) -> str:
    """The nearest one in an array's group or above it, or ""."""
    while path:
        coordinate = join(path := dirname(path), dim)
        if coordinate in arrays and names_of(arrays[coordinate]) == (dim,):
            return coordinate
    return ""


def repeated(node: ArrayNode, dim: str, steps: int) -> ArrayNode:
    if dim in names_of(node):
        return node
    return replace(
        node, cells=Repeated(node.cells, 0, steps), dimension_names=(dim, *names_of(node))
    )


def _renamed(node: ArrayNode, old: str, new: str) -> ArrayNode:
    names = node.dimension_names
    return replace(node, dimension_names=names and tuple(new if n == old else n for n in names))
