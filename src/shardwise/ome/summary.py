"""What a person wants to know of images and plates: wells, channels, pixel size, levels, tables."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from posixpath import basename
from typing import Any, NamedTuple

import numpy as np
from natsort import natsorted

from shardwise.copying.dataset import Dataset
from shardwise.copying.plan import describe_layouts
from shardwise.errors import MetadataError
from shardwise.format import ome
from shardwise.format.documents import Document
from shardwise.format.geometry import Shape
from shardwise.layout.choose import Layout
from shardwise.ome.field_table import count_rows, table_paths
from shardwise.ome.plan_levels import owner_of
from shardwise.ome.units import Quantity
from shardwise.text import counted, first_of, printable, text_table

_NAMED = 12  # Of wells, channels and labels.
_KINDS_OF_IMAGE = 6
_LISTED_ARRAYS = 200

_Row = tuple[str, str]


class ArrayFacts(NamedTuple):
    shape: Shape
    dtype: np.dtype[Any]


@dataclass(frozen=True)
class ImageSummary:
    """Of a hierarchy, whether it is stored or only planned. Its text is empty without images."""

    groups: Mapping[str, Document]  # The attributes of each.
    arrays: Mapping[str, ArrayFacts]

    @classmethod
    def of(cls, dataset: Dataset) -> "ImageSummary":
        arrays = {p: ArrayFacts(n.cells.shape, n.cells.dtype) for p, n in dataset.arrays.items()}
        for path, derived in dataset.derived.items():
            arrays[path] = arrays[derived.parent]._replace(shape=derived.shape)
        return cls(dataset.groups, arrays)

    def __str__(self) -> str:
        images = dict(self._images())
        labels = [path for path in images if owner_of(path, images) != path]
        kinds = defaultdict(list)
        for path in natsorted(images.keys() - set(labels)):
            kinds[tuple(self._image_rows(path, images[path]))].append(path)
        if not kinds:
            return ""
        rows = list(self._plate_rows())
        for ((_, shape), *details), paths in list(kinds.items())[:_KINDS_OF_IMAGE]:
            name = f"{first_of(paths)}: " if len(kinds) > 1 else ""
            rows += [(counted(len(paths), "image"), name + shape), *details]
        if others := sum(map(len, list(kinds.values())[_KINDS_OF_IMAGE:])):
            rows.append((counted(others, "more image"), "of other kinds"))
        if labels:
            rows.append(("labels", first_of(natsorted(set(map(basename, labels))), _NAMED)))
        rows += self._table_rows()
        return text_table([(name, printable(text).replace("\n", " ")) for name, text in rows])

    def outside_tables(self, paths: Iterable[str]) -> list[str]:
        """A table has a line of its own, and its insides tell a person nothing."""
        tables = set(table_paths(self.groups))

        def is_inside(path: str) -> bool:
            parts = path.split("/")
            return any("/".join(parts[:n]) in tables for n in range(1, len(parts) + 1))

        return [path for path in paths if not is_inside(path)]

    def _images(self) -> Iterator[tuple[str, ome.Image]]:
        """Those whose metadata can be used, and whose full resolution is there."""
        for path, attributes in self.groups.items():
            with suppress(MetadataError):
                image = ome.read_image(attributes, path)
                if image and ome.member_path(path, image.levels[0].path) in self.arrays:
                    yield path, image

    def _plate_rows(self) -> Iterator[_Row]:
        for path, attributes in self.groups.items():
            if wells := ome.well_paths(attributes):
                listed = f"{counted(len(wells), 'well')}: {first_of(wells, _NAMED)}"
                yield f"plate {printable(path)}".strip(), listed

    def _image_rows(self, path: str, image: ome.Image) -> Iterator[_Row]:
        members = (ome.member_path(path, level.path) for level in image.levels)
        levels = [self.arrays[member] for member in members if member in self.arrays]
        (shape, dtype), coarsest = levels[0], levels[-1].shape
        yield "", f"{tuple(shape)} {dtype}, axes {', '.join(map(str, image.names))}"
        steps: dict[str, list[str]] = {"space": [], "time": []}
        for axis, size in zip(image.axes, image.levels[0].scale, strict=True):
            if str(axis.get("type")) in steps and (axis.get("unit") or size != 1):
                step = Quantity(size, str(axis.get("unit") or ""))
                steps[axis["type"]].append(f"{axis['name']} {step}")
        yield "  pixel size", ", ".join(steps["space"]) or "not stated"
        if steps["time"]:
            yield "  time step", ", ".join(steps["time"])
        channels = ome.read_channels(self.groups[path])
        if any(channel.name not in (None, str(n)) for n, channel in enumerate(channels)):
            yield "  channels", first_of([channel.name or "?" for channel in channels], _NAMED)
        yield "  levels", f"{len(levels)}, down to {tuple(coarsest)}" if levels[1:] else "1"

    def _table_rows(self) -> Iterator[_Row]:
        by_name = defaultdict(list)
        shapes = {path: array.shape for path, array in self.arrays.items()}
        for path in table_paths(self.groups):
            by_name[basename(path)].append(path)
        for name, paths in natsorted(by_name.items()):
            kind = self.groups[paths[0]].get("type")
            counts = sorted({count_rows(path, self.groups, shapes) or 0 for path in paths})
            least = f"{counts[0]:,} to " * (len(counts) > 1)
            facts = [
                str(kind or ""),
                least + counted(counts[-1], "row") if counts[0] else "",
                f"in {len(paths):,} images" if len(paths) > 1 else "",
            ]
            yield "table", f"{name}: {', '.join(filter(None, facts))}".removesuffix(": ")


def describe_source(dataset: Dataset) -> str:
    """Its images or, if it has none, its arrays."""
    rows = []
    for path, node in natsorted(dataset.arrays.items(), key=lambda item: item[0])[:_LISTED_ARRAYS]:
        names = ", ".join(name or "?" for name in node.dimension_names or ())
        facts = f"{tuple(node.cells.shape)} {node.cells.dtype}" + f", axes {names}" * bool(names)
        rows.append((printable(path) or "array", printable(facts)))
    if (others := len(dataset.arrays) - len(rows)) > 0:
        rows.append((f"and {others:,} more", ""))
    return str(ImageSummary.of(dataset)) or text_table(rows) or "no arrays"


def describe_plan(dataset: Dataset, layouts: Mapping[str, Layout]) -> str:
    """The images of a dataset, if it has any, and how its arrays will be laid out."""
    summary = ImageSummary.of(dataset)
    table = describe_layouts(dataset, layouts, summary.outside_tables(layouts))
    return f"{summary}\n\n{table}".lstrip()
