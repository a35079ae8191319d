"""Whole chunks by their coordinates, with one visit to each shard."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwise.engine.commit import Encoded, commit_shard
from shardwise.engine.crops import coordinate_rows
from shardwise.engine.read import read
from shardwise.engine.requests import Request, boxes_request
from shardwise.engine.shards import Shard
from shardwise.engine.stored_array import StoredArray
from shardwise.engine.write import cast, cover_of, encode, shard_workers, write
from shardwise.errors import ArgumentError, SelectionError
from shardwise.format.documents import V3_KEY
from shardwise.format.geometry import Geometry, Shape, box_shape, whole_box
from shardwise.nodes.documents import read_document
from shardwise.threads import run_all

Coordinates = Iterable[Sequence[int]] | NDArray[Any]


def read_chunks(stored: StoredArray, coords: Coordinates) -> dict[Shape, NDArray[Any]]:
    chunks = list(dict.fromkeys(_checked(stored.geometry, coords)))
    stack = read(stored, _request(stored.geometry, chunks))
    return {c: stack[n, ...][_in_bounds(stored.geometry, c) or ...] for n, c in enumerate(chunks)}


def write_chunks(stored: StoredArray, values: Mapping[Any, Any]) -> None:
    stored.check_writable()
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
    geometry, by_shard = stored.geometry, defaultdict(list)
    for chunk in set(_checked(geometry, coords)):
        by_shard[geometry.chunk_key(chunk) // geometry.slots].append(chunk)

    def delete(number: int) -> None:
        chunks = by_shard[number]
        sizes = [math.prod(box_shape(geometry.chunk_box(chunk))) for chunk in chunks]
        ragged = [c for c, n in zip(chunks, sizes, strict=True) if n < math.prod(geometry.chunks)]

        def produce(old: Shard | None) -> Iterator[Encoded]:
            # Beyond our shape, a ragged chunk may hold what another writer has appended since.
            shared = ragged if old and ragged and _has_other_shape(stored) else []
            if shared:
                yield from filled(stored, _request(geometry, shared), old)
            keys = np.array([geometry.chunk_key(c) for c in {*chunks} - {*shared}], np.int64)
            yield Encoded(keys % geometry.slots, np.zeros_like(keys), [])

        commit_shard(stored, number, produce, cover_of(stored, number, sum(sizes)))

    run_all(delete, by_shard, shard_workers(stored))


def filled(stored: StoredArray, request: Request, old: Shard | None) -> Iterator[Encoded]:
    """The chunks of `request`, all of one shard, with the fill value in the cells that it names."""
    coder = stored.coder(writing=True)
    fill = np.broadcast_to(coder.to_cells(stored.metadata.fill), request.shape)
    for plan in request.plans(coder, fill):
        [(_, first, last)] = plan.shards
        yield from encode(stored, coder, plan, first, last, old)


def _has_other_shape(stored: StoredArray) -> bool:
    found = read_document(stored.store, V3_KEY)
    return found is not None and found[0].get("shape") != list(stored.geometry.shape)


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
