"""Reductions of blocks of cells, without the GIL. All but `halved` skip NaN, in float64.

Their `values` is a C-ordered float32 or float64 array of (outer, length, inner). Group g is the
positions from `edges[g]` up to `edges[g + 1]` on its middle axis, and each result has the shape
(outer, groups, inner). `weights` has the shape of `values`, and may be broadcast; None means 1.
"""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

_Floats: TypeAlias = NDArray[np.float64]

def halved(values: NDArray[Any], planes: int, rows: int) -> NDArray[Any]:
    """The means of the whole blocks of `(planes, rows, 2)` in a 3D array of uint8 or uint16.

    `planes` and `rows` are 1 or 2. Halves are rounded to the even number.
    """

def sums(
    values: NDArray[Any], edges: NDArray[np.int64], weights: _Floats | None
) -> tuple[_Floats, _Floats]:
    """The sum of the weights, and that of the weighted values."""

def extremes(values: NDArray[Any], edges: NDArray[np.int64]) -> tuple[_Floats, _Floats]:
    """The least and the greatest value, or +inf and -inf for a group that has none."""

def spread(
    values: NDArray[Any], edges: NDArray[np.int64], weights: _Floats | None, means: _Floats
) -> _Floats:
    """The weighted sum of squared distances from each group's mean."""
