"""What queries of twenty years of half-hourly global grids read, from their plans alone."""

import numpy as np

import shardwise as sw
from bench.harness import markdown_table
from shardwise.array import stored_of
from shardwise.stats.build.build_stats import design
from shardwise.stats.query.snapshot import TreeSnapshot
from shardwise.stats.query.stats import Stats
from shardwise.stats.reductions import parse_weights
from shardwise.text import format_size

SHAPE, NAMES, YEAR = (20 * 17532, 1800, 3600), ("time", "lat", "lon"), 17532
QUERIES = {
    "Map of one month": ({"time": slice(1001, 1001 + YEAR // 12)}, "time"),
    "Map of one year": ({"time": slice(1001, 1001 + YEAR)}, "time"),
    "Map of 19 years": ({"time": slice(1001, 1001 + 19 * YEAR)}, "time"),
    "Series of the globe": ({}, NAMES[1:]),
    "Series of 60°S to 60°N": ({"lat": slice(300, 1500)}, NAMES[1:]),
    "Series of a box of 80° by 130°": (
        {"lat": slice(413, 1213), "lon": slice(777, 2077)},
        NAMES[1:],
    ),
    "Series of a box of 5° by 5°": ({"lat": slice(413, 463), "lon": slice(777, 827)}, NAMES[1:]),
}


def run(folder):
    layout = {"chunks": (48, 36, 72), "shards": (48, 1800, 3600), "dimension_names": NAMES}
    data = stored_of(sw.create_array(folder / "rain", shape=SHAPE, dtype="float32", **layout))
    weights = parse_weights({"lat": np.ones(SHAPE[1])}, SHAPE, NAMES)
    manifest = design(data, ["time", NAMES[1:]], weights, "mean", "auto", False, 10**9)
    snapshot = TreeSnapshot(data, data.store.parent().child("stats"), manifest.document())
    snapshot.group.write_weights(weights)
    rows = []
    for name, (sel, axis) in QUERIES.items():
        plan = Stats(snapshot, check=False).explain(sel, axis, weighted=axis != "time")
        sizes = map(format_size, (plan.scan_bytes, plan.stats_bytes, plan.data_bytes))
        rows.append([name, *sizes, f"{plan.scan_bytes / plan.bytes_read:,.1f}"])
    table = markdown_table(["Mean", "Scan", "Statistics", "Rims", "Times fewer bytes"], rows)
    return f"Chunks of {layout['chunks']}; {snapshot.describe()}.\n\n{table}"
