"""Replies of web servers whose size shows only at their end: those sent in chunks, or as gzip."""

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
from shardwise.text import printable

_MAX_BYTES = 1 << 30
_BLOCK_BYTES = 1 << 20
_SILENCE_SECONDS = 30
_GZIP = ("gzip", "x-gzip")


def is_encoded(encoding: str | None) -> bool:
    """Uploaders also put words such as "utf-8" into Content-Encoding, which change no byte."""
    return (encoding or "").strip().lower() in (*_GZIP, "br", "deflate", "zstd")


def decoded(
    body: Any, encoding: str | None, start: int, stop: int | None, where: str
) -> tuple[int, memoryview]:
    """The size of a body once it is decoded, and `[start:stop]` of that."""
    if encoding and is_encoded(encoding):
        if encoding.strip().lower() not in _GZIP:
            raise StoreError(
                f"Cannot read {where}: it is sent with Content-Encoding: {printable(encoding)}. "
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
    """Repeat a GET whose reply obstore refused for its lack of Content-Length.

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
        raise (BrokenOff if error.code >= 500 else kind)(message) from None
    except (OSError, http.client.HTTPException) as error:
        reason = type(getattr(error, "reason", error)).__name__
        raise BrokenOff(f"Cannot read {where}: the reply broke off ({reason}).") from None


def _opener(url: str, options: Mapping[str, Any]) -> urllib.request.OpenerDirector:
    context = ssl.create_default_context()
    for pem in filter(None, map(options.get, ("root_certificate", "proxy_ca_certificate"))):
        context.load_verify_locations(cadata=pem.decode() if isinstance(pem, bytes) else pem)
    if str(options.get("allow_invalid_certificates")).lower() == "true":
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    proxies = None  # Those of the environment.
    if proxy := options.get("proxy_url"):
        host, excluded = urllib.request.Request(url).host, {"no": options.get("proxy_excludes", "")}
        is_direct = urllib.request.proxy_bypass_environment(host, excluded)  # type: ignore[attr-defined]
        proxies = {} if is_direct else {"http": proxy, "https": proxy}
    return urllib.request.build_opener(
        urllib.request.HTTPSHandler(context=context), urllib.request.ProxyHandler(proxies)
    )
