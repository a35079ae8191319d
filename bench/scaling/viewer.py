"""A viewer's pan and zoom over a converted plate, against zarr-python on the unsharded original."""

import itertools

import numpy as np
import zarr
from numcodecs import Blosc
from numpy.testing import assert_array_equal

import shardwise as sw
from bench.data import boxes_at, pixels, random_origins
from bench.harness import Contender, markdown_table, milliseconds, timed

WELLS = ["B/03", "B/04", "C/03", "C/04"]
WELL_SHAPE = (2, 2, 2160, 5120)
ORIGINAL_CHUNKS = (1, 1, 540, 640)
LEVELS, SIDE, PANS, STEP, ROUNDS = 3, 512, 5, 96, 5


def run(folder):
    original, converted, archive = (folder / n for n in ("old.zarr", "new.zarr", "new.ozx"))
    levels = write_plate(original)
    sw.convert(original, converted, fsync=False, progress=False)
    sw.convert(original, same_codec := folder / "lz4.zarr", compressors="keep", progress=False)
    sw.pack(converted, archive, fsync=False, progress=False)
    viewers = [
        ("zarr-python, the original", original, lambda: zarr.open_group(original, mode="r")),
        ("shardwise, the original", original, lambda: sw.open(original)),
        ("shardwise, converted", converted, lambda: sw.open(converted)),
        ("shardwise, converted with the original's LZ4", same_codec, lambda: sw.open(same_codec)),
        ("shardwise, one ZIP", archive, lambda: sw.open(archive)),
        ("zarr-python, converted", converted, lambda: zarr.open_group(converted, mode="r")),
        (
            "zarr-python, one ZIP",
            archive,
            lambda: zarr.open_group(zarr.storage.ZipStore(archive), mode="r"),
        ),
    ]
    tour = list(plan_tour(levels))
    expected = [levels[level][box] for _, level, boxes in tour for box in boxes]
    for _, _, open_plate in viewers:
        for seen, view in zip(look(open_plate, tour), expected, strict=True):
            assert_array_equal(seen, view, strict=True)

    contenders = [Contender(lambda opener=opener: look(opener, tour)) for *_, opener in viewers]
    seconds = np.min([list(map(timed, contenders)) for _ in range(ROUNDS)], axis=0)
    rows = [
        [name, count_files(path), milliseconds(time / len(expected)), f"{seconds[0] / time:.1f}"]
        for (name, path, _), time in zip(viewers, seconds, strict=True)
    ]
    return markdown_table(["Pan and zoom", "Files", "ms per view", "Ratio"], rows)


def look(open_plate, tour):
    """Opening the plate and each level is part of the work."""
    plate = open_plate()
    for well, level, boxes in tour:
        array = plate[f"{well}/0/{level}"]
        yield from (array[box] for box in boxes)


def plan_tour(levels):
    """In each well, zoom in from the coarsest level, and pan along x at each."""
    for seed, (well, level) in enumerate(itertools.product(WELLS, reversed(range(LEVELS)))):
        shape = levels[level].shape
        start = random_origins(shape, (1, 1, SIDE, SIDE + PANS * STEP), 1, seed)
        origins = start + np.outer(range(PANS), (0, 0, 0, STEP))
        yield well, level, boxes_at(origins, (1, 1, SIDE, SIDE))


def write_plate(path):
    """OME-Zarr 0.4, with the same pixels in every well. Returns the levels of one."""
    values = pixels(WELL_SHAPE)
    levels = [values[..., :: 2**level, :: 2**level] for level in range(LEVELS)]
    rows, columns = (sorted({well.split("/")[part] for well in WELLS}) for part in (0, 1))
    wells = [
        {"path": well, "rowIndex": rows.index(well[0]), "columnIndex": columns.index(well[2:])}
        for well in WELLS
    ]
    names = {"rows": [{"name": n} for n in rows], "columns": [{"name": n} for n in columns]}
    plate = zarr.create_group(
        path, zarr_format=2, attributes={"plate": {"version": "0.4", "wells": wells} | names}
    )
    for well in WELLS:
        about = {"version": "0.4", "images": [{"path": "0"}]}
        group = plate.create_group(well, attributes={"well": about})
        image = group.create_group("0", attributes={"multiscales": [multiscales()]})
        for level, cells in enumerate(levels):
            image.create_array(
                str(level), data=cells, chunks=ORIGINAL_CHUNKS, compressors=Blosc("lz4", 5)
            )
    return levels


def multiscales():
    axes = [{"name": name, "type": "channel" if name == "c" else "space"} for name in "czyx"]
    datasets = [
        {
            "path": str(n),
            "coordinateTransformations": [{"type": "scale", "scale": [1, 1, 2**n, 2**n]}],
        }
        for n in range(LEVELS)
    ]
    return {"version": "0.4", "axes": axes, "datasets": datasets}


def count_files(path):
    return sum(item.is_file() for item in [path, *path.rglob("*")])
