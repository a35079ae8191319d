"""Uncompressed arrays within files. They are read, not mapped, so a short file is an error."""

import os
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwise.copying.block_size import GAP_BYTES, run_of_cells
from shardwise.errors import CorruptDataError
from shardwise.format.geometry import Box, Shape, box_shape, c_strides

_BUFFER_BYTES = 2 << 20


@dataclass(frozen=True)
class RawArray:
    """Cells in C order, from `offset` on."""

    path: str
    offset: int
    shape: Shape
    stored_dtype: np.dtype[Any]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.stored_dtype.newbyteorder("=")

    @property
    def chunks(self) -> Shape:
        return run_of_cells(self.shape, self.dtype)

    def __getitem__(self, box: Box) -> NDArray[Any]:
        out = np.empty(box_shape(box), self.stored_dtype)
        if out.size:
            with open(self.path, "rb", buffering=0) as file:
                if box:
                    self._fill(file.fileno(), box, out)
                else:
                    read_into(file.fileno(), self.offset, out, self.path)
        return out.astype(self.dtype, copy=False)

    def _fill(self, fd: int, box: Box, out: NDArray[Any]) -> None:
        """Seek along the first axes, and read whole rows of the others."""
        strides = c_strides(self.shape, out.itemsize)
        axis = max(
            axis
            for axis, stride in enumerate(strides)
            if axis == 0
            or strides[axis - 1] > _BUFFER_BYTES
            or (self.shape[axis] - out.shape[axis]) * stride > GAP_BYTES
        )
        row, step = self.shape[axis + 1 :], max(1, _BUFFER_BYTES // strides[axis])
        corner = self.offset + sum(box[a].start * strides[a] for a in range(axis + 1))
        for index in np.ndindex(out.shape[:axis]):
            start = corner + sum(n * stride for n, stride in zip(index, strides, strict=False))
            if out.shape[axis + 1 :] == row:
                read_into(fd, start, out[index], self.path)
                continue
            for at in range(0, out.shape[axis], step):
                part = out[index][at : at + step]
                rows = np.empty((len(part), *row), out.dtype)
                read_into(fd, start + at * strides[axis], rows, self.path)
                part[...] = rows[:, *box[axis + 1 :]]


def read_into(fd: int, offset: int, out: NDArray[Any], path: str) -> None:
    rest = memoryview(out.reshape(-1).view(np.uint8).data)
    while rest:
        if not (count := os.preadv(fd, [rest], offset)):
            raise cut_short(path, offset + len(rest))
        rest, offset = rest[count:], offset + count


def check_size(path: str, needed: int) -> None:
    if os.path.getsize(path) < needed:
        raise cut_short(path, needed)


def cut_short(path: str, needed: int) -> CorruptDataError:
    return CorruptDataError(
        f"{path} has {os.path.getsize(path):,} bytes, but its data needs at least {needed:,}. "
        "It is cut short; copy it again."
    )
