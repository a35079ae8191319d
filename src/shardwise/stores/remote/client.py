"""Every call to obstore. Arguments, results and errors pickle, so a helper process can serve."""

import contextvars
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

from shardwise.errors import ArgumentError
from shardwise.format.cached import cached_property
from shardwise.stores.base import Conflict, Entry
from shardwise.stores.remote.failures import Unanswered, redact, secrets_in, translate
from shardwise.stores.remote.options import store_arguments
from shardwise.stores.remote.settings import Settings

T = TypeVar("T")

# S3 takes 10,000 parts, so this allows shards of 156 GiB.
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
    def __init__(self, settings: Settings) -> None:
        self._settings, self._arguments = settings, store_arguments(settings)
        self._secrets = secrets_in({"query": settings.query, **settings.options, **self._arguments})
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
            result = self._reader.get(key, options={"range": span})
            return Reply(_checked_version(result, expected), memoryview(result.bytes()))

        return self._run("read", key, request)

    def scan(self, key: str, start: int, stop: int | None, expected: ObjectVersion | None) -> Reply:
        """Ask for the whole object, and keep `[start:stop]` of it."""

        def request() -> Reply:
            result = self._reader.get(key)
            version = _checked_version(result, expected)
            first, last, _ = slice(start, stop).indices(version.size)
            if last - first == version.size:
                return Reply(version, memoryview(result.bytes()))
            return Reply(version, _slice_of(result.stream(1 << 20), first, last))

        return self._run("read", key, request)

    def head(self, key: str) -> ObjectVersion:
        return self._run(
            "read", key, lambda: _version(self._reader.get(key, options={"head": True}))
        )

    def put(self, key: str, lineage: Lineage, pieces: Iterable[Any], multipart: bool) -> None:
        failures: list[BaseException] = []

        def watched() -> Iterator[Any]:
            try:
                yield from _made_elsewhere(pieces) if multipart else pieces
            except BaseException as error:
                failures.append(error)
                raise

        how = {"chunk_size": PART_BYTES, "max_concurrency": _PARTS_IN_FLIGHT}
        upload = partial(self._writer.put, attributes=_attributes(lineage), **how)
        try:
            self._run("write", key, lambda: upload(key, watched(), use_multipart=multipart))
        except Conflict:
            failures.append(Unanswered(f"{self._settings.root}/{key} is busy with another write."))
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

    def pages(self, prefix: str, after: str | None) -> Iterator[list[Entry]]:
        """One attempt, since obstore would not repeat a request whose reply breaks off."""
        begin = partial(self._single_shot.list, prefix, offset=after, chunk_size=1000)
        stream = self._run("list", prefix, begin)
        while page := self._run("list", prefix, lambda: next(stream, None)):
            yield [Entry(o["path"], o["size"], (o["e_tag"] or "").strip('"')) for o in page]

    def children(self, prefix: str) -> list[str]:
        """One attempt."""
        found = self._run("list", prefix, lambda: self._single_shot.list_with_delimiter(prefix))
        return [*found["common_prefixes"], *(item["path"] for item in found["objects"])]

    def _run(self, verb: str, key: str, request: Callable[[], T]) -> T:
        try:
            return request()
        except (Conflict, MemoryError):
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


def _checked_version(result: Any, expected: ObjectVersion | None) -> ObjectVersion:
    """Unlike If-Match, this also works with weak ETags, dates, and servers that ignore it."""
    version = _version(result)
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
