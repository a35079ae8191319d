"""A codec pipeline that sends zarr-python's reads and writes through the engine."""

import asyncio
import json
from collections.abc import Iterable
from typing import Any, Self

import numpy as np
import zarr
from zarr.buffer import default_buffer_prototype
from zarr.core.array import create_codec_pipeline
from zarr.core.codec_pipeline import BatchedCodecPipeline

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


class CodecPipeline(BatchedCodecPipeline):
    """Select it with `zarr.config.set({"codec_pipeline.path": "shardwise.CodecPipeline"})`.

    It serves arrays of numbers in a `LocalStore`. All else goes to zarr-python's own pipeline.
    """

    __module__ = "shardwise"  # zarr-python registers a pipeline under its module's name.

    _engine: "_Engine | None" = None

    @classmethod
    def from_array_metadata_and_store(cls, array_metadata: Any, store: Any) -> Self:
        pipeline = cls.from_codecs(create_codec_pipeline(array_metadata))  # type: ignore[arg-type]
        # A subclass of the store may keep its values in another way.
        if type(store) is zarr.storage.LocalStore and (metadata := _translated(array_metadata)):
            object.__setattr__(pipeline, "_engine", _Engine(metadata))
        return pipeline

    async def read(
        self, batch_info: Iterable[Entry], out: Any, drop_axes: tuple[int, ...] = ()
    ) -> Any:
        entries, cells = list(batch_info), out.as_ndarray_like()
        if not (self._engine and entries and self._engine.can_read(entries[0], cells)):
            return await super().read(entries, out, drop_axes)
        stored, batch = self._engine.locate(entries, drop_axes)
        nbytes = max(cells.nbytes, stored.metadata.chunk_nbytes)
        if nbytes <= _INLINE_BYTES and stored.store.concurrency == 1:
            batch.read(stored, cells)
        else:
            await asyncio.to_thread(batch.read, stored, cells)
        # zarr-python looks at these only where missing chunks are errors, which we hand back.
        return ({"status": "present"},) * len(entries)

    async def write(
        self, batch_info: Iterable[Entry], value: Any, drop_axes: tuple[int, ...] = ()
    ) -> None:
        entries, cells = list(batch_info), value.as_ndarray_like()
        if not (self._engine and entries and self._engine.can_write(entries[0], cells)):
            return await super().write(entries, value, drop_axes)
        stored, batch = self._engine.locate(entries, drop_axes)
        await asyncio.to_thread(batch.write, stored, np.asarray(cells))


class _Engine:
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
            hasattr(values, "__array__")
            and not hasattr(values, "__cuda_array_interface__")
            and self._metadata.zarr_format == 3
            and bool(pipeline and pipeline.can_encode)
            and not entry[0].store.read_only
            and not entry[1].config.write_empty_chunks
        )

    def locate(self, entries: list[Entry], drop_axes: tuple[int, ...]) -> tuple[StoredArray, Batch]:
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


def _translated(theirs: Any) -> ArrayMetadata | None:
    """None unless the kernel can decode the array."""
    if theirs.dtype.to_native_dtype().kind not in "biufc":
        return None
    documents = theirs.update_attributes({}).to_buffer_dict(default_buffer_prototype())
    document = json.loads(documents[V3_KEY if theirs.zarr_format == 3 else V2_ARRAY_KEY].to_bytes())
    try:
        metadata = parse_array(document, "zarr-python's array")
    except MetadataError:
        return None
    return metadata if metadata.pipeline else None
