"""NumPy's .npy files."""

import numpy as np

from shardwise.copying.dataset import ArrayNode, Cells, Dataset
from shardwise.errors import ArgumentError, CorruptDataError
from shardwise.sources.joined import Arranged, Joined
from shardwise.sources.raw_array import RawArray


def open_npy(paths: list[str]) -> Dataset:
    """Several files are stacked along a new first axis."""
    first, *_ = parts = list(map(_open_file, paths))
    for path, part in zip(paths, parts, strict=True):
        if (part.shape, part.dtype) != (first.shape, first.dtype):
            raise ArgumentError(
                f"Cannot stack {path}, which is {part.shape} {part.dtype}, "
                f"with {paths[0]}, which is {first.shape} {first.dtype}."
            )
    order = (None, *range(len(first.shape)))
    cells = Joined([Arranged(part, order) for part in parts], 0) if len(parts) > 1 else first
    return Dataset({"": ArrayNode(cells)})


def _open_file(path: str) -> Cells:
    try:
        mapped = np.lib.format.open_memmap(path, "r")  # Only to learn where the cells lie.
    except (ValueError, SyntaxError) as error:
        raise CorruptDataError(f"Cannot read {path} as an array of NumPy: {error}") from error
    if mapped.flags.c_contiguous:
        return RawArray(path, mapped.offset, mapped.shape, mapped.dtype)
    stored = RawArray(path, mapped.offset, mapped.shape[::-1], mapped.dtype)
    return Arranged(stored, tuple(reversed(range(mapped.ndim))))
