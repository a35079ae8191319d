"""Read ranges and listings, in whichever way a server allows."""

import struct
import time
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from xxhash import xxh3_128_digest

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
# How long whole objects are fetched before ranges get another try.
_RANGELESS_SECONDS = 60


@dataclass
class RangeSupport:
    """What one opened store has learned. A host may treat other paths, or later reads, better."""

    takes_suffixes: bool
    names_versions: bool = True
    ignored_until: float = 0

    @property
    def takes_ranges(self) -> bool:
        return time.time() >= self.ignored_until


def describe(connection: Connection, key: str) -> ObjectVersion:
    try:
        return connection.client.head(key)
    except StoreError as error:
        if connection.settings.service != "http" or isinstance(error, Absent | Unanswered):
            raise
    # A signed link allows only GET, some web servers know nothing else, and some tell no size.
    scan = partial(connection.client.scan, key, 0, 0, None)
    return connection.retry(scan, BrokenOff).version


def list_pages(connection: Connection, prefix: str) -> Iterator[list[Entry]]:
    """Each key once. A listing that breaks off starts again, and skips what it has given.

    Going on after the last key would need a sorted listing, and no part of one proves that.
    """
    pages: Iterator[list[Entry]] | None = None
    given, repeats = bytearray(), set[bytes]()  # Digests of keys, which take far less memory.

    def digest(entry: Entry) -> bytes:
        return xxh3_128_digest(entry.key.encode())

    def next_page() -> list[Entry]:
        nonlocal pages, repeats
        running, pages = pages, None
        if running is None:
            repeats = {each for (each,) in struct.iter_unpack("16s", given)}
            running = connection.client.pages(prefix)
        for page in running:
            if fresh := [entry for entry in page if digest(entry) not in repeats]:
                pages = running
                return fresh
        return []

    while page := connection.retry(next_page, BrokenOff):
        given.extend(b"".join(map(digest, page)))
        yield page


def read_range(
    connection: Connection,
    support: RangeSupport,
    key: str,
    start: int,
    stop: int | None,
    expected: ObjectVersion | None,
) -> Reply:
    """Raises Absent, or Conflict if a version is `expected` and is not current."""

    def read() -> Reply:
        is_all = not start and (stop is None or stop >= _OPEN_ENDED_BYTES)
        if is_all or not support.takes_ranges:
            return connection.client.scan(key, start, stop, expected)
        if (start < 0 and not support.takes_suffixes) or (stop is not None and stop <= start):
            return _read_by_size(connection, support, key, start, stop, expected)
        try:
            return connection.client.get(key, _span(start, stop), expected)
        except (RangeRefused, Unsupported):
            reply = _read_by_size(connection, support, key, start, stop, expected)
        if 0 < -start < reply.version.size:
            support.takes_suffixes = False
        return reply

    try:
        return read()
    except BrokenOff:
        return connection.retry(read)


def _span(start: int, stop: int | None) -> object:
    if stop is not None:
        return start, stop
    return {"suffix": -start} if start < 0 else {"offset": start}


def _read_by_size(
    connection: Connection,
    support: RangeSupport,
    key: str,
    start: int,
    stop: int | None,
    expected: ObjectVersion | None,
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
            _doubt_ranges(connection, support, key)
        return reply
    return connection.client.scan(key, start, stop, expected)


def _doubt_ranges(connection: Connection, support: RangeSupport, key: str) -> None:
    """A cache may ignore ranges only until it holds the object, so ask once more."""
    with suppress(RangeRefused, Unsupported):
        connection.client.get(key, (0, 1), None)
        return
    support.ignored_until = time.time() + _RANGELESS_SECONDS
    if not connection.was_warned_of_ranges:
        connection.was_warned_of_ranges = True
        warnings.warn(
            f"{connection.settings.root} ignores range requests, so reading any part of a shard "
            "downloads all of it.",
            stacklevel=1,
        )
