"""Any store of zarr-python's, through its own methods."""

import copy
import functools
import hashlib
import os
import re
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from zarr.abc.store import RangeByteRequest
from zarr.core.buffer import default_buffer_prototype
from zarr.core.sync import sync
from zarr.storage import MemoryStore, ObjectStore, WrapperStore

from shardwise.errors import ArgumentError, ReadOnlyError, StoreError
from shardwise.stores.base import (
    ANY_VERSION,
    Access,
    Commit,
    Conflict,
    Entry,
    Fetched,
    Part,
    Store,
    Version,
    clean_path,
)
from shardwise.stores.local.files import FileRange

T = TypeVar("T")

# The keys that threads of this process are changing.
_held: set[str] = set()
_released = threading.Condition()


class _Seen(NamedTuple):
    """Stands in for a version: what was read of a value, which for a shard is its index."""

    start: int
    stop: int | None
    size: int
    digest: bytes


def seen(start: int, stop: int | None, size: int, data: memoryview) -> Version:
    return _Seen(start, stop, size, hashlib.sha1(data).digest())


def unwrapped(store: Any) -> Any:
    while isinstance(store, WrapperStore):
        store = store._store
    return store


class ZarrAdapter(Store):
    concurrency = 8

    def __init__(self, store: Any, path: str, access: Access) -> None:
        self._store, self._path, self.access = store, clean_path(path), access
        self._inner, self.can_list = unwrapped(store), store.supports_listing
        self._owner, self._is_own = os.getpid(), self._is_private()
        if access.write and access.locking and not self._is_own:
            raise ArgumentError(
                f"{self} offers neither locks nor conditional writes, so writers could erase each "
                "other's chunks. Pass its path or URL instead, or, if no two processes ever share "
                "a shard, pass locking=False."
            )

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_owner": None}

    def __str__(self) -> str:
        return f"{self._place()}/{self._path}".rstrip("/")

    def child(self, path: str) -> "ZarrAdapter":
        return self._at(self._inside(clean_path(path)))

    def parent(self) -> "ZarrAdapter | None":
        return self._at(self._path.rpartition("/")[0]) if self._path else None

    def read(
        self, key: str, start: int = 0, stop: int | None = None, version: Version = ANY_VERSION
    ) -> Fetched | None:
        found = self._run(key, self._get(key, start, stop))
        if version is not ANY_VERSION:
            self._expect(key, version)
        return found

    def stat(self, key: str) -> Entry | None:
        size = self._run(key, self._size(key))
        return None if size is None else Entry(key, size, "")

    def entries(self) -> Iterator[Entry]:
        prefix = f"{self._path}/".lstrip("/")
        keys = self._run("", _collect(self._store.list_prefix, prefix))
        return filter(
            None, (self.stat(k.removeprefix(prefix)) for k in keys if k.startswith(prefix))
        )

    def names(self) -> list[str]:
        return self._run("", _collect(self._store.list_dir, self._path))

    def check_writable(self) -> None:
        super().check_writable()
        if self._is_own and self._owner != os.getpid():
            raise ReadOnlyError(f"{self} is a copy of a store in memory; a write would be lost.")

    @contextmanager
    def transaction(self, key: str) -> Iterator[Commit]:
        name = f"{self}/{key}"
        with _released:
            _released.wait_for(lambda: name not in _held)
            _held.add(name)
        try:
            yield functools.partial(self._commit, key)
        finally:
            with _released:
                _held.discard(name)
                _released.notify_all()

    def _place(self) -> str:
        inner = self._inner
        name = f"obstore-{id(inner.store)}" if isinstance(inner, ObjectStore) else str(inner)
        return re.sub(r"(?<=://)[^/]*@|\?[^)>]*", "", name)

    def _is_private(self) -> bool:
        """Whether only this process can write to it."""
        backend = self._inner.store if isinstance(self._inner, ObjectStore) else self._inner
        return isinstance(backend, MemoryStore) or type(backend).__name__ == "MemoryStore"

    def _commit(self, key: str, parts: Iterable[Part] | None, expected: Version) -> None:
        value = bytearray()
        for part in parts or ():
            value += b"".join(part.pieces()) if isinstance(part, FileRange) else part
        if expected is not ANY_VERSION:
            self._expect(key, expected)
        if parts is not None:
            buffer = default_buffer_prototype().buffer.from_bytes(bytes(value))
            self._run(key, self._store.set(self._inside(key), buffer))
        elif self.stat(key):
            self._run(key, self._store.delete(self._inside(key)))

    def _expect(self, key: str, version: Version) -> None:
        start, stop = (version.start, version.stop) if isinstance(version, _Seen) else (0, 0)
        found = self.read(key, start, stop)
        if (found and found.version) != version:
            raise Conflict

    async def _get(self, key: str, start: int, stop: int | None) -> Fetched | None:
        """A value that changes size between two requests is fetched again, whole."""
        name = self._inside(key)
        data, size = memoryview(b""), None
        if (start, stop) != (0, None):
            if (size := await self._size(key)) is None:
                return None
            wanted = range(size)[start:stop]
            if 0 < len(wanted) < size:
                request = RangeByteRequest(wanted.start, wanted.stop)
                if (part := await self._bytes(name, request)) is not None:
                    data = part
            if len(data) != len(wanted) or (wanted and size != await self._size(key)):
                size = None
        if size is None:
            if (whole := await self._bytes(name)) is None:
                return None
            data, size = whole[start:stop], len(whole)
        return Fetched(data, size, seen(start, stop, size, data))

    async def _bytes(self, name: str, part: RangeByteRequest | None = None) -> memoryview | None:
        found = await self._store.get(name, default_buffer_prototype(), part)
        return None if found is None else memoryview(found.as_numpy_array()).cast("B")

    async def _size(self, key: str) -> int | None:
        try:
            return int(await self._store.getsize(self._inside(key)))
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError, KeyError):
            return None

    def _run(self, key: str, request: Coroutine[Any, Any, T]) -> T:
        try:
            # A store's connections belong to the event loop that zarr-python runs.
            return sync(request)
        except Exception as error:  # Each store has its own kinds, and may quote a signed URL.
            text = re.sub(r"(?<=://)[^/\s]*@|\?\S+", "", str(error))
            raise StoreError(f"{self}/{key}: {type(error).__name__}: {text}") from None

    def _at(self, path: str) -> "ZarrAdapter":
        moved = copy.copy(self)
        moved._path, moved._owner = clean_path(path), self._owner
        return moved

    def _inside(self, key: str) -> str:
        return f"{self._path}/{key}".strip("/")


async def _collect(listing: Callable[[str], AsyncIterator[str]], prefix: str) -> list[str]:
    return [name async for name in listing(prefix)]


def _forget_held_keys() -> None:
    global _released
    _released = threading.Condition()
    _held.clear()


os.register_at_fork(after_in_child=_forget_held_keys)
