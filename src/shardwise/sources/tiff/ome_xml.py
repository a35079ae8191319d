"""OME-XML in a TIFF file or beside it: the files of a set, and what it says of each image."""

import functools
import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np
import tifffile

from shardwise.errors import CorruptDataError
from shardwise.ome.calibration import Calibration, Channel
from shardwise.ome.units import Quantity, unit_name
from shardwise.sources.acquisition import time_step
from shardwise.sources.guards import blaming, refuse_entities
from shardwise.text import first_of

_STEPS = {axis: (f"PhysicalSize{axis.upper()}", "µm") for axis in "zyx"}
_STEPS["t"] = ("TimeIncrement", "s")
_OWN_UUID = re.compile(r"""<(?:\w+:)?OME\s[^>]*?\bUUID=["']([^"']+)""")
_UNSET_COLOR = "-2147483648"  # The default of older schemas.


def open_set(path: str) -> tuple[Any, str]:
    """Open a TIFF file that knows the whole set, and name the file that describes the set."""
    holder = path
    file, xml = _open_with_xml(path)
    if file is not None and (xml is None or file.is_mmstack):
        return file, path
    if file is not None:
        file.close()
    if (pointer := parse(xml or "").find("{*}BinaryOnly")) is not None:
        holder = _beside(path, pointer.attrib["MetadataFile"])
        if not os.path.isfile(holder):
            raise CorruptDataError(_lack(path, holder, "says what its planes are"))
        file, xml = _open_with_xml(holder)
        if file is not None:
            file.close()
    start, xml = _by_file_name(xml or "", holder, is_tiff=file is not None)
    return tifffile.TiffFile(start, omexml=xml), holder


def _open_with_xml(path: str) -> tuple[Any, str | None]:
    """A TIFF file with any OME-XML in it, or else None with the text of a companion file."""
    with open(path, "rb") as raw:
        is_text = raw.read(64).lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<")
    if is_text:
        refuse_entities(xml := Path(path).read_bytes().decode("utf-8-sig", "replace"), path)
        return None, xml
    # tifffile guesses the places of old ScanImage files' pages and misses the last. Only past 2 GB
    # is that needed.
    guess: dict[str, Any] = {"is_scanimage": False} if os.path.getsize(path) < 1 << 31 else {}
    file = tifffile.TiffFile(path, **guess)
    try:
        refuse_entities(file.pages.first.description, path)
    except BaseException:
        file.close()
        raise
    return file, file.ome_metadata


def _by_file_name(xml: str, holder: str, is_tiff: bool) -> tuple[str, str]:
    """The file to open, and XML in which each file's name is its UUID.

    tifffile tells files apart by UUIDs, which some writers repeat or leave out, and takes zeros
    for a file that is missing.
    """
    root = ElementTree.fromstring(xml)
    references = root.findall(".//{*}TiffData/{*}UUID")
    if is_tiff and not references:
        return holder, xml
    # A file that was renamed is known by its UUID, or by being the only one.
    names = {reference.get("FileName", "") for reference in references}
    own = {r.get("FileName", "") for r in references if r.text and r.text == root.get("UUID")}
    renamed = next((found for found in (own, names) if is_tiff and len(found) == 1), set())
    listed = {(r.text or "").strip(): r.get("FileName", "") for r in references}
    if len(listed) == len(names) > 1 and set(listed.values()) == names:
        _check_members(holder, {uuid: name for uuid, name in listed.items() if uuid}, renamed)
    for reference in references:
        name = reference.get("FileName", "")
        reference.text = os.path.basename(holder) if name in renamed else name
        reference.set("FileName", reference.text)
    paths = [_beside(holder, name) for name in dict.fromkeys(r.text or "" for r in references)]
    if not paths:
        raise CorruptDataError(f"{holder} names no TIFF file that holds its images.")
    if lost := [path for path in paths if not os.path.isfile(path)]:
        raise CorruptDataError(_lack(holder, lost[0], f"is one of the {len(paths)} files it lists"))
    start = holder if is_tiff else paths[0]
    root.set("UUID", os.path.basename(start))
    return start, ElementTree.tostring(root, "unicode")


def _check_members(holder: str, names: dict[str, str], renamed: set[str]) -> None:
    """Where each UUID has a name of its own, a file under that name should have that UUID."""
    strangers = []
    for uuid, name in names.items():
        if name in renamed or not os.path.isfile(path := _beside(holder, name)):
            continue
        with blaming(path), tifffile.TiffFile(path, is_ome=False) as file:
            found = _OWN_UUID.search(file.pages.first.description)
        if found and found[1] != uuid:
            if found[1] in names:
                raise CorruptDataError(
                    f"{path} was written as {names[found[1]]}, so its planes would be misplaced. "
                    "Give the files of the set the names that they were written with."
                )
            strangers.append(path)
    if strangers:
        warnings.warn(
            f"{holder} lists another UUID for {first_of(strangers)}, which may thus be from "
            "another acquisition. The files are joined by their names.",
            stacklevel=2,
        )


