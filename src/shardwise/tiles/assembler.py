"""Turn pieces that come in any order into shards, each committed in the background."""

import itertools
import math
import threading
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self

from shardwise.engine.commit import Cover, Encoded, commit_shard
from shardwise.engine.copy import copy_block
from shardwise.engine.shards import Shard
from shardwise.engine.stored import StoredArray
from shardwise.engine.write import cover_of, shard_workers
from shardwise.format.geometry import Shape, box_shape, ceil_div, grid_shape, ravel
from shardwise.kernel import thread_count
from shardwise.tiles.blending import Blend, Piece
from shardwise.tiles.blocks import Block
from shardwise.tiles.stash import Stash

# Enough chunks that Python's share of the work is small, and few enough to stay in a CPU's cache.
_BLOCK_BYTES = 4 << 20
# Complete blocks that may wait for each encoding thread before the caller has to.
_BACKLOG = 8


@dataclass
class _Draft:
    """A shard that has been written to."""

    number: int
    incomplete: int  # Blocks, including those that have no piece yet.
    blocks: dict[Shape, Block] = field(default_factory=dict)
    encoding: list[Future[None]] = field(default_factory=list)


class Assembler:
    """Pieces outside the `owned` shards are ignored. `on_commit` hears of each stored shard."""

    def __init__(
        self,
        stored: StoredArray,
        memory: int,
        blend: Blend | None = None,
        owned: Container[int] | None = None,
        on_commit: Callable[[int], None] = lambda _: None,
    ) -> None:
        stored.check_writable()
        self._stored, self._owned, self._on_commit = stored, owned, on_commit
        self._blend = blend if blend and blend.mixes else None
        self._block, encoders, committers = _sizes(stored, memory // 2, bool(self._blend))
        self._stash = Stash(memory // 2)
        self._encoders = _Background(encoders, _BACKLOG * encoders)
        self._committers = _Background(committers, committers)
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

    def add(self, piece: Piece) -> None:
        """The piece's values are copied, so the caller may reuse them."""
        geometry = self._stored.geometry
        axes = map(_cut_axis, piece.box, geometry.shape, geometry.shards, self._block)
        for cuts in itertools.product(*axes):
            shard, corner, stops, place, part = zip(*cuts, strict=True) if cuts else [()] * 5
            number = ravel(shard, geometry.shard_grid)
            if self._owned is None or number in self._owned:
                values = piece.values[part] if part else piece.values
                with self._lock:
                    self._add(number, corner, stops, Piece(place, values, piece.tile))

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

    def _add(self, number: int, corner: Shape, stops: Shape, piece: Piece) -> None:
        if (draft := self._drafts.get(number)) is None:
            blocks = grid_shape(box_shape(self._stored.geometry.shard_box(number)), self._block)
            draft = self._drafts[number] = _Draft(number, math.prod(blocks))
        if (block := draft.blocks.get(corner)) is None:
            box = tuple(map(slice, corner, stops))
            block = draft.blocks[corner] = Block(self._stored, box, self._stash, self._blend)
        if block.add(piece):
            draft.encoding.append(self._encoders.submit(block.encode))
            draft.incomplete -= 1
            if not draft.incomplete:
                self._complete.append(draft)
        # Where boxes overlap, more may come for a complete shard: it waits while there is room.
        self._boxes_overlap |= block.overlapped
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
        commit_shard(stored, number, produce, cover)
        for block in draft.blocks.values():
            block.forget()
        self._on_commit(number)


class _Background:
    """Threads with a bounded queue. Once a task has failed, every call raises its error."""

    def __init__(self, workers: int, backlog: int) -> None:
        self._pool = ThreadPoolExecutor(workers, thread_name_prefix="shardwise")
        self._tasks: deque[Future[None]] = deque()
        self._backlog = backlog

    def submit(self, task: Callable[[], None]) -> Future[None]:
        self.wait(self._backlog - 1)
        self._tasks.append(self._pool.submit(task))
        return self._tasks[-1]

    def wait(self, left: int = 0) -> None:
        while len(self._tasks) > left or (self._tasks and self._tasks[0].done()):
            self._tasks[0].result()
            self._tasks.popleft()

    def stop(self) -> None:
        self._pool.shutdown(cancel_futures=True)


def _sizes(stored: StoredArray, memory: int, blending: bool) -> tuple[Shape, int, int]:
    """The shape of a block, and how many threads may encode and commit within `memory`."""
    # A block is in memory as pieces, as cells and encoded. A blend's cells are float64.
    growth = 8 if blending else 1
    block = copy_block(stored, min(_BLOCK_BYTES, memory // 16) // growth)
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
