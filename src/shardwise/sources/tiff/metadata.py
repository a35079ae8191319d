"""What a TIFF file says of its pixels. Of several statements, the most specific one counts."""

import json
import math
import re
import warnings
from contextlib import suppress
from dataclasses import replace
from itertools import zip_longest
from typing import Any

import numpy as np
import tifffile

from shardwise.errors import ShardwiseError
from shardwise.format.documents import Document
from shardwise.ome.calibration import RGBA, Calibration, Channel, padded, with_samples
from shardwise.ome.units import Quantity, unit_name
from shardwise.sources.acquisition import hex_color
from shardwise.sources.image import SAMPLES
from shardwise.sources.netcdf.variables import json_attributes
from shardwise.sources.tiff import ome_xml
from shardwise.sources.tiff.dialects import DIALECTS, micro_manager_plane
from shardwise.sources.tiff.series import Field

_RESOLUTION_UNITS = {2: "inch", 3: "centimeter", 4: "millimeter", 5: "micrometer"}
# Programs write these dots per inch for a screen or a printer, when they know of no pixel size.
_DEFAULT_DPI = (1, 72, 96, 100, 120, 144, 150, 180, 200, 240, 300, 350, 600)
_GEO_UNITS = {9001: "meter", 9002: "foot"}
_PLANE_LABEL = re.compile(r"c:\d+/\d+")  # Bio-Formats numbers planes so: "c:1/2 t:3/9 - name".
_BAND_NAME = re.compile(r'<Item name="DESCRIPTION" sample="(\d+)"[^>]*>([^<]*)<')


def calibration_of(file: Any, series: Any, field: Field, path: str) -> tuple[Calibration, str]:
    """Of one image in a file, with the image's name."""
    stated, name = _stated(file, series, field, path)
    lengths = dict(zip(field.axes, field.levels[0].shape, strict=True))
    if SAMPLES not in lengths:
        return stated, name
    colors = _colors(series.keyframe)[: lengths[SAMPLES]]
    if "c" not in lengths:
        return _merged([Calibration(channels=colors), stated]), name
    if len(stated.channels) > lengths["c"]:  # The file describes each sample as a channel.
        return stated, name
    channels = with_samples(padded(stated.channels, lengths["c"]), padded(colors, lengths[SAMPLES]))
    return replace(stated, channels=channels), name


def _colors(page: Any) -> tuple[Channel, ...]:
    """Only JPEG's decoders turn YCbCr into RGB. A fourth sample may be a band such as infrared."""
    if page.photometric == tifffile.PHOTOMETRIC.YCBCR:
        is_jpeg = "JP" in getattr(page.compression, "name", "")
        return RGBA if is_jpeg else tuple(map(Channel, ("Y", "Cb", "Cr")))
    if page.photometric != tifffile.PHOTOMETRIC.RGB:
        return ()
    return RGBA[:3] if tuple(page.extrasamples[:1]) == (0,) else RGBA


def _stated(file: Any, series: Any, field: Field, path: str) -> tuple[Calibration, str]:
    page, name = series.keyframe, series.name
    stated = []
    if series.kind == "ome":  # Its writers put any default into the resolution tags.
        if (image := ome_xml.image_of(file, series, path)) is not None:
            stated.append(ome_xml.ome_calibration(image, path))
        return _merged(stated), name
    stated.append(_dialect(file, series, field, path))
    if file.is_micromanager:  # Its ImageJ description and its resolution tags disagree.
        name = str(micro_manager_plane(series, field).get("PositionName") or "")
        if file.is_ome and (image := ome_xml.named_image(file.ome_metadata, name)) is not None:
            described = ome_xml.ome_calibration(image, path)
            is_own = image.get("Name") == name or not field.position
            stated.append(
                Calibration(
                    described.steps, described.position if is_own else {}, described.channels
                )
            )
    elif file.is_imagej:
        stated.append(_imagej(page, file.imagej_metadata, field))
    elif page.is_geotiff or "GDAL_METADATA" in page.tags:
        stated.append(_geotiff(page))
    elif (page.shaped_description or "").startswith("{"):
        stated.append(_shaped(page, json.loads(page.shaped_description), path))
    else:
        stated.append(_tags(page))
    return _merged(stated), name


