"""One pass over a box of the data gives the blocks of every set, and the hashes of its shards."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwise.engine.requests import box_request
from shardwise.engine.shard_reader import read_held
from shardwise.engine.shards import Shard
from shardwise.engine.stored_array import StoredArray
from shardwise.engine.write import write
from shardwise.format.geometry import (
    Box,
    Shape,
    box_shape,
    ceil_div,
    relative_to,
    split_box,
    unravel,
)
from shardwise.format.selection import Indices
from shardwise.stats.format.manifest import lowest
from shardwise.stats.format.shard_versions import content_hash, fetched_hash
from shardwise.stats.format.stats_group import StatsGroup
from shardwise.stats.query.scan import piece_cells
from shardwise.stats.reductions import Totals, summarise
from shardwise.stats.regions import Runs, piece_shape, read_outer
from shardwise.threads import run_all, stop_if_cancelled

Reader = Callable[[Box], NDArray[Any]]


def blocks_of(box: Box, size: Shape) -> Box:
    """In a grid of blocks, those that hold a cell of the box."""
    spans = zip(box, size, strict=True)
    return tuple(slice(part.start // n, ceil_div(part.stop, n)) for part, n in spans)


def cells_of(blocks: Box, size: Shape) -> Box:
    return tuple(slice(p.start * n, p.stop * n) for p, n in zip(blocks, size, strict=True))


def fill_leaves(data: StoredArray, group: StatsGroup, held_bytes: int | None, box: Box) -> None:
    """The box is made of whole blocks.

    `held_bytes` is the memory for shards that are fetched to be hashed, or None for no hashes.
    """
    manifest = group.manifest
    sizes = {axes: manifest.node_size(lowest(axes)) for axes in manifest.sets}
    nodes = {axes: blocks_of(box, size) for axes, size in sizes.items()}
    fields = {axes: manifest.fields(axes) for axes in sizes}
    totals = {axes: Totals(box_shape(nodes[axes]), fields[axes]) for axes in sizes}
    shape = _piece_shape(data, box, data.geometry.chunks)

    spans: Iterator[tuple[Box, Reader]] = iter([(box, functools.partial(read_outer, data))])
    if held_bytes is not None:
        spans = _hashed_spans(data, group.hashes, box, held_bytes)
    for span, read in spans:
        for piece in split_box(span, shape):
            stop_if_cancelled()
            cells, weights = read(piece), group.weights.of(piece)
            for axes, size in sizes.items():
                edges = [
                    _edges(part, size[axis]) if axis in axes else None
                    for axis, part in enumerate(piece)
                ]
                part = summarise(cells, manifest.decoding, weights, edges, fields[axes])
                totals[axes].add(relative_to(blocks_of(piece, size), nodes[axes]), part)
    for axes in sizes:
        group.write_nodes(lowest(axes), nodes[axes], totals.pop(axes).result())


def _edges(span: slice, size: int) -> Indices:
    length = span.stop - span.start
    return np.array([0, *range(size - span.start % size, length, size), length])


def _piece_shape(data: StoredArray, box: Box, unit: Shape) -> Shape:
    region = tuple(Runs.blocks(part, None) for part in box)
    return piece_shape(region, unit, piece_cells(data.store))


def _hashed_spans(
    data: StoredArray, record: StoredArray, box: Box, held_bytes: int
) -> Iterator[tuple[Box, Reader]]:
    """A shard is hashed by the box that holds its first cell, just before its cells are read.

    So a file comes from the disk once, and an object that fits in memory from the server once.
    """
    geometry = data.geometry
    own = tuple(
        slice(ceil_div(part.start, n), ceil_div(part.stop, n))
        for part, n in zip(box, geometry.shards, strict=True)
    )
    hashes = np.zeros(box_shape(own), np.uint64)
    fetches = not data.store.has_files and data.shard_nbytes <= held_bytes
    held: dict[int, Shard | None] = {}

    def place(number: int) -> Shape:
        coords = unravel(number, geometry.shard_grid)
        return tuple(n - part.start for n, part in zip(coords, own, strict=True))

    def visit(number: int) -> None:
        if fetches:
            held[number] = data.load_shard(number)
        if min(at := place(number)) >= 0:
            hashes[at] = fetched_hash(held[number]) if fetches else content_hash(data, number)

    for span in split_box(box, _piece_shape(data, box, geometry.shards)):
        numbers = list(geometry.shards_touched(span))
        if any(min(place(number)) >= 0 for number in numbers):
            run_all(visit, numbers, data.store.concurrency)
        read = functools.partial(_read_held, data, held)
        yield span, read if held else functools.partial(read_outer, data)
        held.clear()
    if hashes.size:
        write(record, box_request(own), hashes)


def _read_held(data: StoredArray, held: dict[int, Shard | None], box: Box) -> NDArray[Any]:
    return read_held(data, box_request(box), held)
