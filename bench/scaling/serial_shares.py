"""With one kernel thread, the share of a call's time that no second core could take."""

import os
import shutil
import time
from dataclasses import replace
from unittest import mock

import netCDF4
import numpy as np
from numpy.testing import assert_array_equal

import shardwise as sw
from bench.data import create, link_shards, pixels, random_origins, store, volume
from bench.harness import markdown_table
from shardwise.kernel._chunks import shareable_ns
from shardwise.sources.netcdf import variables

ROUNDS = 9
LAYOUT = volume(32, "blosc-lz4")


def run(folder):
    os.environ["SHARDWISE_THREADS"] = "1"
    calls = {
        "64 crops of 64³, unsharded": (unsharded_crops, "5%"),
        "640 one-chunk crops over 400 shards of 32,768 chunks": (scattered_crops, "10%"),
        "`vindex` of 200,000 points": (points, "15%"),
        "Converting zlib netCDF files: under the lock": (netcdf_files, "10%"),
        "Writing one shard of 268 MB: time over CPU time": (one_shard, "below 100%"),
    }
    rows = []
    for n, (name, (set_up, goal)) in enumerate(calls.items()):
        share = set_up(folder / str(n))
        rows.append([name, f"{np.median([share() for _ in range(ROUNDS)]):.1%}", goal])
    return markdown_table(["Call", "Serial", "Goal"], rows)


def outside_pool(call):
    shared, start = shareable_ns(), time.monotonic_ns()
    call()
    return 1 - (shareable_ns() - shared) / (time.monotonic_ns() - start)


def unsharded_crops(path):
    store(path, replace(LAYOUT, shards=None))
    array, origins = sw.open(path), random_origins(LAYOUT.shape, (64,) * 3, 64)
    return lambda: outside_pool(lambda: array.read_crops(origins, (64,) * 3))


def scattered_crops(path):
    """Each call reads new crops. Its shards are links to one, of which a corner is stored."""
    layout = replace(LAYOUT, shape=(4096, 10240, 10240), shards=(1024,) * 3)
    create(path, layout)[:256, :256, :256].write(pixels((256,) * 3)).result()
    link_shards(path, layout)
    array, rng = sw.open(path), np.random.default_rng(0)

    def share():
        shards, chunks = rng.integers((4, 10, 10), size=(640, 3)), rng.integers(8, size=(640, 3))
        origins = 1024 * shards + 32 * chunks
        return outside_pool(lambda: array.read_crops(origins, LAYOUT.chunks))

    return share


def points(path):
    values, array = store(path, LAYOUT), sw.open(path)
    index = tuple(random_origins(LAYOUT.shape, (1, 1, 1), 200_000).T)
    assert_array_equal(array.vindex[index], values[index])
    return lambda: outside_pool(lambda: array.vindex[index])


class TimedLock:
    """Stands in for the lock around the netCDF and HDF5 libraries, and adds up CPU time."""

    def __init__(self, lock):
        self._lock, self._starts, self.seconds = lock, [], 0

    def __enter__(self):
        self._lock.acquire()
        self._starts.append(time.thread_time())

    def __exit__(self, *_):
        start = self._starts.pop()
        self.seconds += 0 if self._starts else time.thread_time() - start
        self._lock.release()


def netcdf_files(folder):
    """Eight files of 30 daily (360, 720) grids, with a chunk for each day."""
    folder.mkdir()
    values = pixels((30, 360, 720), "float32")
    for n in range(8):
        with netCDF4.Dataset(folder / f"{n}.nc", "w") as file:
            axes = list(map(file.createDimension, ("time", "y", "x"), (None, 360, 720)))
            days = file.createVariable("time", "i4", "time")
            days.units, days[:] = "days since 2000-01-01", np.arange(30) + 30 * n
            file.createVariable("sst", "f4", axes, zlib=True, chunksizes=(1, 360, 720))[:] = values

    def share():
        shutil.rmtree(folder / "target", ignore_errors=True)
        start = time.process_time()
        with mock.patch.object(variables, "_LOCK", TimedLock(variables._LOCK)) as lock:
            group = sw.convert(f"{folder}/*.nc", folder / "target", fsync=False, progress=False)
        seconds = time.process_time() - start
        assert_array_equal(group["sst"][-30:], values)
        return lock.seconds / seconds

    return share


def one_shard(path):
    """If encoding and `write` took turns, the two times would be equal."""
    layout = replace(LAYOUT, shape=(512,) * 3, shards=(512,) * 3, codec="blosc-lz4")
    values = store(path, layout)
    array = sw.open(path, "r+", fsync=False)

    def share():
        shutil.rmtree(path / "c")
        start, cpu = time.perf_counter(), time.process_time()
        array[...] = values
        return (time.perf_counter() - start) / (time.process_time() - cpu)

    return share
