"""One crop in an array, in one ten times larger, and in one of 100,000 shards."""

import numpy as np

import shardwise as sw
from bench.data import Layout, boxes_at, random_origins, repeated, repeated_cells
from bench.harness import Contender, fastest, markdown_table

SHARD, CROP, COUNT = (1024, 1024), (224, 224), 2000


def run(folder):
    rows = []
    for grid in [(4, 4), (10, 16), (250, 400)]:
        layout = Layout(tuple(np.multiply(grid, SHARD).tolist()), (128, 128), SHARD, "zstd")
        shard = repeated(path := folder / f"{grid[1]}", layout, copies=4)
        array = sw.open(path)
        boxes = boxes_at(random_origins(array.shape, CROP, COUNT), CROP)
        for box in boxes[:50]:
            assert np.array_equal(array[box], repeated_cells(shard, box))
        seconds = fastest(Contender(lambda a=array, b=boxes: map(a.__getitem__, b)), rounds=5)
        rows.append([f"{np.prod(grid):,}", f"{1e6 * seconds / COUNT:.0f}"])
    return markdown_table(["Shards of 1024², chunks of 128², zstd", "µs per crop of 224²"], rows)
