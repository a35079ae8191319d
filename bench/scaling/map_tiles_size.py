"""`map_tiles` on an image, and on one ten times larger."""

import os

import numpy as np

import shardwise as sw
from bench.data import create, pixels
from bench.harness import Contender, fastest, markdown_table, milliseconds, peak_growth
from bench.workloads.tiles import plane


def run(folder):
    band, rows = pixels((2048, 8192)), []
    for bands in (4, 40):
        source, target = folder / f"{bands}", folder / "target"
        layout = plane(2048 * bands, 8192)
        create(source, layout)[:2048].write(band).result()
        for y, x in np.ndindex(bands - 1, 4):  # Links, so that the source fits in the page cache.
            (source / f"c/{y + 1}").mkdir(exist_ok=True)
            os.link(source / f"c/0/{x}", source / f"c/{y + 1}/{x}")

        def map_all(source=source, target=target):
            result = sw.open(target, "r+", fsync=False)
            sw.map_tiles(
                lambda tiles: tiles + 1, source, result, tile=512, overlap=64, progress=False
            )

        contender = Contender(map_all, lambda target=target, layout=layout: create(target, layout))
        seconds, peak = fastest(contender, rounds=3), peak_growth(contender)
        assert np.array_equal(sw.open(target)[-2048:], band + 1)
        rows.append(
            [f"{bands * band.nbytes / 1e6:,.0f}", milliseconds(seconds), f"{peak / 1e6:.0f}"]
        )
    return markdown_table(["map-tiles, MB of pixels", "ms", "Peak MB"], rows)
