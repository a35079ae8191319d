"""Whole chunks by their coordinates, with one visit to each shard."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwise.engine.commit import Cover, Encoded, commit_shard
from shardwise.engine.crops import coordinate_rows
from shardwise.engine.read import read
from shardwise.engine.requests import Request, boxes_request
from shardwise.engine.stored_array import StoredArray
from shardwise.engine.write import cast, shard_workers, write
from shardwise.errors import ArgumentError, SelectionError
from shardwise.format.geometry import Geometry, Shape, box_shape, whole_box
from shardwise.threads import run_all

Coordinates = Iterable[Sequence[int]] | NDArray[Any]


def read_chunks(stored: StoredArray, coords: Coordinates) -> dict[Shape, NDArray[Any]]:
    chunks = list(dict.fromkeys(_checked(stored.geometry, coords)))
    stack = read(stored, _request(stored.geometry, chunks))
    return {c: stack[n, ...][_in_bounds(stored.geometry, c) or ...] for n, c in enumerate(chunks)}


def write_chunks(stored: StoredArray, values: Mapping[Any, Any]) -> None:
    stored.check_writable()
    if not isinstance(values, Mapping):
        raise ArgumentError("write_chunks takes a dict from chunk coordinates to values.")
    geometry, dtype = stored.geometry, stored.metadata.dtype
    chunks = dict(zip(_checked(geometry, values), values.values(), strict=True))
    stack = np.zeros((len(chunks), *geometry.chunks), dtype)
    for n, (coords, given) in enumerate(chunks.items()):
        chunk, box = cast(given, dtype), _in_bounds(geometry, coords)
        try:
            stack[n, ...][box] = chunk[box] if chunk.shape == geometry.chunks else chunk
        except ValueError as error:
            raise ArgumentError(
                f"Values of shape {chunk.shape} do not fit chunk {coords}, "
                f"which has shape {box_shape(box)}."
            ) from error
    write(stored, _request(geometry, list(chunks)), stack)


def delete_chunks(stored: StoredArray, coords: Coordinates) -> None:
    stored.check_writable()
    slots = defaultdict(list)
    for chunk in set(_checked(stored.geometry, coords)):
        number, slot = divmod(stored.geometry.chunk_key(chunk), stored.geometry.slots)
        slots[number].append(slot)

    def delete(number: int) -> None:
        nothing = Encoded(np.array(slots[number]), np.zeros(len(slots[number]), np.int64), [])
        cover = Cover.ALL if len(slots[number]) == stored.geometry.slots else Cover.PART
        commit_shard(stored, number, lambda _: [nothing], cover)

    run_all(delete, slots, shard_workers(stored))


def _checked(geometry: Geometry, coords: Coordinates) -> list[Shape]:
    table = coordinate_rows(list(coords), len(geometry.shape), "Chunk coordinates")
    for row in table[((table < 0) | (table >= geometry.chunk_grid)).any(axis=1)]:
        raise SelectionError(
            f"There is no chunk {tuple(row.tolist())}; the array has {geometry.chunk_grid} chunks."
        )
    return list(map(tuple, table.tolist()))


def _in_bounds(geometry: Geometry, coords: Shape) -> tuple[slice, ...]:
    return whole_box(box_shape(geometry.chunk_box(coords)))


def _request(geometry: Geometry, chunks: list[Shape]) -> Request:
    starts = np.array(chunks, np.int64).reshape(len(chunks), len(geometry.shape)) * geometry.chunks
    stops = np.minimum(starts + geometry.chunks, geometry.shape)
    places = np.column_stack([np.arange(len(chunks)), np.zeros_like(starts)])
    return boxes_request(starts, stops, places, (len(chunks), *geometry.chunks))
