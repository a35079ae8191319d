"""Replies of web servers whose size shows only at their end: those sent in chunks, or as gzip."""

import errno
import functools
import gzip
import http.client
import ssl
import urllib.error
import urllib.request
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from shardwise.errors import StoreError
from shardwise.stores.remote.failures import Absent, BrokenOff

_MAX_BYTES = 1 << 30
_BLOCK_BYTES = 1 << 20
_SILENCE_SECONDS = 30
_GZIP = ("gzip", "x-gzip")


def codings(header: str | None) -> list[str]:
    """Uploaders also list words such as "utf-8" and "aws-chunked" there, which change no byte."""
    words = (word.strip() for word in (header or "").lower().split(","))
    return [word for word in words if word in (*_GZIP, "br", "deflate", "zstd")]


def decoded(
    body: Any, encoding: str | None, start: int, stop: int | None, where: str
) -> tuple[int, memoryview]:
    """The size of a body once it is decoded, and `[start:stop]` of that."""
    if used := codings(encoding):
        if len(used) > 1 or used[0] not in _GZIP:
            raise StoreError(
                f"Cannot read {where}: it is sent with Content-Encoding: {', '.join(used)}. "
                "Serve it as it is, or as gzip."
            )
        body = gzip.GzipFile(fileobj=body)
    kept, size = bytearray(), 0
    try:
        while block := body.read(_BLOCK_BYTES):
            if stop is None or size < stop:
                kept += block
            if (size := size + len(block)) > _MAX_BYTES:
                raise StoreError(
                    f"Cannot read {where}: it has over {_MAX_BYTES:,} bytes, the limit for a file "
                    "that is sent as gzip or without Content-Length."
                )
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise StoreError(
            f"Cannot read {where}: it is sent with Content-Encoding: gzip, but is no whole gzip "
            f"stream ({error})."
        ) from None
    return size, memoryview(kept)[start:stop]


@contextmanager
def unsized_reply(url: str, options: Mapping[str, Any], where: str) -> Iterator[Any]:
    """Repeat a GET whose reply obstore could not take.

    `options` are obstore's client options. `url` may hold a secret, so errors name `where`.
    """
    request = urllib.request.Request(url, headers={"User-Agent": "shardwise"})
    if agent := options.get("user_agent"):
        request.add_header("User-Agent", agent)
    for name, value in options.get("default_headers", {}).items():
        request.add_unredirected_header(name, value)
    try:
        with _opener(url, options).open(request, timeout=_SILENCE_SECONDS) as reply:
            yield reply
            if reply.length:
                raise http.client.IncompleteRead(b"")
    except StoreError:
        raise
    except urllib.error.HTTPError as error:
        kind = {404: Absent, 408: BrokenOff, 429: BrokenOff}.get(error.code, StoreError)
        message = f"Cannot read {where}: the server answered {error.code}."
        if error.code in (401, 403):
            raise StoreError(errno.EACCES, message) from None
        raise (BrokenOff if error.code >= 500 else kind)(message) from None
    except (OSError, http.client.HTTPException) as error:
        reason = type(getattr(error, "reason", error)).__name__
        raise BrokenOff(f"Cannot read {where}: the reply broke off ({reason}).") from None


class _Redirects(urllib.request.HTTPRedirectHandler):
    """The user's headers may hold credentials, so they follow only to the same server."""

    def redirect_request(self, req: Any, *reply: Any, **named: Any) -> Any:
        new = super().redirect_request(req, *reply, **named)
        if new and (new.type, new.host) == (req.type, req.host):
            new.unredirected_hdrs = dict(req.unredirected_hdrs)
        return new


@functools.lru_cache(16)
def _tls_context(pems: tuple[str | bytes, ...], trusts_all: bool) -> ssl.SSLContext:
    """Loading the system's certificates takes longer than most requests."""
    context = ssl.create_default_context()
    for pem in pems:
        context.load_verify_locations(cadata=pem.decode() if isinstance(pem, bytes) else pem)
    if trusts_all:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def _opener(url: str, options: Mapping[str, Any]) -> urllib.request.OpenerDirector:
    pems = tuple(filter(None, map(options.get, ("root_certificate", "proxy_ca_certificate"))))
    context = _tls_context(pems, str(options.get("allow_invalid_certificates")).lower() == "true")
    proxies = None  # Those of the environment.
    if proxy := options.get("proxy_url"):
        host, excluded = urllib.request.Request(url).host, {"no": options.get("proxy_excludes", "")}
        is_direct = urllib.request.proxy_bypass_environment(host, excluded)  # type: ignore[attr-defined]
        proxies = {} if is_direct else {"http": proxy, "https": proxy}
    return urllib.request.build_opener(
        urllib.request.HTTPSHandler(context=context),
        urllib.request.ProxyHandler(proxies),
        _Redirects,
    )
