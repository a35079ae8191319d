"""Ten times the nodes take each job and each walk about ten times as long.

The plate has wells of four images with one small level each, as OME-Zarr 0.4.
"""

import contextlib
import io
import itertools
import json
import os
import shutil
import string
import time

import numpy as np
import xarray as xr
import zarr

import shardwise as sw
from bench.harness import markdown_table
from shardwise.cli import main

COUNTS = tuple(map(int, os.environ.get("NODES", "2000 20000").split()))
VALUES = np.arange(1, 257, dtype="u2").reshape(16, 16)
FIELDS, COLUMNS = 4, 48
QUICKLY = {"fsync": False}


def write_group(path, attributes):
    path.mkdir(parents=True, exist_ok=True)
    (path / ".zgroup").write_text('{"zarr_format": 2}')
    (path / ".zattrs").write_text(json.dumps(attributes))


def write_plate(path, nodes):
    well = path.with_name("well")
    write_group(well, {"well": {"images": [{"path": str(n)} for n in range(FIELDS)]}})
    level = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [1, 1]}]}
    axes = [{"name": name, "type": "space"} for name in "yx"]
    for field in map(str, range(FIELDS)):
        multiscale = {"version": "0.4", "axes": axes, "datasets": [level]}
        write_group(well / field, {"multiscales": [multiscale]})
        zarr.create_array(well / field / "0", data=VALUES, zarr_format=2)
    rows = ["".join(pair) for pair in itertools.product(string.ascii_uppercase, repeat=2)]
    places = [divmod(n, COLUMNS) for n in range(nodes // (1 + 2 * FIELDS))]
    for row, column in places:
        write_group(path / rows[row], {})
        shutil.copytree(well, path / rows[row] / str(column), copy_function=os.link)
    plate = {
        "version": "0.4",
        "rows": [{"name": name} for name in rows[: places[-1][0] + 1]],
        "columns": [{"name": str(n)} for n in range(COLUMNS)],
        "wells": [{"path": f"{rows[r]}/{c}", "rowIndex": r, "columnIndex": c} for r, c in places],
    }
    write_group(path, {"plate": plate})


def info(path):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(SystemExit):
        main(["info", str(path)])


def members(group):
    return sum(1 + (members(node) if isinstance(node, sw.Group) else 0) for node in group.values())


def calls(folder, nodes):
    """By name, in an order in which each finds what it needs."""
    source, plate = folder / "source", folder / "plate"
    write_plate(source, nodes)
    dataset = xr.Dataset({f"v{n}": (("y", "x"), VALUES) for n in range(nodes)})
    return {
        "convert": lambda: sw.convert(source, plate, **QUICKLY),
        "verify, against the source": lambda: sw.verify(plate, against=source),
        "info": lambda: info(plate),
        "Opening every member": lambda: members(sw.open_group(plate)),
        "CropLoader": lambda: next(iter(sw.CropLoader(plate, (4, 4), batch_size=1))),
        "map_tiles": lambda: sw.map_tiles(
            np.copy, plate, folder / "mapped", tile=(16, 16), **QUICKLY
        ),
        "build_pyramid": lambda: sw.build_pyramid(plate, levels=2, **QUICKLY),
        "pack": lambda: sw.pack(plate, folder / "plate.ozx", **QUICKLY),
        "verify, of the archive": lambda: sw.verify(folder / "plate.ozx"),
        "write_dataset": lambda: sw.write_dataset(dataset, folder / "dataset", **QUICKLY),
        "xarray.open_dataset": lambda: xr.open_dataset(folder / "dataset", engine="shardwise"),
    }


def run(folder):
    seconds = {}
    for nodes in COUNTS:
        for name, call in calls(folder / str(nodes), nodes).items():
            start = time.process_time()
            call()
            seconds.setdefault(name, []).append(time.process_time() - start)
    rows = [[name, f"{a:.2f}", f"{b:.1f}", f"{b / a:.1f}"] for name, (a, b) in seconds.items()]
    return markdown_table(["Seconds of CPU", *(f"{n:,} nodes" for n in COUNTS), "Times"], rows)