def _merged(stated: list[Calibration]) -> Calibration:
    """Each thing as the first one that knows it has it."""
    steps = {a: s for c in reversed(stated) for a, s in c.steps.items() if 0 < s.value < math.inf}
    position = {axis: at for c in reversed(stated) for axis, at in c.position.items()}
    channels = [
        Channel(
            next((c.label for c in same if c.label), None),
            next((c.color for c in same if c.color), None),
        )
        for same in zip_longest(*(c.channels for c in stated), fillvalue=Channel())
    ]
    return Calibration(steps, position, channels)


def _dialect(file: Any, series: Any, field: Field, path: str) -> Calibration:
    """Programs that save a file again may keep a maker's tag and spoil it. The pixels are whole."""
    for flag, read in DIALECTS.items():
        if getattr(file.pages.first, f"is_{flag}"):
            try:
                return read(file, series, field)
            except ShardwiseError:
                raise
            except (ValueError, LookupError, TypeError, AttributeError, SyntaxError) as error:
                warnings.warn(
                    f"{path}: its {flag} metadata cannot be read ({error!r}), so the pixel size "
                    "and the channels that it states are not kept.",
                    stacklevel=2,
                )
    return Calibration()


def _tags(page: Any) -> Calibration:
    unit = _RESOLUTION_UNITS.get(page.tags.valueof("ResolutionUnit", 2))
    sizes = _pixel_sizes(page, unit)
    if unit is None or not sizes or (sizes["x"].value == 1 and unit != "micrometer"):
        return Calibration()
    steps = {
        axis: Quantity(size.to("micrometer") or 0, "micrometer") for axis, size in sizes.items()
    }
    corner = {axis: _ratio(page, f"{axis.upper()}Position") for axis in "yx"}
    return Calibration(steps, {axis: Quantity(at, unit) for axis, at in corner.items()})


def _pixel_sizes(page: Any, unit: str | None) -> dict[str, Quantity]:
    """By the resolution tags, unless they hold a default."""
    cells = {axis: _ratio(page, f"{axis.upper()}Resolution") for axis in "yx"}
    if not all(cells.values()):
        return {}
    sizes = {axis: Quantity(1 / count, unit) for axis, count in cells.items()}
    if unit in ("inch", "centimeter"):
        # In centimetres, a default is often rounded to a whole number.
        inch, slack = (1, 0.05) if unit == "inch" else (2.54, 0.5)
        if all(any(abs(n - dpi / inch) < slack for dpi in _DEFAULT_DPI) for n in cells.values()):
            return {}
    return sizes


def _ratio(page: Any, name: str) -> float:
    above, below = page.tags.valueof(name, (0, 1))[:2]
    return float(above / below) if below else 0.0


