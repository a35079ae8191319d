"""What zarr-python asks of a pipeline, in the engine's terms.

It cuts a selection into a batch of entries, one for each file. We need the array's own indices.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwise.engine.read import read
from shardwise.engine.requests import Request, boxes_request, selection_request
from shardwise.engine.stored_array import StoredArray
from shardwise.engine.write import shard_workers, write
from shardwise.format.geometry import Shape
from shardwise.format.metadata import ArrayMetadata
from shardwise.format.selection import select
from shardwise.threads import run_all

# The file, its settings, the cells in it, their place in memory, and whether that is all of it.
ChunkRequest = tuple[Any, Any, Any, Any, bool]


def split_path(path: str, metadata: ArrayMetadata) -> tuple[str, list[int]]:
    """The array's path, and the coordinates of the shard that `path` names."""
    rank = len(metadata.geometry.shape)
    if metadata.key_separator == "/":
        folder, *parts = f"/{path}".rsplit("/", max(1, len(metadata.key_prefix) + rank))
    else:
        folder, _, key = path.rpartition("/")
        parts = key.split(".")
    return folder, list(map(int, parts[len(parts) - rank :]))


class Batch:
    def __init__(
        self, entries: list[ChunkRequest], drop_axes: Shape, metadata: ArrayMetadata
    ) -> None:
        self._drop_axes, self._places = drop_axes, [entry[3] for entry in entries]
        self._keys = [_array_key(entry, metadata) for entry in entries]
        self._are_boxes = bool(self._keys[0]) and all(
            type(item) is int or (type(item) is slice and item.step == 1)
            for key in self._keys
            for item in key
        )
        self._stops = [list(map(_stop, key)) for key in self._keys]

    @property
    def reach(self) -> Shape:
        """The least shape that holds all of the cells."""
        return tuple(map(max, zip(*self._stops, strict=True)))

    def read(self, stored: StoredArray, out: NDArray[Any]) -> None:
        if boxes := self._as_boxes(out):
            read(stored, *boxes)
            return

        def read_file(n: int) -> None:
            request = selection_request(select(self._keys[n], stored.geometry.shape))
            out[self._places[n]] = read(stored, request).squeeze(self._drop_axes)

        run_all(read_file, range(len(self._keys)), stored.store.concurrency)

    def write(self, stored: StoredArray, values: NDArray[Any]) -> None:
        if boxes := self._as_boxes(values):
            write(stored, *boxes)
            return

        def write_file(n: int) -> None:
            part = values
            if values.ndim:
                part = np.expand_dims(values[self._places[n]], self._drop_axes)
            selection = select(self._keys[n], stored.geometry.shape)
            write(stored, selection_request(selection, writing=True), part)

        run_all(write_file, range(len(self._keys)), shard_workers(stored))

    def _as_boxes(self, cells: NDArray[Any]) -> tuple[Request, NDArray[Any]] | None:
        """One request for all files, with a view of `cells` that has every axis of the array."""
        if not self._are_boxes or cells.shape != tuple(part.stop for part in self._places[-1]):
            return None
        kept = [type(item) is slice for item in self._keys[0]]
        view = cells[(..., *(slice(None) if keep else None for keep in kept))]
        starts = [[getattr(item, "start", item) for item in key] for key in self._keys]
        corners = [
            [next(parts).start if keep else 0 for keep in kept] for parts in map(iter, self._places)
        ]
        return boxes_request(starts, self._stops, corners, view.shape), view


def _array_key(entry: ChunkRequest, metadata: ArrayMetadata) -> tuple[Any, ...]:
    """The entry's index into its file, moved to where that lies in the array."""
    key: list[Any] = []
    coords = split_path(entry[0].path, metadata)[1]
    for item, coord, length in zip(entry[2], coords, metadata.geometry.shards, strict=True):
        origin = coord * length
        if isinstance(item, slice):
            start, stop, step = item.indices(length)
            key.append(slice(origin + start, origin + stop, step))
        elif not isinstance(item, np.ndarray):
            key.append(origin + int(item))
        else:
            key.append(origin + (np.flatnonzero(item) if item.dtype == bool else item.astype("i8")))
    return tuple(key)


def _stop(item: Any) -> int:
    if isinstance(item, slice):
        return int(item.stop)
    return 1 + (item if isinstance(item, int) else int(item.max(initial=-1)))
