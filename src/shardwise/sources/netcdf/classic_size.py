"""The length that a netCDF 3 file needs. The library reads zeros past the end of a short one."""

import math
import os
from typing import BinaryIO

from shardwise.sources.raw_array import cut_short

# By the number of a type, from NC_BYTE to NC_UINT64.
_TYPE_BYTES = dict(enumerate([1, 1, 2, 4, 4, 8, 1, 2, 4, 8, 8], start=1))


def needed_bytes(path: str) -> int:
    """Where the last value ends, by a header that the library has already accepted."""
    with open(path, "rb") as file:
        header = _Header(file)
        records = header.count()
        lengths = [header.dimension() for _ in header.items()]  # The unlimited one has 0.
        header.skip_attributes()
        variables = [header.variable(lengths) for _ in header.items()]
    fixed = [start + nbytes for start, nbytes, grows in variables if not grows]
    growing = [(start, nbytes) for start, nbytes, grows in variables if grows and records]
    # Each record holds a part of every growing variable. A lone variable's is not padded.
    stride = growing[0][1] if len(growing) == 1 else sum(_padded(n) for _, n in growing)
    last_parts = [start + (records - 1) * stride + nbytes for start, nbytes in growing]
    return max(fixed + last_parts, default=0)


class _Header:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        version = self._number(4) & 0xFF
        self._count_bytes, self._offset_bytes = 8 if version == 5 else 4, 4 if version == 1 else 8

    def count(self) -> int:
        return self._number(self._count_bytes)

    def items(self) -> range:
        self._number(4)  # The kind of the list.
        return range(self.count())

    def dimension(self) -> int:
        self._skip_values(1)  # The name.
        return self.count()

    def skip_attributes(self) -> None:
        for _ in self.items():
            self._skip_values(1)
            self._skip_values(_TYPE_BYTES[self._number(4)])

    def variable(self, lengths: list[int]) -> tuple[int, int, bool]:
        """Its offset, its bytes (in one record, if it grows), and whether it grows."""
        self._skip_values(1)
        shape = [lengths[self.count()] for _ in range(self.count())]
        self.skip_attributes()
        nbytes = _TYPE_BYTES[self._number(4)] * math.prod(filter(None, shape))
        self.count()  # The stated size, which overflows at 4 GiB.
        return self._number(self._offset_bytes), nbytes, 0 in shape

    def _skip_values(self, itemsize: int) -> None:
        self._file.seek(_padded(itemsize * self.count()), os.SEEK_CUR)

    def _number(self, nbytes: int) -> int:
        end = self._file.tell() + nbytes
        if len(data := self._file.read(nbytes)) < nbytes:
            raise cut_short(self._file.name, end)
        return int.from_bytes(data, "big")


def _padded(nbytes: int) -> int:
    return nbytes + -nbytes % 4
