"""Compare stored arrays with the dataset that they were made from."""

import math
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwise.array import Array, stored_of
from shardwise.copying.block_size import Copy, choose_block
from shardwise.copying.dataset import Cells
from shardwise.copying.plan import COMPARED_PER_BYTE
from shardwise.copying.sparse import Occupancy
from shardwise.format.dtypes import storable_dtype
from shardwise.format.geometry import Shape, block_box, grid_shape, intersect, unravel, whole_box
from shardwise.format.ome import WIDENED
from shardwise.jobs.runner import progress_bar
from shardwise.kernel import thread_count
from shardwise.stores.base import Store
from shardwise.threads import run_all
from shardwise.tools.verify.report import Finding

_MEMORY = 512 << 20
# Fewer blocks than this are all compared, without asking which hold anything.
_FEW_BLOCKS = 16
_PIECE_BYTES = 2 << 20


def compare_arrays(pairs: Mapping[str, tuple[Array, Cells]], may_widen: bool) -> list[Finding]:
    """Each pair is a stored array and its source. There is at most one finding for each.

    With `may_widen`, a source may have the wider type that OME-TIFF has in place of ours.
    """
    findings = {}

    def compare(path: str) -> None:
        findings[path] = _difference(*pairs[path], may_widen)
        advance(1)

    # Large arrays share their blocks among the threads. Small ones would wait one by one.
    workers = max((stored_of(ours).store.concurrency for ours, _ in pairs.values()), default=1)
    limit = _MEMORY // (COMPARED_PER_BYTE * workers)
    small = {path for path, pair in pairs.items() if max(map(_held_bytes, pair)) <= limit}
    with progress_bar("Comparing", len(pairs), None) as advance:
        run_all(compare, small, workers)
        run_all(compare, pairs.keys() - small, 1)
    return [Finding(path, reason) for path in pairs if (reason := findings[path])]


def _held_bytes(cells: Cells) -> int:
    return math.prod(map(max, cells.shape, cells.chunks)) * max(cells.dtype.itemsize, 1)


def same_bytes(one: Store, key: str, other: Store, other_key: str) -> bool:
    at, size = 0, 1
    while at < size:
        ours, theirs = (
            s.read(k, at, at + _PIECE_BYTES) for s, k in [(one, key), (other, other_key)]
        )
        if not (ours and theirs) or ours.size != theirs.size or ours.data != theirs.data:
            return False
        at, size = at + _PIECE_BYTES, ours.size
    return True


def _difference(ours: Array, source: Cells, may_widen: bool) -> str | None:
    if ours.shape != tuple(source.shape):
        return f"its shape is {ours.shape}, and the source's is {tuple(source.shape)}"
    is_widened = may_widen and WIDENED.get(ours.dtype.name) == source.dtype.name
    dtype = source.dtype if is_widened else ours.dtype
    if storable_dtype(dtype) != storable_dtype(source.dtype):
        return f"its type is {ours.dtype}, and the source's is {source.dtype}"
    if not ours.size:
        return None
    block, workers = _plan(ours, source)
    grid, counting = grid_shape(ours.shape, block), threading.Lock()
    count, first = 0, None

    def compare(number: int) -> None:
        nonlocal count, first
        box = intersect(block_box(unravel(int(number), grid), block), whole_box(ours.shape))
        found, expected = (np.asarray(cells[box], dtype) for cells in (ours, source))
        if (unequal := unequal_cells(found, expected)).any():
            at = unravel(int(unequal.argmax()), unequal.shape)
            cell = tuple(part.start + n for part, n in zip(box, at, strict=True))
            with counting:
                count += int(np.count_nonzero(unequal))
                if first is None or cell < first[0]:
                    first = (cell, str(found[at]), str(expected[at]))

    run_all(compare, _blocks_worth_comparing(ours, source, block), workers)
    return first and (
        f"{count:,} of its {ours.size:,} values differ; the first, at {first[0]}, is {first[1]}, "
        f"and the source has {first[2]}"
    )


def _plan(ours: Array, source: Cells) -> tuple[Shape, int]:
    """A block and how many to hold at once, so that the source is reread as little as possible."""
    stored, threads = stored_of(ours), thread_count()
    copy = Copy(
        stored.geometry,
        tuple(source.chunks),
        ours.dtype.itemsize,
        threads,
        held_per_byte=COMPARED_PER_BYTE,
    )
    for workers in (max(threads, min(8, stored.store.concurrency)), 1):
        block = choose_block(copy, _MEMORY, workers)
        if block and (workers == 1 or copy.rereads(block) < 2):
            return block, workers
    return ours.chunks, 1


def _blocks_worth_comparing(ours: Array, source: Cells, block: Shape) -> Sequence[int]:
    """Where neither side stores a chunk, equal fill values are all there is."""
    everything = range(math.prod(grid_shape(ours.shape, block)))
    if len(everything) < _FEW_BLOCKS or not isinstance(source, Array):
        return everything
    sides = [stored_of(ours), stored_of(source)]
    if unequal_cells(*(side.metadata.fill for side in sides)) or not all(
        s.store.can_list for s in sides
    ):
        return everything
    held = [Occupancy.of(side).tasks(ours.shape, block) for side in sides]
    if any(len(numbers) == len(everything) for numbers in held):
        return everything
    return [int(number) for number in np.union1d(*held)]


def unequal_cells(one: NDArray[Any], other: NDArray[Any]) -> NDArray[np.bool_]:
    """NaN equals NaN, and NaT equals NaT, in each part of a complex or structured value."""
    if one.dtype.names:
        fields = (unequal_cells(one[name], other[name]) for name in one.dtype.names)
        return np.asarray(np.any([f.reshape(*one.shape, -1).any(axis=-1) for f in fields], axis=0))
    if one.dtype.kind == "c":
        return np.asarray(unequal_cells(one.real, other.real) | unequal_cells(one.imag, other.imag))
    unequal = np.asarray(one != other)
    if one.dtype.kind in "fmM" and unequal.any():
        unequal &= (one == one) | (other == other)
    return unequal
