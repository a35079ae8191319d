"""One version of a ZIP file: its directory, and the bytes of its entries."""

import io
import lzma
import os
import struct
import tempfile
import threading
import weakref
import zipfile
import zlib
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from shardwise.errors import CorruptDataError, NotFoundError, ShardwiseError, StoreError
from shardwise.format.documents import METADATA_KEYS
from shardwise.stores.base import Conflict, Store
from shardwise.stores.local.files import File
from shardwise.stores.strays import is_stray
from shardwise.threads import map_all, stop_if_cancelled

SIGNATURE = b"PK\x03\x04"

_HEADER = struct.Struct("<4s22xHH")  # The signature, and the lengths of the name and the extras.
_ENCRYPTED, _UTF8_NAME = 1, 1 << 11
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
_DAMAGE = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, struct.error, EOFError, OSError)
_PIECE_BYTES = 4 << 20
_MAX_NAME_PARTS = 256
_CHECKING_THREADS = 32  # Each holds a piece or two.
# A compressed entry can only be read from its start, so one that is read in parts is unpacked to a
# temporary file. This is what such files may take together.
_UNPACKED_BYTES, _UNPACKED_FILES = 1 << 30, 64

_archives: "weakref.WeakValueDictionary[Any, Archive]" = weakref.WeakValueDictionary()


def open_archive(holder: Store, key: str) -> "Archive":
    """Everything that reads one version of a local archive shares its descriptor and directory."""
    entry = holder.stat(key)
    if entry is None:
        raise NotFoundError(f"There is no file {holder}/{key}.")
    if not holder.has_files:
        return Archive(holder, key)
    if (archive := _archives.get((str(holder), entry))) is None:
        archive = _archives[str(holder), entry] = Archive(holder, key)
    return archive


