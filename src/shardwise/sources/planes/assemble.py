"""Make an image, several images or a plate of files that each have a place."""

import itertools
import os
import statistics
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from posixpath import join

import numpy as np
from natsort import natsorted
from numpy.typing import NDArray

from shardwise.copying.dataset import Dataset
from shardwise.errors import ArgumentError
from shardwise.format.geometry import Shape
from shardwise.ome.calibration import Calibration, Channel, padded, with_samples
from shardwise.ome.field_table import FieldOfView, field_table_groups
from shardwise.ome.new_plate import WellPlace, plate_groups
from shardwise.ome.units import Quantity
from shardwise.sources.corrections import Corrections, channel_count, in_micrometers
from shardwise.sources.image import (
    ImageFile,
    SourceImage,
    image_nodes,
    in_ome_order,
    series_groups,
    series_paths,
    with_windows,
)
from shardwise.sources.planes.field_grid import grid_places
from shardwise.sources.planes.file_grid import FileGrid, PlaneOpener
from shardwise.sources.planes.places import STACK_AXES, FilePlaces, Label, Site, Slot
from shardwise.sources.stack import warn_of_other_steps
from shardwise.text import first_of

# So many files are opened before anything is written. The others are checked as they are read.
_CHECKED_FILES = 512


@dataclass(frozen=True)
class _Assembled:
    well: WellPlace | None
    image: SourceImage  # In OME's order.
    fields: list[FieldOfView]  # If it is a grid of them.


def assemble(
    placed: FilePlaces, read: Callable[[str], ImageFile], corrections: Corrections
) -> Dataset:
    """`corrections.axes` names the axes of each file."""
    assembler = _Assembler(placed, _checked_opener(placed, read, corrections), corrections)
    by_well: dict[WellPlace | None, list[Site]] = defaultdict(list)
    for site in natsorted(placed.files, key=lambda site: (site.well or (), site.field or "")):
        by_well[site.well].append(site)
    found = [image for sites in by_well.values() for image in assembler.images_of(sites)]
    if assembler.gaps:
        gaps = first_of(assembler.gaps)
        warnings.warn(
            f"{placed.where}: planes are missing, and their pixels are 0. Nothing was acquired for "
            f"{gaps}.",
            stacklevel=2,
        )
    return _dataset(placed.name, _with_shared_windows(found))


def _checked_opener(
    placed: FilePlaces, read: Callable[[str], ImageFile], corrections: Corrections
) -> PlaneOpener:
    """A file that is cut short or has another shape stands out by its size."""
    sizes = {p: os.path.getsize(p) for files in placed.files.values() for p in files.values()}
    usual = statistics.median_low(sizes.values())
    opener = PlaneOpener.like(next(p for p in sizes if sizes[p] == usual), read, corrections)
    suspects = sorted(sizes, key=lambda path: -abs(sizes[path] - usual))[:_CHECKED_FILES]
    images = list(map(opener, suspects))
    if not placed.positions:
        warn_of_other_steps([opener.model, *images])
    return opener


