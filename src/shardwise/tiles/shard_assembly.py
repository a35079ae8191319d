"""Turn pieces that come in any order into shards, each committed in the background."""

import itertools
import math
import threading
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from shardwise.copying.block_size import run_of_chunks
from shardwise.copying.write_shard import encode_box
from shardwise.engine.commit import Cover, Encoded, commit_shard
from shardwise.engine.requests import box_request
from shardwise.engine.shard_reader import read_held
from shardwise.engine.shards import Shard
from shardwise.engine.stored_array import StoredArray
from shardwise.engine.write import cover_of, shard_workers
from shardwise.format.geometry import (
    Box,
    Shape,
    box_shape,
    ceil_div,
    grid_shape,
    ravel,
    relative_to,
    split_box,
)
from shardwise.format.shard_index import ABSENT, empty_index
from shardwise.kernel import thread_count
from shardwise.threads import Background
from shardwise.tiles.blending import Blend, Patch
from shardwise.tiles.spill import Stash

# The list of a canvas's boxes cannot spill, so it must stay short.
_PIECES_PER_CANVAS = 128


class Block:
    """Pieces wait in the stash, and are put together once, when they cover the block.

    Where the last write wins (`blend` is None) and there is room, the first pieces go straight to
    their place on a *canvas*, which saves a copy. Threads take turns to `add`; `encode` may run
    beside them.
    """

    def __init__(self, stored: StoredArray, box: Box, stash: Stash, blend: Blend | None) -> None:
        self._stored, self._box, self._stash, self._blend = stored, box, stash, blend
        self._shape = box_shape(box)
        # In tiles when blending, and otherwise in cells if no two pieces overlap.
        self._lacking = blend.tiles_in(box) if blend else math.prod(self._shape)
        self._covered_bits: NDArray[np.uint8] | None = None
        self.complete = False
        self._painted: list[Box] = []
        self._canvas = None if blend else stash.pinned(self, self._shape, stored.metadata.dtype)

    @property
    def overlapped(self) -> bool:
        """Whether a cell is known to have been written twice."""
        return self._lacking < 0 or (self._lacking == 0 and not self.complete)

    @property
    def has_canvas(self) -> bool:
        return self._canvas is not None

    def add(self, piece: Patch) -> bool:
        """Copy a piece, whose box counts from the block's corner. True if it was the last one."""
        canvas = None if self.complete else self._canvas
        if canvas is not None and len(self._painted) < _PIECES_PER_CANVAS:
            canvas[piece.box] = piece.values
            self._painted.append(piece.box)
        else:
            own = piece._replace(values=piece.values.copy())
            self._stash.append((self, "late" if self.complete else "early"), own, own.values.nbytes)
        self._lacking -= 1 if self._blend else piece.values.size
        if self.complete or self._lacking > 0:
            return False
        self.complete = self._blend is not None or self._is_covered(piece.box)
        return self.complete

    def encode(self) -> None:
        """Replace the pieces of a complete block by its encoded chunks."""
        pieces = self._stash.items((self, "early"))
        if self._blend:
            values = self._blend.mix(self._box, pieces)
        else:
            values = self._paste(pieces, self._canvas)
        self._stash.drop((self, "early"))
        slots, lengths, parts = zip(*encode_box(self._stored, self._box, values, None), strict=True)
        # The parts keep far more memory alive than they use. NumPy joins them without the GIL.
        data = np.concatenate([np.empty(0, np.uint8), *itertools.chain(*parts)])
        encoded = np.concatenate(slots), np.concatenate(lengths), data
        self._canvas, self._painted = None, []
        self._stash.unpin(self)
        self._stash.append((self, "encoded"), encoded, len(data))

    def chunks(self, old: Shard | None) -> Iterator[Encoded]:
        """The chunks that were written to, laid over those of the `old` shard."""
        if not self.complete:
            yield from self._partial_chunks(old)
            return
        if self.has_canvas:
            pieces = self._stash.items((self, "early")) + self._stash.items((self, "late"))
            yield from encode_box(self._stored, self._box, self._paste(pieces, self._canvas), old)
            return
        [(slots, lengths, data)] = self._stash.items((self, "encoded"))
        encoded, late = Encoded(slots, lengths, [data.data]), self._stash.items((self, "late"))
        # An old chunk at the array's edge may hold cells that another writer has appended.
        ragged = any(map(int.__mod__, self._shape, self._stored.geometry.chunks))
        if late or (old and ragged):
            values = self._paste(late, self._decode(self._box, self._as_shard(encoded)))
            yield from encode_box(self._stored, self._box, values, old)
        else:
            yield encoded

    def forget(self) -> None:
        self._canvas = None
        self._stash.unpin(self)
        for kind in ("early", "encoded", "late"):
            self._stash.drop((self, kind))

    def _is_covered(self, latest: Box) -> bool:
        if self._covered_bits is None:
            boxes = self._boxes(self._stash.items((self, "early")))
            if _cover(boxes, self._shape):
                return True
            covered = _mask(boxes, self._shape)
        else:
            bits = np.unpackbits(self._covered_bits, count=math.prod(self._shape))
            covered = bits.view(bool).reshape(self._shape)
            covered[latest] = True
        self._covered_bits = None if covered.all() else np.packbits(covered)
        return self._covered_bits is None

    def _partial_chunks(self, old: Shard | None) -> Iterator[Encoded]:
        pieces = self._stash.items((self, "early"))
        covered = _mask(self._boxes(pieces), self._shape)
        values = self._paste(pieces, self._canvas)
        for chunk in split_box(self._box, self._stored.geometry.chunks):
            within = relative_to(chunk, self._box)
            if not covered[within].any():
                continue
            if not covered[within].all():
                np.copyto(values[within], self._decode(chunk, old), where=~covered[within])
            yield from encode_box(self._stored, chunk, values[within], old)

    def _boxes(self, pieces: list[Patch]) -> list[Box]:
        return self._painted + [piece.box for piece in pieces]

    def _paste(self, pieces: list[Patch], values: NDArray[Any] | None) -> NDArray[Any]:
        if values is None:
            values = np.empty(self._shape, self._stored.metadata.dtype)
        for piece in pieces:
            values[piece.box] = piece.values
        return values

    def _as_shard(self, encoded: Encoded) -> Shard:
        slots, lengths, [data] = encoded
        assert isinstance(data, memoryview)
        index = empty_index(self._stored.geometry.slots)
        places = np.stack([np.cumsum(lengths) - lengths, lengths], axis=1)
        index[slots] = np.where(lengths[:, None] > 0, places, ABSENT)
        return Shard(index, len(data), None, data=data)

    def _decode(self, box: Box, shard: Shard | None) -> NDArray[Any]:
        numbers = self._stored.geometry.shards_touched(box)
        return read_held(self._stored, box_request(box), dict.fromkeys(numbers, shard))


