"""Batches of random crops, to train on."""

import itertools
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwise.crops.reuse import ShuffleBuffer, batches_per_buffer
from shardwise.crops.sampling import Pool
from shardwise.format.axes import PerAxis
from shardwise.format.selection import Indices
from shardwise.threads import prefetched
from shardwise.tiles.tiling import check_count, check_rank

_BATCHES_AHEAD = 2


class CropLoader:
    """Batches `(batch_size, *shape)` of uniformly random crops, read in the background.

    A list of arrays is pooled, and a tuple such as `(image, labels)` is cropped alike and yields
    tuples. `batches` counts for each rank; None never ends. With `origins`, the crops' corners
    come last, after the array's place in the list if there is one. `reuse` cuts that many crops
    from each decoded region.
    """

    def __init__(
        self,
        arrays: Any,
        shape: PerAxis,
        *,
        batch_size: int,
        batches: int | None = None,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
        origins: bool = False,
        reuse: int = 1,
    ) -> None:
        check_rank(rank, world_size)
        self._batch_size = check_count(batch_size, "batch_size")
        self._batches = None if batches is None else check_count(batches, "batches", least=0)
        self._seed, self._reuse = check_count(seed, "seed", least=0), check_count(reuse, "reuse")
        self._rank, self._world_size, self._origins = rank, world_size, origins
        self._pool = Pool(arrays, shape)
        self._epoch = 0

    def set_epoch(self, epoch: int) -> None:
        """Choose the stream of the next iteration. Until then each one repeats the last."""
        self._epoch = check_count(epoch, "epoch", least=0)

    def __len__(self) -> int:
        if self._batches is None:
            raise TypeError("An endless CropLoader has no length. To count, pass batches.")
        return self._batches

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        epoch, worker, workers = self._epoch, 0, 1
        if (torch := sys.modules.get("torch.utils.data")) and (info := torch.get_worker_info()):
            worker, workers = info.id, info.num_workers
            self._epoch += 1  # A persistent worker has a copy of us, which no set_epoch reaches.
        steps = itertools.count(worker * self._world_size + self._rank, workers * self._world_size)
        # Seeds, not generators: a batch that is drawn again after a fork must be the same.
        seeds = (np.random.SeedSequence(self._seed, spawn_key=(epoch, step)) for step in steps)
        count = sys.maxsize if self._batches is None else len(range(worker, self._batches, workers))
        if self._reuse > 1:
            return self._reusing(seeds, count)
        return prefetched(self._fresh_batch, itertools.islice(seeds, count), _BATCHES_AHEAD)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """A DataLoader asks `isinstance`, and PyTorch may be imported late or not at all."""
        if base := getattr(sys.modules.get("torch.utils.data"), "IterableDataset", None):
            base.register(CropLoader)
        return type(self)

    def _fresh_batch(self, seed: np.random.SeedSequence) -> Any:
        picks, origins = self._pool.draw(np.random.default_rng(seed), self._batch_size)
        return self._batch(self._pool.read(picks, origins), picks, origins)

    def _reusing(self, seeds: Iterator[np.random.SeedSequence], count: int) -> Iterator[Any]:
        size = self._batch_size
        step = batches_per_buffer(self._pool, size, self._reuse)

        def fill(job: tuple[int, np.random.SeedSequence]) -> ShuffleBuffer:
            done, rng = job[0], np.random.default_rng(job[1])
            return ShuffleBuffer(self._pool, rng, min(step, count - done) * size, self._reuse)

        def cut(job: tuple[ShuffleBuffer, slice]) -> Any:
            buffer, crops = job
            return self._batch(buffer.cut(crops), buffer.picks[crops], buffer.origins[crops])

        buffers = prefetched(fill, zip(range(0, count, step), seeds, strict=False), 1)
        cuts = ((b, slice(at, at + size)) for b in buffers for at in range(0, len(b.picks), size))
        return prefetched(cut, cuts, _BATCHES_AHEAD)

    def _batch(self, stacks: list[NDArray[Any]], picks: Indices, origins: Indices) -> Any:
        if self._origins:
            return (*stacks, np.column_stack([picks, origins]) if self._pool.is_list else origins)
        return tuple(stacks) if self._pool.is_paired else stacks[0]
