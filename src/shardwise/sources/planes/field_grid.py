"""Whether fields of view tile a grid, by their stage positions."""

from collections.abc import Mapping, Sequence

import numpy as np

from shardwise.format.geometry import Shape
from shardwise.ome.units import Quantity
from shardwise.sources.corrections import in_micrometers


def grid_places(
    positions: Sequence[Mapping[str, Quantity]],
    steps: Mapping[str, Quantity],
    shape: Shape,
    position_error: float,
) -> list[Shape] | None:
    """The row and column of each field, or None if they overlap, lie apart or have no position.

    A grid may have empty places, as at the corners of a round well, but fewer than it has fields.
    `shape` is that of a field's plane, and `position_error` is in micrometres.
    """
    known = [in_micrometers(lengths) for lengths in (steps, *positions)]
    if not all("y" in lengths and "x" in lengths for lengths in known):
        return None
    pixel, *corners = np.array([[lengths[axis].value for axis in "yx"] for lengths in known])
    offsets = np.array(corners) - np.min(corners, axis=0)
    places = np.rint(offsets / (pixel * shape))
    is_tiled = (
        abs(offsets - places * pixel * shape) <= np.maximum(pixel / 2, position_error)
    ).all()
    is_dense = (places.max(axis=0) + 1).prod() < 2 * len(places)
    if not is_tiled or not is_dense or len(np.unique(places, axis=0)) < len(places):
        return None
    return [(int(row), int(column)) for row, column in places]
