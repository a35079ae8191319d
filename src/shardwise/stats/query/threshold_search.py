"""Find the cells beyond a threshold, skipping the chunks that minimum and maximum rule out."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwise.format.geometry import Shape
from shardwise.format.selection import Indices
from shardwise.kernel import thread_count
from shardwise.stats.query.node_tree import NodeTree
from shardwise.stats.query.scan import raw_pieces
from shardwise.stats.query.snapshot import Currency, Snapshot
from shardwise.stats.runs import (
    Piece,
    Region,
    boxes_of,
    cells_of,
    clip,
    is_empty,
    listed,
    piece_shape,
    pieces,
    read_outer,
)
from shardwise.threads import run_all

# The chunks that are ruled in or out together stand for about this many cells.
_JUDGED_CELLS = 1 << 24


@dataclass(frozen=True)
class Bounds:
    gt: Any
    lt: Any

    @property
    def fields(self) -> list[str]:
        return [name for name, bound in [("max", self.gt), ("min", self.lt)] if bound is not None]

    @np.errstate(over="ignore")
    def admit(self, highs: Any, lows: Any) -> Any:
        return (self.gt is None or highs > self.gt) & (self.lt is None or lows < self.lt)


def search(snapshot: Snapshot, currency: Currency, bounds: Bounds) -> tuple[Indices, ...]:
    data, decoding = snapshot.data, snapshot.decoding
    found = [np.empty((len(data.geometry.shape), 0), np.int64)]

    def visit(piece: Piece) -> None:
        cells = read_outer(data, [part.cells for part in piece])
        values = decoding.values(cells)
        hits = np.nonzero(bounds.admit(values, values) & ~decoding.missing_in(cells))
        found.append(np.stack([listed(p.cells)[at] for p, at in zip(piece, hits, strict=True)]))

    trees = [s for s in snapshot.summaries if isinstance(s, NodeTree) and s.offers(bounds.fields)]
    trees = [tree for tree in trees if not tree.over.rim]
    possible = (part for region in currency.fresh for part in _possible(region, trees, bounds))
    regions = itertools.filterfalse(is_empty, itertools.chain(possible, currency.stale))
    run_all(visit, (piece for r in regions for piece in raw_pieces(data, r)), thread_count())
    coords = np.concatenate(found, axis=1)
    return tuple(coords[:, np.lexsort(coords[::-1])])


def _possible(region: Region, trees: Sequence[NodeTree], bounds: Bounds) -> Iterator[Region]:
    """The parts of a region in chunks that no set rules out."""
    if not trees or is_empty(region):
        yield region
        return
    chunks = tuple(trees[0].group.manifest.source["chunks"])
    for piece in pieces(region, piece_shape(region, chunks, _JUDGED_CELLS)):
        cells = [listed(part.cells) for part in piece]
        numbers = [np.unique(along // n) for along, n in zip(cells, chunks, strict=True)]
        possible = np.ones([len(along) for along in numbers], bool)
        for tree in trees:
            if possible.any():
                possible &= _admitted_chunks(tree, cells, chunks, bounds)
        for box in boxes_of(possible):
            spans = zip(numbers, box, strict=True)
            among = tuple(slice(along[p.start], along[p.stop - 1] + 1) for along, p in spans)
            yield clip(region, cells_of(among, chunks))


def _admitted_chunks(
    tree: NodeTree, cells: list[Indices], chunks: Shape, bounds: Bounds
) -> NDArray[np.bool_]:
    blocks = tree.over.along
    holders = [blocks[a].holding(along) if a in blocks else along for a, along in enumerate(cells)]
    nodes = list(map(np.unique, holders))
    part = tree.group.read_nodes(tree.over.lowest, list(nodes), bounds.fields)
    dtype = tree.group.manifest.decoding.result_dtype
    # NumPy compares a Python number with floats in their own type, and with integers exactly.
    if dtype.kind == "f":
        part = {name: values.astype(dtype) for name, values in part.items()}
    elif dtype.itemsize == 8:
        outward = {"max": np.inf, "min": -np.inf}
        part = {name: np.nextafter(values, outward[name]) for name, values in part.items()}
    admitted: NDArray[np.bool_] = bounds.admit(part.get("max"), part.get("min"))
    for axis, along in enumerate(cells):
        # Cells that begin a node or a chunk stand for those that follow them.
        begins = np.diff(holders[axis], prepend=-1) | np.diff(along // chunks[axis], prepend=-1)
        firsts = along[begins != 0]
        admitted = admitted.take(nodes[axis].searchsorted(holders[axis][begins != 0]), axis)
        starts = np.flatnonzero(np.diff(firsts // chunks[axis], prepend=-1))
        admitted = np.logical_or.reduceat(admitted, starts, axis)
    return admitted
