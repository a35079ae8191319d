"""Readers beside a running stream, and a stream that is killed."""

import itertools
import multiprocessing
import os
import signal
import time
from collections import Counter

import numpy as np
import tensorstore
import zarr
from numpy.testing import assert_array_equal
from support.racing import FORKING

import shardwise as sw

pytestmark = FORKING

SIDE = 32
RUN = {
    "shape": {"t": None, "c": 2, "y": SIDE, "x": SIDE},
    "dtype": "u4",
    "chunks": (1, 1, 16, SIDE),
    "levels": 2,
    "compressors": None,  # So that no checksum could catch a chunk from the wrong place.
    "fsync": False,
}
RAMP = 4 * np.arange(SIDE * SIDE, dtype="u4").reshape(SIDE, SIDE)


def plane(number):
    return RAMP + np.uint32(number + 1)


def steps(first, end):
    planes = [plane(number) for number in range(2 * first, 2 * end)]
    return np.array(planes, "u4").reshape(-1, 2, SIDE, SIDE)


def film(path, flushed, pause, **arguments):
    with sw.ImageStream(path, resume=True, **RUN, **arguments) as stream:
        for number in itertools.count(stream.frames):
            stream.append(plane(number))
            time.sleep(pause)
            if number % 3 == 0 and not pause:
                stream.flush()
                flushed.value = stream.frames // 2


def start_camera(*arguments, **keywords):
    camera = multiprocessing.get_context("fork").Process(None, film, None, arguments, keywords)
    camera.start()
    return camera


def kill(camera):
    os.kill(camera.pid, signal.SIGKILL)
    camera.join()
    assert camera.exitcode == -signal.SIGKILL


def test_readers_never_see_a_wrong_value(path, sized):
    with sw.ImageStream(path, **RUN) as stream:
        stream.append(steps(0, 1))
    camera = start_camera(path, None, 0.01, flush_seconds=sized(0.02, 0.1))
    spec = {"driver": "zarr3", "kvstore": f"file://{path}/0/"}
    readers = {
        "shardwise": lambda: sw.open(path / "0"),
        "zarr-python": lambda: zarr.open_array(path / "0", mode="r"),
        "tensorstore": lambda: tensorstore.open(spec).result(),
    }
    errors, lengths, reads = Counter(), set(), 0
    try:
        while reads < sized(300, 100_000) or len(lengths) < 3:
            assert camera.is_alive()
            for name, open_array in readers.items():
                array = open_array()
                lengths.add(length := array.shape[0])
                for step in range(max(0, length - 10), length):
                    reads, channel = reads + 1, reads % 2
                    try:
                        values = np.asarray(array[step, channel, 16:])
                    except ValueError:
                        errors[name] += 1
                    else:
                        assert np.array_equal(values, plane(2 * step + channel)[16:]), (name, step)
    finally:
        kill(camera)
    print(f"{reads:,} reads at {len(lengths):,} lengths; errors: {dict(errors)}")
    assert not errors["shardwise"]


def test_a_kill_loses_no_flushed_frame(tmp_path, sized):
    rng, flushed = np.random.default_rng(0), multiprocessing.Value("q", 0, lock=False)
    for number in range(sized(6, 200)):
        path = tmp_path / f"{number // 5}.zarr"  # Each image outlives several kills.
        flushed.value = 0
        camera = start_camera(path, flushed, 0, shards={"t": 4})
        while not flushed.value and camera.is_alive():
            time.sleep(0.001)
        time.sleep(rng.random() * 0.02)
        kill(camera)
        assert sw.verify(path).ok
        sw.pack(path, archive := tmp_path / "run.ozx", overwrite=True, fsync=False)
        values = zarr.open_array(path / "0", mode="r")[...]
        assert len(values) >= flushed.value
        assert_array_equal(values, steps(0, len(values)))
        assert_array_equal(sw.open(archive)["0"][...], values)
        halved = values.reshape(-1, 2, SIDE // 2, 2, SIDE // 2, 2).mean(axis=(3, 5))
        assert_array_equal(sw.open(path)["1"][: len(values)], halved)
