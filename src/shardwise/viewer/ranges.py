"""Answer a request for a value, or for a range of its bytes, as RFC 9110 has it."""

import re
from collections.abc import Callable, Iterator

import xxhash
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from shardwise.stores.base import ANY_VERSION, Conflict, Fetched, Version

# A store's `read`, for one key.
RangeReader = Callable[[int, int | None, Version], Fetched | None]

_PIECE_BYTES = 4 << 20
_RANGE = re.compile(r"\s*(?:(\d{1,18})-(\d{0,18})|-(\d{1,18}))\s*", re.ASCII)


def held(data: bytes | memoryview) -> RangeReader:
    """For a value that is in memory."""
    view, version = memoryview(data), xxhash.xxh3_64_intdigest(data)
    return lambda start, stop, _: Fetched(view[start:stop], len(view), version)


def respond(request: Request, read: RangeReader, media_type: str) -> Response | None:
    """None if there is no such value. Any size is sent in pieces, all of one version."""
    asked = request.headers
    wanted = _parse_range(asked["range"]) if "range" in asked else slice(None)
    if (found := read(*_first_piece(wanted, request.method), ANY_VERSION)) is None:
        return None
    tag = f'"{xxhash.xxh3_64_hexdigest(repr(found.version).encode())}"'
    headers = {"ETag": tag, "Accept-Ranges": "bytes"}
    if not _names(asked.get("if-match", "*"), tag):
        return Response(status_code=412, headers=headers)
    if _names(asked.get("if-none-match", ""), tag):
        return Response(status_code=304, headers=headers)
    if asked.get("if-range", tag) != tag:
        wanted, found = slice(None), found._replace(data=memoryview(b""))
    start, stop, _ = wanted.indices(found.size)
    is_partial = wanted != slice(None)
    if is_partial and start >= stop:
        return Response(status_code=416, headers={"Content-Range": f"bytes */{found.size}"})
    if is_partial:
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{found.size}"
    headers["Content-Length"] = str(stop - start)
    status = 206 if is_partial else 200
    if request.method == "HEAD" or len(found.data) == stop - start:
        return Response(found.data, status, headers, media_type)
    return StreamingResponse(_pieces(read, found, start, stop), status, headers, media_type)


def _parse_range(header: str) -> slice:
    """An empty slice for a bad range. Several ranges get the whole value, as the RFC allows."""
    unit, _, listed = header.partition("=")
    first, *others = map(_RANGE.fullmatch, listed.split(","))
    if unit.strip().lower() != "bytes" or not first or not all(others):
        return slice(0, 0)
    if others:
        return slice(None)
    if first[3]:
        return slice(-int(first[3]), None) if int(first[3]) else slice(0, 0)
    return slice(int(first[1]), int(first[2]) + 1 if first[2] else None)


def _first_piece(wanted: slice, method: str) -> tuple[int, int | None]:
    """One read tells the size and the version, and as a rule has all the bytes too."""
    start = wanted.start or 0
    stop = start + _PIECE_BYTES if wanted.stop is None else min(wanted.stop, start + _PIECE_BYTES)
    if method == "HEAD" or start < -_PIECE_BYTES or stop <= start:
        return 0, 0
    return start, None if start < 0 else stop


def _pieces(read: RangeReader, first: Fetched, start: int, stop: int) -> Iterator[memoryview]:
    yield first.data
    for at in range(start + len(first.data), stop, _PIECE_BYTES):
        if (found := read(at, min(stop, at + _PIECE_BYTES), first.version)) is None:
            raise Conflict
        yield found.data


def _names(listed: str, tag: str) -> bool:
    return listed.strip() == "*" or tag in listed
