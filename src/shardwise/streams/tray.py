"""Where frames wait between the camera's thread and the writer's."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwise.format.geometry import Shape

# Enough for NumPy to ask for huge pages, which are much quicker to touch for the first time.
_TRAY_BYTES = 8 << 20


class Tray:
    """It is filled once. A writer that has fallen behind takes several frames as one array."""

    def __init__(self, plane: Shape, dtype: np.dtype[Any]) -> None:
        count = max(1, _TRAY_BYTES // (plane[0] * plane[1] * dtype.itemsize))
        self._planes = np.empty((count, *plane), dtype)
        self._filled = self._taken = 0

    @property
    def room(self) -> int:
        return len(self._planes) - self._filled

    def put(self, planes: NDArray[Any]) -> None:
        self._planes[self._filled : self._filled + len(planes)] = planes
        self._filled += len(planes)

    def take(self) -> NDArray[Any]:
        """The planes that have come since the last call, if any."""
        start, self._taken = self._taken, self._filled
        return self._planes[start : self._taken]
