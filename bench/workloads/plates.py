"""A Yokogawa folder of planes becomes a plate with three levels, without fsync."""

import functools
import shutil
import warnings
from dataclasses import replace

import numpy as np
import tifffile

import shardwise as sw
from bench import peers
from bench.data import Layout, bytes_in, create, pixels
from bench.harness import OURS, Contender, Trial, workload
from tests.support.plates import grid, tiled, write_records

WELLS, FIELDS, CHANNELS, PLANES, FIELD = ["B03", "B04", "C03", "C04"], 4, 2, 4, (1080, 1280)
WELL = Layout((CHANNELS, PLANES, 2160, 2560), (1, 1, 270, 320), (1, 1, 2160, 2560), "default")
LEVELS = [replace(WELL, shape=(CHANNELS, PLANES, 2160 >> n, 2560 >> n)) for n in range(3)]


def halved(values):
    """Means of 2 by 2, rounded as shardwise does. Strided sums are far quicker than `mean`."""
    rows = np.add(values[..., ::2, :], values[..., 1::2, :], dtype="float32")
    sums = rows[..., ::2] + rows[..., 1::2]
    sums *= 0.25
    return np.rint(sums, out=sums).astype(values.dtype)


@workload("plate-from-files", first=1, goal=2)
def plate_from_files(folder):
    source, target = folder / "source", folder / "target"
    names = write_records(source, WELLS, grid(2, 2, FIELD), CHANNELS, PLANES)
    fields = pixels((FIELDS, CHANNELS, PLANES, *FIELD))
    for (well, field, _, c, z), name in names.items():
        tifffile.imwrite(source / name, fields[field, c, z] + WELLS.index(well))

    def path_of(well, level):
        return target / well[0] / well[1:] / "0" / str(level)

    def create_levels(well):
        return [create(path_of(well, n), layout) for n, layout in enumerate(LEVELS)]

    def read_plane(well, index):
        return tiled(
            [tifffile.imread(source / names[well, f, 0, *index]) for f in range(FIELDS)], 2
        )

    def write_plane(well, arrays, index):
        values, writes = read_plane(well, index), []
        for n, array in enumerate(arrays):
            values = halved(values) if n else values
            writes.append(array[index].write(values, can_reference_source_data_indefinitely=True))
        return writes

    def by_plane(threads, waits):
        def run(task):
            writes = write_plane(*task)
            wait_for(writes if waits else [])
            return writes

        arrays = {well: create_levels(well) for well in WELLS}
        tasks = [(w, arrays[w], index) for w in WELLS for index in np.ndindex(CHANNELS, PLANES)]
        for writes in list(peers.pool(threads).map(run, tasks)):
            wait_for(writes)

    def ours():
        layout = {"chunks": WELL.chunks, "shards": WELL.shards, "compressors": WELL.compressors}
        with warnings.catch_warnings():  # Every contender's shards hold a well's four fields.
            warnings.filterwarnings("ignore", ".* span fields of view")
            sw.convert(source, target, levels=3, fsync=False, progress=False, **layout)

    runs = {OURS: ours} | {
        f"tifffile and tensorstore, {threads} threads{', unawaited' * (not waits)}": (
            functools.partial(by_plane, threads, waits)
        )
        for threads in (peers.CORES, 2 * peers.CORES)
        for waits in (True, False)
    }
    by_plane(peers.CORES, True)
    their_bytes = bytes_in(target)

    def check(name, _):
        for number, well in enumerate(WELLS):
            expected = tiled(fields, 2) + number
            for level in range(len(LEVELS)):
                stored = peers.open_tensorstore(path_of(well, level)).read().result()
                assert np.array_equal(stored, expected), name
                blocks = expected.reshape(CHANNELS, PLANES, -1, 2, expected.shape[-1] // 2, 2)
                expected = np.rint(blocks.mean(axis=(3, 5))).astype("uint16")
        assert name != OURS or bytes_in(target) <= 1.03 * their_bytes

    clear = functools.partial(shutil.rmtree, target)
    yield Trial({name: Contender(run, clear) for name, run in runs.items()}, check)


def wait_for(writes):
    for write in writes:
        write.result()
