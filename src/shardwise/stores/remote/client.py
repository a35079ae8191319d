"""Every call to obstore. Arguments, results and errors pickle, so a helper process can serve."""

import contextvars
import io
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from email.utils import parsedate_to_datetime
from functools import partial
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote

from shardwise.errors import ArgumentError, ShardwiseError
from shardwise.format.cached import cached_property
from shardwise.stores.base import Conflict, Entry, Overtaken
from shardwise.stores.remote import web_bodies
from shardwise.stores.remote.accounts import ProfileCredentials
from shardwise.stores.remote.failures import Unsized, redact, secrets_in, translate
from shardwise.stores.remote.options import store_arguments
from shardwise.stores.remote.settings import ClientSettings

T = TypeVar("T")

# The size of an upload's parts, unless it would then have too many.
PART_BYTES = 16 << 20
_PARTS_IN_FLIGHT = 4
# The entry in an object's user metadata: a format version, then the lineage, with dots between.
_LINEAGE_NAME, _LINEAGE_FORMAT = "shardwise", "1"

Lineage = tuple[str, ...]


@dataclass(frozen=True)
class ObjectVersion:
    etag: str | None
    generation: str | None  # What Google's conditions compare.
    modified: float  # 0 if there is an ETag, or if the server does not say.
    size: int
    # Tokens for the write that made this version and for those it built on, newest first.
    lineage: Lineage = field(compare=False)

    @property
    def stamp(self) -> str:
        return self.etag.strip('"') if self.etag else str(self.modified)


class Reply(NamedTuple):
    version: ObjectVersion
    data: memoryview


