"""Batches of random crops, to train on."""

from __future__ import annotations

import copy
import functools
import itertools
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwise.crops.foreground import Foreground, parse_shares
from shardwise.crops.pool import Pool, open_pool
from shardwise.crops.reuse import ShuffleBuffer, batches_per_buffer
from shardwise.crops.stride import StridedOrigins
from shardwise.engine.crops import Pad
from shardwise.errors import ArgumentError
from shardwise.format.axes import Axis, PerAxis
from shardwise.format.selection import Indices
from shardwise.threads import prefetched
from shardwise.tiles.counts import check_count, check_rank

_BATCHES_AHEAD = 2


class CropLoader:
    """Batches `(batch_size, *shape)` of random crops, read in the background.

    Args:
        arrays: An array, an OME-Zarr image or a plate, or its path. A list is pooled, and a tuple
            such as `(image, labels)` is cropped alike and yields tuples.
        shape: The shape of a crop, as a tuple or by axis. An axis that is left out passes whole.
        batch_size: The crops in a batch.
        batches: How many batches each rank gets in an epoch. None never ends.
        seed: With the epoch and the rank, this decides the batches. Give all ranks the same.
        rank: The number of this process in distributed training.
        world_size: How many such processes there are.
        origins: Add the crops' corners as the batch's last item. For a list or a plate, a first
            column gives the image's place in it.
        reuse: Cut this many crops from each decoded region.
        labels: The name of an OME-Zarr label to pair each image with.
        foreground: The share of crops that are placed on a labelled pixel, or a share
            for each value. The labels are the last array of a tuple, and are read once at first.
        pad: "constant", "edge" or "reflect" lets a crop reach over the image's edges, as long as
            its centre stays inside.
        stride: The step between origins, as a tuple or by axis. An epoch then gives each origin
            once, in a random order. One number serves every axis that is cropped longer than 1.

    Examples:
        >>> image = sw.create_array("image.zarr", data=np.arange(400).reshape(20, 20))
        >>> mask = sw.create_array("mask.zarr", data=image[...] == 123)
        >>> loader = sw.CropLoader((image, mask), (4, 4), batch_size=8, foreground=1)
        >>> pixels, masks = next(iter(loader))
        >>> pixels[masks].tolist()
        [123, 123, 123, 123, 123, 123, 123, 123]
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
        labels: str | None = None,
        foreground: float | Mapping[int, float] = 0,
        pad: Pad | None = None,
        stride: PerAxis | None = None,
    ) -> None:
        check_rank(rank, world_size)
        self._batch_size = check_count(batch_size, "batch_size")
        self._batches = None if batches is None else check_count(batches, "batches", least=0)
        self._seed, self._reuse = check_count(seed, "seed", least=0), check_count(reuse, "reuse")
        self._rank, self._world_size, self._origins = rank, world_size, origins
        self._stride, self._epoch, shares = stride, 0, parse_shares(foreground)
        ways = {"stride": stride is not None, "foreground": bool(shares), "reuse": reuse > 1}
        if len(given := [name for name, is_given in ways.items() if is_given]) > 1:
            raise ArgumentError(f"{' and '.join(given)} exclude each other; pass only one.")
        if stride is not None and batches is not None:
            raise ArgumentError("stride decides how many batches an epoch has; leave batches out.")
        pool = open_pool(arrays, shape, labels, pad)
        self._draw_from(pool, Foreground(pool, shares) if shares else None)

    def split(self, share: float, axis: Axis | None = None) -> tuple[CropLoader, CropLoader]:
        """Make a loader for training and one for validation, which share no cell.

        Args:
            share: How much goes to validation: the last images, or the end of `axis`.
            axis: The number or name of an axis to cut every image along. None splits by image.

        Examples:
            >>> ramp = sw.create_array("ramp.zarr", data=np.arange(10))
            >>> train, validation = sw.CropLoader(ramp, 2, batch_size=1).split(0.2, axis=0)
            >>> next(iter(validation)).tolist()
            [[8, 9]]
        """
        sides = copy.copy(self), copy.copy(self)
        for side, pool in zip(sides, self._pool.split(share, axis), strict=True):
            side._draw_from(pool, self._foreground and self._foreground.within(pool))
        return sides

    def set_epoch(self, epoch: int) -> None:
        """Choose the stream of the next iteration. Until then each one repeats the last.

        Args:
            epoch: Any whole number from 0.

        Examples:
            >>> ramp = sw.create_array("ramp.zarr", data=np.arange(1000))
            >>> loader = sw.CropLoader(ramp, 2, batch_size=8, batches=1)
            >>> [first] = loader
            >>> loader.set_epoch(1)
            >>> np.array_equal(first, *loader)
            False
        """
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
        count = sys.maxsize if self._batches is None else len(range(worker, self._batches, workers))
        if self._reuse > 1:
            return self._reusing(epoch, steps, count)
        fresh = functools.partial(self._fresh_batch, epoch)
        return prefetched(fresh, itertools.islice(steps, count), _BATCHES_AHEAD)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """A DataLoader asks `isinstance`, and PyTorch may be imported late or not at all."""
        if base := getattr(sys.modules.get("torch.utils.data"), "IterableDataset", None):
            base.register(CropLoader)
        return type(self)

    def _draw_from(self, pool: Pool, foreground: Foreground | None) -> None:
        self._pool, self._foreground, self._strided = pool, foreground, None
        if self._stride is not None:
            self._strided = StridedOrigins(pool, self._stride, self._batch_size, self._world_size)
            self._batches = self._strided.batches

    def _rng(self, epoch: int, step: int) -> np.random.Generator:
        """Each step has its own: a batch that is drawn again after a fork must be the same."""
        return np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=(epoch, step)))

    def _fresh_batch(self, epoch: int, step: int) -> Any:
        if self._strided:
            drawn = self._strided.draw(self._seed, epoch, step)
        else:
            drawn = (self._foreground or self._pool).draw(self._rng(epoch, step), self._batch_size)
        return self._batch(self._pool.read(*drawn), *drawn)

    def _reusing(self, epoch: int, steps: Iterator[int], count: int) -> Iterator[Any]:
        size = self._batch_size
        most = batches_per_buffer(self._pool, size, self._reuse)

        def fill(job: tuple[int, int]) -> ShuffleBuffer:
            done, rng = job[0], self._rng(epoch, job[1])
            return ShuffleBuffer(self._pool, rng, min(most, count - done) * size, self._reuse)

        def cut(job: tuple[ShuffleBuffer, slice]) -> Any:
            buffer, crops = job
            return self._batch(buffer.cut(crops), buffer.picks[crops], buffer.offsets[crops])

        buffers = prefetched(fill, zip(range(0, count, most), steps, strict=False), 1)
        cuts = ((b, slice(at, at + size)) for b in buffers for at in range(0, len(b.picks), size))
        return prefetched(cut, cuts, _BATCHES_AHEAD)

    def _batch(self, stacks: list[NDArray[Any]], picks: Indices, offsets: Indices) -> Any:
        if self._origins:
            return (*stacks, self._pool.origins(picks, offsets))
        return tuple(stacks) if self._pool.is_paired else stacks[0]
