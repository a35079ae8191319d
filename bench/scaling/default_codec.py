"""default-codec: the kernel alone, from memory to memory, with each preset and plain zstd 1."""

import functools
from statistics import geometric_mean

import numpy as np

import shardwise as sw
from bench import limit
from bench.harness import Contender, markdown_table, timed
from bench.samples import samples
from shardwise.array import stored_of
from shardwise.engine.requests import box_request
from shardwise.format.geometry import ceil_div, whole_box
from shardwise.kernel import thread_count
from shardwise.kernel._chunks import set_threads

ROUNDS = 7
PRESETS = ["auto", "fast"]
GOALS = ["default-codec: goal", "", "1.01", "1.5", "1.2", "", "", ""]


def run(folder):
    thread_count()
    set_threads(1)
    ratios, rows = [], []
    for name, values in samples().items():
        codecs = [plain_zstd(values), *PRESETS]
        trials = [coding(folder / f"{name} {n}", values, c) for n, c in enumerate(codecs)]
        sizes = [size for size, _ in trials]
        rounds = [[list(map(timed, pair)) for _, pair in trials] for _ in range(ROUNDS)]
        seconds = np.min(rounds, axis=0)
        ratios.append(np.column_stack([np.divide(sizes, sizes[0]), seconds[0] / seconds])[1:].flat)
        rows.append([name, *(f"{n:.2f}" for n in (values.nbytes / sizes[0], *ratios[-1]))])
    means = [f"**{geometric_mean(column):.2f}**" for column in np.transpose(ratios)]
    header = [f"{p}: {what}" for p in PRESETS for what in ("size", "encoding", "decoding")]
    return markdown_table(
        ["Against Blosc zstd 1", "Its compression", *header],
        [*rows, ["geometric mean", "", *means], GOALS],
    )


def plain_zstd(values):
    """Naming a block size, here the one that the kernel aims for, turns its choices off."""
    blocksize = 16384 * max(2, values.itemsize)
    return [{"name": "blosc", "configuration": {"clevel": 1, "blocksize": blocksize}}, "crc32c"]


def coding(path, values, compressors):
    """The stored bytes, and contenders that encode and decode all chunks."""
    chunks = [ceil_div(length, ceil_div(length, 32)) for length in values.shape]
    shards = [c * ceil_div(length, c) for length, c in zip(values.shape, chunks, strict=True)]
    array = sw.create_array(
        path, data=values, chunks=chunks, shards=shards, compressors=compressors, fsync=False
    )
    assert np.array_equal(array[...], values)
    box = whole_box(values.shape)
    [plan] = box_request(box).plans(stored_of(array).coder(), values)
    [(_, first, last)] = plan.shards
    encode = functools.partial(plan.encode, first, last)
    return encode()[0].sum(), [Contender(encode), limit.decoding(path, [[box]])]
