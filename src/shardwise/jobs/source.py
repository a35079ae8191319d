"""What a job knows of a source when it begins, to notice if it goes away or changes."""

from typing import NamedTuple

from shardwise.engine.list_shards import list_array
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import StoreError
from shardwise.format.documents import V2_ARRAY_KEY, V3_KEY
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
        return cls(array.store, V3_KEY if array.metadata.zarr_format == 3 else V2_ARRAY_KEY)

    @classmethod
    def of_file(cls, store: Store, key: str) -> "Source":
        if (found := store.stat(key)) is None:
            raise _gone(store, key)
        return cls(store, key, list(found) if found.stamp else None)

    def check(self) -> None:
        """Raise if the source was moved, or is not mounted here. It would read as empty."""
        if self.witness and not self.store.stat(self.witness):
            raise _gone(self.store, self.witness)


def _gone(store: Store, witness: str | None) -> StoreError:
    return StoreError(
        f"{store} is gone: {witness!r} was there when it was opened. The source must stay in "
        "place, and every worker must see it under the same path."
    )
