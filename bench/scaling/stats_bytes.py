"""What queries of twenty years of half-hourly global grids read, from their plans alone."""

import numpy as np

import shardwise as sw
from bench.harness import markdown_table
from shardwise.array import stored_of
from shardwise.stats.build.design import design
from shardwise.stats.query.snapshot import TreeSnapshot
from shardwise.stats.query.stats import Stats
from shardwise.stats.reductions import parse_weights

SHAPE, NAMES = (20 * 17532, 1800, 3600), ("time", "lat", "lon")
MONTHS = 48 * (np.arange("2001-01", "2021-01", dtype="M8[M]") - np.datetime64("2001-01-01")).astype(
    int
)
SETTINGS = {
    "`overhead=0.05`": {},
    "`overhead=0.12`": {"overhead": 0.12},
    "Blocks of 1°": {"block": {"lat": "1deg", "lon": "1deg"}},
}


def boxes(height, width, step, count=300):
    """At random multiples of `step` cells. Those anywhere may cross the antimeridian."""
    reach = [SHAPE[1] - height, SHAPE[2] - (width if step > 1 else 1)]
    corners = step * np.random.default_rng(0).integers(0, np.array(reach) // step + 1, (count, 2))
    return [
        {"lat": slice(y, y + height), "lon": [slice(x, x + width), slice(max(0, x + width - 3600))]}
        for y, x in corners
    ]


def spans(steps):
    return [{"time": slice(start, start + steps)} for start in range(1001, 17000, 997)]


QUERIES = {
    "Map of a calendar month": [{"time": slice(*MONTHS[n : n + 2])} for n in range(239)],
    "Map of a calendar year": [{"time": slice(*MONTHS[[n, n + 12]])} for n in range(0, 228, 12)],
    "Map of any 365 days": spans(365 * 48),
    "Map of any 19 years": spans(19 * 17532),
    "Series of the globe": [{}],
    "Series of a box of 80° by 130°, anywhere": boxes(800, 1300, 1),
    "The same on whole degrees": boxes(800, 1300, 10),
    "Series of a box of 5° by 5° on whole degrees": boxes(50, 50, 10),
}


def run(folder):
    group = sw.create_group(folder / "rain.zarr", fsync=False)
    units = {"units": "minutes since 2001-01-01"}
    group.create_array("time", data=30 * np.arange(SHAPE[0]), attributes=units)
    group.create_array("lat", data=np.linspace(-89.95, 89.95, SHAPE[1]))
    group.create_array("lon", data=np.linspace(-179.95, 179.95, SHAPE[2]))
    form = {"shape": SHAPE, "dtype": "float32", "dimension_names": NAMES}
    layout = sw.plan_layout(**form, reads=[("maps", 1), ("series", 1)])
    data = stored_of(group.create_array("rain", **form, chunks=layout.chunks, shards=layout.shards))
    weights = parse_weights({"lat": np.ones(SHAPE[1])}, SHAPE, NAMES)
    rows, notes = [[name] for name in QUERIES], []
    for title, settings in SETTINGS.items():
        manifest = design(data, ["time", NAMES[1:]], weights, **settings).manifest
        snapshot = TreeSnapshot(data, data.store.parent().child("stats"), manifest.document())
        snapshot.group.write_weights(weights)
        notes.append(f"- {title}: {snapshot.describe()}.")
        for row, selections in zip(rows, QUERIES.values(), strict=True):
            axis = "time" if "time" in selections[0] else NAMES[1:]
            stats = Stats(snapshot, check=False)
            plans = [stats.explain(sel, axis, weighted=axis != "time") for sel in selections]
            row.append(f"{min(plan.scan_bytes / plan.bytes_read for plan in plans):,.1f}")
    table = markdown_table(["Times fewer bytes than a scan, at worst", *SETTINGS], rows)
    return "\n".join([f"Chunks of {layout.chunks}.\n", *notes, f"\n{table}"])
