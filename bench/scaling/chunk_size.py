"""Crop time against chunk size, sharded and not. It saves its plot in docs/images."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import shardwise as sw
from bench import peers
from bench.data import Layout, boxes_at, create, pixels, random_origins
from bench.harness import OURS, Contender, Trial, markdown_table, measure

SHAPE, CROP, COUNT = (4096, 4096), (224, 224), 100
SIDES = [512, 256, 128, 64, 32]
PLOT = Path(__file__).parents[2] / "docs/images/chunk-size.png"


def run(folder):
    values, boxes = pixels(SHAPE), boxes_at(random_origins(SHAPE, CROP, COUNT), CROP)

    def check(name, crops):
        assert all(np.array_equal(c, values[box]) for c, box in zip(crops, boxes, strict=True)), (
            name
        )

    series = {}
    for side in SIDES:
        for kind, shards in {"sharded": (2048, 2048), "unsharded": None}.items():
            path = folder / f"{kind}-{side}"
            create(path, Layout(SHAPE, (side, side), shards, "zstd")).write(values).result()
            ours = Contender(lambda read=sw.open(path).__getitem__: map(read, boxes))  # noqa: B008
            result = measure(Trial({OURS: ours} | peers.one_by_one(path, boxes), check), rounds=3)
            for reader, name in {OURS: OURS, "best peer": result.best_peer}.items():
                series.setdefault(f"{reader}, {kind}", []).append(
                    1e3 * result.seconds[name] / COUNT
                )
    plot(series)
    rows = [[name, *(f"{ms:.2f}" for ms in times)] for name, times in sorted(series.items())]
    return markdown_table(["ms per crop of 224², by chunk", *(f"{n}²" for n in SIDES)], rows)


def plot(series):
    figure = Figure(figsize=(6, 3.4), layout="constrained")
    axes = figure.add_subplot(xlabel="chunk", ylabel="ms per crop of 224²")
    for name, times in series.items():
        color, line = "C0" if OURS in name else "0.5", "--" if "unsharded" in name else "-"
        axes.plot([f"{n}²" for n in SIDES], times, f"o{line}", color=color, label=name)
    axes.set_ylim(0)
    axes.legend(frameon=False)
    figure.savefig(PLOT, dpi=100)
