"""Ten times the data takes `convert` at most eleven times as long, in the same memory."""

import functools
import shutil

import numpy as np

from bench import peers
from bench.data import Layout, pixels
from bench.harness import Contender, fastest, markdown_table, milliseconds, peak_growth
from bench.workloads.conversion import CHANNEL, SHAPE, convert_with_shardwise, store_v2


def run(folder):
    rows, times, values = [], [], pixels(SHAPE)
    for copies in (4, 40):
        source, target = folder / f"source-{copies}", folder / "target"
        tiled = np.tile(values, (copies, 1, 1, 1))
        store_v2(source, tiled, 1)
        layout = Layout(tiled.shape, (1, 1, 256, 256), CHANNEL, "blosc-lz4")
        contender = Contender(
            functools.partial(convert_with_shardwise, source, target, layout),
            functools.partial(shutil.rmtree, target, ignore_errors=True),
        )
        times.append(fastest(contender, 3))
        peak = peak_growth(contender)
        assert np.array_equal(peers.open_tensorstore(target / "0").read().result(), tiled)
        ratio = f"{times[-1] / times[0]:.1f}"
        rows.append(
            [f"{tiled.nbytes / 1e6:,.0f}", milliseconds(times[-1]), ratio, f"{peak / 1e6:.0f}"]
        )
    return markdown_table(["`convert`, MB", "ms", "Times the first", "Peak memory, MB"], rows)
