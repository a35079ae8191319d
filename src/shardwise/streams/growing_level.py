"""One resolution level of an image that grows along its first axis."""

import functools
import math
import os
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwise.copying.any_array import StoredCells
from shardwise.copying.dataset import Cells
from shardwise.copying.write_shard import encode_box
from shardwise.engine.commit import Cover, Encoded, commit_shard
from shardwise.engine.growing_shard import GrowingShard
from shardwise.engine.resize import erase_beyond, set_shape, with_length
from shardwise.engine.stored_array import StoredArray
from shardwise.engine.write import shard_workers
from shardwise.errors import ArgumentError
from shardwise.format.documents import V3_KEY
from shardwise.format.geometry import relative_to, split_box, whole_box
from shardwise.ome.downsample import Coarsened
from shardwise.stores.local.files import File
from shardwise.stores.local.store import LocalStore
from shardwise.streams.backlog import Backlog
from shardwise.streams.slabs import Slab, Slabs
from shardwise.threads import run_all

# Stands for the length of the first axis. At 1,000 steps a second it lasts for eight years.
_ENDLESS = 1 << 38
# Of all shards of a level together, uncompressed.
_PATIENCE_BYTES = 16 << 20
# Coarse planes are handed on in batches, since each call costs as much as encoding a small one.
_GATHERED_BYTES, _GATHERED_SLABS = 2 << 20, 64


