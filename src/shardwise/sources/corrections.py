"""What a user says of a source: its axes, its pixel sizes and the names of its channels."""

import math
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from shardwise.errors import ArgumentError
from shardwise.format.ome import AXIS_ORDER
from shardwise.ome.calibration import RGBA, Calibration, Channel, padded, with_samples
from shardwise.ome.units import Quantity, parse_step
from shardwise.sources.image import (
    SAMPLES,
    SourceImage,
    arranged,
    in_ome_order,
    without_single_axes,
)


@dataclass(frozen=True)
class Corrections:
    axes: tuple[str, ...] | None = None
    steps: Mapping[str, Quantity] = field(default_factory=dict)
    labels: tuple[str, ...] | None = None
    along: str | None = None  # The dimension that joins netCDF or HDF5 files that differ in it.

    @classmethod
    def parse(cls, axes: Any, scale: Any, channels: Any) -> "Corrections":
        return cls(_parse_axes(axes), _parse_scale(scale), _parse_labels(channels))

    def __bool__(self) -> bool:
        return bool(self.axes or self.steps or self.labels)

    def applied(self, image: SourceImage) -> SourceImage:
        """The image as the user says it is, without the axes of length 1 that they did not name."""
        if image.is_thumbnail:
            return without_single_axes(image)
        stated, image = image.axes, self.named(image)
        if not self.steps and not self.labels:
            return image
        if (ordered := in_ome_order(image)) is None:
            raise ArgumentError(
                f"{image.where} has the axes {', '.join(image.axes)}, which are too many for an "
                "image, so it takes no scale or channels."
            )
        self.check_steps({*stated, *ordered.axes}, image.where)
        calibration = self.calibrated(ordered.calibration, channel_count(ordered), image.where)
        return replace(ordered, calibration=calibration)

    def named(self, image: SourceImage) -> SourceImage:
        """`axes` may name the axes of length 1, which then stay, or leave them all out."""
        if not self.axes or len(self.axes) != len(image.axes):
            image = without_single_axes(image)
        if not self.axes:
            return image
        if image.is_interleaved and self.axes[-2:] != tuple(image.axes[-2:]):
            *outer, samples, rows, columns = range(len(image.axes))
            order = [*outer, rows, columns, samples]
            image = arranged(image, order, [image.axes[n] for n in order])
        stated = ", ".join(image.axes)
        self.check_rank(image.levels[0].shape, image.where, stated)
        plane = {b for a, b in zip(image.axes, self.axes, strict=True) if a in ("y", "x")}
        if plane - {"y", "x"} and sorted(image.axes) == sorted(self.axes):
            # The result's order, which `info` shows, is easily taken for the file's.
            warnings.warn(
                f"axes: {image.where} says that it stores {stated}, in this order. As "
                f"{''.join(self.axes)!r}, its rows or columns become another axis.",
                stacklevel=2,
            )
        renamed = replace(image, axes=self.axes, is_interleaved=False)
        is_alike = channel_count(renamed) == channel_count(image)
        channels = (is_alike and image.calibration.channels) or _colors(renamed)
        return replace(renamed, calibration=replace(image.calibration, channels=channels))

    def calibrated(self, stated: Calibration, count: int, where: str) -> Calibration:
        """Of an image with `count` channels."""
        steps, channels = {**stated.steps, **self.steps}, stated.channels
        lengths = {axis: step for axis, step in steps.items() if axis != "t" and step.unit}
        if self.steps and len({step.unit for step in lengths.values()}) > 1:
            steps |= in_micrometers(lengths)  # Viewers take one unit for all of space.
        if {"y", "x"} & self.steps.keys() and (unknown := {"y", "x"} - steps.keys()):
            warnings.warn(
                f"scale: {where} states no size along {unknown.pop()}. Give both y and x.",
                stacklevel=2,
            )
        if self.labels:
            self.check_labels(count, where)
            self.warn_of_moved_labels([channel.label for channel in channels], where)
            pairs = zip(padded(channels, count), self.labels, strict=True)
            channels = [replace(channel, label=name) for channel, name in pairs]
        return replace(stated, steps=steps, channels=channels)

    def check_rank(self, shape: Sequence[int], where: str, stated: str = "") -> None:
        if self.axes and len(self.axes) != len(shape):
            named = f" and the axes {stated}" if stated else ""
            raise ArgumentError(
                f"axes: {''.join(self.axes)!r} names {len(self.axes)} axes, and {where} has "
                f"{len(shape)}, with the shape {tuple(shape)}{named}."
            )

    def check_steps(self, axes: Collection[str], where: str) -> None:
        if absent := [axis for axis in self.steps if axis not in axes]:
            raise ArgumentError(
                f"scale: {where} has no axis {absent[0]}. If another axis is meant, name it with "
                "axes."
            )

    def check_labels(self, count: int, where: str) -> None:
        if self.labels and len(self.labels) != count:
            raise ArgumentError(
                f"channels: {where} has {count}, and the names given are {list(self.labels)}. If "
                "another axis holds the channels, name it with axes."
            )

    def warn_of_moved_labels(self, stated: Sequence[str | None], where: str) -> None:
        """A name that the source gives to another channel suggests that an order was meant."""
        known = [name and name.lower() for name in stated]
        for label, own in zip(self.labels or (), known, strict=False):
            if label.lower() != own and label.lower() in known and not label.isdecimal():
                warnings.warn(
                    f"channels: {where} has {list(stated)}, in this order. They are renamed and "
                    f"not moved, so {label!r} now names another channel.",
                    stacklevel=2,
                )
                return


