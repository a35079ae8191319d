"""The records of a ZIP64 archive whose entries are stored as they are.

`zipfile` cannot write what we need: to a stream it puts sizes after the data, which streaming
readers refuse for stored entries, and it ends a small archive without the ZIP64 records.
"""

import struct
from typing import NamedTuple

_ZIP64_VERSION = 45
_MADE_ON_UNIX = 3 << 8
_UTF8_NAME = 1 << 11
_STORED = 0
_FIRST_DAY = 1 << 5 | 1  # 1 January 1980, so that equal data gives an equal archive.
_PLAIN_FILE = 0o100644 << 16
_SEE_ZIP64 = 0xFFFFFFFF


class ZipEntry(NamedTuple):
    name: bytes
    size: int
    crc32: int
    offset: int  # Of its local header.

    def local_header(self) -> bytes:
        extra = _zip64_extra(self.size, self.size)
        return b"PK\3\4" + self._facts(extra) + self.name + extra

    def directory_record(self) -> bytes:
        extra = _zip64_extra(self.size, self.size, self.offset)
        made_by = struct.pack("<H", _MADE_ON_UNIX | _ZIP64_VERSION)
        place = struct.pack("<3H2L", 0, 0, 0, _PLAIN_FILE, _SEE_ZIP64)
        return b"PK\1\2" + made_by + self._facts(extra) + place + self.name + extra

    def _facts(self, extra: bytes) -> bytes:
        form = struct.pack("<5H", _ZIP64_VERSION, _UTF8_NAME, _STORED, 0, _FIRST_DAY)
        sizes = (_SEE_ZIP64, _SEE_ZIP64, len(self.name), len(extra))
        return form + struct.pack("<3L2H", self.crc32, *sizes)


def end_records(count: int, directory_offset: int, directory_size: int, comment: bytes) -> bytes:
    directory = (count, count, directory_size, directory_offset)
    zip64_end = struct.pack("<2H2L4Q", _ZIP64_VERSION, _ZIP64_VERSION, 0, 0, *directory)
    locator = struct.pack("<LQL", 0, directory_offset + directory_size, 1)
    limits = (0xFFFF, 0xFFFF, _SEE_ZIP64, _SEE_ZIP64)
    end = struct.pack("<4H2LH", 0, 0, *map(min, directory, limits), len(comment))
    length = struct.pack("<Q", len(zip64_end))
    return b"".join([b"PK\6\6", length, zip64_end, b"PK\6\7", locator, b"PK\5\6", end, comment])


def _zip64_extra(*numbers: int) -> bytes:
    return struct.pack(f"<2H{len(numbers)}Q", 1, 8 * len(numbers), *numbers)