class _Assembler:
    def __init__(self, files: FilePlaces, opener: PlaneOpener, corrections: Corrections) -> None:
        self._places, self._opener, self._model = files, opener, opener.model
        self.gaps: list[str] = []
        self._axes = [*files.axes, *self._model.axes]
        if not (ordered := self._ordered(np.empty([1] * (len(files.axes) + 2), object))):
            raise ArgumentError(
                f"{self._model.where} has the axes {', '.join(self._model.axes)}, and the places "
                f"of the files add {', '.join(files.axes)}. An image has t, c, z, y and x at most "
                "once each. To name the axes of the files, use axes."
            )
        corrections.check_steps({*files.named, *ordered.axes}, files.where)
        self._per_file = channel_count(self._model)
        steps = files.steps if files.positions else self._model.calibration.steps
        stated = Calibration(steps, channels=self._channels())
        self._calibration = corrections.calibrated(stated, len(stated.channels), files.where)

    def images_of(self, sites: list[Site]) -> Iterator[_Assembled]:
        """Of the fields of one well."""
        positions, well = list(map(self._position, sites)), sites[0].well
        plane, error = self._model.levels[0].shape[-2:], self._places.position_error
        places = grid_places(positions, self._calibration.steps, plane, error)
        if sites[0].field is None or places is None:
            for site, position in zip(sites, positions, strict=True):
                image = self._image({(0, 0): site}, replace(self._calibration, position=position))
                name = "" if site.field is None else f"FOV_{site.field}"
                yield _Assembled(well, replace(image, name=name), [])
            return
        # The table is in micrometres, and its readers divide by the scale whatever its unit.
        steps = {**self._calibration.steps, **in_micrometers(self._calibration.steps)}
        grid = dict(zip(places, sites, strict=True))
        image = self._image(grid, replace(self._calibration, steps=steps))
        lengths = dict(zip(image.axes, image.levels[0].shape, strict=True))
        cells = {"z": lengths.get("z", 1), "y": plane[0], "x": plane[1]}
        size = {axis: n * steps.get(axis, Quantity(1.0)).value for axis, n in cells.items()}
        fields = [
            FieldOfView(
                f"FOV_{site.field}",
                {"z": 0.0, "y": row * size["y"], "x": column * size["x"]},
                size,
                {axis: length.value for axis, length in in_micrometers(position).items()},
            )
            for site, (row, column), position in zip(sites, places, positions, strict=True)
        ]
        yield _Assembled(well, image, fields)

    def _image(self, grid: dict[Shape, Site], calibration: Calibration) -> SourceImage:
        placed, sites = self._places, list(grid.values())
        labels = placed.labels(sites)
        slots = list(itertools.starmap(Slot, itertools.product(*labels)))
        paths = np.full((len(slots), *(np.max(list(grid), axis=0) + 1)), None)
        for (row, column), site in grid.items():
            paths[:, row, column] = found = list(map(placed.files[site].get, slots))
            self.gaps += [_gap(site, s) for s, p in zip(slots, found, strict=True) if p is None]
        if (empty := paths[0].size - len(grid)) > 0:
            self.gaps.append(f"{empty} of the places in the grid of {_site_name(sites[0].well)}")
        stack = [len(n) for a, n in zip(STACK_AXES, labels, strict=True) if a in placed.axes]
        image = self._ordered(paths.reshape(*stack, *paths.shape[1:]))
        assert image
        numbers = map(list(placed.channels).index, labels[1])
        channels = [
            calibration.channels[n * self._per_file + own]
            for n in numbers
            for own in range(self._per_file)
        ]
        return replace(image, calibration=replace(calibration, channels=channels))

    def _ordered(self, paths: NDArray[np.object_]) -> SourceImage | None:
        file = self._model.levels[0]
        cells = FileGrid(paths, self._opener, file.shape, file.chunks, file.dtype)
        return in_ome_order(replace(self._model, levels=[cells], axes=self._axes, name=""))

    def _position(self, site: Site) -> dict[str, Quantity]:
        if self._places.positions:
            return dict(self._places.positions[site])
        files = self._places.files[site]
        return dict(self._opener(files[min(files)]).calibration.position)

    def _channels(self) -> list[Channel]:
        """Files that hold several channels, such as red, green and blue, add each of those."""
        placed = list(self._places.channels.values())
        own = padded(self._model.calibration.channels, self._per_file)
        if placed[0].label is None:
            return own
        if self._per_file > 1:
            return with_samples(placed, own)
        if self._places.positions:
            return placed
        paths = {s.c: path for files in self._places.files.values() for s, path in files.items()}
        images = (self._opener(paths[label]) for label in self._places.channels)
        return _completed(placed, [padded(image.calibration.channels, 1)[0] for image in images])


def _completed(named: list[Channel], stated: list[Channel]) -> list[Channel]:
    """What the files state counts if it tells them apart. Their names then replace numbers."""

    def differ(values: list[str | None]) -> bool:
        return all(values) and len(set(values)) == len(values)

    is_counted = all(str(channel.label).isdecimal() for channel in named)
    labels = stated if is_counted and differ([channel.label for channel in stated]) else named
    colors = stated if differ([channel.color for channel in stated]) else named
    return [Channel(a.label, b.color) for a, b in zip(labels, colors, strict=True)]


def _gap(site: Site, slot: Slot) -> str:
    channel: Label = slot.c[0] if isinstance(slot.c, tuple) else slot.c
    place = f"field {site.field}, time {slot.t}, channel {channel}, plane {slot.z}"
    return f"{_site_name(site.well)}, {place}"


def _site_name(well: WellPlace | None) -> str:
    return f"well {well.path}" if well else "the image"


def _with_shared_windows(found: list[_Assembled]) -> list[_Assembled]:
    """Wells are compared by eye, so a channel has the same window in all of them."""
    alike = defaultdict(list)
    for number, assembled in enumerate(found):
        alike[tuple(assembled.image.calibration.channels)].append(number)
    images: dict[int, SourceImage] = {}
    for numbers in alike.values():
        images |= zip(numbers, with_windows([found[n].image for n in numbers]), strict=True)
    return [replace(assembled, image=images[n]) for n, assembled in enumerate(found)]


def _dataset(name: str, found: list[_Assembled]) -> Dataset:
    counts: dict[WellPlace, int] = {}
    paths = []
    for well in (assembled.well for assembled in found if assembled.well):
        paths.append(f"{well.path}/{counts.get(well, 0)}")
        counts[well] = counts.get(well, 0) + 1
    groups = plate_groups(name, counts) if counts else series_groups(len(found))
    arrays = {}
    for path, assembled in zip(paths or series_paths(len(found)), found, strict=True):
        groups[path], (arrays[join(path, "0")],) = image_nodes(assembled.image)
        if assembled.fields:
            groups |= {join(path, p): a for p, a in field_table_groups(assembled.fields).items()}
    return Dataset(arrays, dict(sorted(groups.items())))
