"""One crop in an array, in one ten times larger, and in one of 100,000 shards."""

import os

import numpy as np

import shardwise as sw
from bench.data import Layout, boxes_at, create, pixels, random_origins
from bench.harness import Contender, fastest, markdown_table

SHARD, CROP, COUNT = (1024, 1024), (224, 224), 2000


def run(folder):
    shard, rows = pixels(SHARD), []
    for grid in [(4, 4), (10, 16), (250, 400)]:
        array = repeated(folder / f"{grid[1]}", shard, grid)
        boxes = boxes_at(random_origins(array.shape, CROP, COUNT), CROP)
        for box in boxes[:50]:
            cells = np.ix_(*(np.arange(part.start, part.stop) % 1024 for part in box))
            assert np.array_equal(array[box], shard[cells])
        seconds = fastest(Contender(lambda a=array, b=boxes: map(a.__getitem__, b)), rounds=5)
        rows.append([f"{np.prod(grid):,}", f"{1e6 * seconds / COUNT:.0f}"])
    return markdown_table(["Shards of 1024², chunks of 128², zstd", "µs per crop of 224²"], rows)


def repeated(path, shard, grid):
    """Shards are hard links to the first row's, so that 200 GB fit in the page cache."""
    array = create(
        path, Layout(tuple(np.multiply(grid, SHARD).tolist()), (128, 128), SHARD, "zstd")
    )
    copies = min(grid[1], 4)
    array[: SHARD[0], : copies * SHARD[1]].write(np.tile(shard, (1, copies))).result()
    for y, x in np.ndindex(grid):
        if y or x >= copies:
            (path / f"c/{y}").mkdir(exist_ok=True)
            os.link(path / f"c/0/{x % copies}", path / f"c/{y}/{x}")
    return sw.open(path)
