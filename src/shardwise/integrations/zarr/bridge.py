"""The engine's side of the codec pipeline: what it can serve, and on which stored array."""

import asyncio
import json
import warnings
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import zarr
from zarr.buffer import default_buffer_prototype
from zarr.storage import FsspecStore

from shardwise.engine.stored_array import StoredArray
from shardwise.errors import MetadataError, ShardwiseError
from shardwise.format.documents import V2_ARRAY_KEY, V3_KEY
from shardwise.format.geometry import Shape
from shardwise.format.metadata import ArrayMetadata, parse_array
from shardwise.integrations.zarr.batches import Batch, ChunkRequest, split_path
from shardwise.stores.base import Access
from shardwise.stores.zarr_places import NativePlace, native_place

# A read up to this size from a local disk is over sooner than another thread could take it on.
_INLINE_BYTES = 2 << 20


class _Address(NamedTuple):
    place: NativePlace
    path: str
    writing: bool


class Bridge:
    """One array, of which zarr-python tells a pipeline neither the path nor a later shape."""

    def __init__(self, metadata: ArrayMetadata) -> None:
        self._metadata = metadata
        self._access = Access(
            fsync=zarr.config.get("codec_pipeline.fsync", True),
            locking=zarr.config.get("codec_pipeline.locking", True),
        )
        self._opened: tuple[_Address | None, StoredArray | None] = None, None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_opened": (None, None)}  # Dask names an array by its pickle.

    async def read(self, entries: list[ChunkRequest], out: Any, drop_axes: Shape) -> bool:
        """False, with nothing done, if this is for zarr-python."""
        can_read = (
            isinstance(out, np.ndarray)
            and out.dtype == self._metadata.dtype
            and out.flags.writeable
            and getattr(entries[0][1].config, "read_missing_chunks", True)
        )
        if not (can_read and (stored := await self._locate(entries[0][0]))):
            return False
        batch = Batch(entries, drop_axes, self._metadata)
        stored = self._grown(stored, batch.reach)
        nbytes = max(out.nbytes, stored.metadata.chunk_nbytes)
        if nbytes <= _INLINE_BYTES and stored.store.concurrency == 1:
            batch.read(stored, out)
        else:
            await asyncio.to_thread(batch.read, stored, out)
        return True

    async def write(self, entries: list[ChunkRequest], values: Any, drop_axes: Shape) -> bool:
        """False, with nothing done, if this is for zarr-python."""
        file, spec = entries[0][:2]
        pipeline = self._metadata.pipeline
        can_write = (
            isinstance(values, np.ndarray | np.generic)
            and self._metadata.zarr_format == 3
            and pipeline
            and pipeline.can_encode
            and not spec.config.write_empty_chunks
        )
        if not (can_write and (stored := await self._locate(file)) and stored.store.access.write):
            return False
        batch = Batch(entries, drop_axes, self._metadata)
        try:
            await asyncio.to_thread(
                batch.write, self._grown(stored, batch.reach), np.asarray(values)
            )
        finally:
            if isinstance(file.store, FsspecStore):  # It keeps listings, which are stale now.
                file.store.fs.invalidate_cache()
        return True

    async def _locate(self, file: Any) -> StoredArray | None:
        writing = not file.store.read_only
        if (place := native_place(file.store, writing=writing)) is None:
            return None
        address = _Address(place, split_path(file.path, self._metadata)[0], writing)
        known, stored = self._opened
        if known != address:
            stored = await asyncio.to_thread(self._open, address)
            self._opened = address, stored
        return stored

    def _open(self, address: _Address) -> StoredArray | None:
        place, path, writing = address
        is_web = place.location.startswith(("http://", "https://"))
        access = replace(self._access, write=writing and not is_web)
        try:
            store = place.open(path, access)
            # Our client may find other settings than theirs did, and another place would read as
            # fill values.
            if store.stat(key := self._metadata.document_key):
                return StoredArray(store, self._metadata)
            reason = f"{store} has no {key}."
        except ShardwiseError as error:
            reason = str(error)
        warnings.warn(
            f"shardwise leaves an array to zarr-python, without the safe commit: {reason}",
            RuntimeWarning,
            stacklevel=1,  # The caller is on another thread.
        )
        return None

    def _grown(self, stored: StoredArray, reach: Shape) -> StoredArray:
        shape = tuple(map(max, reach, stored.geometry.shape))
        if shape == stored.geometry.shape:
            return stored
        document = stored.metadata.document | {"shape": list(shape)}
        grown = StoredArray.of(stored.store, document)
        address, current = self._opened
        if current is stored:
            self._opened = address, grown
        return grown


def bridge_to(theirs: Any) -> Bridge | None:
    """None unless the kernel can decode the array that has zarr-python's metadata `theirs`."""
    if theirs.dtype.to_native_dtype().kind not in "biufc":
        return None
    documents = theirs.update_attributes({}).to_buffer_dict(default_buffer_prototype())
    document = json.loads((documents.get(V3_KEY) or documents[V2_ARRAY_KEY]).to_bytes())
    try:
        metadata = parse_array(document, "zarr-python's array")
    except MetadataError:
        return None
    return Bridge(metadata) if metadata.pipeline else None
