"""A folder in a bucket, or on a web server."""

import errno
import functools
import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, cast

from shardwise.errors import StoreError
from shardwise.format.documents import METADATA_KEYS
from shardwise.stores.base import (
    ANY_VERSION,
    Access,
    Commit,
    Conflict,
    Entry,
    Fetched,
    Part,
    SizedParts,
    Store,
    Version,
    clean_path,
)
from shardwise.stores.local.files import FileRange
from shardwise.stores.remote import writing
from shardwise.stores.remote.client import PART_BYTES, ObjectVersion
from shardwise.stores.remote.connection import Connection
from shardwise.stores.remote.failures import Absent
from shardwise.stores.remote.reading import RangeSupport, describe, list_pages, read_range

_DELETE_BATCH = 1000


class RemoteStore(Store):
    deletes_conditionally = False
    max_conditional_bytes = 1 << 30
    concurrency = 64

    def __init__(self, connection: Connection, path: str, access: Access) -> None:
        self._connection, self._path, self.access = connection, path, access
        self._prefix = f"{path}/" if path else ""
        self.can_list = connection.settings.service != "http"
        self._ranges = RangeSupport(takes_suffixes=connection.settings.service != "az")

    def __str__(self) -> str:
        return f"{self._connection.settings.root}/{self._path}".rstrip("/")

    def child(self, path: str) -> "RemoteStore":
        return RemoteStore(self._connection, clean_path(self._prefix + path), self.access)

    def parent(self) -> "RemoteStore | None":
        if not self._path:
            return None
        return RemoteStore(self._connection, self._path.rpartition("/")[0], self.access)

    def read(
        self, key: str, start: int = 0, stop: int | None = None, version: Version = ANY_VERSION
    ) -> Fetched | None:
        expected = version if isinstance(version, ObjectVersion) else None
        try:
            found, data = read_range(
                self._connection, self._ranges, self._prefix + key, start, stop, expected
            )
        except Absent:
            if expected:
                raise Conflict from None
            return None
        if version is None:
            raise Conflict
        if len(data) != len(range(found.size)[start:stop]):
            raise StoreError(f"Cannot read {self}/{key}: the server's reply has the wrong length.")
        if not (found.etag or found.modified or key in METADATA_KEYS):
            self._ranges.names_versions = False
        return Fetched(data, found.size, found)

    def reads_ranges(self) -> bool:
        return self._ranges.takes_ranges and self._ranges.names_versions

    def stat(self, key: str) -> Entry | None:
        try:
            version = describe(self._connection, self._prefix + key)
        except Absent:
            return None
        return Entry(key, version.size, version.stamp)

    def entries(self) -> Iterator[Entry]:
        """Consoles and mounts store an empty object `name/` for a folder, listed as `name`."""
        last = Entry("", 0, "")
        for entry, following in itertools.pairwise(itertools.chain(self._listed(), [last])):
            is_parent = following.key.startswith(f"{entry.key}/")
            if entry.size or (not is_parent and self.stat(entry.key)):
                yield entry

    def names(self) -> list[str]:
        self._check_listing()
        paths = self._connection.retry(lambda: self._connection.client.children(self._path))
        return list(dict.fromkeys(filter(None, map(self._relative, paths))))

    @contextmanager
    def transaction(self, key: str) -> Iterator[Commit]:
        with self._connection.key_lock(self._prefix + key):
            yield functools.partial(self._commit, self._prefix + key)

    def deletes_safely(self) -> bool:
        if not self.access.locking:
            return True
        writing.check_conditions(self._connection, self._prefix)
        return bool(self._connection.notices_deletes)

    def clear(self, keep: tuple[str, ...] = ()) -> None:
        self.check_writable()
        keys = [self._prefix + entry.key for entry in self._listed() if entry.key not in keep]
        for at in range(0, len(keys), _DELETE_BATCH):
            writing.delete(self._connection, keys[at : at + _DELETE_BATCH])

    def _commit(self, key: str, parts: Iterable[Part] | None, expected: Version) -> None:
        connection = self._connection
        if expected is not ANY_VERSION:
            if self.access.locking and parts is not None:
                writing.check_conditions(connection, self._prefix)
                body = self._gathered(key, _pieces(parts))
                writing.put_if(connection, key, body, cast("ObjectVersion | None", expected))
                return
            # This notices every writer that has finished, but none that is racing.
            if writing.current_version(connection, key) != expected:
                raise Conflict
        if parts is None:
            writing.delete(connection, [key])
        else:
            nbytes = parts.nbytes if isinstance(parts, SizedParts) else 0
            writing.put(connection, key, _pieces(parts), nbytes)

    def _gathered(self, key: str, pieces: Iterator[Any]) -> list[Any]:
        """A conditional put is one request, whose body must be in memory."""
        body, size, limit = [], 0, self.max_conditional_bytes
        for piece in pieces:
            # A view may keep a far larger buffer alive, or be of memory that the user changes.
            body.append(bytes(piece))
            size += len(piece)
            if limit and size > limit:
                raise StoreError(
                    f"{self._connection.settings.root}/{key} would have over {limit:,} bytes, the "
                    "most that can be changed safely in part here. Write whole shards, or convert "
                    "the array to smaller ones."
                )
        return body

    def _listed(self) -> Iterator[Entry]:
        self._check_listing()
        for page in list_pages(self._connection, self._path):
            for entry in page:
                if key := self._relative(entry.key):
                    yield entry._replace(key=key)

    def _relative(self, path: str) -> str:
        """Empty for the marker object that some tools store for the folder itself."""
        return path[len(self._prefix) :] if path.startswith(self._prefix) else ""

    def _check_listing(self) -> None:
        if not self.can_list:
            raise StoreError(
                errno.ENOTSUP,
                f"Cannot list {self}: a web server offers no listing. Name the array, or use the "
                "bucket's s3://, gs:// or az:// URL, or consolidate the group's metadata.",
            )


def _pieces(parts: Iterable[Part]) -> Iterator[Any]:
    """obstore copies each piece and starts all of its uploads at once, so none may be large."""
    for part in parts:
        if isinstance(part, FileRange):
            yield from part.pieces()
        else:
            view = memoryview(part)
            yield from (view[at : at + PART_BYTES] for at in range(0, len(view), PART_BYTES))
