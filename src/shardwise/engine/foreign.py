"""Codecs that the kernel lacks, run by zarr-python on an array of one chunk in memory."""

import json
import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwise.errors import MetadataError
from shardwise.format.codecs import split_transposes
from shardwise.format.documents import V2_ARRAY_KEY, V3_KEY, named
from shardwise.format.metadata import ArrayMetadata


class ForeignCodec:
    def __init__(self, metadata: ArrayMetadata, where: str) -> None:
        # zarr-python checks a nested shard against the shape before any transpose, so we do those.
        rank = len(metadata.geometry.chunks)
        self._order, codecs = split_transposes(
            metadata.codecs if metadata.zarr_format == 3 else [], rank
        )
        self._dtype, chunks = metadata.dtype, [metadata.geometry.chunks[n] for n in self._order]
        document = metadata.document | {"shape": chunks, "attributes": {}}
        if metadata.zarr_format == 3:
            document["chunk_grid"] = {"name": "regular", "configuration": {"chunk_shape": chunks}}
            document["chunk_key_encoding"] = {"name": "v2", "configuration": {"separator": "."}}
            document["codecs"] = list(map(_respelled, codecs))
        else:
            document["dimension_separator"] = "."
        last = metadata.codecs[-1] if metadata.codecs else {}
        self._is_blosc = isinstance(last, dict) and last.get("id", last.get("name")) == "blosc"
        self._where = where
        self._key = ".".join("0" * len(chunks)) or "0"
        self._document = {
            V3_KEY if metadata.zarr_format == 3 else V2_ARRAY_KEY: json.dumps(document)
        }
        try:
            with warnings.catch_warnings(action="ignore"):  # That a codec awaits a specification.
                self._metadata = self._open()
        except Exception as error:  # Each codec has its own kinds.
            raise MetadataError(f"{where}: cannot use this array's codecs: {error}") from error

    def decode(self, data: bytes) -> NDArray[Any]:
        from zarr.buffer.cpu import Buffer

        # numcodecs trusts a Blosc frame's header, and would read past the end of a short one.
        if self._is_blosc and (len(data) < 16 or int.from_bytes(data[12:16], "little") > len(data)):
            raise ValueError("the Blosc frame is cut short")
        values = self._array({self._key: Buffer.from_bytes(data)})[...]
        return np.asarray(values, self._dtype).transpose(np.argsort(self._order))

    def encode(self, values: NDArray[Any]) -> bytes:
        stored: dict[str, Any] = {}
        try:
            self._array(stored)[...] = values.transpose(self._order)
        except MemoryError:
            raise
        except Exception as error:  # Each codec has its own kinds.
            raise MetadataError(f"{self._where}: its codecs cannot encode: {error}") from error
        return bytes(stored[self._key].to_bytes())

    def _open(self) -> Any:
        import zarr
        from zarr.buffer.cpu import Buffer

        stored = {key: Buffer.from_bytes(text.encode()) for key, text in self._document.items()}
        return zarr.open_array(zarr.storage.MemoryStore(dict(stored)), mode="r").metadata

    def _array(self, stored: dict[str, Any]) -> Any:
        import zarr

        path = zarr.storage.StorePath(zarr.storage.MemoryStore(stored))
        return zarr.Array(zarr.AsyncArray(self._metadata, path, {"write_empty_chunks": True}))


def _respelled(codec: Any) -> Any:
    """zarr-python has the registered `bitround` codec only under numcodecs' name."""
    name, settings = named(codec)
    return (
        {"name": "numcodecs.bitround", "configuration": settings} if name == "bitround" else codec
    )
