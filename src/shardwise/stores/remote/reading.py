"""Read ranges and listings, in whichever way a server allows."""

import warnings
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
    """Keys come in order, so a listing that breaks off goes on after the last one."""
    pages, after = None, None

    def next_page() -> list[Entry]:
        nonlocal pages
        running, pages = pages or connection.client.pages(prefix, after), None
        page = next(running, [])
        pages = running
        return page

    while page := connection.retry(next_page):
        yield page
        after = page[-1].key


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
