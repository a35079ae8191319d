"""Leica's LIF files. liffile finds the images, whose pixels are never compressed.

Each image, and each tile or position of one, becomes an image.
"""

import math
import re
import struct
import warnings
from dataclasses import replace
from typing import Any
from xml.etree.ElementTree import Element

import liffile
import numpy as np

from shardwise.copying.dataset import Cells
from shardwise.errors import CorruptDataError, MetadataError
from shardwise.format.geometry import Shape, whole_box
from shardwise.ome.calibration import RGBA, Calibration, Channel
from shardwise.ome.units import Quantity, unit_name
from shardwise.sources.acquisition import micrometers, warn_of_holes, warn_of_stop
from shardwise.sources.guards import blaming, refuse_entities
from shardwise.sources.image import SAMPLES, UNNAMED, ImageFile, SourceImage
from shardwise.sources.joined import Joined
from shardwise.sources.patchwork import Cropped, Patchwork
from shardwise.sources.raw_array import RawArray, check_size

_HEADER = struct.Struct("<IIBI")  # Two marks and two lengths. The last counts the XML's characters.
_HEADER_MARKS = (0x70, 0x2A)
_DESCRIPTION = "./Data/Image/ImageDescription"
_AXES = {letter: letter.lower() for letter in "TCZYX"} | {
    "S": SAMPLES,
    "A": "rotation",
    "λ": "emission wavelength",
    "Λ": "excitation wavelength",
}
_LETTERS = {"1": "X", "2": "Y", "3": "Z", "4": "T"}  # By DimID.
_TILES = "M"
_BLUE = "3"  # As a ChannelTag.
_COLORS = {
    "red": "FF0000",
    "green": "00FF00",
    "blue": "0000FF",
    "cyan": "00FFFF",
    "magenta": "FF00FF",
    "yellow": "FFFF00",
    "gray": "FFFFFF",
}


def read_lif(path: str) -> ImageFile:
    with blaming(path):
        _check_header(path)
        with liffile.LifFile(path, squeeze=True) as file:
            images = [tile for image in file.images for tile in _tiles(image, path)]
    if not images:
        raise CorruptDataError(f"{path} holds no image that can be converted.")
    return ImageFile(images)


def _check_header(path: str) -> None:
    with open(path, "rb") as file:
        first, _, second, length = _HEADER.unpack(file.read(_HEADER.size))
        if (first, second) != _HEADER_MARKS:
            raise ValueError("it does not start as a LIF file does")
        check_size(path, _HEADER.size + 2 * length)
        xml = file.read(2 * length).decode("utf-16-le")
    if xml == "LMS_Object_File":
        raise MetadataError(f"{path} is a LOF file, a part of a project. Save the project as LIF.")
    refuse_entities(xml, path)


def _tiles(image: Any, path: str) -> list[SourceImage]:
    where = f"{path} ({image.path})"
    if image.is_flim or (cells := _cells(image, path, where)) is None:
        what = "counts of single photons" if image.is_flim else "no pixels"
        warnings.warn(f"{where} holds {what}, and is not converted.", stacklevel=2)
        return []
    axes = [_AXES.get(letter[0], UNNAMED) for letter in image.dims]
    channels = _channels(image)
    if (sweep := next((d for d in image.dims if d in "λΛ"), None)) and not {"c", "s"} & set(axes):
        axes[image.dims.index(sweep)] = "c"
        # Wavelengths are in metres, or by older software in nanometres.
        nanometers = (n * 1e9 if n < 1 else n for n in image.coords.get(sweep, ()))
        channels = [Channel(f"{n:.5g} nm") for n in nanometers]
    calibration = Calibration(_steps(image), _position(image, 0), channels)
    whole = SourceImage(where, [cells], axes, calibration, image.path)
    if _TILES not in image.dims:
        return [whole]
    axis = image.dims.index(_TILES)
    return [
        replace(
            whole,
            levels=[_along(cells, axis, slice(n, n + 1))],
            calibration=replace(calibration, position=_position(image, n)),
            name=f"{image.path} #{n + 1}",
        )
        for n in range(cells.shape[axis])
    ]


def _cells(image: Any, path: str, where: str) -> Cells | None:
    try:
        block = image.memory_block
    except KeyError:
        raise CorruptDataError(f"{where}: its pixels are missing. The file is cut short.") from None
    check_size(path, block.offset + block.size)
    if (stored := _acquired(image, path, where)) is None:
        return None
    cells: Cells = Cropped(stored, whole_box(tuple(map(min, stored.shape, image.shape))))
    if image.sizes.get("S") == 3 and _descriptions(image)[0].get("ChannelTag") == _BLUE:
        axis = image.dims.index("S")
        cells = Joined([_along(cells, axis, slice(n, n + 1)) for n in (2, 1, 0)], axis)
    return cells


