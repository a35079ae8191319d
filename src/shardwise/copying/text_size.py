"""How long an array's strings are, which its type does not tell."""

import math
import sys
from collections.abc import Iterable

import numpy as np

from shardwise.copying.any_array import dask_behind, stored_behind
from shardwise.copying.block_size import largest_block
from shardwise.copying.dataset import Cells
from shardwise.copying.sparse import Occupancy
from shardwise.format.dtypes import has_fixed_size
from shardwise.format.geometry import Box, grid_shape, split_box, whole_box

_PIECE_CELLS = 256
# What Python and NumPy keep for each string, beside its characters.
STRING_BYTES = 64


def text_nbytes(cells: Cells) -> int:
    """The mean size of a string in the chunk where that is largest, or 0 for other types.

    Compression hides the lengths and a sample misses the long ones, so every chunk is read. A Dask
    array is not, since that would compute it twice.
    """
    if has_fixed_size(cells.dtype) or 0 in cells.shape or dask_behind(cells) is not None:
        return 0
    pieces = (np.asarray(cells[box]) for box in _pieces(cells))
    means = (sum(map(sys.getsizeof, piece.flat)) // piece.size for piece in pieces)
    return max(0, max(means, default=0) - sys.getsizeof(""))


def layout_dtype(dtype: np.dtype[np.generic], text_nbytes: int) -> np.dtype[np.generic]:
    """A type to plan chunks with. Text costs much for each chunk, so its chunks are larger."""
    return np.dtype((np.void, text_nbytes // 8)) if text_nbytes > 8 * dtype.itemsize else dtype


def _pieces(cells: Cells) -> Iterable[Box]:
    shape, chunks = cells.shape, cells.chunks
    if shape and (source := stored_behind(cells)):
        return Occupancy.of(source).blocks(whole_box(shape), shape, chunks)
    counts = largest_block(grid_shape(shape, chunks), _PIECE_CELLS // math.prod(chunks))
    return split_box(whole_box(shape), [n * chunk for n, chunk in zip(counts, chunks, strict=True)])
