"""The CSV file that lists each object. It is made from the runs, a tile at a time."""

import csv
import io
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwise.errors import ArgumentError
from shardwise.format.geometry import box_shape
from shardwise.format.selection import Indices
from shardwise.jobs.file_target import FileTarget, folder_and_name
from shardwise.stores import StorageOptions
from shardwise.stores.base import Access, Store
from shardwise.text import spreadsheet_text
from shardwise.threads import batched
from shardwise.tiles.images import InputImage
from shardwise.tiles.segment.numbering import Numbering
from shardwise.tiles.segment.scratch import Sections
from shardwise.tiles.targets import TiledResult

_LINES_AT_ONCE = 10_000


def open_table(
    table: Any, access: Access, options: StorageOptions, overwrite: bool, apart: Iterable[Store]
) -> FileTarget:
    location = os.fsdecode(table) if isinstance(table, str | os.PathLike) else ""
    if not location.lower().endswith(".csv"):
        raise ArgumentError(f"table is {table!r}; expected a path or URL that ends in .csv.")
    folder, name = folder_and_name(location, access, options if "://" in location else None)
    return FileTarget(folder, name, overwrite, apart)


def header(places: list[TiledResult]) -> list[str]:
    def axes(placed: TiledResult) -> list[str]:
        names = placed.stored.metadata.dimension_names or [None] * len(placed.grid.shape)
        return [name or f"axis{number}" for number, name in enumerate(names)]

    if other := next((each for each in places if axes(each) != axes(places[0])), None):
        raise ArgumentError(
            f"One table cannot list objects with the axes {axes(places[0])} and those of "
            f"{other.stored.store}, which has {axes(other)}. Segment the images one by one."
        )
    facts = [f"{axis}_{fact}" for fact in ("start", "stop", "centre") for axis in axes(places[0])]
    return ["image", "id", "size", *map(spreadsheet_text, facts)]


def table_parts(
    columns: list[str], images: Iterable[tuple[InputImage, Numbering]]
) -> Iterator[bytes]:
    yield _as_csv([columns])
    for image, numbering in images:
        name = spreadsheet_text(image.group or image.location.removesuffix(f"/{image.path}"))
        lines = ([name, *line] for line in _lines(numbering))
        yield from map(_as_csv, batched(lines, _LINES_AT_ONCE))


def _as_csv(lines: Iterable[Sequence[object]]) -> bytes:
    csv.writer(text := io.StringIO()).writerows(lines)
    return text.getvalue().encode(errors="backslashreplace")


@dataclass(frozen=True)
class _Measures:
    """Of some objects or parts, with a row for each axis and a column for each of them."""

    sizes: Indices
    starts: Indices
    stops: Indices
    sums: NDArray[Any]  # Of the cells' coordinates, as floats.

    @classmethod
    def empty(cls, rank: int, count: int) -> "_Measures":
        zeros = np.zeros((rank, count), np.int64)
        return cls(np.zeros(count, np.int64), zeros + np.iinfo(np.int64).max, zeros, zeros + 0.0)

    def __getitem__(self, columns: Any) -> "_Measures":
        return _Measures(
            *(v[..., columns] for v in (self.sizes, self.starts, self.stops, self.sums))
        )

    def add(self, columns: Indices, more: "_Measures") -> None:
        np.add.at(self.sizes, columns, more.sizes)
        for axis in range(len(self.starts)):
            np.minimum.at(self.starts[axis], columns, more.starts[axis])
            np.maximum.at(self.stops[axis], columns, more.stops[axis])
            np.add.at(self.sums[axis], columns, more.sums[axis])


def _lines(numbering: Numbering) -> Iterator[list[float]]:
    """In the order of the ids. The absorbed parts are measured first, and so their tiles twice."""
    sections, absorbers = numbering.sections, np.unique(numbering.absorbers)
    rows = np.flatnonzero(sections.kept).tolist()
    elsewhere = _Measures.empty(len(sections.scratch.grid.shape), len(absorbers))
    for row in rows:
        places, owners = numbering.absorbed_in(row)
        if len(places):
            elsewhere.add(absorbers.searchsorted(owners), _measure(sections, row)[places])
    for row in rows:
        found, ids = _measure(sections, row), numbering.ids(row)
        own = slice(*absorbers.searchsorted(numbering.firsts[row : row + 2]))
        found.add(absorbers[own] - numbering.firsts[row], elsewhere[own])
        whole = np.delete(np.arange(len(ids)), numbering.absorbed_in(row)[0])
        for at in range(0, len(whole), _LINES_AT_ONCE):
            part = found[columns := whole[at : at + _LINES_AT_ONCE]]
            counts = np.vstack([ids[columns], part.sizes, part.starts, part.stops]).T.tolist()
            yield from map(list.__add__, counts, (part.sums / part.sizes).T.tolist())


def _measure(sections: Sections, row: int) -> _Measures:
    box = sections.scratch.grid.numbered(int(sections.numbers[row])).target
    runs = sections.runs(row)
    filled = np.flatnonzero(runs.objects)
    lengths = runs.lengths[filled]
    starts = np.array(np.unravel_index(runs.stops[filled] - lengths, box_shape(box)))
    starts += [[part.start] for part in box]
    stops = starts + 1
    stops[-1] += lengths - 1
    found = _Measures.empty(len(box), int(sections.kept[row]))
    sums = (starts + stops - 1) / 2 * lengths
    found.add(runs.objects[filled].astype(np.int64) - 1, _Measures(lengths, starts, stops, sums))
    return found
