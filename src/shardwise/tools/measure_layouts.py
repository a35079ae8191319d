"""Time layouts and codecs on a sample of real data, in a temporary folder."""

import math
import tempfile
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwise.array import Array, stored_of
from shardwise.copying.dataset import Cells
from shardwise.creation import create_array
from shardwise.engine.list_shards import list_array
from shardwise.format.geometry import Box, Shape, ceil_div, grid_shape
from shardwise.layout.choose import Layout, runners_up
from shardwise.layout.read_patterns import Read

_CODECS = ("fast", "blosc-lz4,crc32c", "blosc-zstd:5,crc32c", "zstd,crc32c")
_SAMPLE_BYTES = 32 << 20
_MAX_DECODED_BYTES = 1 << 30  # Of the source, to take the sample.
_ROUNDS = 7
_ROUND_SECONDS = 0.015
_MAX_BOXES_PER_ROUND = 200
_HOPELESS = 2  # What is this many times slower than the best is not timed again.


class Trial(NamedTuple):
    chunks: Shape
    compressors: str
    ratio: float
    write_seconds: float
    read_seconds: float  # The mean of one read.


def take_sample(cells: Cells, reads: Sequence[Read]) -> NDArray[Any]:
    """A box from the middle, shaped like the reads so that they fit in it as far as they can."""
    lengths, itemsize = list(cells.shape), cells.dtype.itemsize
    axes = range(len(lengths))
    longest = [max(read.shape[axis] for read in reads) for axis in axes]

    def halve_greatest(excess: Sequence[float]) -> None:
        axis = max((axis for axis in axes if lengths[axis] > 1), key=excess.__getitem__)
        lengths[axis] = ceil_div(lengths[axis], 2)

    while math.prod(lengths) > max(1, _SAMPLE_BYTES // itemsize):
        halve_greatest([length / read for length, read in zip(lengths, longest, strict=True)])
    most_chunks = max(1, _MAX_DECODED_BYTES // (math.prod(cells.chunks) * itemsize))
    while math.prod(grid := grid_shape(lengths, cells.chunks)) > most_chunks:
        halve_greatest(grid)
    starts = [
        (whole - length) // 2 // chunk * chunk
        for whole, length, chunk in zip(cells.shape, lengths, cells.chunks, strict=True)
    ]
    return np.asarray(cells[_box(starts, lengths)], cells.dtype)


def try_layout(layout: Layout, sample: NDArray[Any]) -> list[Trial]:
    """The plan's chunks and its runners-up, and then other codecs with the quickest of those."""
    reads = layout.needs.reads
    candidates = [layout.chunks, *runners_up(layout)]
    trials = run_trials(sample, reads, [(chunks, "auto") for chunks in candidates])
    quickest = min(trials, key=lambda trial: trial.read_seconds).chunks
    return trials + run_trials(sample, reads, [(quickest, codecs) for codecs in _CODECS])


def run_trials(
    sample: NDArray[Any], reads: Sequence[Read], settings: Sequence[tuple[Shape, str]]
) -> list[Trial]:
    """Store the sample with each pair of chunks and compressors, and time the same reads."""
    with tempfile.TemporaryDirectory(prefix="shardwise-") as folder:
        stored = [
            _timed_write(Path(folder, str(number)), sample, *setting)
            for number, setting in enumerate(settings)
        ]
        seconds = _race([array for array, _ in stored], reads)
        return [
            Trial(*setting, _ratio(array), write_seconds, read_seconds)
            for setting, (array, write_seconds), read_seconds in zip(
                settings, stored, seconds, strict=True
            )
        ]


def _race(arrays: Sequence[Array], reads: Sequence[Read]) -> list[float]:
    """Rounds take turns, so that a busy moment does not count against one array alone."""
    work = [(_random_boxes(arrays[0], shape), share) for shape, share in reads]
    best = [math.inf] * len(arrays)
    for done in range(_ROUNDS):
        for number, array in enumerate(arrays):
            if not done or best[number] < _HOPELESS * min(best):
                seconds = sum(share * _mean_seconds(array, boxes) for boxes, share in work)
                best[number] = min(best[number], seconds)
    return best


def _timed_write(
    path: Path, sample: NDArray[Any], chunks: Shape, compressors: str
) -> tuple[Array, float]:
    began = time.perf_counter()
    array = create_array(path, data=sample, chunks=chunks, compressors=compressors, fsync=False)
    return array, time.perf_counter() - began


def _mean_seconds(array: Array, boxes: Sequence[Box]) -> float:
    began = time.perf_counter()
    for box in boxes:
        array[box]
    return (time.perf_counter() - began) / len(boxes)


def _ratio(array: Array) -> float:
    nbytes = int(list_array(stored_of(array)).sizes.sum())
    return array.nbytes / nbytes if nbytes else math.inf


def _random_boxes(array: Array, read: Shape) -> list[Box]:
    """As many as the array reads in about one round's time."""
    shape = tuple(map(min, read, array.shape))
    room = np.subtract(array.shape, shape) + 1
    starts = np.random.default_rng(0).integers(room, size=(_MAX_BOXES_PER_ROUND, array.ndim))
    boxes = [_box(start, shape) for start in starts.tolist()]
    seconds = min(_mean_seconds(array, [box]) for box in boxes[:3])
    return boxes[: math.ceil(_ROUND_SECONDS / seconds)]


def _box(starts: Iterable[int], lengths: Iterable[int]) -> Box:
    return tuple(slice(at, at + length) for at, length in zip(starts, lengths, strict=True))
