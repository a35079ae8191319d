"""Zeiss's CZI files, through czifile. Each scene, and each tile of a mosaic, becomes an image."""

import math
import warnings
from collections import defaultdict
from dataclasses import dataclass
from typing import Any
from xml.etree.ElementTree import Element

import czifile
import numpy as np

from shardwise.errors import CorruptDataError, MetadataError
from shardwise.format.geometry import Box, Shape
from shardwise.ome.calibration import RGBA, Calibration, Channel
from shardwise.ome.units import Quantity
from shardwise.sources.acquisition import micrometers, time_step, warn_of_growth, warn_of_holes
from shardwise.sources.guards import blaming, refuse_entities
from shardwise.sources.image import SAMPLES, UNNAMED, ImageFile, SourceImage
from shardwise.sources.patchwork import Patchwork
from shardwise.sources.raw_array import check_size

_AXES = {letter: letter.lower() for letter in "TCZYX"} | {
    "S": SAMPLES,
    "B": "block",
    "H": "phase",
    "I": "illumination",
    "R": "rotation",
    "V": "view",
}
_JPEG = (1, 4)  # Of the compressions; the second is JPEG XR.
_DATES = (36_526, 73_051)  # The years 2000 and 2100, in days since the end of 1899.
_DIMENSIONS = ".//Information/Image/Dimensions"


@dataclass(frozen=True, slots=True)
class _Subblock:
    """Each read opens the file, which reads only its header, so threads share no file position."""

    path: str
    offset: int
    shape: Shape
    dtype: np.dtype[Any]

    @property
    def chunks(self) -> Shape:
        return self.shape

    def __getitem__(self, box: Box) -> Any:
        where = f"{self.path} (the subblock at byte {self.offset})"
        with blaming(where), czifile.CziFile(self.path) as file:
            return czifile.CziSegment(file, self.offset).data().data().reshape(self.shape)[box]


def read_czi(path: str) -> ImageFile:
    with blaming(path), czifile.CziFile(path) as file:
        _check_whole(file, path)
        refuse_entities(file.metadata(), path)
        entries = file.filtered_subblock_directory  # Without the coarser levels.
        tiles = _tiles(entries)
        scenes = [tile[0].scene_index for tile in tiles]
        if is_mosaic := len(set(scenes)) < len(scenes):
            warnings.warn(
                f"{path} is a mosaic, which is not stitched. Each of its {len(tiles)} tiles "
                "becomes an image, with its place as the translation.",
                stacklevel=2,
            )
        if entries[0].compression in _JPEG:
            decoded = sum(e.stored_size * e.pixel_type.dtype.itemsize for e in entries)
            warn_of_growth(path, sum(e.read_segment_data(file).data_size for e in entries), decoded)
        return ImageFile([_image(file, path, tile, is_mosaic) for tile in tiles])


def _check_whole(file: Any, path: str) -> None:
    """Without its directory or some of its parts, czifile would go on with what it finds."""
    header = file.header
    if not header.directory_position:
        raise CorruptDataError(f"{path} has no directory, so it was never written to its end.")
    entries = czifile.CziSegment(file, header.directory_position).data().entries
    if not entries:
        raise CorruptDataError(f"{path} holds no image.")
    if header.file_part or any(entry.file_part for entry in entries):
        raise MetadataError(f"{path} is one of a set of CZI files. Save it from ZEN as one file.")
    listed = (header.metadata_position, header.attachment_directory_position)
    last = czifile.CziSegment(file, max(*listed, *(entry.file_position for entry in entries)))
    check_size(path, last.data_offset + last.used_size)


def _tiles(entries: Any) -> list[list[Any]]:
    """The subblocks of each image. Not every mosaic numbers its tiles."""
    numbered = defaultdict(list)
    for entry in entries:
        numbered[entry.scene_index, entry.mosaic_index].append(entry)
    tiles: list[list[Any]] = []
    for _, tile in sorted(numbered.items()):
        by_corner = defaultdict(list)
        for entry in tile:
            by_corner[_corner(entry)].append(entry)
        tiles += by_corner.values() if len(set(map(_plane, tile))) < len(tile) else [tile]
    return tiles


def _corner(entry: Any) -> tuple[int, int]:
    start = dict(zip(entry.dims, entry.start, strict=True))
    return start.get("Y", 0), start.get("X", 0)


def _plane(entry: Any) -> tuple[int, ...]:
    """Where a subblock starts in its image."""
    return tuple(0 if d in "YX" else n for d, n in zip(entry.dims, entry.start, strict=True))


