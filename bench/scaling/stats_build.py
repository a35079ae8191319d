"""Ten times the data takes `build_stats` at most eleven times as long, in the same memory."""

import functools

import numpy as np

from bench.harness import Contender, fastest, markdown_table, milliseconds, peak_growth
from bench.workloads.stats import GRIDS, build, mean_map, store_grids, temperatures


def run(folder):
    rows, times = [], []
    for shards in (2, 20):
        values = temperatures(shards * GRIDS.shards[0])
        array = store_grids(folder / str(shards), values)
        contender = Contender(functools.partial(build, array))
        times.append(fastest(contender, 3))
        peak = peak_growth(contender)
        np.testing.assert_allclose(contender.run().mean(axis="time"), mean_map(values), rtol=1e-12)
        size, ratio = f"{values.nbytes / 1e6:,.0f}", f"{times[-1] / times[0]:.1f}"
        rows.append([size, milliseconds(times[-1]), ratio, f"{peak / 1e6:.0f}"])
    return markdown_table(["`build_stats`, MB", "ms", "Times the first", "Peak memory, MB"], rows)
