"""Blocks of cells that lie together in memory or in a file."""

from typing import Any

import numpy as np

from shardwise.format.geometry import Shape, c_strides

GAP_BYTES = 16 << 10  # Reading this much in vain costs about as much as one more call.


def run_of_cells(shape: Shape, dtype: np.dtype[Any], nbytes: int = GAP_BYTES) -> Shape:
    """The largest block of at most `nbytes` whose cells follow each other in C order."""
    strides = c_strides([max(1, n) for n in shape], dtype.itemsize)
    return tuple(max(1, min(n, nbytes // stride)) for n, stride in zip(shape, strides, strict=True))
