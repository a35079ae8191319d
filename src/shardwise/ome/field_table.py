"""The table of an image's fields of view, as Fractal lays it out and ngio reads it."""

from collections.abc import Mapping, Sequence
from posixpath import basename, dirname
from typing import NamedTuple

from shardwise.format.documents import Document
from shardwise.format.geometry import Shape

TABLES = "tables"
FIELD_TABLE = "FOV_ROI_table"
_INDEX = "FieldIndex"


class FieldOfView(NamedTuple):
    """Each mapping holds micrometres by "z", "y" and "x"."""

    name: str
    corner: Mapping[str, float]  # From the image's own corner.
    size: Mapping[str, float]
    stage: Mapping[str, float]  # Where the microscope had it, along the axes that are known.


def field_table_groups(fields: Sequence[FieldOfView]) -> dict[str, Document]:
    """The attributes of the groups that hold the table, by their paths in the image.

    ngio's backend "json" keeps the columns in attributes, so the table takes two files and can be
    read from an archive too. As AnnData it would take 19.
    """
    columns: Document = {_INDEX: [field.name for field in fields]}
    for axis in "xyz":
        columns[f"{axis}_micrometer"] = [field.corner[axis] for field in fields]
        columns[f"len_{axis}_micrometer"] = [field.size[axis] for field in fields]
        if all(axis in field.stage for field in fields):
            columns[f"{axis}_micrometer_original"] = [field.stage[axis] for field in fields]
    kind = {"type": "roi_table", "table_version": "1", "backend": "json"}
    return {
        TABLES: {TABLES: [FIELD_TABLE]},
        f"{TABLES}/{FIELD_TABLE}": kind | {"index_key": _INDEX, "index_type": "str"},
        f"{TABLES}/{FIELD_TABLE}/table": columns,
    }


def table_paths(groups: Mapping[str, Document]) -> list[str]:
    """The tables of any kind among groups, which are given by their attributes."""
    return [path for path in groups if basename(dirname(path)) == TABLES]


def count_rows(
    table: str, groups: Mapping[str, Document], shapes: Mapping[str, Shape]
) -> int | None:
    """As far as metadata tells: for the backends "json" and AnnData."""
    column = next(iter(groups.get(f"{table}/table", {}).values()), None)
    if isinstance(column, list):
        return len(column)
    index = groups.get(f"{table}/obs", {}).get("_index")
    return next(iter(shapes.get(f"{table}/obs/{index}", ())), None)