def _image(file: Any, path: str, entries: list[Any], is_mosaic: bool) -> SourceImage:
    first = entries[0]
    axes = [_AXES.get(letter, UNNAMED) for letter in first.dims]
    kinds = {(e.dims, *(n for d, n in _sizes(e).items() if d in "YXS")) for e in entries}
    if len(kinds) > 1 or len(set(map(_plane, entries))) < len(entries):
        raise MetadataError(
            f"{path}: the planes of one image differ in their size or axes, or share one place. "
            "Export its parts from ZEN one by one."
        )
    if len(set(map(_corner, entries))) > 1:
        warnings.warn(
            f"{path}: the planes of one image lie at several places. The first one's is kept.",
            stacklevel=2,
        )
    starts = np.array(list(map(_plane, entries)))
    pieces = [_Subblock(path, e.file_position, e.stored_shape, e.pixel_type.dtype) for e in entries]
    cells = Patchwork(pieces, starts - starts.min(axis=0))
    plane = math.prod(n for d, n in _sizes(first).items() if d in "YXS")
    warn_of_holes(path, cells.filled_cells // plane, math.prod(cells.shape) // plane)
    ends = zip(axes, starts.min(axis=0).tolist(), cells.shape, strict=True)
    spans = defaultdict(lambda: slice(0, 1), {axis: slice(at, at + n) for axis, at, n in ends})

    root = Element("none") if file.xml_element is None else file.xml_element
    scene = root.find(f"{_DIMENSIONS}//Scene[@Index='{max(0, first.scene_index)}']")
    scene = Element("none") if scene is None else scene
    sizes = _pixel_sizes(root)
    if is_mosaic:
        corner = zip("yx", _corner(first), strict=True)
        position = micrometers(**{a: n * sizes[a] for a, n in corner if a in sizes})
    else:
        position = _stage(file, scene, first)
    # A fast scan stores fewer pixels than it covers, and super-resolution more.
    covered = zip(axes, first.shape, first.stored_shape, strict=True)
    steps = micrometers(**{a: sizes[a] * n / stored for a, n, stored in covered if a in sizes})
    steps |= _time_step(file, root, entries, spans["t"], path)
    channels = _channels(root)[spans["c"]]
    if first.pixel_type.samples > 1:
        channels = RGBA[: first.pixel_type.samples] * (spans["c"].stop - spans["c"].start)
    calibration = Calibration(steps, position, channels)
    return SourceImage(path, [cells], axes, calibration, scene.get("Name", ""))


def _sizes(entry: Any) -> dict[str, int]:
    return dict(zip(entry.dims, entry.stored_shape, strict=True))


def _pixel_sizes(root: Element) -> dict[str, float]:
    """In micrometres."""
    items = root.iterfind(".//Scaling/Items/Distance")
    meters = {item.get("Id", "").lower(): float(item.findtext("Value") or 0) for item in items}
    return {axis: 1e6 * meters[axis] for axis in "zyx" if meters.get(axis, 0) > 0}


def _stage(file: Any, scene: Element, first: Any) -> dict[str, Quantity]:
    """Cameras note the stage with each plane, and scanners only with the scene."""
    subblock = _subblock(file, first)
    if "StageXPosition" in subblock.metadata() and (
        tags := subblock.metadata(asdict=True).get("Tags")
    ):
        names = {"x": "StageXPosition", "y": "StageYPosition", "z": "FocusPosition"}
        return micrometers(**{axis: tags.get(name) for axis, name in names.items()})
    if (position := scene.find("Positions/Position")) is not None:
        return micrometers(**{axis: position.get(axis.upper()) for axis in "zyx"})
    centre = scene.findtext("CenterPosition")
    return micrometers(**dict(zip("xy", centre.split(","), strict=False))) if centre else {}


def _time_step(
    file: Any, root: Element, entries: list[Any], span: slice, path: str
) -> dict[str, Quantity]:
    if span.stop - span.start < 2:
        return {}
    positions = f"{_DIMENSIONS}/T/Positions"
    stamps = file.timestamps
    # Stamps are seconds or, from some programs, dates in days. Where they could be either, only
    # the other records count.
    if stamps is None or not len(stamps) or _DATES[0] < stamps[0] < _DATES[1]:
        stamps = root.findtext(f"{positions}/List/Offsets", "").split()
    measured = time_step(stamps[span], path) or time_step(_seconds(file, entries), path)
    interval = root.findtext(f"{positions}/Interval/Increment")
    return measured or ({"t": Quantity(float(interval), "second")} if interval else {})


def _seconds(file: Any, entries: list[Any]) -> Any:
    """When each time point was acquired, as one of its subblocks tells; otherwise NaN."""
    firsts = {entry.start[entry.dims.index("T")]: entry for entry in reversed(entries)}
    dates = [_subblock(file, firsts[time]).datetime for time in sorted(firsts)]
    return (np.array(dates, "datetime64[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "s")


def _subblock(file: Any, entry: Any) -> Any:
    subblock = entry.read_segment_data(file)
    refuse_entities(subblock.metadata(), file.filepath)
    return subblock


def _channels(root: Element) -> tuple[Channel, ...]:
    """All of the file's, which may be more than an image has. Two may have one name."""
    shown = {c.get("Id"): c for c in root.iterfind(".//DisplaySetting/Channels/Channel")}
    channels = []
    for acquired in root.findall(f"{_DIMENSIONS}/Channels/Channel") or shown.values():
        display = shown.get(acquired.get("Id"), acquired)
        # A colour is "#AARRGGBB", or lacks the A.
        color = display.findtext("Color") or acquired.findtext("Color")
        label = display.get("Name") or acquired.get("Name")
        channels.append(Channel(label, color[-6:].upper() if color else None))
    return tuple(channels)
