"""A whole hierarchy as one file: a zipped OME-Zarr (RFC-9), or a plain ZIP."""

from __future__ import annotations

import functools
import json
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from natsort import natsort_keygen

from shardwise import opening
from shardwise.errors import ArgumentError, ExistsError, ShardwiseError, StoreError
from shardwise.format import ome
from shardwise.format.documents import METADATA_KEYS, V3_KEY, Document
from shardwise.group import store_of
from shardwise.jobs.file_target import FileTarget, folder_and_name
from shardwise.jobs.journal import Journal, Settings, digest
from shardwise.jobs.runner import Job, progress_bar
from shardwise.jobs.source import Source
from shardwise.jobs.target import Target, folder_beside, write_members
from shardwise.nodes.changes import publish_node
from shardwise.nodes.documents import JOURNAL_KEY, STREAM, find_node, has_journal_of, read_node
from shardwise.stores import ZIP_SUFFIXES, StorageOptions, checked_location
from shardwise.stores.base import Access, Conflict, Entry, Part, Store
from shardwise.stores.local.files import File, FileRange, part_length
from shardwise.stores.local.store import LocalStore
from shardwise.stores.local.trees import remove_tree
from shardwise.stores.strays import is_stray
from shardwise.stores.zip.records import ZipEntry, end_records
from shardwise.stores.zip.store import open_zip
from shardwise.threads import map_all

_RECORD_BYTES = 256  # More than an entry's two records take beside its name.
# Files are fetched side by side in batches. What is larger than a batch goes through a file.
_BATCH_FILES = 64
_BATCH_BYTES = 32 << 20


class _Content(NamedTuple):
    part: Part
    crc32: int


def pack(
    source: Any,
    target: Any,
    *,
    overwrite: bool = False,
    progress: bool | None = None,
    storage_options: StorageOptions = None,
    fsync: bool = True,
    locking: bool = True,
) -> None:
    """Copy a Zarr array or group, byte for byte, into one archive that can be read in place.

    The archive appears whole or not at all.

    Args:
        source: The array or group, or its path.
        target: A path or URL that ends in ".ozx" (for OME-Zarr 0.5 or later) or ".zip".
        overwrite: Replace an archive that is there.
        progress: Whether to show a bar; by default, on a terminal.
        storage_options: Options for the target's URL.
        fsync: Whether writes wait for the disk.
        locking: Whether the job claims its target.

    Examples:
        >>> sw.pack(sw.create_array("ramp.zarr", data=np.arange(4)), "ramp.zip")
        >>> sw.open("ramp.zip")[2:]
        array([2, 3])
    """
    store = store_of(opening.open(source))
    version = _ome_version(read_node(store))
    access = Access(True, fsync, locking)
    archive = _ArchiveFile(target, access, storage_options, overwrite, [store], bool(version))
    with archive.claim():
        archive.fill(store, progress)


def is_archive_name(target: Any) -> bool:
    return checked_location(target).rstrip("/").lower().endswith(ZIP_SUFFIXES)


class _ArchiveFile(FileTarget):
    def __init__(
        self,
        target: Any,
        access: Access,
        storage_options: StorageOptions,
        overwrite: bool,
        reads: Iterable[Store],
        is_ome: bool,
    ) -> None:
        if not is_archive_name(target):
            raise ArgumentError("The target must be a path or URL that ends in .ozx or .zip.")
        folder, name = folder_and_name(
            checked_location(target).rstrip("/"), access, storage_options
        )
        super().__init__(folder, name, overwrite, reads)
        if name.lower().endswith(".ozx"):
            if not is_ome:
                raise ArgumentError(
                    f"{self}: an .ozx file holds OME-Zarr 0.5 or later, and the source is not "
                    "that. `shardwise convert` upgrades older OME-Zarr; for anything else, use "
                    ".zip."
                )
            if folder.stat(V3_KEY):
                raise ArgumentError(f"{self}: an .ozx file may not lie inside a Zarr hierarchy.")

    def check_replaceable(self) -> None:
        with suppress(ShardwiseError):
            if find_node(open_zip(self.folder, self.name, "", Access())) is not None:
                return
        raise ExistsError(f"{self} is no archive of Zarr data, so shardwise does not replace it.")

    def fill(self, store: Store, progress: bool | None) -> None:
        version, entries = _ome_version(read_node(store)), _entries_in_order(store)
        comment = json.dumps(ome.archive_comment(version)).encode() if version else b""
        # A name stands in two records, with up to four bytes for each character.
        nbytes = sum(entry.size + 8 * len(entry.key) + _RECORD_BYTES for entry in entries)
        with progress_bar("Packing", len(entries), progress) as advance:
            self.write(_archive_parts(store, entries, comment, advance), nbytes)


