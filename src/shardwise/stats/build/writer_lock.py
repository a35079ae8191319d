"""One writer at a time. A slower one would put its older sums under the newer one's records."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager

from shardwise.errors import StoreError
from shardwise.stores.base import Commit, Store

# Where there are locks only its lock is used. Elsewhere it exists while an update runs.
_KEY = ".shardwise-update"


@contextmanager
def turn_to_build(store: Store) -> Iterator[None]:
    """A build needs no claim, since no update can open statistics that are unfinished."""
    if store.stat(_KEY):
        raise _taken(store)
    if store.has_files and store.access.locking:
        with store.transaction(_KEY):
            yield
    else:
        yield


@contextmanager
def turn_to_update(store: Store) -> Iterator[None]:
    """Wait for a lock. Where there are none, nothing tells whether a rival lives, so refuse."""
    if store.has_files and store.access.locking:
        with turn_to_build(store):
            yield
        return
    token = uuid.uuid4().hex.encode()

    def claim(commit: Commit) -> None:
        if (found := store.read(_KEY)) is None:
            commit([token], None)
        elif bytes(found.data) != token:  # It is ours if only the server's answer was lost.
            raise _taken(store)

    store.update(_KEY, claim)
    try:
        yield
    finally:
        store.put(_KEY, None)


def _taken(store: Store) -> StoreError:
    return StoreError(
        f"Another update of {store} is running, or was killed. Try again when it has ended. "
        f"If none is running, first delete {store}/{_KEY}."
    )