def _colors(image: SourceImage) -> Sequence[Channel]:
    """The channels of an image whose samples are red, green and blue."""
    lengths = dict(zip(image.axes, image.levels[0].shape, strict=True))
    if lengths.get(SAMPLES) not in (3, 4):
        return ()
    colors, count = RGBA[: lengths[SAMPLES]], lengths.get("c", 1)
    return colors if count == 1 else with_samples(padded((), count), colors)


def channel_count(image: SourceImage) -> int:
    lengths = zip(image.axes, image.levels[0].shape, strict=True)
    return math.prod(length for axis, length in lengths if axis in ("c", SAMPLES))


def in_micrometers(lengths: Mapping[str, Quantity]) -> dict[str, Quantity]:
    """Those that can be."""
    values = {axis: length.to("micrometer") for axis, length in lengths.items()}
    return {axis: Quantity(v, "micrometer") for axis, v in values.items() if v is not None}


def _parse_axes(given: Any) -> tuple[str, ...] | None:
    if given is None:
        return None
    letters = [str(letter).lower() for letter in given] if isinstance(given, Iterable) else []
    axes = tuple(letter for letter in letters if letter not in ", ")
    if not axes or len(set(axes)) < len(axes) or set(axes) - {*AXIS_ORDER, SAMPLES}:
        raise ArgumentError(
            f"axes is {given!r}; expected one of t, c, z, y and x for each axis, each at most "
            "once, such as 'zcyx'."
        )
    return axes


def _parse_scale(given: Any) -> dict[str, Quantity]:
    if given is None:
        return {}
    names = [str(axis).strip().lower() for axis in given] if isinstance(given, Mapping) else [""]
    if set(names) - set("tzyx") or len(set(names)) < len(names):
        raise ArgumentError(
            f"scale is {given!r}; expected a step for some of t, z, y and x, each at most once, "
            "such as {'z': 0.5, 'y': '170 nm', 'x': '170 nm'}."
        )
    return {axis: parse_step(step, axis) for axis, step in zip(names, given.values(), strict=True)}


def _parse_labels(given: Any) -> tuple[str, ...] | None:
    if given is None:
        return None
    is_list = isinstance(given, Iterable) and not isinstance(given, str | Mapping | set)
    labels = tuple(given) if is_list else (given,)
    if not labels or not all(isinstance(label, str) and label.strip() for label in labels):
        raise ArgumentError(f"channels is {given!r}; expected names such as ['DAPI', 'GFP'].")
    if len(set(labels)) < len(labels):
        raise ArgumentError(f"channels: {list(labels)} gives two channels the same name.")
    return tuple(map(str, labels))
