"""What an image's cells measure, and the OME-Zarr metadata that says so for a new image."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from shardwise.format import ome
from shardwise.format.documents import Document
from shardwise.format.geometry import Shape
from shardwise.hierarchy.upgrade_ome import whole_window
from shardwise.ome.units import Quantity

# For channels whose source names no colour. They stay apart when they are blended.
_COLORS = ("00FFFF", "FF00FF", "FFFF00", "FF0000", "00FF00", "0000FF")

Window = tuple[float, float]  # The values that are shown as black, and at full brightness.


@dataclass(frozen=True)
class Channel:
    label: str | None = None
    color: str | None = None  # Such as "00FF00".
    window: Window | None = None
    wavelength_id: str | None = None  # The name by which Fractal and ngio pick a channel.


RGBA = (
    Channel("red", "FF0000"),
    Channel("green", "00FF00"),
    Channel("blue", "0000FF"),
    Channel("alpha", "FFFFFF"),
)


@dataclass(frozen=True)
class Calibration:
    """Whatever is not known is left out. So is what an image has no axis for, when it is stored."""

    steps: Mapping[str, Quantity] = field(default_factory=dict)  # By "t", "z", "y" and "x".
    position: Mapping[str, Quantity] = field(default_factory=dict)  # Of the first cell, likewise.
    channels: Sequence[Channel] = ()


def image_keys(
    axes: Sequence[str],
    shapes: Sequence[Shape],
    dtype: np.dtype[Any],
    calibration: Calibration,
    name: str = "",
) -> Document:
    """What a new image has under "ome". Its levels are the arrays "0", "1"..., of these shapes."""
    steps = [_step(calibration, axis) for axis in axes]
    corner = [
        _shift(calibration.position.get(a), step) for a, step in zip(axes, steps, strict=True)
    ]
    first = ome.Level("0", tuple(float(step.value) for step in steps), tuple(corner))
    levels = tuple(
        first.coarsened(str(number), list(map(ome.shrinkage, shapes[0], shape)))
        for number, shape in enumerate(shapes)
    )
    named = tuple(ome.new_axis(axis, step.unit) for axis, step in zip(axes, steps, strict=True))
    keys = ome.dump_image(ome.Image(named, levels))
    keys["multiscales"][0] |= {"name": name} if name else {}
    return keys | channel_keys(calibration.channels, dtype)


def channel_keys(channels: Sequence[Channel], dtype: np.dtype[Any]) -> Document:
    """The "omero" key. A channel without a window shows the whole range of the type."""
    entries = []
    for number, channel in enumerate(channels):
        ends = dict(zip(("start", "end"), channel.window or (), strict=False))
        entry = {
            "label": channel.label or str(number),
            "color": channel.color or usual_color(number, len(channels)),
            "window": whole_window(ends, dtype),
            "active": True,
        }
        known = {"wavelength_id": channel.wavelength_id} if channel.wavelength_id else {}
        entries.append(entry | known)
    return {"omero": {"channels": entries}} if entries else {}


def padded(channels: Sequence[Channel], count: int) -> list[Channel]:
    """Exactly `count` channels, of which nothing is known past those given."""
    return [*channels, *[Channel()] * count][:count]


def with_samples(channels: Sequence[Channel], samples: Sequence[Channel]) -> list[Channel]:
    """Each channel once for each value of its pixels, as in "PAS red" and "PAS green"."""
    return [
        replace(sample, label=f"{channel.label or number} {sample.label or n}")
        for number, channel in enumerate(channels)
        for n, sample in enumerate(samples)
    ]


def usual_color(number: int, count: int) -> str:
    """For one of `count` channels that names none."""
    return _COLORS[number % len(_COLORS)] if count > 1 else "FFFFFF"


def _step(calibration: Calibration, axis: str) -> Quantity:
    step = calibration.steps.get(axis)
    return step if step and 0 < step.value < math.inf else Quantity(1.0)


def _shift(position: Quantity | None, step: Quantity) -> float:
    """A position means nothing along an axis whose cells have no size in a like unit."""
    shift = position.to(step.unit) if position else None
    return float(shift) if shift and math.isfinite(shift) else 0.0
