"""Add up pieces of a region on all cores, a few at a time."""

import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from shardwise.engine.stored_array import StoredArray
from shardwise.format.cf import Decoding
from shardwise.stats.reductions import Fields, Partial, Totals, Weights, summarise
from shardwise.stats.runs import Piece, Region, outer, piece_shape, pieces, read_outer
from shardwise.stores.base import Store
from shardwise.threads import run_all

# A piece may grow to so many cells in order to be thick along the axes that it merges.
THICK_PIECE_CELLS = 1 << 22


class Step(NamedTuple):
    piece: Piece
    run: Callable[[], Partial]


def piece_cells(store: Store) -> int:
    """From files, what stays in the cache. From a server, enough to hide its latency."""
    return 1 << 19 if store.has_files else 1 << 22


def raw_pieces(data: StoredArray, region: Region, most: int = THICK_PIECE_CELLS) -> Iterator[Piece]:
    return pieces(region, piece_shape(region, data.geometry.chunks, piece_cells(data.store), most))


def raw_steps(
    data: StoredArray,
    decoding: Decoding,
    weights: Weights | None,
    region: Region,
    fields: Fields,
    most: int = THICK_PIECE_CELLS,
) -> Iterator[Step]:
    def run(piece: Piece) -> Partial:
        cells, edges = [part.cells for part in piece], [part.edges for part in piece]
        factors = weights.of(cells) if weights else None
        return summarise(read_outer(data, cells), decoding, factors, edges, fields)

    return (Step(piece, functools.partial(run, piece)) for piece in raw_pieces(data, region, most))


def add_up(totals: Totals, steps: Iterable[Step], workers: int) -> None:
    """Results are added in the order of their steps, so that every run rounds alike."""
    numbered, adding = enumerate(steps), threading.Lock()
    waiting: dict[int, tuple[Piece, Partial]] = {}
    turn = 0

    def run(task: tuple[int, Step]) -> None:
        nonlocal turn
        number, step = task
        waiting[number] = step.piece, step.run()
        with adding:
            while turn in waiting:
                piece, part = waiting.pop(turn)
                totals.add(outer([along.places for along in piece]), part)
                turn += 1

    # Batches bound the results that can wait behind a slow step. Later steps are planned while
    # the first ones are read.
    while head := list(itertools.islice(numbered, workers)):
        run_all(run, itertools.chain(head, itertools.islice(numbered, 7 * workers)), len(head))
