"""Neighbouring chunks of one shard, from their first piece to their encoded bytes."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwise.engine.commit import Encoded
from shardwise.engine.copy import encode_box
from shardwise.engine.plans import box_request
from shardwise.engine.shards import Shard
from shardwise.engine.stored import StoredArray
from shardwise.format.geometry import Box, Shape, box_shape, relative_to, split_box
from shardwise.format.shard_index import ABSENT, empty_index
from shardwise.tiles.blending import Blend, Piece
from shardwise.tiles.stash import Stash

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

    def add(self, piece: Piece) -> bool:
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
        self._canvas, self._painted = None, []
        self._stash.drop((self, "early"))
        self._stash.unpin(self)
        slots, lengths, parts = zip(*encode_box(self._stored, self._box, values, None), strict=True)
        # The parts keep far more memory alive than they use. NumPy joins them without the GIL.
        data = np.concatenate([np.empty(0, np.uint8), *itertools.chain(*parts)])
        encoded = np.concatenate(slots), np.concatenate(lengths), data
        self._stash.append((self, "encoded"), encoded, len(data))

    def chunks(self, old: Shard | None) -> Iterator[Encoded]:
        """The chunks that were written to, laid over those of the `old` shard."""
        if not self.complete:
            yield from self._partial_chunks(old)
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

    def _boxes(self, pieces: list[Piece]) -> list[Box]:
        return self._painted + [piece.box for piece in pieces]

    def _paste(self, pieces: list[Piece], values: NDArray[Any] | None) -> NDArray[Any]:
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
        coder, request = self._stored.coder(), box_request(box)
        cells = np.empty(request.shape, coder.dtype)
        for plan in request.plans(coder, cells):
            for _, first, last in plan.shards:
                if shard:
                    shard.attach(plan, first, last)
                coder.decode(plan, first, last)
        return coder.to_values(cells)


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
