"""The store of an Icechunk session. It holds only Zarr's documents, and chunks of known arrays."""

import asyncio
import os
import re
import threading
import weakref
from collections.abc import Coroutine, Iterable, Iterator
from posixpath import basename, dirname, join
from typing import Any, Literal, NamedTuple, TypeVar

from zarr.abc.store import RangeByteRequest

from shardwise.errors import ArgumentError, ReadOnlyError, StoreError
from shardwise.format.documents import (
    V3_KEY,
    dump_document,
    group_document,
    is_array,
    parse_document,
)
from shardwise.stores.base import ANY_VERSION, Access, Entry, Fetched, Part, Version
from shardwise.stores.zarr_python import ZarrAdapter, seen, unwrapped
from shardwise.threads import batched

T = TypeVar("T")

# Whatever an array's own key encoding is, Icechunk names its chunks so.
_CHUNK_KEY = re.compile(r"(?:(.*)/)?c(?:/\d+)*")
_SIZES_AT_ONCE = 256

_is_forked = False
_naming = threading.Lock()
_named: list[tuple[weakref.ref[Any], str]] = []


class _Frozen(NamedTuple):
    """The version of a value in a snapshot, which never changes."""

    size: int


class IcechunkAdapter(ZarrAdapter):
    concurrency = 32
    is_session = True

    def __init__(self, store: Any, path: str, access: Access) -> None:
        _check_not_forked()
        session = (inner := unwrapped(store)).session
        # A read-only store may still belong to a session that changes.
        self._snapshot: str = session.snapshot_id if session.read_only else ""
        self._name = f"icechunk-{self._snapshot}" if self._snapshot else _name_of_session(inner)
        super().__init__(store, path, access)

    @property
    def storage(self) -> Literal["remote"]:
        return "remote"

    def read(
        self, key: str, start: int = 0, stop: int | None = None, version: Version = ANY_VERSION
    ) -> Fetched | None:
        if self._snapshot:
            size = version.size if isinstance(version, _Frozen) else None
            return self._run(key, self._get(key, start, stop, size))
        return super().read(key, start, stop, version)

    def stat(self, key: str) -> Entry | None:
        found = super().stat(key)
        return found and found._replace(stamp=self._snapshot)

    def entries(self) -> Iterator[Entry]:
        async def sizes(keys: Iterable[str]) -> list[int | None]:
            return await asyncio.gather(*map(self._size, keys))

        for keys in batched(self._run("", self._keys()), _SIZES_AT_ONCE):
            found = zip(keys, self._run("", sizes(keys)), strict=True)
            yield from (Entry(key, size, self._snapshot) for key, size in found if size)

    def check_writable(self) -> None:
        super().check_writable()
        if self._inner.session.read_only:
            raise ReadOnlyError(
                f"The session of {self} is committed. To write more, open it in a new session."
            )

    def clear(self, keep: tuple[str, ...] = ()) -> None:
        self.check_writable()
        self._run("", self._store.delete_dir(self._path))

    def _place(self) -> str:
        return self._name

    def _is_private(self) -> bool:
        """Forks of a session are merged without a look at the shards that they share."""
        return type(self._inner.session).__name__ != "ForkSession"

    def _commit(self, key: str, parts: Iterable[Part] | None, expected: Version) -> None:
        name = self._inside(key)
        if parts is not None and basename(name) == V3_KEY:
            self._add_groups_above(dirname(name))
        elif parts is not None and not _CHUNK_KEY.fullmatch(name):
            raise ArgumentError(f"{self} is in Icechunk, which holds only Zarr and no {key!r}.")
        super()._commit(key, parts, expected)

    def _add_groups_above(self, path: str) -> None:
        """Icechunk does not list a node that has none above it."""
        if path and not (parent := self._at(dirname(path))).stat(V3_KEY):
            parent._commit(V3_KEY, [dump_document(group_document())], ANY_VERSION)

    async def _get(
        self, key: str, start: int, stop: int | None, size: int | None = None
    ) -> Fetched | None:
        """Icechunk panics at a range that exceeds a value. Sizes come from its manifests."""
        name = self._inside(key)
        if basename(name) == V3_KEY or (start, stop) == (0, None):
            if (whole := await self._ask(name, self._bytes)) is None:
                return None
            data, size = whole[start:stop], len(whole)
        elif (size := size or await self._size(key)) is None:
            return None
        elif wanted := range(size)[start:stop]:
            data = await self._bytes(name, RangeByteRequest(wanted.start, wanted.stop))
            if data is None or len(data) != len(wanted):  # Another thread has replaced it.
                found = await self._get(key, 0, None)
                data, size = (found.data[start:stop], found.size) if found else (None, 0)
            if data is None:
                return None
        else:
            data = memoryview(b"")
        return Fetched(
            data, size, _Frozen(size) if self._snapshot else seen(start, stop, size, data)
        )

    async def _size(self, key: str) -> int | None:
        """Icechunk gives an absent chunk the size 0."""
        return await self._ask(self._inside(key), self._inner.getsize) or None

    async def _ask(self, name: str, request: Any) -> Any:
        """None for a key that cannot exist here, which to Icechunk is an error."""
        chunk = _CHUNK_KEY.fullmatch(name)
        if not chunk and basename(name) != V3_KEY:
            return None
        try:
            return await request(name)
        except Exception as error:
            if chunk and await self._is_array(chunk[1] or ""):
                raise
            if chunk or isinstance(error, KeyError):
                return None
            raise

    async def _is_array(self, path: str) -> bool:
        found = await self._bytes(join(path, V3_KEY))
        return found is not None and is_array(parse_document(bytes(found), str(self)))

    async def _keys(self) -> list[str]:
        """Icechunk lists only whole nodes."""
        node, prefix = self._path, join(self._path, "")
        if not await self._inner.exists(join(node, V3_KEY)):
            if not (chunks := _CHUNK_KEY.fullmatch(node)):
                return []
            if not await self._is_array(node := chunks[1] or ""):
                return []
        keys = [key async for key in self._inner.list_prefix(node)]
        return [key.removeprefix(prefix) for key in keys if key.startswith(prefix)]

    def _run(self, key: str, request: Coroutine[Any, Any, T]) -> T:
        try:
            _check_not_forked()
        except StoreError:
            request.close()
            raise
        return super()._run(key, request)


def _name_of_session(store: Any) -> str:
    """A session hands out a new store each time, and only their equality tells that it is one."""
    with _naming:
        known = [(other, name) for ref, name in _named if (other := ref()) is not None]
        name = next((n for other, n in known if other == store), f"icechunk-{os.urandom(4).hex()}")
        known = [(other, n) for other, n in known if other is not store]
        _named[:] = [(weakref.ref(other), n) for other, n in [*known, (store, name)]]
        return name


def _check_not_forked() -> None:
    if _is_forked:
        raise StoreError(
            "Icechunk hangs in a process that was forked after its use. Start workers with 'spawn' "
            "or 'forkserver', as in DataLoader(..., multiprocessing_context='spawn')."
        )


def _after_fork() -> None:
    global _is_forked
    _is_forked = True


os.register_at_fork(after_in_child=_after_fork)