def _mask(boxes: Iterable[Box], shape: Shape) -> NDArray[np.bool]:
    covered = np.zeros(shape, bool)
    for box in boxes:
        covered[box] = True
    return covered


def _cover(boxes: list[Box], shape: Shape) -> bool:
    """Whether boxes leave no gap, judged on the coarse grid that their edges make."""
    axes, lengths = [], []
    for parts, length in zip(zip(*boxes, strict=True), shape, strict=True):
        edges = sorted({0, length, *[p.start for p in parts], *[p.stop for p in parts]})
        place = dict(zip(edges, range(len(edges)), strict=True))
        axes.append([slice(place[part.start], place[part.stop]) for part in parts])
        lengths.append(len(edges) - 1)
    return not shape or bool(_mask(zip(*axes, strict=True), tuple(lengths)).all())


# Enough chunks that Python's share of the work is small, and few enough to stay in a CPU's cache.
_BLOCK_BYTES = 4 << 20
# Complete blocks that may wait for each encoding thread before the caller has to.
_BACKLOG = 4


@dataclass
class _Draft:
    """A shard that has been written to."""

    number: int
    incomplete: int  # Blocks, including those that have no piece yet.
    blocks: dict[Shape, Block] = field(default_factory=dict)
    encoding: list[Future[None]] = field(default_factory=list)


