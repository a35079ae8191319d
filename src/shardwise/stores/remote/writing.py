"""Writes that take effect at most once, however their replies get lost.

Each write stores a random token in its object's metadata, followed by the tokens of the versions
that it built on. After a failure, the object's lineage tells whether the write happened.
"""

import hashlib
import itertools
import secrets
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from shardwise.errors import StoreError
from shardwise.stores.base import Conflict, Overtaken, UnknownOutcome
from shardwise.stores.remote.client import PART_BYTES, Lineage, ObjectVersion
from shardwise.stores.remote.connection import Connection
from shardwise.stores.remote.failures import Absent, Unanswered, Unsupported
from shardwise.stores.strays import TEMPORARY_SUFFIX

# S3 allows 2 KB of user metadata, and each read of the object carries it.
_LINEAGE_LENGTH = 48
# S3 and Google take 10,000 parts of up to 5 GiB, and Azure more parts of up to 4,000 MiB.
_MAX_PARTS, _MAX_PART_BYTES = 10_000, 4000 << 20


def current_version(connection: Connection, key: str) -> ObjectVersion | None:
    with suppress(Absent):
        return connection.client.head(key)
    return None


def put(connection: Connection, key: str, pieces: Iterator[Any], nbytes: int = 0) -> None:
    """Replace an object whatever it was. A large one streams as a multipart upload.

    The parts of an upload have one size, so an object of over 156 GiB must announce its `nbytes`.
    """
    part_bytes = max(PART_BYTES, nbytes // _MAX_PARTS + 1)
    if part_bytes > _MAX_PART_BYTES:
        raise StoreError(
            f"{_url(connection, key)} would have about {nbytes:,} bytes, and an upload can have "
            f"{_MAX_PARTS * _MAX_PART_BYTES:,}."
        )
    head, size, token = [], 0, _new_token()
    while size <= PART_BYTES and (piece := next(pieces, None)) is not None:
        head.append(piece)
        size += len(piece)
    body = itertools.chain(_draining(head), pieces)
    try:
        connection.client.put(key, (token,), body, part_bytes if size > PART_BYTES else 0)
    except (Absent, Overtaken, Unanswered):
        # Completing a multipart upload a second time fails, even if the first time worked.
        now = current_version(connection, key)
        if not (now and token in now.lineage):
            raise


def put_if(
    connection: Connection, key: str, pieces: list[Any], expected: ObjectVersion | None
) -> None:
    """Replace the version `expected`, or raise Conflict if that has certainly not happened."""
    token, basis = _new_token(), _lineage_of(expected)
    lineage, unanswered = (token, *basis)[:_LINEAGE_LENGTH], False

    def attempt() -> None:
        nonlocal unanswered
        try:
            return connection.client.put_if(key, lineage, pieces, _spelled(connection, expected))
        except Unanswered as error:
            failure, unanswered = error, True
        except Conflict:
            failure = Unanswered(f"The server keeps refusing to write {_url(connection, key)}.")
        try:
            now = current_version(connection, key)
        except Unanswered as error:
            raise UnknownOutcome(f"{error} A write to it may or may not have happened.") from None
        if now and token in now.lineage:
            return None
        if now == expected:
            raise failure
        if not unanswered or (now and basis[0] in now.lineage):
            raise Conflict
        raise UnknownOutcome(
            f"The reply to a write of {_url(connection, key)} was lost, and what is there now "
            "bears no sign of it. The write may or may not have happened, so it was not repeated."
        )

    connection.retry(attempt)


def delete(connection: Connection, keys: list[str]) -> None:
    try:
        connection.retry(lambda: connection.client.delete(keys))
    except Absent:  # Google and Azure object to a missing key, and may have skipped the others.
        for key in keys if len(keys) > 1 else ():
            delete(connection, [key])


def check_conditions(connection: Connection, folder: str) -> None:
    """Refuse a server that ignores conditions. The test uses a scratch object, once a process."""
    with connection.probing:
        if connection.notices_deletes is None:
            connection.notices_deletes = _probe(connection, folder)


def _probe(connection: Connection, folder: str) -> bool:
    key, absent = (f"{folder}.{secrets.token_hex(8)}{TEMPORARY_SUFFIX}" for _ in range(2))
    other = ObjectVersion(f'"{"0" * 32}"', "1", 0, 0, ())
    try:
        put(connection, key, iter([b"?"]))
        for is_bare in (False, True):
            connection.wants_bare_etags = is_bare
            if _accepts_current(connection, key):
                if _refuses(connection, key, None) and _refuses(connection, key, other):
                    return _refuses(connection, absent, other)
                break
    except Unsupported:
        pass
    finally:
        with suppress(StoreError):  # Some writers have no right to delete.
            delete(connection, [key, absent])
    raise StoreError(
        f"The server of {connection.settings.root} does not honour conditional writes (If-Match "
        "and If-None-Match), so writers could erase each other's work. If no two writers ever "
        "share a shard or an array's metadata, pass locking=False."
    )


def _accepts_current(connection: Connection, key: str) -> bool:
    def attempt() -> None:
        current = _spelled(connection, connection.client.head(key))
        connection.client.put_if(key, (), [b"?"], current)

    try:
        connection.retry(attempt)
    except Conflict:
        return False
    return True


def _refuses(connection: Connection, key: str, expected: ObjectVersion | None) -> bool:
    expected = _spelled(connection, expected)
    try:
        connection.retry(lambda: connection.client.put_if(key, (), [b"?"], expected))
    except (Conflict, Absent):
        return True
    return False


def _spelled(connection: Connection, version: ObjectVersion | None) -> ObjectVersion | None:
    if version and version.etag and connection.wants_bare_etags:
        return replace(version, etag=version.stamp)
    return version


def _new_token() -> str:
    return secrets.token_urlsafe(9)


def _lineage_of(version: ObjectVersion | None) -> Lineage:
    """No object, and one from another tool, get a token that every writer derives alike."""
    if version is None:
        return ("new",)
    return version.lineage or (hashlib.sha256(version.stamp.encode()).hexdigest()[:12],)


def _draining(pieces: list[Any]) -> Iterator[Any]:
    """Let go of each piece as it is sent."""
    pieces.reverse()
    while pieces:
        yield pieces.pop()


def _url(connection: Connection, key: str) -> str:
    return f"{connection.settings.root}/{key}"
