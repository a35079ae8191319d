"""Read ranges and listings, in whichever way a server allows."""

import warnings
from array import array
from collections.abc import Iterator

from shardwise.errors import StoreError
from shardwise.stores.base import Conflict, Entry
from shardwise.stores.remote.client import ObjectVersion, Reply
from shardwise.stores.remote.connection import Connection
from shardwise.stores.remote.failures import (
    Absent,
    BrokenOff,
    RangeRefused,
    Unanswered,
    Unsupported,
)

# A range from the start that is this long means "everything, within reason".
_OPEN_ENDED_BYTES = 16 << 20
_ATTEMPTS = 20


def describe(connection: Connection, key: str) -> ObjectVersion:
    try:
        return connection.client.head(key)
    except StoreError as error:
        if connection.settings.service != "http" or isinstance(error, Absent | Unanswered):
            raise
    # A signed link allows only GET, and some web servers know nothing else.
    return connection.client.scan(key, 0, 0, None).version


def list_pages(connection: Connection, prefix: str) -> Iterator[list[Entry]]:
    """Each key once. A listing that breaks off goes on after its last key if it is sorted.

    One that is not, as in S3's directory buckets, starts again and skips what it has given.
    """
    is_sorted = not connection.settings.bucket.endswith("--x-s3")
    pages: Iterator[list[Entry]] | None = None
    last, skipped_ahead = "", False
    given, repeats = array("q"), set[int]()  # Hashes of keys, which take far less memory.

    def next_page() -> list[Entry]:
        nonlocal pages, last, is_sorted, skipped_ahead, repeats
        while True:
            running, pages = pages, None
            if running is None:
                skipped_ahead, repeats = is_sorted and bool(last), set(given)
                running = connection.client.pages(prefix, last if skipped_ahead else None)
            page = next(running, [])
            # A folder's marker is listed without its slash, so it may seem out of order.
            keys = [last, *(entry.key for entry in page if entry.size)]
            last, is_sorted = keys[-1], is_sorted and keys == sorted(keys)
            if skipped_ahead and not is_sorted:
                continue
            pages, fresh = running, [entry for entry in page if hash(entry.key) not in repeats]
            if fresh or not page:
                return fresh

    while page := connection.retry(next_page):
        given.extend(hash(entry.key) for entry in page)
        yield page


def read_range(
    connection: Connection, key: str, start: int, stop: int | None, expected: ObjectVersion | None
) -> Reply:
    """Raises Absent, or Conflict if a version is `expected` and is not current."""
    try:
        return _read(connection, key, start, stop, expected)
    except BrokenOff:
        return connection.retry(lambda: _read(connection, key, start, stop, expected))


def _read(
    connection: Connection, key: str, start: int, stop: int | None, expected: ObjectVersion | None
) -> Reply:
    if not connection.takes_ranges or (not start and (stop is None or stop >= _OPEN_ENDED_BYTES)):
        return connection.client.scan(key, start, stop, expected)
    if (start < 0 and not connection.takes_suffixes) or (stop is not None and stop <= start):
        return _read_by_size(connection, key, start, stop, expected)
    try:
        return connection.client.get(key, _span(start, stop), expected)
    except (RangeRefused, Unsupported):
        reply = _read_by_size(connection, key, start, stop, expected)
    if 0 < -start < reply.version.size:
        connection.takes_suffixes = False
    return reply


def _span(start: int, stop: int | None) -> object:
    if stop is not None:
        return start, stop
    return {"suffix": -start} if start < 0 else {"offset": start}


def _read_by_size(
    connection: Connection, key: str, start: int, stop: int | None, expected: ObjectVersion | None
) -> Reply:
    """Learn the size first, and ask for a plain range that lies within it."""
    for _ in range(_ATTEMPTS):
        version = describe(connection, key)
        if expected and version != expected:
            raise Conflict
        first, last, _ = slice(start, stop).indices(version.size)
        if first >= last:
            return Reply(version, memoryview(b""))
        if last - first == version.size:
            return connection.client.scan(key, start, stop, expected)
        try:
            return connection.client.get(key, (first, last), version)
        except Conflict:
            continue
        except (RangeRefused, Unsupported):
            reply = connection.client.scan(key, start, stop, expected)
        if reply.version == version:  # Otherwise the object may just have shrunk.
            _give_up_ranges(connection)
        return reply
    return connection.client.scan(key, start, stop, expected)


def _give_up_ranges(connection: Connection) -> None:
    if connection.takes_ranges:
        connection.takes_ranges = False
        warnings.warn(
            f"{connection.settings.root} ignores range requests, so reading any part of a shard "
            "downloads all of it.",
            stacklevel=1,
        )
