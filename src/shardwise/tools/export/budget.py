"""What an export may hold in memory."""

import math

from shardwise.copying.dataset import Cells
from shardwise.copying.text_size import STRING_BYTES, text_nbytes
from shardwise.errors import ArgumentError
from shardwise.format.dtypes import has_fixed_size
from shardwise.text import format_size

# A chunk is held as it is stored, decoded, cut out and encoded.
_COPIES = 4
_ALWAYS_ALLOWED = 32 << 20  # Within what a process may take on top of the budget.


def chunk_memory(cells: Cells, memory: int, where: str) -> int:
    """What one of the source's chunks takes. A budget that cannot hold it is refused."""
    text = 0 if has_fixed_size(cells.dtype) else STRING_BYTES + text_nbytes(cells)
    least = _COPIES * math.prod(cells.chunks) * (cells.dtype.itemsize + text)
    if least > max(memory, _ALWAYS_ALLOWED):
        raise ArgumentError(
            f"Exporting {where} needs {format_size(1.01 * least)} of memory, and "
            f"{format_size(memory)} are allowed: its chunks are {tuple(cells.chunks)}. "
            "Allow more memory."
        )
    return least