class GrowingLevel:
    """It hands what it gets on to the `coarser` level, whose cells `derive` makes of its own.

    Hidden files lie in `folder`, which is the array's own if it has one. Freeing a file's blocks
    can take longer than all the rest of a flush, so that is left to the thread of `chores`.
    """

    def __init__(
        self,
        stored: StoredArray,
        folder: LocalStore,
        chores: Backlog,
        coarser: "GrowingLevel | None" = None,
        derive: Callable[[Cells], Any] | None = None,
    ) -> None:
        self._published = stored.geometry.shape[0]
        self._stored = stored = with_length(stored, 0, _ENDLESS)
        self._folder, self._chores, self._coarser = folder, chores, coarser
        shape, dtype = stored.geometry.shape, stored.metadata.dtype
        self._coarsened: Coarsened | None = derive(StoredCells(stored)) if derive else None
        self._factors = self._coarsened.factors if self._coarsened else (1,) * len(shape)
        self._to_encode = Slabs(shape, stored.geometry.chunks, dtype)
        self._to_coarsen = Slabs(shape, self._factors, dtype)
        self._gathered: list[NDArray[Any]] = []
        self._shards: dict[int, GrowingShard] = {}
        self._encoded: list[tuple[int, Encoded]] = []  # With the number of their shard.
        self._planes, self.step_planes = 0, math.prod(shape[1:-2])

    @property
    def steps(self) -> int:
        return self._planes // self.step_planes

    @property
    def planes_to_shard_end(self) -> int:
        planes = self._stored.geometry.shards[0] * self.step_planes
        return planes - self._planes % planes

    def resume(self, steps: int, *, is_clean: bool) -> None:
        """Go on after `steps`. Unless the level `is_clean`, cells may lie beyond its shape."""
        stored, shape = self._stored, self._stored.geometry.shape
        if steps > self._published:
            raise ArgumentError(
                f"Cannot resume: {stored.store} lacks steps of the level before it. Make the "
                "levels again with build_pyramid."
            )
        if steps < self._published:
            set_shape(stored.store, (steps, *shape[1:]))
        if steps < self._published or not is_clean:
            erase_beyond(stored, 0, steps)
        self._planes, self._published = steps * self.step_planes, steps
        for slabs in (self._to_encode, self._to_coarsen):
            held = StoredCells(stored)[
                slice(slabs.start_before(steps), steps), *whole_box(shape[1:])
            ]
            list(slabs.add(held.reshape(-1, *shape[-2:])))
        if self._coarser:
            self._coarser.resume(steps // self._factors[0], is_clean=is_clean)

    def add(self, planes: NDArray[Any]) -> None:
        """The planes must not change afterwards. Earlier ones are written meanwhile."""

        def compute() -> None:
            if self._coarser:
                self._coarsen(self._to_coarsen.add(planes))
            self._encode(self._to_encode.add(planes))

        earlier, self._encoded = self._encoded, []
        steps: list[Callable[[], None]] = [compute]
        if earlier:
            steps.append(functools.partial(self._store, earlier))
        run_all(lambda step: step(), steps, len(steps))
        self._planes += len(planes)

    def flush(self, *, is_last: bool = False) -> None:
        """Publish the whole steps: coarser levels first, and shards before the shape.

        A coarse step that will get more of ours waits for them, unless this `is_last`.
        """
        if self._coarser:
            if is_last:
                self._coarsen(self._to_coarsen.unfinished())
            self._hand_on()
            self._coarser.flush(is_last=is_last)
        if (steps := self.steps) == self._published:
            return
        self._encode(self._to_encode.unfinished())
        encoded, self._encoded = self._encoded, []
        self._store(encoded)
        geometry = self._stored.geometry
        spans = {number: geometry.shard_box(number)[0] for number in self._shards}
        due = [self._shards[number] for number, span in spans.items() if span.start < steps]
        run_all(GrowingShard.publish, due, shard_workers(self._stored))
        # An open file is freed only once it is closed. A file server would keep it under a name.
        replaced = [] if self._folder.on_server else [self._folder.open(V3_KEY)]
        set_shape(self._stored.store, (steps, *geometry.shape[1:]), in_haste=not is_last)
        self._published = steps
        full = [self._shards.pop(number) for number, span in spans.items() if span.stop <= steps]
        self._chores.add(functools.partial(_free, replaced, full), 1)
        self._chores.make_room(1)

    def discard(self) -> None:
        """Delete the hidden files."""
        while self._shards:
            self._shards.popitem()[1].discard()
        if self._coarser:
            self._coarser.discard()
        self._chores.finish()

    def erase_unpublished(self) -> None:
        erase_beyond(self._stored, 0, self._published)
        if self._coarser:
            self._coarser.erase_unpublished()

    def _coarsen(self, slabs: Iterable[Slab]) -> None:
        assert self._coarsened
        for _, values in slabs:
            coarse = self._coarsened.of(values)
            self._gathered.append(coarse.reshape(-1, *coarse.shape[-2:]))
            nbytes = sum(planes.nbytes for planes in self._gathered)
            if nbytes >= _GATHERED_BYTES or len(self._gathered) >= _GATHERED_SLABS:
                self._hand_on()

    def _hand_on(self) -> None:
        assert self._coarser
        gathered, self._gathered = self._gathered, []
        if gathered:
            self._coarser.add(np.concatenate(gathered) if len(gathered) > 1 else gathered[0])

    def _encode(self, slabs: Iterable[Slab]) -> None:
        stored = self._stored
        parts = [
            (part, values[relative_to(part, box)])
            for box, values in slabs
            for part in split_box(box, stored.geometry.shards)
        ]
        run_all(self._write, parts, 1 if stored.metadata.index else shard_workers(stored))

    def _write(self, part: Slab) -> None:
        stored, layout = self._stored, self._stored.metadata.index
        [number] = stored.geometry.shards_touched(part[0])
        produce = functools.partial(encode_box, stored, *part)
        if layout and layout.at_end:
            self._encoded += [(number, chunks) for chunks in produce(None)]
        else:
            commit_shard(stored, number, produce, Cover.PART if layout else Cover.ALL)

    def _store(self, encoded: list[tuple[int, Encoded]]) -> None:
        for number, chunks in encoded:
            self._shard(number).add(chunks)

    def _shard(self, number: int) -> GrowingShard:
        if number not in self._shards:
            patience = _PATIENCE_BYTES // math.prod(self._stored.geometry.shard_grid[1:])
            self._shards[number] = GrowingShard(self._stored, number, self._folder, patience)
        return self._shards[number]


def _free(files: list[File | None], shards: list[GrowingShard]) -> None:
    # A File keeps the GIL while it closes, so the last descriptor is one of our own.
    copies = [os.dup(file.fd) for file in files if file]
    files.clear()
    for copy in copies:
        os.close(copy)
    for shard in shards:
        shard.discard()
