"""A folder within a ZIP file, read in place."""

import errno
from collections.abc import Iterator

from shardwise.errors import ReadOnlyError, StoreError
from shardwise.format.limits import MAX_CHUNK_BYTES
from shardwise.stores.base import ANY_VERSION, Access, Entry, Fetched, Store, Version, clean_path
from shardwise.stores.local.files import File
from shardwise.stores.strays import is_stray
from shardwise.stores.zip.directory import Archive, open_archive


def open_zip(holder: Store, key: str, path: str, access: Access) -> "ZipStore":
    """The folder `path` in the archive `key`. Folders that wrap everything may be left out."""
    if access.write:
        raise zip_is_read_only(f"{holder}/{key}")
    store = ZipStore(open_archive(holder, key), "")
    path = clean_path(path)
    while not (path and store.child(path).names()):
        names = [name for name in store.names() if not is_stray(name)]
        if len(names) != 1 or store.stat(names[0]):
            break
        store = store.child(names[0])
    return store.child(path)


def zip_is_read_only(name: str) -> ReadOnlyError:
    return ReadOnlyError(
        f"{name} names a ZIP file, which can only be read. "
        "Write to a folder, and make an archive of it with `shardwise pack`."
    )


class ZipStore(Store):
    def __init__(self, archive: Archive, folder: str) -> None:
        self._archive, self._folder, self.access = archive, folder, Access()
        self.has_files = bool(archive.file) and folder not in archive.compressed

    @property
    def concurrency(self) -> int:  # type: ignore[override]
        return self._archive.holder.concurrency

    def __str__(self) -> str:
        return f"{self._archive.name}/{self._folder}".rstrip("/")

    def child(self, path: str) -> "ZipStore":
        return ZipStore(self._archive, self._inside(clean_path(path)))

    def parent(self) -> "ZipStore | None":
        return ZipStore(self._archive, self._folder.rpartition("/")[0]) if self._folder else None

    def open(self, key: str) -> File | None:
        archive, key = self._archive, self._inside(key)
        if (entry := archive.entries.get(key)) is None:
            return None
        if entry.compress_type:
            return archive.unpack(key)
        if not archive.is_intact():
            raise archive.changed()
        return _StoredEntry(archive, archive.start_of(key), entry.file_size)

    def read(
        self, key: str, start: int = 0, stop: int | None = None, version: Version = ANY_VERSION
    ) -> Fetched | None:
        archive, key = self._archive, self._inside(key)
        if (entry := archive.entries.get(key)) is None:
            return None
        start, stop, _ = slice(start, stop).indices(entry.file_size)
        if entry.compress_type and stop - start > 2 * MAX_CHUNK_BYTES:
            raise StoreError(
                errno.EFBIG, f"{archive.name}: {key!r} would unpack to {entry.file_size:,} bytes."
            )
        data = archive.read(key, start, max(start, stop))
        return Fetched(data, entry.file_size, archive.version)

    def stat(self, key: str) -> Entry | None:
        entry = self._archive.entries.get(self._inside(key))
        return Entry(key, entry.file_size, f"{entry.CRC:08x}") if entry else None

    def entries(self) -> Iterator[Entry]:
        waiting = self.names()
        while waiting:
            if entry := self.stat(key := waiting.pop()):
                yield entry
            waiting += (f"{key}/{name}" for name in self._archive.names.get(self._inside(key), ()))

    def names(self) -> list[str]:
        return list(self._archive.names.get(self._folder, ()))

    def find_damage(self) -> list[tuple[str, str]]:
        """The keys whose name or CRC-32 is wrong, each with the reason. This reads every byte."""
        return self._archive.find_damage(self._folder)

    def check_writable(self) -> None:
        raise zip_is_read_only(self._archive.name)

    def _inside(self, key: str) -> str:
        return f"{self._folder}/{key}".strip("/")


class _StoredEntry(File):
    """A range of the archive's descriptor, which it keeps open and never closes."""

    __slots__ = ("_archive",)

    def __init__(self, archive: Archive, base: int, size: int) -> None:
        assert archive.file
        self._archive, self.fd, self.path = archive, archive.file.fd, archive.name
        self.base, self.size, self.version = base, size, archive.version

    def is_current(self) -> bool:
        return self._archive.is_intact()
