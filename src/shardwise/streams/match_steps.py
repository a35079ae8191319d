"""Tell new steps from stored ones by their coordinate."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwise.errors import ArgumentError
from shardwise.format.selection import Indices

# Times that were counted anew in other units may be off by a few of float64's last digits.
_SLACK = 1e-14


def check_steps(given: NDArray[Any], where: str, describe: Callable[[Any], str]) -> None:
    if (given != given).any():
        raise ArgumentError(
            f"{where} has a missing value, and steps are known by their coordinate."
        )
    labels, counts = np.unique(given, return_counts=True)
    if (counts > 1).any():
        raise ArgumentError(
            f"{where} has the step {describe(labels[counts > 1][0])} more than once. Give only the "
            "version that is to be stored."
        )


def place_steps(
    stored: NDArray[Any],
    given: NDArray[Any],
    rounding: NDArray[Any],
    where: str,
    describe: Callable[[Any], str],
) -> Indices:
    """The index that each given step has, or will get after the stored ones.

    Numbers go on in the direction of the stored ones. Names have none, and stay in their order.
    `rounding` is how far each given step may lie from the one that it stands for.
    """
    places = np.full(len(given), -1, np.int64)
    if len(stored):
        order = np.argsort(stored, kind="stable")
        after = np.searchsorted(stored[order], given)
        sides = order[np.maximum(after - 1, 0)], order[np.minimum(after, len(stored) - 1)]
        for near in sides:
            is_known = stored[near] == given
            if given.dtype == np.float64:
                is_known |= np.isclose(stored[near], given, rtol=_SLACK, atol=0) & (places < 0)
            places[is_known] = near[is_known]
        for near in sides if rounding.any() else ():
            is_near = (abs(stored[near] - given.astype(np.float64)) < rounding) & (places < 0)
            spacing = np.diff(stored[order]).min() if len(stored) > 1 else 0
            if (unsure := is_near & (rounding > spacing / 10)).any():
                raise ArgumentError(
                    f"The step {describe(given[unsure][0])} may be the stored "
                    f"{describe(stored[near][unsure][0])} of {where}, rounded, or a new one. Give "
                    "the source's coordinate the stored type and units."
                )
            places[is_near] = near[is_near]
    new = np.flatnonzero(places < 0)
    if given.dtype.kind in "iufmM" and len(new):
        falls = len(stored) > 1 and (stored[1:] < stored[:-1]).all()
        new = new[np.argsort(given[new])][:: -1 if falls else 1]
        first = given[new[0]]
        if len(stored) and (first > stored.min() if falls else first < stored.max()):
            side = "between" if stored.min() < first < stored.max() else "before the"
            raise ArgumentError(
                f"The step {describe(first)} falls {side} stored ones of {where}, which end with "
                f"{describe(stored[-1])}. Steps can be added only at the end."
            )
    places[new] = len(stored) + np.arange(len(new))
    return places