def _imagej(page: Any, stated: Document, field: Field) -> Calibration:
    """Without a unit an image is not calibrated, and without a spacing it is not along z."""
    unit = stated.get("unit")
    steps = dict(_pixel_sizes(page, unit_name(unit)) if unit else _tags(page).steps)
    if "y" in steps and "yunit" in stated:
        steps["y"] = Quantity(steps["y"].value, unit_name(stated["yunit"]))
    if depth := stated.get("spacing"):
        steps["z"] = Quantity(abs(float(depth)), unit_name(stated.get("zunit", unit)))
    if interval := stated.get("finterval"):
        steps["t"] = Quantity(float(interval), unit_name(stated.get("tunit", "s")))
    # An origin is the pixel at which the coordinates are zero.
    origins = {axis: float(stated.get(f"{axis}origin", 0)) for axis in "zyx" if axis in steps}
    position = {a: Quantity(-n * steps[a].value, steps[a].unit) for a, n in origins.items()}
    count = field.levels[0].shape[field.axes.index("c")] if "c" in field.axes else 1
    tables = np.reshape(stated.get("LUTs", []), (-1, 3, 256))
    colors = [hex_color(table[:, -1].tolist()) for table in tables]
    # Each plane has a label. It names the channel if that has the same in all its planes.
    labels = np.ravel(stated.get("Labels", [])).tolist()
    labels = [None if _PLANE_LABEL.match(str(label)) else label for label in labels]
    is_by_channel = count > 1 and labels == labels[:count] * (len(labels) // count)
    pairs = zip_longest(labels[:count] if is_by_channel else (), colors)
    return Calibration(steps, position, [Channel(label, color) for label, color in pairs])


def _shaped(page: Any, stated: Document, path: str) -> Calibration:
    """tifffile stores any keys that it is given, and people give it those of OME or ImageJ."""
    unit = unit_name(given) if isinstance(given := stated.get("unit"), str) else None
    tagged = _RESOLUTION_UNITS.get(page.tags.valueof("ResolutionUnit", 1))
    steps = dict(_tags(page).steps)
    if unit and tagged and unit != tagged:
        steps = {}
        warnings.warn(
            f"{path} gives its pixel size both in {unit} and in {tagged}, so none is kept. "
            "Give it as the scale.",
            stacklevel=2,
        )
    elif unit:
        steps = _pixel_sizes(page, unit)
        depth = stated.get("spacing", stated.get("z_spacing"))
        steps |= {"z": Quantity(depth, unit)} if isinstance(depth, int | float) else {}
    with suppress(ValueError, TypeError):
        steps |= ome_xml.ome_steps(stated)
    return Calibration(steps)


def _geotiff(page: Any) -> Calibration:
    """OME-Zarr has no unit for degrees, and no axis that runs north; the keys keep those."""
    keys = page.geotiff_tags or {}
    unit = _GEO_UNITS.get(keys.get("ProjLinearUnitsGeoKey", 0))
    matrix = np.reshape(keys.get("ModelTransformation", ()), (-1, 4))
    scale = keys.get("ModelPixelScale") or np.linalg.norm(matrix[:2, :2], axis=0).tolist()
    sizes = zip("xy", scale, strict=False)
    bands = dict(_BAND_NAME.findall(page.tags.valueof("GDAL_METADATA", "")))
    channels = [Channel(bands.get(str(n))) for n in range(page.samplesperpixel)]
    return Calibration({axis: Quantity(abs(size), unit) for axis, size in sizes}, {}, channels)


def nodata_of(page: Any) -> float | None:
    """GDAL's mark for missing values, if a cell can equal it."""
    text = page.tags.valueof("GDAL_NODATA", "").strip().replace(",", ".")
    text = re.sub(r"-?1\.#(QNAN|IND)0*", "nan", re.sub(r"1\.#INF0*", "inf", text))  # From Windows.
    with suppress(ValueError, OverflowError), np.errstate(over="ignore"):
        number = int(text) if text.lstrip("-").isdigit() else float(text)
        cell = np.array(number, page.dtype).item()
        if cell == number or (page.dtype.kind == "f" and not math.isinf(cell)):
            return number
    return None


def description_of(file: Any) -> Document:
    """What the file says beyond its pixels and their size, to keep as attributes."""
    page = file.pages.first
    texts = {"description": page.description, "software": page.software}
    if "BinaryOnly" in page.description and file.is_ome:
        texts["description"] = file.ome_metadata
    if file.is_imagej:
        texts |= {key.lower(): file.imagej_metadata.get(key) for key in ("Info", "Labels")}
    if page.photometric == tifffile.PHOTOMETRIC.PALETTE and page.colormap is not None:
        texts["colormap"] = page.colormap.tolist()
    texts |= {
        "geotiff": page.geotiff_tags,
        "nodata": page.tags.valueof("GDAL_NODATA"),
        "gdal": page.tags.valueof("GDAL_METADATA"),
        "micro_manager": (file.micromanager_metadata or {}).get("Summary"),
        "white_is_zero": page.photometric == tifffile.PHOTOMETRIC.MINISWHITE,
    }
    if (orientation := int(page.tags.valueof("Orientation", 1))) != 1:
        texts["orientation"] = orientation
    return json_attributes({key: text for key, text in texts.items() if text})
