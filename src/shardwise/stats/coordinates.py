"""The labels of an axis: where they pass into another period or degree, and what matches them."""

import re
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwise.engine.stored_array import StoredArray
from shardwise.errors import ArgumentError, needs_extra
from shardwise.format.cached import cached_property
from shardwise.format.cf import decoding_of
from shardwise.format.cf_time import is_time, parse_clock, time_terms
from shardwise.format.documents import is_array
from shardwise.format.selection import Indices
from shardwise.nodes.documents import find_node
from shardwise.stats.format.stats_group import read_all
from shardwise.stats.reductions import Weights, parse_weights

HOUR, DAY, MONTH = 3600, 86_400, 2_629_800
# By pandas' names: the length of a period in seconds, on average.
PERIODS = {"h": HOUR, "D": DAY, "MS": MONTH, "QS": 3 * MONTH, "QS-DEC": 3 * MONTH, "YS": 12 * MONTH}
# A label that was rounded to just below an edge still lies on it.
_SLACK_SECONDS, _SLACK_DEGREES = 1e-3, 5e-5


def neighbour(data: StoredArray, name: str) -> StoredArray | None:
    """An array in the same group, such as a coordinate."""
    parent = data.store.parent()
    if parent is None or not is_array(document := find_node(store := parent.child(name)) or {}):
        return None
    return StoredArray.of(store, document)


def matching_order(theirs: NDArray[Any], ours: NDArray[Any]) -> Indices | None:
    """What puts labels in our order, if they are ours. They may be rounded to another type."""
    order = theirs.argsort(kind="stable")[ours.argsort(kind="stable").argsort()]
    are_floats = ours.dtype.kind == theirs.dtype.kind == "f"
    same = np.isclose(theirs[order], ours, 1e-6, 1e-6) if are_floats else theirs[order] == ours
    return order if same.all() else None


def weights_for(data: StoredArray, given: Any) -> Weights:
    """As in xarray, weights that have labels go to the cells with those labels."""
    shape, names = data.geometry.shape, data.metadata.dimension_names

    def aligned(weights: Any) -> Any:
        for dim, index in getattr(weights, "indexes", {}).items():
            if dim not in (names or ()) or index.dtype.kind not in "iuf":
                continue
            stored = neighbour(data, dim)
            if stored is None or stored.geometry.shape != index.shape:
                continue
            if (ours := read_all(stored)).dtype.kind not in "iuf":
                continue
            ours = decoding_of(stored).floats(ours)
            if (order := matching_order(index.values.astype(np.float64), ours)) is None:
                warnings.warn(
                    f"weights: they have other labels on {dim} than {data.store}, and are taken "
                    "in the order that they have.",
                    stacklevel=2,
                )
            else:
                weights = weights.isel({dim: order})
        return weights

    if isinstance(given, Mapping):
        return parse_weights({key: aligned(each) for key, each in given.items()}, shape, names)
    return parse_weights(aligned(given), shape, names)


class Coordinate:
    """It is read when first needed. An axis whose labels cannot serve raises ArgumentError."""

    def __init__(self, data: StoredArray, axis: int) -> None:
        names = data.metadata.dimension_names
        self._data, self._length = data, data.geometry.shape[axis]
        self._name = names[axis] if names else None
        self._what = f"the axis {self._name or axis!r} of {data.store}"

    def starts(self, rule: str) -> Indices:
        """The first cell of each block, by a rule such as "MS", "5D" or "0.5deg"."""
        in_degrees = re.fullmatch(r"(\d*\.?\d+)\s*(?:deg|degrees?|°)", rule)
        in_time = re.fullmatch(r"([1-9]\d{0,5})?(.+)", rule)
        if in_degrees and (step := float(in_degrees[1])):
            numbers = (self._degrees + _SLACK_DEGREES) // step
        elif in_time and in_time[2] in PERIODS:
            count, seconds = int(in_time[1] or 1), PERIODS[in_time[2]]
            if seconds < MONTH:
                numbers = self.seconds // (count * seconds)
            else:
                numbers = (self._months + (in_time[2] == "QS-DEC")) // (count * seconds // MONTH)
        else:
            raise ArgumentError(
                f"block: {rule!r} is not a number of cells, a period ({', '.join(PERIODS)}) or "
                "a number of degrees such as '1deg'."
            )
        return np.flatnonzero(np.diff(numbers, prepend=np.nan) != 0)

    @cached_property
    def seconds(self) -> NDArray[np.float64]:
        """Since 1970 in the axis's own calendar."""
        values, attributes = self._labels
        if values.dtype.kind == "M":
            seconds = (values.astype("M8[ms]") - np.datetime64(0, "ms")) / np.timedelta64(1, "s")
        elif values.dtype.kind == "f" and is_time(attributes):
            clock = parse_clock(*time_terms(attributes), f"block: {self._what} has no dates")
            seconds = values * (clock.tick / 1e9) + clock.origin / 1e9
        else:
            raise ArgumentError(f"block: a calendar block needs dates, and {self._what} has none.")
        if (wrong := ~np.isfinite(seconds) | (np.diff(seconds, prepend=-np.inf) < 0)).any():
            raise ArgumentError(
                f"block: a calendar block needs sorted times, and on {self._what} step "
                f"{wrong.argmax()} is missing or lies before the one that it follows."
            )
        return np.asarray(seconds + _SLACK_SECONDS)

    @cached_property
    def _months(self) -> Indices:
        with needs_extra("xarray"):
            import cftime

        days, counts = np.unique(self.seconds // DAY, return_counts=True)
        try:
            dates = cftime.num2date(days, "days since 1970-01-01", time_terms(self._labels[1])[1])
        except (OverflowError, ValueError) as error:
            raise ArgumentError(f"block: the times on {self._what} are no dates: {error}") from None
        return np.array([12 * date.year + date.month - 1 for date in dates], np.int64).repeat(
            counts
        )

    @cached_property
    def _degrees(self) -> NDArray[np.float64]:
        values, attributes = self._labels
        units = str(attributes.get("units", "degrees"))
        if values.dtype.kind != "f" or not units.lower().startswith("deg"):
            raise ArgumentError(f"block: the labels of {self._what} are not in degrees.")
        steps = np.diff(np.unwrap(values, period=360))
        if not ((steps > 0).all() or (steps < 0).all()):
            raise ArgumentError(f"block: the degrees on {self._what} are not sorted.")
        return values

    @cached_property
    def _labels(self) -> tuple[NDArray[Any], dict[str, Any]]:
        """Numbers come decoded, as float64."""
        stored = neighbour(self._data, self._name) if self._name else None
        if stored is None or len(stored.geometry.shape) != 1:
            raise ArgumentError(
                f"block: {self._what} has no coordinate beside it, and so no dates or degrees. "
                "Give its block as a number of cells."
            )
        if len(values := read_all(stored)) < self._length:
            raise ArgumentError(
                f"block: {stored.store} has {len(values)} labels for {self._length} cells."
            )
        if values.dtype.kind in "iuf":
            values = decoding_of(stored).floats(values).astype(np.float64)
        return values[: self._length], dict(stored.metadata.document.get("attributes") or {})
