"""Whether two files mean the same values, or the same grid."""

import hashlib
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from shardwise.copying.block_size import run_of_cells
from shardwise.copying.dataset import Cells
from shardwise.format.geometry import Box, split_box, whole_box

_COMPARED_BYTES = 16 << 20


def digest_of(cells: Cells) -> bytes:
    """Equal for equal cells of one type and shape."""
    digest = hashlib.sha256()
    for box in _blocks(cells):
        values = np.asarray(cells[box])
        digest.update(
            repr(values.tolist()).encode() if values.dtype.kind in "TO" else values.tobytes()
        )
    return digest.digest()


def is_same_grid(one: Cells, other: Cells) -> bool:
    """Whether floats of one shape are equal to float32's precision.

    A grid that was computed has errors of the size of its largest number, even next to zero. A
    shift by a third of its spacing is never taken for one, however large its numbers are.
    """
    if one.dtype.kind != "f":
        return False
    for box in _blocks(one):
        ours, theirs = (np.asarray(cells[box], np.float64) for cells in (one, other))
        is_close = np.isclose(ours, theirs, rtol=0, atol=_slack(ours), equal_nan=True)
        if not (is_close.all() or _rounds_to(ours, theirs) or _rounds_to(theirs, ours)):
            return False
    return True


def _slack(grid: NDArray[np.float64]) -> NDArray[np.float64]:
    known = np.where(abs(grid) < 1e30, grid, np.nan)  # Larger numbers mark missing values.
    sizes = np.nan_to_num(abs(known))
    slack = sizes.max(initial=0) * float(np.finfo(np.float32).eps)
    steps = (abs(np.diff(known, axis=axis)) for axis in range(grid.ndim))
    if gaps := [step[step > 0] for step in steps if (step > 0).any()]:
        # On a curved grid, latitudes hardly change along one axis, or near a pole along any.
        spacing = max(map(np.median, gaps))
        finest = gaps[0].min() if grid.ndim == 1 else spacing
        slack = np.minimum(min(slack, 0.3 * spacing), finest / 10 + 1e-7 * sizes)
    return np.asarray(slack)


def _rounds_to(exact: NDArray[np.float64], rounded: NDArray[np.float64]) -> bool:
    with np.errstate(over="ignore"):
        return np.array_equal(exact.astype(np.float32), rounded, equal_nan=True)


def _blocks(cells: Cells) -> Iterator[Box]:
    return split_box(
        whole_box(cells.shape), run_of_cells(cells.shape, cells.dtype, _COMPARED_BYTES)
    )
