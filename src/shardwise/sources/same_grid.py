"""Whether two files mean the same values, or the same grid."""

import hashlib
from collections.abc import Iterator

import numpy as np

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
    shift by a tenth of its spacing is never taken for one.
    """
    if one.dtype.kind != "f":
        return False
    for box in _blocks(one):
        ours, theirs = (np.asarray(cells[box], np.float64) for cells in (one, other))
        is_known = abs(ours) < 1e30  # Larger numbers mark missing values.
        slack = abs(ours[is_known]).max(initial=0) * float(np.finfo(np.float32).eps)
        if ours.ndim == 1:
            gaps = abs(np.diff(ours[is_known]))
            slack = np.minimum(slack, gaps[gaps > 0].min(initial=np.inf) / 10 + 1e-7 * abs(ours))
        is_close = np.isclose(ours, theirs, rtol=0, atol=np.nan_to_num(slack), equal_nan=True)
        if not is_close.all():
            return False
    return True


def _blocks(cells: Cells) -> Iterator[Box]:
    return split_box(
        whole_box(cells.shape), run_of_cells(cells.shape, cells.dtype, _COMPARED_BYTES)
    )
