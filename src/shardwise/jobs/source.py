"""What a job knows of a source when it begins, to notice if it goes away or changes."""

from typing import Any, NamedTuple

import numpy as np

from shardwise.engine.list_shards import list_array
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import StoreError
from shardwise.stores.base import Store


class Source(NamedTuple):
    store: Store
    witness: str | None  # A key that is there for as long as the source is.
    fingerprint: object = None  # JSON that changes when the values do. None if nothing tells.

    @classmethod
    def of_array(cls, array: StoredArray) -> "Source":
        """This lists the array. A caller that has a listing makes its own."""
        if not array.store.can_list:
            return cls.unlisted(array)
        listing = list_array(array)
        shards, metadata = listing.shards, array.metadata
        witness = metadata.shard_key(int(shards[0])) if len(shards) else cls.unlisted(array).witness
        if not (found := witness and array.store.stat(witness)):
            raise _gone(array.store, witness)
        facts = [listing.fingerprint, array.geometry.shape, str(metadata.dtype), str(metadata.fill)]
        return cls(array.store, witness, facts if found.stamp else None)

    @classmethod
    def unlisted(cls, array: StoredArray) -> "Source":
        """An array whose shards may come and go. It has no fingerprint."""
        return cls(array.store, array.metadata.document_key)

    @classmethod
    def of_file(cls, store: Store, key: str) -> "Source":
        if (found := store.stat(key)) is None:
            raise _gone(store, key)
        return cls(store, key, list(found) if found.stamp else None)

    def check(self) -> None:
        """Raise if the source was moved, or is not mounted here. It would read as empty."""
        if self.witness and not self.store.stat(self.witness):
            raise _gone(self.store, self.witness)


def check_still_there(array: StoredArray, values: Any) -> None:
    """For lazy reads, which hide their array from the job that copies them.

    A folder tells by itself that it is gone. Elsewhere, values that end in the fill value may
    stand for an array that is, so only those cost a request.
    """
    last = np.asarray(values).flat[-1:]
    if not array.store.has_files and len(last) and str(last[0]) == str(array.metadata.fill[()]):
        Source.unlisted(array).check()


def _gone(store: Store, witness: str | None) -> StoreError:
    return StoreError(
        f"{store} is gone: {witness!r} was there when it was opened. The source must stay in "
        "place, and every worker must see it under the same path."
    )
