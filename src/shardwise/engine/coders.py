"""Coders run a plan's chunks through their codecs, once the stored bytes are at hand."""

import json
import math
import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwise.errors import MetadataError, muted
from shardwise.format.codecs import Pipeline, split_transposes
from shardwise.format.geometry import Shape
from shardwise.format.metadata import ArrayMetadata
from shardwise.format.respell import respelled_codecs, respelled_document
from shardwise.format.selection import Indices
from shardwise.format.shard_index import ABSENT
from shardwise.kernel import DamagedChunk, Grid, Plan


class ForeignCodec:
    def __init__(self, metadata: ArrayMetadata, where: str) -> None:
        # zarr-python checks a nested shard against the shape before any transpose, so we do those.
        rank = len(metadata.geometry.chunks)
        self._order, codecs = split_transposes(
            metadata.codecs if metadata.zarr_format == 3 else [], rank
        )
        self._dtype, chunks = metadata.dtype, [metadata.geometry.chunks[n] for n in self._order]
        document = respelled_document(metadata) | {"shape": chunks, "attributes": {}}
        if metadata.zarr_format == 3:
            document["chunk_grid"] = {"name": "regular", "configuration": {"chunk_shape": chunks}}
            document["chunk_key_encoding"] = {"name": "v2", "configuration": {"separator": "."}}
            document["codecs"] = respelled_codecs(list(codecs))
        else:
            document["dimension_separator"] = "."
        last = metadata.codecs[-1] if metadata.codecs else {}
        self._is_blosc = isinstance(last, dict) and last.get("id", last.get("name")) == "blosc"
        self._where = where
        self._key = ".".join("0" * len(chunks)) or "0"
        self._document = {metadata.document_key: json.dumps(document)}
        try:
            with muted():  # That a codec awaits a specification.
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


class Coder:
    """The kernel does everything. Plans are made by `grid`, over arrays of `dtype`."""

    def __init__(
        self, metadata: ArrayMetadata, pipeline: Pipeline, fill: NDArray[Any], foreign: bool = False
    ) -> None:
        self.geometry, self.dtype = metadata.geometry, fill.dtype
        self.grid = Grid(self.geometry, pipeline, fill.dtype, fill.tobytes(), foreign)
        self.chunk_strides = self.geometry.strides(pipeline.order, fill.itemsize)

    def to_cells(self, values: NDArray[Any]) -> NDArray[Any]:
        """What plans move in place of `values`."""
        return values

    def to_values(self, cells: NDArray[Any]) -> NDArray[Any]:
        return cells

    def decode(self, plan: Plan, first: int, last: int) -> None:
        plan.read(first, last)

    def encode(self, plan: Plan, first: int, last: int) -> tuple[Indices, list[memoryview]]:
        return plan.encode(first, last)


class ForeignCoder(Coder):
    """zarr-python runs the codecs, and the kernel sees uncompressed chunks."""

    def __init__(self, metadata: ArrayMetadata, codec: ForeignCodec, fill: NDArray[Any]) -> None:
        super().__init__(metadata, Pipeline(tuple(range(len(metadata.geometry.shape)))), fill, True)
        self._codec = codec
        self._cell_count = metadata.chunk_nbytes // metadata.dtype.itemsize
        self._uncompressed = np.tile(
            [0, self._cell_count * fill.itemsize], (self.geometry.slots, 1)
        )

    def decode(self, plan: Plan, first: int, last: int) -> None:
        for n in range(first, last):
            self._unpack(plan, n)
            plan.read(n, n + 1)
            plan.release(n, n + 1)

    def encode(self, plan: Plan, first: int, last: int) -> tuple[Indices, list[memoryview]]:
        lengths, parts = np.zeros(last - first, np.int64), []
        for n in range(first, last):
            if plan.cells(n, n + 1) < self._cell_count:
                self._unpack(plan, n)
            for part in plan.encode(n, n + 1)[1]:
                cells = np.frombuffer(part, self.dtype).reshape(self.geometry.chunks)
                parts.append(memoryview(self._codec.encode(self.to_values(cells))))
                lengths[n - first] = len(parts[-1])
            plan.release(n, n + 1)
        return lengths, parts

    def _unpack(self, plan: Plan, n: int) -> None:
        [length], data = plan.stored(n, n + 1)
        if length == ABSENT:
            return
        try:
            values = self._codec.decode(data)
        except MemoryError:
            raise
        except Exception as error:  # Each codec has its own kinds.
            key = int(plan.keys(n, n + 1)[0])
            raise DamagedChunk(key, f"its codecs cannot decode it ({error})") from error
        plan.locate(n, n + 1, self._uncompressed)
        plan.supply(n, n + 1, self.to_cells(values).tobytes())


class TextCoder(ForeignCoder):
    """Values of no fixed size. Plans move their numbers in a table, which serves one call."""

    def __init__(self, metadata: ArrayMetadata, codec: ForeignCodec) -> None:
        super().__init__(metadata, codec, np.zeros((), np.int64))
        self._fill = metadata.fill
        self._table, self._used = metadata.fill.reshape(1).copy(), 1
        self._growing = threading.Lock()

    def to_cells(self, values: NDArray[Any]) -> NDArray[Any]:
        with self._growing:
            start, self._used = self._used, self._used + values.size
            if self._used > len(self._table):
                spare = np.empty(self._used, self._table.dtype)
                self._table = np.concatenate([self._table, spare])
            self._table[start : self._used] = values.ravel()
        return np.where(values == self._fill, 0, _numbers(start, values.shape))

    def to_values(self, cells: NDArray[Any]) -> NDArray[Any]:
        return np.reshape(self._table[cells.ravel()], cells.shape)


def _numbers(start: int, shape: Shape) -> Indices:
    return np.arange(start, start + math.prod(shape)).reshape(shape)