class ArchiveTarget:
    """Stands in for a `Target`: the nodes are built in a local folder, packed, and removed."""

    deletes_first = False

    def __init__(
        self,
        target: Any,
        access: Access,
        storage_options: StorageOptions,
        job: Job,
        reads: Sequence[Store],
        *,
        is_ome: bool,
    ) -> None:
        self._file = _ArchiveFile(target, access, storage_options, job.overwrite, reads, is_ome)
        self._job, place = job, self._file.folder.child(self._file.name)
        if isinstance(place, LocalStore):
            folder = folder_beside(place)
        else:  # Under a name that a resumed job can work out.
            folder = LocalStore(f"{tempfile.gettempdir()}/shardwise-{digest(str(place))}", access)
        self._folder = Target(folder, job, reads)
        self.work = folder.child("contents")  # Apart from the journal, which outlives the packing.

    def __str__(self) -> str:
        return str(self._file)

    @contextmanager
    def claim(
        self, settings: Settings | None = None, sources: Iterable[Source] = ()
    ) -> Iterator[Journal]:
        with self._file.claim():
            with self._folder.claim(settings, sources) as self._journal:
                yield self._journal
            remove_tree(self._folder.store)

    def publish(self, documents: Mapping[str, Document]) -> None:
        self._journal.settle()
        write_members(self.work, documents)
        publish_node(self.work, documents[""])
        self._file.fill(self.work, self._job.progress)
        self._journal.start()  # From here on there is nothing to resume.
        self._journal.store.clear(keep=self._journal.own_keys)


def _ome_version(root: Document) -> str | None:
    version = ome.version_of(root.get("attributes") or {}) if root["zarr_format"] == 3 else None
    return version if isinstance(version, str) and len(version) < 100 else None


def _entries_in_order(store: Store) -> list[Entry]:
    """Metadata comes first, breadth first, so that a reader finds all of it in one place."""
    natural = natsort_keygen()

    def place(entry: Entry) -> tuple[Any, ...]:
        name = entry.key.rpartition("/")[2]
        if name == JOURNAL_KEY:
            raise ShardwiseError(f"{store}/{entry.key} marks an unfinished job. Finish it first.")
        if name in METADATA_KEYS:
            return 0, name != V3_KEY, entry.key.count("/"), natural(entry.key)
        return 1, natural(entry.key)

    def is_data(entry: Entry) -> bool:
        folder, _, name = entry.key.rpartition("/")
        if name == JOURNAL_KEY and find_node(image := store.child(folder)):
            return not has_journal_of(image, STREAM)
        return not any(map(is_stray, entry.key.split("/")))

    return sorted(filter(is_data, store.entries()), key=place)


def _archive_parts(
    store: Store, entries: list[Entry], comment: bytes, advance: Callable[[int], None]
) -> Iterator[Part]:
    directory, offset = bytearray(), 0
    for batch in _batches(entries):
        contents = map_all(functools.partial(_fetch, store), batch, store.concurrency)
        for entry, (part, crc32) in zip(batch, contents, strict=True):
            record = ZipEntry(_utf8(store, entry.key), part_length(part), crc32, offset)
            yield (header := record.local_header())
            yield part
            directory += record.directory_record()
            offset += len(header) + record.size
        del contents  # Before the next batch is fetched.
        advance(len(batch))
    yield memoryview(directory)
    yield end_records(len(entries), offset, len(directory), comment)


def _batches(entries: list[Entry]) -> Iterator[list[Entry]]:
    batch: list[Entry] = []
    nbytes = 0
    for entry in entries:
        if batch and (len(batch) == _BATCH_FILES or nbytes + entry.size > _BATCH_BYTES):
            yield batch
            batch, nbytes = [], 0
        batch.append(entry)
        nbytes += entry.size
    yield batch


def _fetch(store: Store, entry: Entry) -> _Content:
    """A header holds the checksum of what follows it, so a value is gone through twice."""
    with suppress(Conflict):
        if entry.size <= _BATCH_BYTES:
            if found := store.read(entry.key):
                return _Content(found.data, zlib.crc32(found.data))
        elif file := store.open(entry.key) if store.has_files else _download(store, entry.key):
            whole, crc32 = FileRange(file, 0, file.size), 0
            for piece in whole.pieces():
                crc32 = zlib.crc32(piece, crc32)
            return _Content(whole, crc32)
    raise StoreError(f"{store}: {entry.key!r} changed while it was packed. Stop its writers first.")


def _download(store: Store, key: str) -> File:
    with tempfile.NamedTemporaryFile() as copy:
        copy.writelines(store.stream(key, _BATCH_BYTES))
        copy.flush()
        return File(copy.name)  # It stays readable after its name is gone.


def _utf8(store: Store, key: str) -> bytes:
    try:
        return key.encode()
    except UnicodeEncodeError:
        raise StoreError(f"{store}: the name {key!r} is not UTF-8. Rename the file.") from None