def _acquired(image: Any, path: str, where: str) -> Cells | None:
    """A scan that was stopped holds its first planes, which may end within a stack."""
    block, shape, dtype = image.memory_block, _padded_shape(image), image.dtype
    if not shape:
        return None
    if block.size >= math.prod(shape) * dtype.itemsize:
        return RawArray(path, block.offset, shape, dtype)
    depth = max(1, len("".join(letter[0] for letter in image.dims).rstrip("YXS")))
    pieces, starts, corner, used = [], [], [0] * len(shape), 0
    for axis in range(depth):
        step_bytes = math.prod(shape[axis + 1 :]) * dtype.itemsize
        if steps := (block.size - used) // step_bytes:
            pieces.append(RawArray(path, block.offset + used, (steps, *shape[axis + 1 :]), dtype))
            starts.append([*corner])
        corner[axis], used = steps, used + steps * step_bytes
    if not pieces:
        return None
    cells = Patchwork(pieces, np.array(starts))
    reached = math.prod(cells.shape[:depth])
    warn_of_holes(where, cells.filled_cells // math.prod(shape[depth:]), reached)
    warn_of_stop(where, reached, math.prod(shape[:depth]))
    return cells


def _padded_shape(image: Any) -> Shape:
    """Rows may be longer than the image is wide."""
    sizes = dict(image.sizes)
    if "YX" in "".join(image.dims):
        strides = {letter: int(d.attrib["BytesInc"]) for letter, d in _dimensions(image).items()}
        sizes["X"] = max(sizes["X"], strides["Y"] // strides["X"])
    return tuple(sizes.values())


def _along(cells: Cells, axis: int, part: slice) -> Cropped:
    box = whole_box(cells.shape)
    return Cropped(cells, (*box[:axis], part, *box[axis + 1 :]))


def _dimensions(image: Any) -> dict[str, Element]:
    found = image.xml_element.iterfind(f"{_DESCRIPTION}/Dimensions/DimensionDescription")
    return {_LETTERS[d.get("DimID")]: d for d in found if d.get("DimID") in _LETTERS}


def _descriptions(image: Any) -> list[Element]:
    """Of the channels, in the order in which they are stored."""
    found = image.xml_element.iterfind(f"{_DESCRIPTION}/Channels/ChannelDescription")
    return sorted(found, key=lambda channel: int(channel.get("BytesInc")))


def _steps(image: Any) -> dict[str, Quantity]:
    """A length runs from the first cell to the last, and is negative where a scan ran backwards."""
    steps = {}
    for letter, stated in _dimensions(image).items():
        gaps, unit = int(stated.attrib["NumberOfElements"]) - 1, unit_name(stated.get("Unit"))
        if gaps and unit:
            step = Quantity(abs(float(stated.attrib["Length"])) / gaps, unit)
            size = step.to("micrometer")
            steps[letter.lower()] = Quantity(size, "micrometer") if size else step
    return steps


def _position(image: Any, tile: int) -> dict[str, Quantity]:
    if (scan := image.tilescan) is not None and tile < len(scan.tiles):
        x, y, z = (scan.tiles[tile][f"pos_{axis}"] for axis in "xyz")
        x, y = -x if scan.flip_x else x, -y if scan.flip_y else y
        return micrometers(1e6, x=y if scan.swap_xy else x, y=x if scan.swap_xy else y, z=z)
    if (stage := image.xml_element.find("./Data/Image/Attachment//*[@StagePosX]")) is not None:
        return micrometers(1e6, x=stage.get("StagePosX"), y=stage.get("StagePosY"))
    return {}


def _channels(image: Any) -> list[Channel]:
    if "S" in image.dims and _descriptions(image)[0].get("ChannelTag") != "0":
        return list(RGBA[: image.sizes["S"]] * image.sizes.get("C", 1))
    # A single channel has no coordinate, and "Ch0" is what liffile calls one without a name.
    names = [None if re.fullmatch(r"Ch\d+", name) else name for name in image._channel_names]
    colors = [_COLORS.get(channel.get("LUTName", "").lower()) for channel in _descriptions(image)]
    return list(map(Channel, names, colors))
