"""Reductions of blocks of cells, without the GIL. All but `block_means` skip NaN, in float64.

Their `values` is a C-ordered float32 or float64 array of (outer, length, inner). Group g is the
positions from `edges[g]` up to `edges[g + 1]` on its middle axis, and each result has the shape
(outer, groups, inner). `weights` has the shape of `values`, and may be broadcast; None means 1.
"""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

_Floats: TypeAlias = NDArray[np.float64]

MOST_AVERAGED: int

def block_means(values: NDArray[Any], planes: int, rows: int, columns: int) -> NDArray[Any]:
    """The means of the whole blocks of this shape in a 3D array of uint8 or uint16.

    A block has at most `MOST_AVERAGED` cells. Halves are rounded to the even number.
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
