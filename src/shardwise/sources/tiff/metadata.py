"""Pixel sizes and channels, as OME-TIFF, ImageJ and plain TIFF record them."""

import functools
import math
from dataclasses import dataclass, field
from typing import Any
from xml.etree import ElementTree

import tifffile

from shardwise.format.documents import Document
from shardwise.sources.netcdf.variables import json_attributes

_SPELLINGS = {
    "angstrom": ("Å", "Å", "\\u00C5"),
    "picometer": ("pm",),
    "nanometer": ("nm",),
    "micrometer": ("µm", "μm", "um", "micron", "microns", "\\u00B5m"),
    "millimeter": ("mm",),
    "centimeter": ("cm",),
    "meter": ("m",),
    "inch": ("in", "inches"),
    "nanosecond": ("ns",),
    "microsecond": ("µs", "μs", "us", "\\u00B5s"),
    "millisecond": ("ms", "msec"),
    "second": ("s", "sec", "seconds"),
    "minute": ("min", "minutes"),
    "hour": ("h", "hr", "hours"),
    "day": ("d", "days"),
}
_UNITS = {short: unit for unit, shorts in _SPELLINGS.items() for short in (unit, *shorts)}
_MICROMETERS_PER_RESOLUTION_UNIT = {2: 25_400, 3: 10_000, 4: 1_000, 5: 1}
_SCREEN_RESOLUTIONS = (1, 72, 96)  # What programs write when they know of none.
_COLORED = (tifffile.PHOTOMETRIC.RGB, tifffile.PHOTOMETRIC.YCBCR)
_RGB = [
    {"label": "red", "color": "FF0000"},
    {"label": "green", "color": "00FF00"},
    {"label": "blue", "color": "0000FF"},
    {"label": "alpha", "color": "FFFFFF"},
]

Step = tuple[float, str | None]  # The distance between cells, and its unit.


@dataclass(frozen=True)
class Calibration:
    steps: dict[str, Step]  # By "t", "z", "y" and "x".
    channels: list[Document] = field(default_factory=list)


def calibration_of(file: Any, number: int) -> Calibration:
    """Of one series in a file."""
    series = file.series[number]
    page = series.keyframe
    channels = _RGB[: page.samplesperpixel] if page.photometric in _COLORED else []
    if series.kind == "ome":
        images = _ome_images(file.ome_metadata)
        if len(images) != len(file.series):  # Those without pixels are no series.
            images, number = [image for image in images if image.get("Name") == series.name], 0
        if images and (pixels := images[number].find("{*}Pixels")) is not None:
            return Calibration(_ome_steps(pixels), channels or _ome_channels(pixels))
    if file.is_imagej:
        return Calibration(_imagej_steps(page, file.imagej_metadata), channels)
    return Calibration(_tag_steps(page), channels)


def description_of(file: Any) -> Document:
    """What the file says beyond its pixels and their size, to keep as attributes."""
    page = file.pages.first
    texts = {"description": page.description, "software": page.software}
    if file.is_imagej:
        texts |= {key.lower(): file.imagej_metadata.get(key) for key in ("Info", "Labels")}
    if page.photometric == tifffile.PHOTOMETRIC.PALETTE and page.colormap is not None:
        texts["colormap"] = page.colormap.tolist()
    texts |= {"geotiff": page.geotiff_tags, "nodata": page.tags.valueof("GDAL_NODATA")}
    return json_attributes({key: text for key, text in texts.items() if text})


@functools.lru_cache(1)
def _ome_images(xml: str) -> list[ElementTree.Element]:
    return ElementTree.fromstring(xml).findall("{*}Image")


def _ome_steps(pixels: ElementTree.Element) -> dict[str, Step]:
    fields = {axis: (f"PhysicalSize{axis.upper()}", "µm") for axis in "zyx"}
    return _known(
        {
            axis: (pixels.get(name), pixels.get(f"{name}Unit", unit))
            for axis, (name, unit) in (fields | {"t": ("TimeIncrement", "s")}).items()
        }
    )


def _ome_channels(pixels: ElementTree.Element) -> list[Document]:
    channels = pixels.findall("{*}Channel")
    if not any(channel.get("Name") or channel.get("Color") for channel in channels):
        return []
    return [
        {
            "label": channel.get("Name", str(number)),
            "color": f"{int(channel.get('Color', -1)) >> 8 & 0xFFFFFF:06X}",  # From signed RGBA.
        }
        for number, channel in enumerate(channels)
    ]


def _imagej_steps(page: Any, metadata: Document) -> dict[str, Step]:
    unit = metadata.get("unit")
    x, y = (1 / cells if cells else None for cells in _resolution(page))
    steps = {
        "x": (x, unit),
        "y": (y, metadata.get("yunit", unit)),
        "z": (metadata.get("spacing", 1), metadata.get("zunit", unit)),
        "t": (metadata.get("finterval"), metadata.get("tunit", "s")),
    }
    return _known(steps)


def _tag_steps(page: Any) -> dict[str, Step]:
    micrometers = _MICROMETERS_PER_RESOLUTION_UNIT.get(page.tags.valueof("ResolutionUnit", 2))
    cells = _resolution(page)
    if not micrometers or not all(cells) or (micrometers > 1e4 and cells[0] in _SCREEN_RESOLUTIONS):
        return {}
    return _known({axis: (micrometers / n, "µm") for axis, n in zip("xy", cells, strict=True)})


def _resolution(page: Any) -> list[float]:
    """Cells per unit along x and y, or 0."""
    fractions = (page.tags.valueof(name, (0, 1)) for name in ("XResolution", "YResolution"))
    return [cells / units if units else 0 for cells, units in fractions]


def _known(steps: dict[str, tuple[Any, Any]]) -> dict[str, Step]:
    return {
        axis: (float(size), _UNITS.get(unit))
        for axis, (size, unit) in steps.items()
        if size is not None and 0 < float(size) < math.inf
    }