class Archive:
    def __init__(self, holder: Store, key: str) -> None:
        self.holder, self.key, self.name = holder, key, f"{str(holder).rstrip('/')}/{key}"
        self.file = holder.open(key) if holder.has_files else None
        if (found := self.file or holder.read(key, 0, len(SIGNATURE))) is None:
            raise NotFoundError(f"There is no file {self.name}.")
        self.size, self.version, self._stamp = found.size, found.version, self._local_stamp()
        self._starts: dict[str, int] = {}
        self._unpacked: OrderedDict[str, File] = OrderedDict()
        self._unpacking = threading.Lock()
        self._pid = os.getpid()

        with self._decoding("its directory"), zipfile.ZipFile(_Cursor(self, 0)) as directory:
            self._records = directory.infolist()
            files = (e for e in self._records if not e.filename.endswith(("/", "\\")))
            # Of entries with one name the last counts: that is how zarr-python replaces a value.
            self.entries = {key: entry for entry in files if (key := _key(entry))}
        self.names: dict[str, set[str]] = defaultdict(set)
        self.compressed: set[str] = set()  # The folders that hold compressed chunks.
        for key, entry in self.entries.items():
            self._file_under_folders(key, entry)

    def __reduce__(self) -> tuple[Any, tuple[Store, str]]:
        return open_archive, (self.holder, self.key)

    def is_intact(self) -> bool:
        """A local file that was replaced stays readable, but one rewritten in place does not."""
        return self._local_stamp() == self._stamp

    def span(self, start: int, stop: int) -> memoryview:
        """The archive's own bytes."""
        if start >= (stop := min(stop, self.size)):
            return memoryview(b"")
        if self.file and self.is_intact():
            return self.file.read(start, stop)
        with suppress(Conflict):
            if not self.file and (found := self.holder.read(self.key, start, stop, self.version)):
                return found.data
        raise self.changed()

    def changed(self) -> StoreError:
        return StoreError(f"{self.name} has changed since it was opened. Open it again.")

    def start_of(self, key: str) -> int:
        """Only an entry's own header tells where its bytes begin."""
        if (start := self._starts.get(key)) is not None:
            return start
        entry = self.entries[key]
        if entry.flag_bits & _ENCRYPTED or entry.compress_type not in _METHODS:
            raise StoreError(
                f"{self.name}: {key!r} is encrypted, or compressed by a method other than deflate, "
                "bzip2 and LZMA. Unpack the archive."
            )
        return self._starts.setdefault(key, self._read_header(entry)[0])

    def _read_header(self, entry: zipfile.ZipInfo) -> tuple[int, str]:
        """Where an entry's bytes begin, and the name that its own header gives it."""
        with self._decoding(repr(entry.filename)):
            at = entry.header_offset if entry.header_offset >= 0 else self.size
            header = self.span(at, at + _HEADER.size + 4 * len(entry.orig_filename))
            signature, name_length, extra_length = _HEADER.unpack(header[: _HEADER.size])
            start = at + _HEADER.size + name_length + extra_length
            fits = entry.compress_type or entry.file_size == entry.compress_size
            if signature != SIGNATURE or start + entry.compress_size > self.size or not fits:
                raise zipfile.BadZipFile("the entry is not where the directory says")
        name = bytes(header[_HEADER.size :][:name_length])
        return start, name.decode("utf-8" if entry.flag_bits & _UTF8_NAME else "cp437", "replace")

    def read(self, key: str, start: int, stop: int) -> memoryview:
        entry, base = self.entries[key], self.start_of(key)
        if entry.compress_type == zipfile.ZIP_STORED:
            return self.span(base + start, base + stop)
        if start == 0 and stop <= 16 * _PIECE_BYTES:
            return memoryview(b"".join(self._inflate(entry, stop)))
        return self.unpack(key).read(start, stop)

    def find_damage(self, folder: str) -> list[tuple[str, str]]:
        """The keys below `folder` whose name or CRC-32 is wrong, each with the reason."""
        offsets = {record.header_offset for record in self._records}
        prefix = f"{folder}/".lstrip("/")

        def check(record: zipfile.ZipInfo) -> tuple[str, str] | None:
            key = _key(record)
            try:
                start, name = self._read_header(record)
                if name != record.orig_filename:
                    # A damaged name may have moved the entry here from anywhere, or away.
                    is_ours = key.startswith(prefix) or name.startswith(prefix)
                    reason = f"the archive's directory calls it so, but its header says {name!r}"
                    return (key, reason) if is_ours else None
                end = start + record.compress_size
                if end not in offsets and self.span(end, end + len(SIGNATURE)) == SIGNATURE:
                    return key, "the archive's directory lacks the entry that follows this one"
                if key.startswith(prefix) and self.entries.get(key) is record:
                    for _ in self._inflate(record, record.file_size):  # This checks the CRC-32.
                        stop_if_cancelled()
            except CorruptDataError as error:
                return (key, str(error.__cause__)) if key.startswith(prefix) else None
            return None

        workers = min(self.holder.concurrency, _CHECKING_THREADS)
        found = filter(None, map_all(check, self._records, workers))
        return [(key.removeprefix(prefix), reason) for key, reason in found]

    def _inflate(self, record: zipfile.ZipInfo, length: int) -> Iterator[bytes]:
        source = _Cursor(self, self.start_of(key := _key(record)))
        with self._decoding(repr(key)), zipfile.ZipExtFile(source, "r", record) as entry:
            while length:
                if not (piece := entry.read(min(length, _PIECE_BYTES))):
                    raise EOFError("the entry is shorter than the directory says")
                length -= len(piece)
                yield piece

    def unpack(self, key: str) -> File:
        if self._pid != os.getpid():  # A thread of the parent may have held the lock.
            self._unpacking, self._pid = threading.Lock(), os.getpid()
        with self._unpacking:
            files = self._unpacked
            if key not in files:
                with tempfile.NamedTemporaryFile() as spool:
                    spool.writelines(self._inflate(self.entries[key], self.entries[key].file_size))
                    spool.flush()
                    files[key] = File(spool.name)
            files.move_to_end(key)
            while len(files) > _UNPACKED_FILES or (
                len(files) > 1 and sum(file.size for file in files.values()) > _UNPACKED_BYTES
            ):
                files.popitem(last=False)
            return files[key]

    def _file_under_folders(self, key: str, entry: zipfile.ZipInfo) -> None:
        is_chunk = key.rpartition("/")[2] not in METADATA_KEYS and not is_stray(key)
        while key:
            key, _, name = key.rpartition("/")
            self.names[key].add(name)
            if is_chunk and entry.compress_type != zipfile.ZIP_STORED:
                self.compressed.add(key)

    def _local_stamp(self) -> tuple[int, int] | None:
        status = os.fstat(self.file.fd) if self.file else None
        return status and (status.st_size, status.st_mtime_ns)

    @contextmanager
    def _decoding(self, what: str) -> Iterator[None]:
        try:
            yield
        except (*_DAMAGE, ValueError, NotImplementedError, OverflowError) as error:
            # zipfile turns a failed read of the directory into its own error.
            for cause in (error, error.__context__):
                if isinstance(cause, ShardwiseError):
                    raise cause from None
            raise CorruptDataError(
                f"{self.name} is damaged, cut short or no ZIP file: cannot read {what} ({error})."
            ) from error


class _Cursor(io.BytesIO):
    """A position of its own in an archive, whose descriptor threads and forked children share."""

    def __init__(self, archive: Archive, position: int) -> None:
        self._archive, self._position = archive, position

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._archive.size)[whence]
        if position < 0:
            raise OSError("a position before the start of the file")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        stop = self._archive.size if size is None or size < 0 else self._position + size
        data = self._archive.span(self._position, stop)
        self._position += len(data)
        return bytes(data)


def _key(entry: zipfile.ZipInfo) -> str:
    """Like `unzip`, drop the parts of a name that would lead outside, as in `../data.zarr/0`."""
    name = entry.filename
    if not entry.flag_bits & _UTF8_NAME and not name.isascii():
        with suppress(UnicodeError):  # macOS writes UTF-8 without saying so.
            name = name.encode("cp437").decode()
    parts = [part for part in name.replace("\\", "/").split("/") if part not in ("", ".", "..")]
    if len(parts) > _MAX_NAME_PARTS:
        raise ValueError(f"a name has {len(parts)} parts; the limit is {_MAX_NAME_PARTS}")
    return "" if "__MACOSX" in parts else "/".join(parts)