def _beside(path: str, name: str) -> str:
    return os.path.join(os.path.dirname(path), name)


def _lack(path: str, other: str, role: str) -> str:
    return (
        f"{path} belongs to a set of files, and {other}, which {role}, is missing. Put all in one "
        "folder, under the names that they were written with."
    )


@functools.lru_cache(1)
def parse(xml: str) -> Element:
    return ElementTree.fromstring(xml)


@functools.lru_cache(1)
def _images(xml: str) -> list[Element]:
    """Those with pixels in TIFF files."""
    return [i for i in parse(xml).iterfind("{*}Image") if i.find("*/{*}TiffData") is not None]


def image_of(file: Any, series: Any, path: str) -> Element | None:
    images = _images(file.ome_metadata)
    if len(images) == len(file.series):
        return images[int(file.series.index(series))]
    if series is file.series[0]:
        warnings.warn(
            f"{path} describes {len(images)} images, and has the pixels of {len(file.series)}.",
            stacklevel=2,
        )
    named = [image for image in images if image.get("Name") == series.name]
    return named[0] if len(named) == 1 else None


def named_image(xml: str, name: str) -> Element | None:
    """The image of that name, or else the first."""
    images = _images(xml)
    return next((i for i in images if i.get("Name") == name), images[0] if images else None)


def ome_calibration(image: Element, path: str) -> Calibration:
    pixels = image.findall("{*}Pixels")[0]
    planes = sorted(pixels.findall("{*}Plane"), key=_plane_index)
    steps = ome_steps(pixels.attrib)
    if "t" not in steps:
        firsts = (plane for plane in planes if _plane_index(plane)[1:] == (0, 0))
        times = filter(None, (_quantity(plane.attrib, "DeltaT", "s") for plane in firsts))
        steps |= time_step([time.to("second") or 0 for time in times], path)
    if "z" not in steps:
        stack = [plane for plane in planes if _plane_index(plane)[::2] == (0, 0)]
        steps |= _focus_step(stack, steps.get("x", Quantity(1)).unit)
    # The schema's default unit is the stage's own. Writers that name none mean micrometres.
    stated = [(plane.attrib, "Position") for plane in planes[:1]]
    stated += [(label.attrib, "") for label in image.findall("{*}StageLabel")]
    position = {
        axis: found
        for attributes, prefix in reversed(stated)
        for axis in "zyx"
        if (found := _quantity(attributes, prefix + axis.upper(), "µm"))
    }
    return Calibration(steps, position, list(map(_channel, pixels.findall("{*}Channel"))))


def _focus_step(stack: list[Element], unit: str | None) -> dict[str, Quantity]:
    """The step along z, if the positions of a stack's planes are evenly spaced.

    It has the pixels' `unit` if that is a length, since viewers take one unit for all of space.
    """
    unit = unit if Quantity(1, unit).to("meter") else "micrometer"
    positions = (_quantity(plane.attrib, "PositionZ", "µm") for plane in stack)
    gaps = np.diff(np.array([at and at.to(unit) for at in positions], float))
    is_whole = [_plane_index(plane)[1] for plane in stack] == list(range(len(stack)))
    if is_whole and len(gaps) and (abs(gaps - (step := gaps.mean())) < abs(step) / 10).all():
        return {"z": Quantity(float(f"{abs(step):.9g}"), unit)}
    return {}


def ome_steps(attributes: Mapping[str, Any]) -> dict[str, Quantity]:
    steps = {axis: _quantity(attributes, *names) for axis, names in _STEPS.items()}
    return {axis: step for axis, step in steps.items() if step and step.value > 0}


def _plane_index(plane: Element) -> tuple[int, ...]:
    return tuple(int(plane.get(f"The{axis}", 0)) for axis in "TZC")


def _quantity(attributes: Mapping[str, Any], name: str, unit: str) -> Quantity | None:
    if attributes.get(name) in (None, ""):
        return None
    return Quantity(float(attributes[name]), unit_name(attributes.get(f"{name}Unit", unit)))


def _channel(channel: Element) -> Channel:
    rgba = channel.get("Color", _UNSET_COLOR)  # With a sign.
    color = None if rgba == _UNSET_COLOR else f"{int(rgba) >> 8 & 0xFFFFFF:06X}"
    return Channel(channel.get("Name") or channel.get("Fluor"), color)
