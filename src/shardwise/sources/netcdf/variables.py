"""What netCDF and HDF5 files have in common: groups of variables with attributes."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from shardwise.copying.dataset import ArrayNode, Cells
from shardwise.errors import ArgumentError, CorruptDataError, ShardwiseError
from shardwise.format.cf import mark_cell, with_mark
from shardwise.format.documents import Document, to_json

# Neither library may be entered by two threads, and they may share one libhdf5.
_LOCK = threading.RLock()


@dataclass(frozen=True)
class Variable:
    cells: Cells  # As they are stored: packed, and with their marks for missing values.
    dimensions: tuple[str | None, ...]  # One that can grow and has no name is "".
    attributes: dict[str, Any]  # In NumPy's types.

    def node(self) -> ArrayNode:
        attributes, fill = json_attributes(self.attributes), None
        if "_FillValue" in attributes and self.cells.dtype.kind in "biufcST":
            if (mark := mark_cell("_FillValue", self.cells.dtype, self.attributes)) is None:
                del attributes["_FillValue"]  # It masks nothing, but cast to the type it would.
            else:
                attributes, fill = with_mark(attributes, mark), mark[()]
        names = tuple(name or None for name in self.dimensions)
        return ArrayNode(self.cells, fill, names if any(names) or not names else None, attributes)


@dataclass(frozen=True)
class Contents:
    """Of one file, by their paths in it."""

    path: str
    variables: dict[str, Variable] = field(default_factory=dict)
    groups: dict[str, dict[str, Any]] = field(default_factory=dict)
    unlimited: list[str] = field(default_factory=list)  # Dimensions that were made to grow.


@contextmanager
def reading(what: str) -> Iterator[None]:
    try:
        with _LOCK:
            yield
    except ShardwiseError:
        raise
    except (OSError, RuntimeError, KeyError, UnicodeError) as error:
        raise CorruptDataError(f"Cannot read {what}: {error}") from error


def json_attributes(attributes: Mapping[str, Any]) -> Document:
    return {name: _json_value(value) for name, value in attributes.items()}


def _json_value(value: Any) -> Any:
    try:
        return to_json(value)
    except ArgumentError:  # Such as a complex number.
        return str(value)
