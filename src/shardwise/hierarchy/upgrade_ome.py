"""OME-Zarr 0.1 to 0.4 becomes 0.5, and what its writers commonly left untidy is mended."""

import copy
import math
import re
import warnings
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from posixpath import basename, dirname, join, split
from typing import Any

import numpy as np

from shardwise.copying.dataset import Dataset
from shardwise.format import ome
from shardwise.format.documents import Document
from shardwise.format.ome import member_path
from shardwise.text import first_of


def upgraded(dataset: Dataset) -> Dataset:
    upgrade = _Upgrade(dataset)
    groups = {path: upgrade.group(path) for path in dataset.groups}
    for path, attributes in groups.items():
        if basename(folder := dirname(path)) == "labels":
            upgrade.match_levels(path, attributes, groups[dirname(folder)])
    models: dict[str, Document] = {}  # The attributes of the nearest image, or else of the top.
    for path in sorted(groups):
        above = models.get(dirname(path), {})
        own = groups[path] = upgrade.match_version(path, groups[path], above)
        models[path] = own if ome.multiscales_of(own) or not ome.has_keys(above) else above
    for note, paths in upgrade.notes.items():
        where = join(dataset.where, first_of(sorted(paths)))
        warnings.warn(f"{where}, mended on reading: {note}.", stacklevel=2)
    return replace(dataset, arrays=upgrade.arrays, groups=groups)