class ShardAssembler:
    """Pieces outside the `owned` shards are ignored. Each is stored within `committing`."""

    def __init__(
        self,
        stored: StoredArray,
        memory: int,
        blend: Blend | None = None,
        owned: Container[int] | None = None,
        committing: Callable[[int], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        stored.check_writable()
        self._stored, self._owned, self._committing = stored, owned, committing
        self._blend = blend if blend and blend.mixes else None
        self._block, encoders, committers = _sizes(stored, memory // 2, bool(self._blend))
        self._stash = Stash(memory // 2)
        self._encoders = Background(encoders, _BACKLOG * encoders)
        self._committers = Background(committers, committers)
        self._drafts: dict[int, _Draft] = {}
        self._complete: deque[_Draft] = deque()
        self._commits: dict[int, Future[None]] = {}
        self._boxes_overlap = False
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            self.abandon()

    def add(self, piece: Patch) -> None:
        """The piece's values are copied, so the caller may reuse them."""
        geometry = self._stored.geometry
        axes = map(_cut_axis, piece.box, geometry.shape, geometry.shards, self._block)
        for cuts in itertools.product(*axes):
            shard, corner, stops, place, part = zip(*cuts, strict=True) if cuts else [()] * 5
            number = ravel(shard, geometry.shard_grid)
            if self._owned is None or number in self._owned:
                values = piece.values[part] if part else piece.values
                with self._lock:
                    self._add(number, corner, stops, Patch(place, values, piece.tile))

    def close(self) -> None:
        """Commit what is left, and raise what failed. A blend needs all of a shard's tiles."""
        self._finish(self._complete if self._blend else self._drafts.values())

    def abandon(self) -> None:
        """After an error, which says more than any here could, commit only complete shards."""
        with suppress(Exception):
            self._finish(self._complete)

    def _finish(self, drafts: Iterable[_Draft]) -> None:
        with self._lock:
            try:
                for draft in list(drafts):
                    self._commit(draft)
                self._committers.wait()
            finally:
                self._committers.stop()
                self._encoders.stop()
                self._stash.close()

    def _add(self, number: int, corner: Shape, stops: Shape, piece: Patch) -> None:
        if (draft := self._drafts.get(number)) is None:
            blocks = grid_shape(box_shape(self._stored.geometry.shard_box(number)), self._block)
            draft = self._drafts[number] = _Draft(number, math.prod(blocks))
        if (block := draft.blocks.get(corner)) is None:
            box = tuple(map(slice, corner, stops))
            block = draft.blocks[corner] = Block(self._stored, box, self._stash, self._blend)
        is_last = block.add(piece)
        # Where boxes overlap, more may come for a complete shard: it waits while there is room.
        self._boxes_overlap |= block.overlapped
        if is_last:
            draft.incomplete -= 1
            # A commit that starts now encodes the last canvas itself, which spares a copy.
            if draft.incomplete or self._boxes_overlap or not block.has_canvas:
                draft.encoding.append(self._encoders.submit(block.encode))
            if not draft.incomplete:
                self._complete.append(draft)
        while self._complete and (not self._boxes_overlap or self._stash.half_full):
            self._commit(self._complete.popleft())

    def _commit(self, draft: _Draft) -> None:
        self._commits = {n: commit for n, commit in self._commits.items() if not commit.done()}
        earlier = [self._commits[draft.number]] if draft.number in self._commits else []
        self._commits[draft.number] = self._committers.submit(lambda: self._store(draft, earlier))
        del self._drafts[draft.number]

    def _store(self, draft: _Draft, earlier: list[Future[None]]) -> None:
        def produce(old: Shard | None) -> Iterator[Encoded]:
            for _, block in sorted(draft.blocks.items()):
                yield from block.chunks(old)

        for step in (*earlier, *draft.encoding):
            step.result()
        stored, number = self._stored, draft.number
        cells = math.prod(box_shape(stored.geometry.shard_box(number)))
        cover = Cover.PART if draft.incomplete else cover_of(stored, number, cells)
        with self._committing(number):
            commit_shard(stored, number, produce, cover)
        for block in draft.blocks.values():
            block.forget()


def _sizes(stored: StoredArray, memory: int, blending: bool) -> tuple[Shape, int, int]:
    """The shape of a block, and how many threads may encode and commit within `memory`."""
    # A block is in memory as pieces, as cells and encoded. A blend's cells are float64.
    growth = 8 if blending else 1
    block = run_of_chunks(stored, min(_BLOCK_BYTES, memory // 16) // growth)
    to_encode = 4 * growth * math.prod(block) * stored.metadata.dtype.itemsize + 1
    to_commit = to_encode if stored.store.has_files else 3 * stored.shard_nbytes + 1
    # The kernel shares out the chunks of one block, so few callers keep it busy. NumPy does not.
    encoders = thread_count() if blending else ceil_div(thread_count(), 2)
    return (
        block,
        max(1, min(encoders, memory // 2 // to_encode)),
        max(1, min(shard_workers(stored), memory // 2 // to_commit)),
    )


def _cut_axis(
    part: slice, length: int, shard: int, block: int
) -> Iterator[tuple[int, int, int, slice, slice]]:
    """For each block in `part`: its shard, its two ends, and the shared cells in it and in `part`.

    Blocks start anew in each shard, since their length need not divide its.
    """
    first = at = part.start
    while at < part.stop:
        number, offset = divmod(at, shard)
        start = at - offset % block
        stop = min(start + block, (number + 1) * shard, length)
        end = min(stop, part.stop)
        yield number, start, stop, slice(at - start, end - start), slice(at - first, end - first)
        at = stop