class Client:
    def __init__(self, settings: ClientSettings) -> None:
        self._settings, self._arguments = settings, store_arguments(settings)
        self._secrets = secrets_in({"query": settings.query, **settings.options, **self._arguments})
        if isinstance(provider := self._arguments.get("credential_provider"), ProfileCredentials):
            provider()  # From within obstore, its advice would be lost and the request repeated.
        # obstore's default limit of 30 s for a whole request would fail large shards.
        self._reader = self._build({"timeout": "1h", "read_timeout": "30s"})

    @cached_property
    def _writer(self) -> Any:
        return self._build({"timeout": "15min"})  # A read timeout would count the upload.

    @cached_property
    def _single_shot(self) -> Any:
        """For requests whose caller must know of each failed attempt."""
        return self._build({"timeout": "15min"}, max_retries=0)

    def get(self, key: str, span: Any, expected: ObjectVersion | None) -> Reply:
        """Fetch a range, given as obstore takes it."""

        def request() -> Reply:
            result = self._sized(key, {"range": span})
            return Reply(_checked(_version(result), expected), memoryview(result.bytes()))

        return self._run("read", key, request)

    def scan(self, key: str, start: int, stop: int | None, expected: ObjectVersion | None) -> Reply:
        """Ask for the whole object, and keep `[start:stop]` of it."""

        def request() -> Reply:
            result = self._reader.get(key)
            if encoding := self._encoding(result):
                body, where = io.BytesIO(result.bytes()), f"{self._settings.root}/{key}"
                size, data = web_bodies.decoded(body, encoding, start, stop, where)
                return Reply(_checked(replace(_version(result), size=size), expected), data)
            version = _checked(_version(result), expected)
            first, last, _ = slice(start, stop).indices(version.size)
            if last - first == version.size:
                return Reply(version, memoryview(result.bytes()))
            return Reply(version, _slice_of(result.stream(1 << 20), first, last))

        try:
            return self._run("read", key, request)
        except Unsized:
            if self._settings.service != "http":
                raise
        version, data = self._scan_unsized(key, start, stop)
        return Reply(_checked(version, expected), data)

    def head(self, key: str) -> ObjectVersion:
        return self._run("read", key, lambda: _version(self._sized(key, {"head": True})))

    def put(self, key: str, lineage: Lineage, pieces: Iterable[Any], part_bytes: int) -> None:
        """Upload in parts of `part_bytes`, or in one request if that is 0."""
        multipart = part_bytes > 0
        failures: list[BaseException] = []

        def watched() -> Iterator[Any]:
            try:
                yield from _made_elsewhere(pieces) if multipart else pieces
            except BaseException as error:
                failures.append(error)
                raise

        size = part_bytes or PART_BYTES
        in_flight = max(1, _PARTS_IN_FLIGHT * PART_BYTES // size)
        how = {"chunk_size": size, "max_concurrency": in_flight}
        upload = partial(self._writer.put, attributes=_attributes(lineage), **how)
        try:
            self._run("write", key, lambda: upload(key, watched(), use_multipart=multipart))
        except Conflict:
            failures.append(Overtaken(f"{self._settings.root}/{key} is busy with another write."))
        except Exception as error:
            failures.append(error)
        if failures:  # A failure of the source comes first, as it was raised.
            raise failures[0]

    def put_if(
        self, key: str, lineage: Lineage, pieces: Iterable[Any], expected: ObjectVersion | None
    ) -> None:
        """One attempt to replace the version `expected`, or to create the object."""
        mode: Any = "create"
        if expected:
            mode = {"e_tag": expected.etag, "version": expected.generation}
            mode = {name: value for name, value in mode.items() if value}
        body, attributes = list(pieces), _attributes(lineage)
        self._run(
            "write", key, lambda: self._single_shot.put(key, body, attributes=attributes, mode=mode)
        )

    def delete(self, keys: list[str]) -> None:
        """One attempt."""
        self._run("delete", keys[0], lambda: self._single_shot.delete(keys))

    def pages(self, prefix: str) -> Iterator[list[Entry]]:
        """obstore repeats the request for a page, unless its reply breaks off."""
        begin = partial(self._reader.list, prefix, chunk_size=1000)
        stream = self._run("list", prefix, begin)
        while page := self._run("list", prefix, lambda: next(stream, None)):
            yield [Entry(o["path"], o["size"], (o["e_tag"] or "").strip('"')) for o in page]

    def children(self, prefix: str) -> list[str]:
        """One attempt."""
        found = self._run("list", prefix, lambda: self._single_shot.list_with_delimiter(prefix))
        return [*found["common_prefixes"], *(item["path"] for item in found["objects"])]

    def _encoding(self, result: Any) -> str | None:
        """A bucket's objects are taken as they are stored, whatever their labels say."""
        encoding: str | None = result.attributes.get("Content-Encoding")
        is_web = self._settings.service == "http"
        return encoding if is_web and web_bodies.codings(encoding) else None

    def _sized(self, key: str, options: dict[str, Any]) -> Any:
        result = self._reader.get(key, options=options)
        if self._encoding(result):
            raise Unsized(f"{self._settings.root}/{key} is sent with a Content-Encoding.")
        return result

    def _scan_unsized(self, key: str, start: int, stop: int | None) -> Reply:
        root, options = self._settings.root, self._arguments["client_options"]
        url, where = f"{root}/{quote(key)}?{self._settings.query}".rstrip("?"), f"{root}/{key}"
        with web_bodies.unsized_reply(url, options, where) as reply:
            headers, modified = reply.headers, 0.0
            size, data = web_bodies.decoded(reply, headers["Content-Encoding"], start, stop, where)
        if not headers["ETag"]:
            with suppress(ValueError):
                modified = parsedate_to_datetime(headers["Last-Modified"] or "").timestamp()
        return Reply(ObjectVersion(headers["ETag"], None, modified, size, ()), data)

    def _run(self, verb: str, key: str, request: Callable[[], T]) -> T:
        try:
            return request()
        except (Conflict, MemoryError, ShardwiseError):
            raise
        except Exception as error:
            failure = translate(error, verb, f"{self._settings.root}/{key}", self._secrets)
        raise failure  # Out here, so that the original is not even its context.

    def _build(self, timeouts: dict[str, str], **retries: int) -> Any:
        from obstore import store

        settings, arguments = self._settings, dict(self._arguments)
        arguments["client_options"] = timeouts | arguments["client_options"]
        arguments["retry_config"] = arguments["retry_config"] | retries
        try:
            if settings.service == "http":
                return store.HTTPStore(
                    f"{settings.root}/?{settings.query}".rstrip("?"), **arguments
                )
            classes = {"s3": store.S3Store, "gs": store.GCSStore, "az": store.AzureStore}
            return classes[settings.service](settings.bucket, **arguments)
        except Exception as error:
            reason = redact(str(error).partition("\n")[0], self._secrets)
        raise ArgumentError(f"The storage options for {settings.root} cannot work: {reason}")


def _version(result: Any) -> ObjectVersion:
    meta = result.meta
    form, *lineage = result.attributes.get(_LINEAGE_NAME, "").split(".")
    return ObjectVersion(
        meta["e_tag"],
        meta["version"],
        0 if meta["e_tag"] else meta["last_modified"].timestamp(),
        meta["size"],
        tuple(lineage) if form == _LINEAGE_FORMAT else (),
    )


def _checked(version: ObjectVersion, expected: ObjectVersion | None) -> ObjectVersion:
    """Unlike If-Match, this also works with weak ETags, dates, and servers that ignore it."""
    if expected and version != expected:
        raise Conflict
    return version


def _attributes(lineage: Lineage) -> dict[str, str]:
    return {_LINEAGE_NAME: ".".join((_LINEAGE_FORMAT, *lineage))}


def _slice_of(blocks: Iterator[bytes], first: int, last: int) -> memoryview:
    kept, at = bytearray(), 0
    while first < last and at < last and (block := next(blocks, None)):
        kept += block[max(0, first - at) : last - at]
        at += len(block)
    return memoryview(kept)


def _made_elsewhere(pieces: Iterable[Any]) -> Iterator[Any]:
    """obstore asks for pieces within its runtime, where making one must not need a request."""
    take = partial(contextvars.copy_context().run, next, iter(pieces), None)
    with ThreadPoolExecutor(1, thread_name_prefix="shardwise") as pool:
        while (piece := pool.submit(take).result()) is not None:
            yield piece