class _Upgrade:
    def __init__(self, dataset: Dataset) -> None:
        self.arrays, self._groups = dict(dataset.arrays), dataset.groups
        self.notes: dict[str, set[str]] = defaultdict(set)  # A plate repeats each in every well.
        self._wells = {
            member_path(path, well)
            for path, attributes in self._groups.items()
            for well in ome.well_paths(attributes)
        }
        self._images: dict[str, list[str]] = defaultdict(list)  # Their names, by their parent.
        for path in filter(self._is_image, self._groups):
            self._images[split(path)[0]] += [basename(path)] if path else []

    def group(self, path: str) -> Document:
        attributes = copy.deepcopy(self._groups[path])
        if isinstance(keys := attributes.get("ome"), dict):
            if keys.get("version", ome.VERSION) != ome.VERSION:
                return attributes
            if "version" not in keys:
                self.notes["the OME version was missing, and is now 0.5"].add(path)
        else:
            keys = {key: attributes.pop(key) for key in self._old_keys(path)}
            for value in keys.values():
                for item in value if isinstance(value, list) else [value]:
                    if isinstance(item, dict):
                        item.pop("version", None)
        try:
            keys = self._mended(path, copy.deepcopy(keys))
        except ome.UNTIDY as error:
            self.notes[f"its OME metadata is not valid, and is kept so ({error!r})"].add(path)
        return attributes | {"ome": {"version": ome.VERSION} | keys} if keys else attributes

    def match_levels(self, path: str, label: Document, image: Document) -> None:
        """A label may list no more levels than its image."""
        images = ome.multiscales_of(image)
        if not images or ome.ome_of(label).get("version") != ome.VERSION:
            return
        count = len(images[0]["datasets"])
        for multiscale in ome.multiscales_of(label):
            if len(multiscale["datasets"]) > count:
                self.notes["levels that its image lacks are kept, but no longer listed"].add(path)
                ome.set_aside_levels(multiscale, count)

    def match_version(self, path: str, attributes: Document, above: Document) -> Document:
        with suppress(*ome.UNTIDY):  # That is noted already.
            if (matched := ome.in_version_of(attributes, above)) is not attributes:
                self.notes["the OME version is now that of the group above"].add(path)
            return matched
        return attributes

    def _is_image(self, path: str) -> bool:
        entries = ome.multiscales_of(self._groups[path])
        return any(self._has_level(path, level) for entry in entries for level in entry["datasets"])

    def _has_level(self, path: str, level: Document) -> bool:
        return member_path(path, level["path"]) in self.arrays

    def _old_keys(self, path: str) -> list[str]:
        """Words such as "labels" or "plate" are OME's only where they have OME's form."""
        attributes, is_image = self._groups[path], self._is_image(path)
        fitting = {
            "multiscales": is_image,
            "omero": is_image,
            "image-label": is_image,
            "labels": (ome.label_paths(attributes) and self._images[path])
            or (basename(path) == "labels" and self._is_image(split(path)[0])),
            "plate": ome.well_paths(attributes),
            "well": ome.field_paths(attributes),
            "bioformats2raw.layout": True,
            "series": basename(path) == "OME",
        }
        return [key for key, fits in fitting.items() if fits and key in attributes]

    def _mended(self, path: str, keys: Document) -> Document:
        for multiscale in keys.get("multiscales", []):
            self._mend_levels(path, multiscale)
            first = self.arrays[member_path(path, multiscale["datasets"][0]["path"])]
            if basename(dirname(path)) == "labels" and first.cells.dtype.kind not in "iu":
                self.notes["OME-Zarr's labels are integers, but this keeps its type"].add(path)
        if "omero" in keys:
            self._mend_channels(path, keys)
        if "plate" in keys:
            self._mend_plate(path, keys["plate"])
        for image in keys.get("well", {}).get("images", []):
            image["path"] = str(image["path"])
        if images := self._images[path]:
            if path in self._wells and "well" not in keys:
                keys["well"] = {"images": [{"path": name} for name in images]}
                self.notes["the well did not list its images, and now does"].add(path)
            if "labels" in keys or (basename(path) == "labels" and self._is_image(split(path)[0])):
                present = [
                    n for n in keys.get("labels", []) if member_path(path, n) in self._groups
                ]
                if (present or images) != keys.get("labels"):
                    self.notes["the list of labels now names those that are there"].add(path)
                keys["labels"] = present or images
        return keys

    def _mend_levels(self, path: str, multiscale: Document) -> None:
        levels = [level for level in multiscale["datasets"] if self._has_level(path, level)]
        if levels != multiscale["datasets"]:
            self.notes["levels that have no array are no longer listed"].add(path)
        paths = [member_path(path, level["path"]) for level in levels]
        largest = self.arrays[paths[0]].cells.shape
        axes = ome.read_axes({"axes": ome.AXIS_ORDER[-len(largest) :]} | multiscale)
        multiscale |= {"axes": list(axes), "datasets": levels}
        for level, member in zip(levels, paths, strict=True):
            node = self.arrays[member]
            if len(node.cells.shape) != len(axes):
                raise ValueError(f"{len(axes)} axes for an array of shape {node.cells.shape}")
            self.arrays[member] = replace(node, dimension_names=tuple(a["name"] for a in axes))
            if level["path"] != (name := member_path("", level["path"])):
                self.notes["the levels' paths are now plain names, as text"].add(path)
                level["path"] = name
            if not level.get("coordinateTransformations"):
                self.notes["the levels had no scale, which now follows from their shapes"].add(path)
                scale = tuple(map(ome.shrinkage, largest, node.cells.shape))
                level |= ome.dump_level(ome.Level(level["path"], scale, ()))
            self._mend_transforms(path, level, len(axes))
        self._mend_transforms(path, multiscale, len(axes))

    def _mend_transforms(self, path: str, holder: Document, rank: int) -> None:
        """A scale, and then perhaps a translation, each with a number for every axis."""
        if not (steps := holder.get("coordinateTransformations")):
            holder.pop("coordinateTransformations", None)
            return
        if any(step["type"] != "identity" and step["type"] not in step for step in steps):
            return  # Its numbers lie in a file.
        full = [
            {kind: [neutral] * (rank - len(step[kind])) + step[kind]}
            for step in steps
            for kind, neutral in [("scale", 1), ("translation", 0)]
            if kind in step
        ]
        level = ome.read_level({"path": "", "coordinateTransformations": full}, rank)
        tidy = [
            {"type": "scale", "scale": list(level.scale)},
            {"type": "translation", "translation": list(level.translation)},
        ]
        if any(step["type"] not in ("identity", "scale", "translation") for step in steps):
            raise ValueError("0.5 has only scales and translations")
        if steps not in (tidy, tidy[:1]):
            self.notes["the transforms are now one scale and one translation"].add(path)
            holder["coordinateTransformations"] = tidy

    def _mend_channels(self, path: str, keys: Document) -> None:
        first = keys["multiscales"][0]["datasets"][0]["path"]
        dtype = self.arrays[member_path(path, first)].cells.dtype
        before = copy.deepcopy(keys["omero"])
        for channel in keys["omero"].setdefault("channels", []):
            color = str(channel.get("color")).removeprefix("#")
            channel["color"] = color if re.fullmatch("[0-9a-fA-F]{6}", color) else "FFFFFF"
            channel["window"] = whole_window(channel.get("window") or {}, dtype)
        if keys["omero"] != before:
            self.notes["each channel now has a colour, and a window in numbers"].add(path)

    def _mend_plate(self, path: str, plate: Document) -> None:
        indexes = ("rowIndex", "columnIndex")  # These came with 0.4.
        if not all(index in well for well in plate["wells"] for index in indexes):
            positions = ome.well_positions({"plate": plate}, path)
            for well in plate["wells"]:
                well |= zip(indexes, positions[str(well["path"])], strict=True)


def whole_window(window: Document, dtype: np.dtype[Any]) -> Document:
    given = {
        key: value if isinstance(value, int) else float(value)
        for key in ("min", "max", "start", "end")
        if (value := window.get(key)) is not None and math.isfinite(float(value))
    }
    least, most = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else (0, 1)
    low = given.get("min", min(least, given.get("start", least)))
    high = given.get("max", max(most, given.get("end", most)))
    return window | {"min": low, "max": high, "start": low, "end": high} | given
