"""Lengths and durations, in the units that OME-Zarr names."""

import math
import re
import unicodedata
from contextlib import suppress
from numbers import Real
from typing import NamedTuple

from shardwise.errors import ArgumentError

# Each unit's size in micrometres or seconds, and its other spellings.
_LENGTHS = {
    "picometer": (1e-6, "pm"),
    "angstrom": (1e-4, "å", "ångström", "\\u00c5", "\\u212b"),
    "nanometer": (1e-3, "nm"),
    "micrometer": (1.0, "μm", "um", "micron", "\\u00b5m", "\\u03bcm"),
    "millimeter": (1e3, "mm"),
    "centimeter": (1e4, "cm"),
    "inch": (25_400.0, "in", "inches"),
    "foot": (304_800.0, "ft", "feet"),
    "meter": (1e6, "m"),
    "kilometer": (1e9, "km"),
}
_DURATIONS = {
    "picosecond": (1e-12, "ps"),
    "nanosecond": (1e-9, "ns"),
    "microsecond": (1e-6, "μs", "us", "\\u00b5s"),
    "millisecond": (1e-3, "ms", "msec"),
    "second": (1.0, "s", "sec", "secs"),
    "minute": (60.0, "min", "mins"),
    "hour": (3600.0, "h", "hr", "hrs"),
    "day": (86_400.0, "d"),
}
_UNITS = _LENGTHS | _DURATIONS
_NAMES = {
    spelling: name
    for name, (_, *others) in _UNITS.items()
    for spelling in (name, f"{name}s", *others)
} | {"microns": "micrometer"}
_QUANTITY = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*(.*)")


class Quantity(NamedTuple):
    value: float
    unit: str | None = None  # As `unit_name` gives it, or None if it is not known.

    def to(self, unit: str | None) -> float | None:
        """The value in another unit, or None if the two cannot be compared."""
        if unit == self.unit:
            return self.value
        for sizes in (_LENGTHS, _DURATIONS):
            if unit in sizes and self.unit in sizes:
                return self.value * float(sizes[self.unit][0]) / float(sizes[unit][0])
        return None

    def __str__(self) -> str:
        symbol = _UNITS[self.unit][1] if self.unit in _UNITS else self.unit or ""
        return f"{self.value:.6g} {'Å' if symbol == 'å' else symbol}".strip()


def unit_name(spelling: str | None) -> str | None:
    """OME-Zarr's name for a unit such as "µm", "microns" or "min", or None if it has none."""
    text = unicodedata.normalize("NFKC", spelling or "").strip()
    if text in ("Mm", "Ms", "Pm", "Ps"):  # Mega and peta, which are not milli and pico.
        return None
    return _NAMES.get(text.lower().replace("metre", "meter"))


def parse_step(given: object, axis: str) -> Quantity:
    """The step along t, z, y or x as a user gives it. A bare number is micrometres or seconds."""
    units, default = (_DURATIONS, "second") if axis == "t" else (_LENGTHS, "micrometer")
    value, spelling = math.nan, ""
    if isinstance(given, str) and (match := _QUANTITY.fullmatch(given.strip())):
        value, spelling = float(match[1]), match[2]
    elif isinstance(given, Real) and not isinstance(given, bool):
        with suppress(OverflowError):
            value = float(given)
    if not 0 < value < math.inf:
        example = "2.5 or '5 min'" if axis == "t" else "0.5 or '170 nm'"
        raise ArgumentError(f"scale: {axis} is {given!r}; expected a step above 0, like {example}.")
    if (unit := unit_name(spelling) if spelling else default) not in units:
        known = ", ".join(str(Quantity(1, name)).removeprefix("1 ") for name in units)
        raise ArgumentError(f"scale: {spelling!r} is no unit for {axis}; the units are {known}.")
    return Quantity(value, unit)
