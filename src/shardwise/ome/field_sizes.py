"""How large the fields of view are in each image and label, where they tile a grid."""

import csv
import warnings
from collections import defaultdict
from dataclasses import replace
from posixpath import basename, dirname
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwise.copying.dataset import Dataset
from shardwise.errors import ShardwiseError
from shardwise.format import ome
from shardwise.format.geometry import whole_box
from shardwise.ome.field_table import FIELD_TABLE, table_paths
from shardwise.ome.plan_levels import owner_of
from shardwise.ome.units import Quantity, unit_name
from shardwise.text import first_of
from shardwise.threads import run_all

_MAX_TABLE_CELLS, _MAX_CSV_BYTES = 1 << 22, 32 << 20
_TABLE_WORKERS = 8
_UNUSABLE = (ShardwiseError, LookupError, TypeError, ValueError, csv.Error)

# By "y" and "x": each field's start in one row, and its length in another, in micrometres.
_Spans = dict[str, NDArray[np.float64]]


def with_fields(dataset: Dataset) -> Dataset:
    tables = [path for path in table_paths(dataset.groups) if basename(path) == FIELD_TABLE]
    images, fields, unread = defaultdict(list), {}, []
    for path, attributes in dataset.groups.items() if tables else ():
        if ome.multiscales_of(attributes):
            images[owner_of(path, dataset.groups)].append(path)

    def measure(table: str) -> None:
        try:
            spans = _read_spans(dataset, table)
            for path in images.get(dirname(dirname(table)), ()):
                fields.update(_largest_level(dataset, path, spans))
        except _UNUSABLE:
            unread.append(table)

    run_all(measure, tables, _TABLE_WORKERS)
    if unread:
        warnings.warn(
            f"The fields of view in {first_of(sorted(unread))} cannot be read, so shards may span "
            "them. If programs write fields in parallel, give the size of one as writes.",
            stacklevel=2,
        )
    return replace(dataset, fields=dict(sorted(fields.items())))


def _largest_level(dataset: Dataset, path: str, spans: _Spans) -> dict[str, dict[int, int]]:
    """Its path with the pixels of a field, or nothing if it has one field or they form no grid."""
    image = ome.read_image(dataset.groups[path], path)
    assert image
    level, rank = image.levels[0], len(image.axes)
    member = ome.member_path(path, level.path)
    shape, field = dataset.arrays[member].cells.shape, {}
    names = [str(name).lower() for name in image.names]
    for name, usual in [("y", rank - 2), ("x", rank - 1)]:
        axis = names.index(name) if name in names else usual
        step = Quantity(level.scale[axis], unit_name(str(image.axes[axis].get("unit"))))
        size = step.to("micrometer") or step.value
        if not size > 0 or not (length := _grid_step(spans[name] / size)):
            return {}
        field[axis] = length
    return {member: field} if any(n < shape[axis] for axis, n in field.items()) else {}


def _grid_step(spans: NDArray[np.float64]) -> int | None:
    """Readers round to whole pixels. Some tables count from the origin of the stage."""
    if not spans.size or not np.isfinite(spans).all():
        return None
    starts, lengths = np.rint(spans[0] - spans[0].min()), np.rint(spans[1])
    step = int(lengths[0])
    return step if step > 0 and (lengths == step).all() and not (starts % step).any() else None


def _read_spans(dataset: Dataset, table: str) -> _Spans:
    columns = _read_columns(dataset, table)
    return {
        axis: np.array([columns[f"{axis}_micrometer"], columns[f"len_{axis}_micrometer"]], float)
        for axis in "yx"
    }


def _read_columns(dataset: Dataset, table: str) -> dict[str, Any]:
    """From ngio's backends "json", "csv" and AnnData."""
    if f"{table}/table" in dataset.groups:
        return dataset.groups[f"{table}/table"]
    if file := dataset.files.get(f"{table}/table.csv"):
        found = file[0].read(file[1], 0, _MAX_CSV_BYTES)
        if not found or found.size > _MAX_CSV_BYTES:
            raise ValueError
        rows = filter(None, csv.reader(str(found.data, "utf-8-sig").splitlines()))
        return {name.strip(): values for name, *values in zip(*rows, strict=True)}

    def read(path: str) -> NDArray[Any]:
        cells = (dataset.arrays.get(f"{path}/values") or dataset.arrays[path]).cells
        if np.prod(cells.shape, dtype=float) > _MAX_TABLE_CELLS:
            raise ValueError
        return np.asarray(cells[whole_box(cells.shape)])

    # AnnData has floats in the matrix X, and other columns among its observations.
    wanted = [f"{kind}{axis}_micrometer" for axis in "yx" for kind in ("", "len_")]
    columns = {n: read(path) for n in wanted if (path := f"{table}/obs/{n}") in dataset.arrays}
    if len(columns) < len(wanted):
        names = read(f"{table}/var/{dataset.groups[f'{table}/var'].get('_index', '_index')}")
        columns |= zip(names.tolist(), read(f"{table}/X").T, strict=True)
    return columns
