"""What the engine asks of a store: bytes by key, with their version."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple, TypeVar

from shardwise.errors import ArgumentError, ReadOnlyError, StoreError
from shardwise.stores.local.files import File, FileRange

T = TypeVar("T")

# Equal versions of a key mean equal bytes. A key that does not exist has the version None.
Version = Hashable
Part = bytes | memoryview | FileRange


class _Any(enum.Enum):
    VERSION = enum.auto()


ANY_VERSION: Literal[_Any.VERSION] = _Any.VERSION

# commit(parts, expected) replaces a value in one step, or deletes it if `parts` is None.
Commit = Callable[[Iterable[Part] | None, Version], None]

_MAX_ATTEMPTS = 60


class Conflict(Exception):
    """A value is no longer the version that was expected."""


class Overtaken(StoreError, Conflict):
    """A server dropped an upload for another one to the same key. It can be made again."""


class UnknownOutcome(StoreError):
    """A commit may or may not have happened."""


@dataclass(frozen=True)
class SizedParts:
    """Parts of about `nbytes` in all. An object store must know a very large size beforehand."""

    parts: Iterable[Part]
    nbytes: int

    def __iter__(self) -> Iterator[Part]:
        return iter(self.parts)


class Fetched(NamedTuple):
    data: memoryview
    size: int  # Of the whole value.
    version: Version


class Entry(NamedTuple):
    key: str
    size: int
    stamp: str  # A modification time or an ETag, which every machine sees alike.


@dataclass(frozen=True)
class Access:
    """How a store is opened."""

    write: bool = False
    fsync: bool = True
    locking: bool = True


class Store(ABC):
    """A tree of values. Stores pickle, are shared between threads, and work after a fork."""

    # Whether `open` works. Otherwise all bytes come through `read`.
    has_files: bool = False
    # Whether `entries` and `names` work. Otherwise they raise StoreError.
    can_list: bool = True
    # Whether it is Icechunk's. That takes only Zarr's keys, and documents before their chunks.
    is_session: ClassVar[bool] = False
    # Whether a commit can delete a value on the condition of its version.
    deletes_conditionally: ClassVar[bool] = True
    # The largest value that a commit with an expected version can take.
    max_conditional_bytes: ClassVar[int | None] = None
    # Requests worth having in flight, unwanted bytes worth a request, and a request's full size.
    concurrency: int = 1
    gap: ClassVar[int] = 256 << 10
    request_bytes: ClassVar[int] = 4 << 20

    access: Access

    @property
    def storage(self) -> Literal["local", "remote"]:
        """The kind of storage that a layout here is planned for."""
        return "remote" if self.max_conditional_bytes else "local"

    @abstractmethod
    def __str__(self) -> str:
        """A path or URL without credentials. Equal for stores that are the same place."""

    @property
    def name(self) -> str:
        """The last part of its path."""
        return str(self).rstrip("/").rpartition("/")[2]

    @abstractmethod
    def child(self, path: str) -> "Store": ...

    @abstractmethod
    def parent(self) -> "Store | None": ...

    @abstractmethod
    def read(
        self, key: str, start: int = 0, stop: int | None = None, version: Version = ANY_VERSION
    ) -> Fetched | None:
        """The bytes `[start:stop]` as Python slices them, or None if the key does not exist.

        A negative `start` comes without `stop`. Raises Conflict if `version` is not current.
        """

    def stream(self, key: str, part_bytes: int = request_bytes) -> Iterator[memoryview]:
        """A value of any size in parts, all of one version. Raises Conflict if that changes."""
        found, at = self.read(key, 0, part_bytes), 0
        while found:
            yield found.data
            at += len(found.data)
            if at >= found.size:
                return
            found = self.read(key, at, at + part_bytes, found.version)
        raise StoreError(f"{self}/{key} was deleted while it was read.")

    def reads_ranges(self) -> bool:
        """Whether a part of a value costs less than all of it, and tells its version."""
        return True

    def open(self, key: str) -> File | None:
        """The value as part of an open file, in a store that `has_files`."""
        raise NotImplementedError

    def check_reachable(self, key: str = "") -> None:  # noqa: B027
        """Raise StoreError if this tree, or `key` in it, could seem absent though it is not.

        Only a folder can tell: it may have been moved, or lie behind a link that leads nowhere.
        """

    @abstractmethod
    def stat(self, key: str) -> Entry | None: ...

    @abstractmethod
    def entries(self) -> Iterator[Entry]:
        """Every value in the tree, in any order."""

    @abstractmethod
    def names(self) -> list[str]:
        """The values and subtrees at the top."""

    def transaction(self, key: str) -> AbstractContextManager[Commit]:
        """Hold the key's lock, where there are locks, for at most one commit."""
        raise ReadOnlyError(f"{self} can only be read.")

    def deletes_safely(self) -> bool:
        """Whether a commit that expects a version fails if the value has been deleted."""
        return True

    def update(self, key: str, step: Callable[[Commit], T]) -> T:
        """Run `step`, which reads and commits `key`, again until no other writer came between."""
        self.check_writable()
        try:
            with self.transaction(key) as commit:
                return step(commit)
        except Conflict:
            return self._contend(key, step)

    def _contend(self, key: str, step: Callable[[Commit], T]) -> T:
        import tenacity  # Slow to import, and most programs never get here.

        @tenacity.retry(
            retry=tenacity.retry_if_exception_type(Conflict),
            wait=tenacity.wait_random_exponential(0.02, max=2),
            stop=tenacity.stop_after_attempt(_MAX_ATTEMPTS),
        )
        def attempt() -> T:
            with self.transaction(key) as commit:
                return step(commit)

        try:
            return attempt()
        except tenacity.RetryError as error:
            raise StoreError(
                f"{self}: other writers changed {key!r} during each of {_MAX_ATTEMPTS} attempts, "
                "so this write gave up. Give each writer whole shards."
            ) from error

    def put(self, key: str, parts: Iterable[Part] | None) -> None:
        """Replace a value whatever it was, or delete it if `parts` is None."""
        self.check_writable()
        with self.transaction(key) as commit:  # `parts` may run only once.
            commit(parts, ANY_VERSION)

    def clear(self, keep: tuple[str, ...] = ()) -> None:
        """Delete everything but the values `keep`, which lie at the top."""
        for entry in list(self.entries()):
            if entry.key not in keep:
                self.put(entry.key, None)

    def check_writable(self) -> None:
        if not self.access.write:
            raise ReadOnlyError(f"{self} is open for reading. To write, open it with mode='r+'.")

    def check_takes_jobs(self) -> None:
        self.check_writable()
        if self.is_session:
            raise ArgumentError(
                f"{self} is in an Icechunk session, which takes only assignments, create_array, "
                "write_dataset and convert. Write to a folder or a bucket, and convert the result."
            )

    def holds(self, other: "Store") -> bool:
        """Whether `other` is this place or lies within it."""
        return f"{other}/".startswith(f"{str(self).rstrip('/')}/")


def clean_path(path: str) -> str:
    """A relative path with plain slashes that cannot leave its root."""
    parts = [part for part in path.split("/") if part not in ("", ".")]
    if "\0" in path:
        raise ArgumentError(f"The name {path!r} holds a NUL character.")
    if ".." in parts:
        raise ArgumentError(f"The name {path!r} would lead outside its group.")
    return "/".join(parts)
