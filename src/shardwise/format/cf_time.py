"""Times as CF stores them: a count of units since a date, in a calendar."""

import math
from collections.abc import Mapping
from datetime import timedelta
from posixpath import dirname, join
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwise.errors import ArgumentError, needs_extra
from shardwise.format.cf_units import usual_units
from shardwise.format.documents import to_json

_CALENDARS = {"gregorian": "standard", "365_day": "noleap", "366_day": "all_leap"}
_REAL_CALENDARS = {"standard", "proleptic_gregorian"}  # Both count the same days from 1970.
_UNITS = ("days", "hours", "minutes", "seconds", "milliseconds", "microseconds")
_SINCE_EPOCH = " since 1970-01-01"
# Times that floats held are not exact, and cftime rounds to microseconds.
_SLACK_NANOSECONDS = 2000


class Clock(NamedTuple):
    """Units of time, in nanoseconds. The origin counts from the calendar's 1970."""

    tick: int
    origin: int


def is_time(attributes: Mapping[str, Any]) -> bool:
    return " since " in str(attributes.get("units"))


def time_terms(attributes: Mapping[str, Any]) -> tuple[str, str]:
    """The units and the calendar, each in its usual spelling."""
    calendar = str(to_json(attributes.get("calendar", "standard"))).lower()
    units = str(to_json(attributes.get("units", "")))
    return units if is_time(attributes) else usual_units(units), _CALENDARS.get(calendar, calendar)


def with_inherited_units(variables: Mapping[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Attributes by path, where bounds have the units and calendar of their coordinate."""
    result = dict(variables)
    for path, attributes in variables.items():
        for key in attributes.keys() & {"bounds", "climatology"}:
            if (bounds := join(dirname(path), str(attributes[key]))) in variables:
                inherited = {n: attributes[n] for n in ("units", "calendar") if n in attributes}
                result[bounds] = inherited | variables[bounds]
    return result


def parse_clock(units: str, calendar: str, where: str) -> Clock:
    with needs_extra("xarray"):
        import cftime

    coarser = units.replace("nanosecond", "microsecond")  # cftime knows nothing finer.
    try:
        origin, following = cftime.num2date([0, 1], coarser, calendar)
        start = origin - origin.replace(
            year=1970, month=1, day=1, hour=0, minute=0, second=0, microsecond=0
        )
    except (ValueError, TypeError, IndexError) as error:
        raise ArgumentError(
            f"{where}: cannot count times in the units {units!r} of the calendar {calendar!r}."
        ) from error
    return Clock(_nanoseconds(following - origin) if coarser == units else 1, _nanoseconds(start))


def count_alike(units: str, calendar: str, other: str) -> bool:
    """Whether numbers mean the same days in two calendars, as in the real ones since 1582."""
    if not {calendar, other} <= _REAL_CALENDARS or not is_time({"units": units}):
        return False
    return parse_clock(units, calendar, "A time") == parse_clock(units, other, "A time")


def common_units(clocks: Mapping[str, Clock]) -> str:
    """Units that divide all of these, so that whole numbers stay whole. None is in nanoseconds."""
    finest = min(clocks, key=lambda units: clocks[units].tick)
    origin = clocks[finest].origin
    tick = math.gcd(*(n for clock in clocks.values() for n in (clock.tick, clock.origin - origin)))
    words = (word for word in _UNITS if not tick % _nanoseconds(timedelta(**{word: 1})))
    return f"{next(words)} {finest.split(maxsplit=1)[1]}"


def count_times(
    times: NDArray[Any],
    missing: NDArray[np.bool_],
    own: Mapping[str, Any],
    attributes: Mapping[str, Any],
    where: str,
) -> NDArray[Any]:
    """Dates, durations, or numbers in their `own` units, counted in the units of `attributes`."""
    units, calendar = time_terms(attributes)
    given, calendars = times[~missing], {calendar}
    if times.dtype.kind == "O":
        with needs_extra("xarray"):
            import cftime
        if not all(hasattr(date, "microsecond") for date in given):
            raise ArgumentError(f"{where}: these values are neither numbers nor dates.")
        calendars |= {getattr(date, "calendar", "standard") for date in given}
        clock = Clock(1000, 0)
        given = np.asarray(cftime.date2num(given.tolist(), f"microseconds{_SINCE_EPOCH}"), np.int64)
    elif times.dtype.kind in "mM":
        if np.datetime_data(times.dtype)[0] in "YM":  # These have no fixed length.
            given = given.astype(f"{times.dtype.kind}8[D]")
        unit, count = np.datetime_data(given.dtype)
        clock = Clock(int(np.timedelta64(count, unit) // np.timedelta64(1, "ns")), 0)  # type: ignore[call-overload]
        given = given.astype(np.int64)
        if times.dtype.kind == "M":
            calendars.add("standard")
        else:
            units += _SINCE_EPOCH
    else:
        clock = parse_clock(*time_terms(own), where)
        calendars.add(time_terms(own)[1])
    if len(calendars) > 1 and not calendars <= _REAL_CALENDARS:
        other = min(calendars - {calendar})
        raise ArgumentError(f"{where} has the calendar {calendar!r}, and these times {other!r}.")
    counts = _recounted(given, clock, parse_clock(units, calendar, where))
    result = np.zeros(times.shape, counts.dtype)
    result[~missing] = counts
    return result


def check_times_kept(
    counts: NDArray[Any], kept: NDArray[Any], attributes: Mapping[str, Any], where: str
) -> None:
    """Raise if storing has rounded the counts to other times."""
    units, calendar = time_terms(attributes)
    tick = parse_clock(units if is_time(attributes) else units + _SINCE_EPOCH, calendar, where).tick
    slack = min(_SLACK_NANOSECONDS / tick, 1e-3)
    if (moved := ~np.isclose(kept.astype(np.float64), counts, rtol=1e-15, atol=slack)).any():
        raise ArgumentError(
            f"{where}: the time {counts[moved][0]} ({units}) would be stored as {kept[moved][0]}. "
            "It needs finer units or a wider type."
        )


def _recounted(counts: NDArray[Any], old: Clock, new: Clock) -> NDArray[Any]:
    """Whole numbers stay exact wherever the new unit divides them."""
    terms = old.tick, old.origin - new.origin, new.tick
    factor, shift, divisor = (term // math.gcd(*terms) for term in terms)
    if counts.dtype.kind == "f":
        return (counts.astype(np.float64) * float(factor) + float(shift)) / float(divisor)
    exact = counts.astype(object) * factor + shift
    if (exact % divisor).any() or abs(exact).max(initial=0) // divisor >> 63:
        return np.array(exact / divisor, np.float64)
    return np.array(exact // divisor, np.int64)


def _nanoseconds(span: timedelta) -> int:
    return span // timedelta(microseconds=1) * 1000
