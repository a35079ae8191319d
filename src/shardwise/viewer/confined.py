"""A folder without what its links reach outside it, so that a server shows nothing else."""

import os
import warnings
from collections.abc import Iterator

from shardwise.errors import StoreError
from shardwise.format.documents import METADATA_KEYS, V2_ATTRIBUTES_KEY
from shardwise.stores.base import ANY_VERSION, Access, Entry, Fetched, Store, Version, clean_path
from shardwise.stores.local.store import LocalStore


class NotServed(StoreError):
    """Something is at a key, but no file of the dataset. It must not pass for an empty chunk."""


def confined(store: Store) -> Store:
    """Only folders have links."""
    return _ConfinedStore(store, "") if isinstance(store, LocalStore) else store


class _ConfinedStore(Store):
    """It offers no files to the kernel, which would follow their links."""

    def __init__(self, top: LocalStore, path: str) -> None:
        self._top, self._path, self.access = top, path, Access()
        self.concurrency = top.concurrency

    def __str__(self) -> str:
        return os.path.realpath(f"{self._top}/{self._path}")

    def child(self, path: str) -> "_ConfinedStore":
        return _ConfinedStore(self._top, f"{self._path}/{clean_path(path)}".strip("/"))

    def parent(self) -> "_ConfinedStore | None":
        return _ConfinedStore(self._top, self._path.rpartition("/")[0]) if self._path else None

    def read(
        self, key: str, start: int = 0, stop: int | None = None, version: Version = ANY_VERSION
    ) -> Fetched | None:
        if (inside := self._inside(key)) is None or os.path.isdir(f"{self._top}/{inside}"):
            name, folder = os.path.basename(key), os.path.dirname(key)
            # A node without its document is absent. One without its attributes would be wrong.
            is_attributes = name == V2_ATTRIBUTES_KEY and self._inside(folder) is not None
            if name in METADATA_KEYS and not is_attributes:
                return None
            what = "a folder" if inside else "behind a link to a place outside the dataset"
            raise NotServed(f"Cannot serve {self}/{key}: it is {what}.")
        if (found := self._top.read(inside, start, stop, version)) is None:
            self._top.check_reachable()  # Or a dataset that was moved would read as empty.
            try:
                self._top.check_reachable(inside)
            except StoreError as error:
                if os.path.basename(key) in METADATA_KEYS:
                    return None
                raise NotServed(str(error)) from error
        return found

    def stat(self, key: str) -> Entry | None:
        found = self._top.stat(inside) if (inside := self._inside(key)) else None
        return found and found._replace(key=key)

    def names(self) -> list[str]:
        if (inside := self._inside("")) is None:
            return []
        return [name for name in self._top.child(inside).names() if self._inside(name)]

    def entries(self) -> Iterator[Entry]:
        if (inside := self._inside("")) is not None:
            yield from (e for e in self._top.child(inside).entries() if self._inside(e.key))

    def _inside(self, key: str) -> str | None:
        """The key from the top, or None if it leads outside."""
        root, key = self._top.root, f"{self._path}/{key}".strip("/")
        place = root
        for name in key.split("/"):
            place = f"{place}/{name}"
            if os.path.islink(place) and not f"{os.path.realpath(place)}/".startswith(f"{root}/"):
                warnings.warn(
                    f"{place} links to a place outside the dataset, and is not served.",
                    stacklevel=1,
                )
                return None
        return key
