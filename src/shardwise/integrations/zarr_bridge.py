"""The engine's side of the codec pipeline: what it can serve, and on which stored array."""

import asyncio
import json
from typing import Any

import numpy as np
import zarr
from numpy.typing import NDArray
from zarr.buffer import default_buffer_prototype
from zarr.storage import LocalStore as LocalZarrStore

from shardwise.engine.stored import StoredArray
from shardwise.errors import MetadataError
from shardwise.format.documents import V2_ARRAY_KEY, V3_KEY
from shardwise.format.geometry import Shape
from shardwise.format.metadata import ArrayMetadata, parse_array
from shardwise.integrations.zarr_batches import Batch, Entry, split_path
from shardwise.stores.base import Access
from shardwise.stores.local import LocalStore

# A read up to this size from a local disk is over sooner than another thread could take it on.
_INLINE_BYTES = 2 << 20


class Bridge:
    """One array, of which zarr-python tells a pipeline neither the path nor a later shape."""

    def __init__(self, metadata: ArrayMetadata) -> None:
        self._metadata = metadata
        self._access = Access(
            write=True,
            fsync=zarr.config.get("codec_pipeline.fsync", True),
            locking=zarr.config.get("codec_pipeline.locking", True),
        )
        self._opened: tuple[str, StoredArray] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_opened": None}  # Dask names an array by its pickle.

    def can_read(self, entry: Entry, out: Any) -> bool:
        return (
            isinstance(out, np.ndarray)
            and out.dtype == self._metadata.dtype
            and out.flags.writeable
            and getattr(entry[1].config, "read_missing_chunks", True)
        )

    def can_write(self, entry: Entry, values: Any) -> bool:
        pipeline = self._metadata.pipeline
        return (
            isinstance(values, np.ndarray | np.generic)
            and self._metadata.zarr_format == 3
            and bool(pipeline and pipeline.can_encode)
            and not entry[0].store.read_only
            and not entry[1].config.write_empty_chunks
        )

    async def read(self, entries: list[Entry], out: NDArray[Any], drop_axes: Shape) -> None:
        stored, batch = self._locate(entries, drop_axes)
        nbytes = max(out.nbytes, stored.metadata.chunk_nbytes)
        if nbytes <= _INLINE_BYTES and stored.store.concurrency == 1:
            batch.read(stored, out)
        else:
            await asyncio.to_thread(batch.read, stored, out)

    async def write(self, entries: list[Entry], values: Any, drop_axes: Shape) -> None:
        stored, batch = self._locate(entries, drop_axes)
        await asyncio.to_thread(batch.write, stored, np.asarray(values))

    def _locate(self, entries: list[Entry], drop_axes: Shape) -> tuple[StoredArray, Batch]:
        first = entries[0][0]
        folder = f"{first.store.root.absolute()}/{split_path(first.path, self._metadata)[0]}"
        batch = Batch(entries, drop_axes, self._metadata)
        return self._open(folder, batch.reach), batch

    def _open(self, folder: str, reach: Shape) -> StoredArray:
        known, stored = self._opened or (None, None)
        metadata = stored.metadata if stored else self._metadata
        shape = tuple(map(max, reach, metadata.geometry.shape))
        if stored is None or known != folder or shape != metadata.geometry.shape:
            metadata = parse_array(metadata.document | {"shape": list(shape)}, folder)
            stored = StoredArray(LocalStore(folder, self._access), metadata)
            self._opened = folder, stored
        return stored


def bridge_to(theirs: Any, store: Any) -> Bridge | None:
    """None unless the kernel can decode the array that has zarr-python's metadata `theirs`."""
    # A subclass of the store may keep its values in another way.
    if type(store) is not LocalZarrStore or theirs.dtype.to_native_dtype().kind not in "biufc":
        return None
    documents = theirs.update_attributes({}).to_buffer_dict(default_buffer_prototype())
    document = json.loads(documents[V3_KEY if theirs.zarr_format == 3 else V2_ARRAY_KEY].to_bytes())
    try:
        metadata = parse_array(document, "zarr-python's array")
    except MetadataError:
        return None
    return Bridge(metadata) if metadata.pipeline else None
