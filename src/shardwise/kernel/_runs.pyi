"""Labels as runs of equal cells, without the GIL.

The cells of a box count in C order. `stops` has the end of each run, and `objects` its value.
Runs that do not cover their box exactly are a ValueError.
"""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

_Runs: TypeAlias = tuple[NDArray[np.uint32], NDArray[Any]]

def runs_of(cells: NDArray[Any]) -> _Runs:
    """The stops and the objects of integers with any strides. Every row ends a run."""

def paint(
    stops: NDArray[np.uint32], objects: NDArray[np.uint32], ids: NDArray[Any], cells: NDArray[Any]
) -> None:
    """Fill the flat `cells` with `ids[objects]`. Both have the same unsigned type."""

def matches(one: _Runs, other: _Runs, match: float) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The pairs of objects, in two labellings of a box, whose intersection over union is above."""
