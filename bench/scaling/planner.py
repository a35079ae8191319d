"""The planner's pick against the quickest of a measured grid of chunks, with the default codecs."""

import math

import shardwise as sw
from bench.data import pixels
from bench.harness import markdown_table
from shardwise.layout.read_patterns import resolve_reads
from shardwise.tools.measure_layouts import run_trials

IMAGES, VOLUME, FIELD = (2, 2048, 2048), (128, 256, 256), (1024, 48, 96)
SQUARES = [(1, n, m) for n in (32, 64, 128, 256, 512) for m in (n, 2 * n)]
STRIPS = [(1, n, 2048) for n in (4, 16, 64, 256, 2048)]
CUBES = [(n, n, n) for n in (8, 16, 32, 64)] + [(n, n, 2 * n) for n in (8, 16, 32)]
CUBES += [(n, 2 * n, 2 * n) for n in (8, 16, 32)] + [(8, 16, 64), (4, 64, 64), (1, 128, 128)]
COLUMNS = [(n, *cell) for n in (16, 64, 256, 1024) for cell in ((1, 1), (2, 4), (4, 8), (8, 16))]

# Shape, type, reads, and the grid of chunks.
WORKLOADS = {
    "views": (IMAGES, "uint16", [(1, 512, 512)], SQUARES + STRIPS),
    "2-D crops": (IMAGES, "uint16", [(1, 224, 224)], SQUARES + STRIPS),
    "whole planes": (IMAGES, "uint16", ["planes"], SQUARES + STRIPS),
    "3-D crops": (VOLUME, "uint16", [(64, 64, 64)], CUBES),
    "three orthogonal slices": (
        *(VOLUME, "uint16"),
        *([(1, 256, 256), (128, 1, 256), (128, 256, 1)], CUBES),
    ),
    "time series": (FIELD, "float32", ["series"], COLUMNS),
    "maps and series": (
        FIELD,
        "float32",
        ["planes", "series"],
        [*COLUMNS, (4, 24, 24), (1, 48, 96)],
    ),
}


def run(folder):
    rows = [check(name, *workload) for name, workload in WORKLOADS.items()]
    header = ["Reads", "Planned chunks", "µs", "Best of the grid", "µs", "Grid size", "Ratio"]
    return markdown_table(header, rows)


def check(name, shape, dtype, reads, grid):
    values = pixels(shape, dtype)
    grid = [chunks for chunks in grid if 1 << 10 <= math.prod(chunks) * values.itemsize <= 8 << 20]
    settings = [
        (chunks, "auto") for chunks in [sw.plan_layout(shape, dtype, reads=reads).chunks, *grid]
    ]
    pick, *others = run_trials(values, resolve_reads(reads, shape, None), settings)
    best = min(others, key=lambda trial: trial.read_seconds)
    return [
        *(name, pick.chunks, round(pick.read_seconds * 1e6)),
        *(best.chunks, round(best.read_seconds * 1e6), len(grid)),
        f"**{pick.read_seconds / best.read_seconds:.2f}**",
    ]
