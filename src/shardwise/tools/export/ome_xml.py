"""The OME-XML that describes one image in one TIFF file."""

import math
import re
import uuid
import warnings
from collections.abc import Mapping, Sequence
from xml.etree.ElementTree import Element, SubElement, tostring

from shardwise.format.geometry import Shape
from shardwise.format.ome import AXIS_ORDER, ChannelDisplay
from shardwise.ome.units import Quantity

_NAMESPACE = "http://www.openmicroscopy.org/Schemas/OME/2016-06"
_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")

# The schema's names, by NumPy's.
PIXEL_TYPES = {
    **{f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32)},
    "float32": "float",
    "float64": "double",
    "complex64": "complex",
    "complex128": "double-complex",
}


def describe_image(
    name: str,
    shape: Shape,
    dtype: str,
    steps: Mapping[str, Quantity],
    position: Mapping[str, float],
    channels: Sequence[ChannelDisplay],
) -> bytes:
    """`shape` is that of t, c, z, y and x. A position has the unit of its axis's step."""
    schema = {
        "xmlns": _NAMESPACE,
        "xmlns:xsi": "http://www.w3.org/2001/XMLSchema-instance",
        "xsi:schemaLocation": f"{_NAMESPACE} {_NAMESPACE}/ome.xsd",
    }
    root = Element("OME", schema, UUID=uuid.uuid4().urn, Creator="shardwise")
    image = SubElement(root, "Image", {"ID": "Image:0"} | _named(name))
    sizes = {f"Size{axis}": str(n) for axis, n in zip(AXIS_ORDER.upper(), shape, strict=True)}
    stage: dict[str, str] = {}
    for axis, step in steps.items():
        if (unit := _symbol(axis, step)) and 0 < step.value < math.inf:
            key = "TimeIncrement" if axis == "t" else f"PhysicalSize{axis.upper()}"
            sizes |= {key: repr(step.value), f"{key}Unit": unit}
            if axis != "t" and position[axis]:
                stage |= {axis.upper(): repr(position[axis]), f"{axis.upper()}Unit": unit}
        elif step != Quantity(1):
            warnings.warn(f"OME-TIFF cannot hold a step of {step} along {axis}.", stacklevel=2)
    if stage:
        SubElement(image, "StageLabel", stage, Name="origin")
    pixels = SubElement(
        image, "Pixels", sizes, ID="Pixels:0", DimensionOrder="XYZCT", Type=PIXEL_TYPES[dtype]
    )
    for number in range(shape[1]):
        channel = channels[number] if number < len(channels) else ChannelDisplay()
        known = _named(channel.name)
        if channel.color:
            rgba = bytes.fromhex(f"{channel.color[1:]}ff")
            known["Color"] = str(int.from_bytes(rgba, signed=True))
        SubElement(pixels, "Channel", known, ID=f"Channel:0:{number}", SamplesPerPixel="1")
    SubElement(pixels, "TiffData", IFD="0", PlaneCount=str(math.prod(shape[:3])))
    # TIFF's text is ASCII, so other characters become references.
    return b'<?xml version="1.0" encoding="UTF-8"?>' + bytes(tostring(root, "us-ascii"))


def _named(name: str | None) -> dict[str, str]:
    return {"Name": _NOT_XML.sub("\ufffd", name)} if name else {}


def _symbol(axis: str, step: Quantity) -> str | None:
    """Without a unit, readers would take a length for micrometres."""
    if step.to("second" if axis == "t" else "meter") is not None:
        symbol = str(Quantity(1, step.unit)).removeprefix("1 ")
        return symbol.replace("\N{GREEK SMALL LETTER MU}", "\N{MICRO SIGN}")
    return "reference frame" if axis != "t" and step.value != 1 else None
