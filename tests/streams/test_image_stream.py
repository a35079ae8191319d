"""Frames go in, and at every flush the image is what NumPy and `build_pyramid` make of them."""

import errno
import math
import os
import shutil
import threading
import warnings
from pathlib import Path

import numpy as np
import pytest
import tensorstore
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from ome_zarr_models.v05 import Image
from support.processes import added_memory, run_python
from support.racing import FORKING

import shardwise as sw
from shardwise.stores.local.store import LocalStore
from shardwise.streams import image_stream

MOVIE = {"shape": {"t": None, "y": 6, "x": 8}, "dtype": "u2", "fsync": False}
PAIRS = MOVIE | {"shape": {"t": None, "c": 2, "y": 6, "x": 8}}


def noise(*shape):
    return np.random.default_rng(0).integers(1, 4000, shape, "u2")


def by_tensorstore(path):
    spec = {"driver": "zarr3", "kvstore": f"file://{path}/"}
    return tensorstore.open(spec).result().read().result()


def hidden_files(path):
    return [p.name for p in path.rglob("*") if "__" in p.name or p.name.startswith(".")]


@settings(max_examples=20)
@given(st.data())
def test_any_run_equals_numpy_and_build_pyramid(tmp_path_factory, request, data):
    def draw(low, high):
        return data.draw(st.integers(low, high))

    folder = tmp_path_factory.mktemp("run")
    names = data.draw(st.sampled_from(["tyx", "zyx", "tcyx", "tzyx", "tczyx", "czyx"]))
    values = noise(draw(1, 7), *(draw(2, 5) for _ in names[1:]))
    values[draw(0, 7) :: 3] = 0
    shape = dict(zip(names, values.shape, strict=True))
    shape |= {names[0]: None} if names[0] != "c" and draw(0, 1) else {}
    chunks = tuple(draw(1, 3) for _ in names)
    shards = tuple(chunk * draw(1, 3) for chunk in chunks) if draw(0, 5) else None
    pyramid = {
        "levels": draw(1, 3),
        "coarsen": {n: draw(1, 3) for n in names if n != "c"} | {"x": 2},
    }
    arguments = MOVIE | pyramid | {"shape": shape, "chunks": chunks, "shards": shards}
    planes, step = values.reshape(-1, *values.shape[-2:]), math.prod(values.shape[1:-2])

    stream = sw.ImageStream(path := folder / "run.zarr", **arguments)
    request.addfinalizer(lambda: stream.close())  # Hypothesis may abandon an example.
    while (at := stream.frames) < len(planes):
        stream.append(planes[at : at + draw(1, 2 * step + 1)])
        if (action := draw(0, 3)) == 1:
            stream.flush()
            assert_array_equal(sw.open(path)["0"][...], values[: stream.frames // step])
        elif action == 2:
            with warnings.catch_warnings(action="ignore"):
                stream.__exit__(KeyboardInterrupt)
            stream = sw.ImageStream(path, resume=True, **arguments)
    stream.close()

    sw.create_array(folder / "whole/0", data=values, dimension_names=list(names), fsync=False)
    expected = sw.build_pyramid(folder / "whole", fsync=False, **pyramid)
    for level in map(str, range(pyramid["levels"])):
        assert_array_equal(by_tensorstore(path / level), expected[level][...], strict=True)
    assert not hidden_files(path)
    assert sw.verify(path).ok


def test_the_image_is_valid_ome_zarr_from_the_first_flush(path):
    meaning = {"scale": {"t": "5 min", "y": 0.2, "x": "200 nm"}, "channels": ["DAPI", "GFP"]}
    with sw.ImageStream(path, levels=2, **PAIRS, **meaning) as stream:
        stream.append(values := noise(1, 2, 6, 8))
        stream.flush()
        Image.from_zarr(group := zarr.open_group(path, mode="r"))
        assert_array_equal(group["0"][...], values)
    (multiscale,), omero = (group.attrs["ome"][key] for key in ("multiscales", "omero"))
    scales = [level["coordinateTransformations"][0]["scale"] for level in multiscale["datasets"]]
    np.testing.assert_allclose(scales, [[5, 1, 0.2, 0.2], [5, 1, 0.4, 0.4]])
    assert [channel["label"] for channel in omero["channels"]] == ["DAPI", "GFP"]
    assert omero["channels"][1]["window"]["end"] == values[:, 1].max()


def test_append_copies_and_waits_only_for_a_full_backlog(path, monkeypatch):
    disk, append = threading.Event(), LocalStore.append
    monkeypatch.setattr(LocalStore, "append", lambda *args: disk.wait() and append(*args))
    monkeypatch.setattr(image_stream, "_BACKLOG_BYTES", 3 << 16)
    frame = np.zeros((6, 8), "u2")
    with sw.ImageStream(path, compressors=None, **MOVIE) as stream:

        def run(count):
            for _ in range(count):
                frame[...] += 1
                stream.append(frame)

        run(3)
        (camera := threading.Thread(target=run, args=[5])).start()
        camera.join(0.1)
        waiting = stream.frames
        disk.set()
        camera.join()
    assert 3 <= waiting <= 6  # Up to three are encoded together, and three fill the backlog.
    assert sw.open(path)["0"][:, 0, 0].tolist() == list(range(1, 9))


def test_batches_of_any_size_cross_trays_and_levels(path, monkeypatch):
    monkeypatch.setattr("shardwise.streams.tray._TRAY_BYTES", 5 * 96)
    monkeypatch.setattr("shardwise.streams.growing_level._GATHERED_SLABS", 3)
    values = noise(36, 6, 8)
    with sw.ImageStream(path, levels=2, shards={"t": 8}, **MOVIE) as stream:
        for count in range(9):
            stream.append(values[stream.frames :][:count])
    assert_array_equal(by_tensorstore(path / "0"), values)
    assert_array_equal(sw.open(path)["1"][...], values.reshape(36, 3, 2, 4, 2).mean((2, 4)).round())


def test_steps_are_published_in_time_or_at_the_end_of_a_shard(tmp_path):
    def wait_for(name, steps):
        for _ in range(3000):
            if len(sw.open(tmp_path / name)["0"]) == steps:
                return True
            threading.Event().wait(0.01)
        return False

    layout = MOVIE | {"shards": {"t": 4}}
    with (
        sw.ImageStream(tmp_path / "timed", flush_seconds=0.02, **layout) as timed,
        sw.ImageStream(tmp_path / "plain", flush_seconds=None, **layout) as plain,
    ):
        for stream in (plain, timed):
            stream.append(noise(6, 6, 8))
        assert wait_for("timed", 6)
        assert wait_for("plain", 4)


def test_only_closing_publishes_an_incomplete_step(path):
    stream = sw.ImageStream(path, **PAIRS)
    stream.append(planes := noise(3, 6, 8))
    stream.flush()
    assert len(sw.open(path)["0"]) == 1
    with pytest.warns(UserWarning, match="has 1 of its 2 planes"):
        stream.close()
    assert_array_equal(sw.open(path)["0"][1], [planes[2], 0 * planes[2]])
    with pytest.raises(ValueError, match="is closed"):
        stream.append(planes)


def test_a_stream_that_is_never_closed_ends_with_its_program(path):
    code = f"""
        import sys, numpy as np, shardwise as sw
        sw.ImageStream(sys.argv[1], **{MOVIE}).append(np.ones((3, 6, 8), "u2"))
    """
    run_python(code, path)
    assert sw.open(path)["0"][...].sum() == 3 * 6 * 8
    assert not hidden_files(path)


@pytest.mark.parametrize(("flushes", "bound"), [(True, 2.2), (False, 1.05)])
def test_the_bytes_that_are_written(path, flushes, bound, sized):
    def written():
        return int(Path("/proc/self/io").read_text().split("wchar:")[1].split()[0])

    side, before = sized(256, 1024), written()
    frame, shape = noise(side, side), {"t": None, "y": side, "x": side}
    layout = {"chunks": (1, 256, 256), "shards": (64, side, side), "compressors": "blosc-lz4"}
    with sw.ImageStream(path, **MOVIE | {"shape": shape}, flush_seconds=None, **layout) as stream:
        for _ in range(sized(70, 192)):
            stream.append(frame)
            if flushes:
                stream.flush()
    stored = sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
    assert stored <= written() - before <= bound * stored


@FORKING
def test_memory_does_not_grow_with_a_shard(path, sized):
    frame, count = noise(1024, 1024), sized(100, 1000)

    def run():
        # Chunks wait in memory only after a flush.
        movie = MOVIE | {"shape": {"t": None, "y": 1024, "x": 1024}, "flush_seconds": 0.05}
        with sw.ImageStream(path, **movie, shards={"t": count}, compressors=None) as stream:
            for _ in range(count):
                stream.append(frame)

    assert added_memory(run) < 150e6


@pytest.mark.parametrize("place", ["folder", "no links", "s3"])
def test_bytes_never_move_and_other_writers_lose_nothing(place, path, request, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    if place == "no links":
        monkeypatch.setattr(os, "link", refuse)
    s3 = request.getfixturevalue("s3") if place == "s3" else None
    target, options = (s3.url, {"storage_options": s3.options}) if s3 else (path, {})
    values, versions = noise(7, 6, 8), []
    with sw.ImageStream(target, shards={"t": 6}, **MOVIE, **options) as stream:
        for number, frame in enumerate(values):
            stream.append(frame)
            stream.flush()
            array = sw.open(target, "r+", **options)["0"]
            assert_array_equal(array[...], values[: number + 1])
            versions.append(bytes(array._stored.store.read("c/0/0/0").data))
            if number == 2:
                array[0] = values[0] = 7
    assert all(versions[n + 1].startswith(versions[n]) for n in (0, 1, 3, 4))
    assert not hidden_files(path)


@pytest.mark.parametrize("patience", [0, 200, 1 << 20])
def test_the_hidden_file_catches_up_from_disk_and_memory(path, monkeypatch, patience):
    """The system may also write only a part of what it is given."""
    monkeypatch.setattr("shardwise.streams.growing_level._PATIENCE_BYTES", patience)
    monkeypatch.setattr(os, "writev", lambda fd, parts: os.write(fd, b"".join(parts)[:150]))
    values = noise(15, 6, 8)
    with sw.ImageStream(path, shards={"t": 16}, **MOVIE) as stream:
        for count in (2, 1, 4, 1, 2, 5):
            stream.append(values[stream.frames :][:count])
            stream.flush()
            assert_array_equal(by_tensorstore(path / "0"), values[: stream.frames])


def test_a_full_disk_raises_and_keeps_what_was_flushed(path, monkeypatch):
    def write_some(fd, parts):
        os.write(fd, parts[0][:5])
        raise OSError(errno.ENOSPC, "No space left on device")

    values = noise(5, 6, 8)
    stream = sw.ImageStream(path, **MOVIE)
    stream.append(values[:2])
    stream.flush()
    with monkeypatch.context() as patch:
        patch.setattr(os, "writev", write_some)
        stream.append(values[2])
        for call in (stream.flush, lambda: stream.append(values[3]), stream.close):
            with pytest.raises(sw.ShardwiseError, match="No space left"):
                call()
    assert_array_equal(by_tensorstore(path / "0"), values[:2])
    with sw.ImageStream(path, resume=True, **MOVIE) as stream:
        stream.append(values[stream.frames :])
    assert_array_equal(by_tensorstore(path / "0"), values)
    assert not hidden_files(path)


def test_a_target_that_is_deleted_ends_the_run(path):
    stream = sw.ImageStream(path, **MOVIE)
    stream.append(noise(6, 8))
    stream.flush()
    shutil.rmtree(path)
    stream.append(noise(6, 8))
    with pytest.raises(sw.ShardwiseError, match=str(path)):
        stream.close()


@pytest.mark.parametrize(
    ("frames", "message"),
    [
        (noise(8, 6), r"shape \(8, 6\)"),
        (noise(8), r"shape \(8,\)"),
        (noise(1, 3, 6, 8), r"shape \(1, 3, 6, 8\)"),
        (noise(6, 8).astype("i2"), "int16 could lose"),
        (noise(6, 8) / 2, "float64 could lose"),
        (noise(4, 6, 8), "holds 4 frames, and these would make 5"),
        ([[1], [1, 2]], "no array"),
    ],
)
def test_bad_frames_are_refused_and_the_run_goes_on(path, frames, message):
    with sw.ImageStream(path, **MOVIE | {"shape": {"T": 2, "C": 2, "Y": 6, "X": 8}}) as stream:
        stream.append(noise(6, 8).astype(">u2"))
        with pytest.raises(sw.ShardwiseError, match=message):
            stream.append(frames)
        stream.append(np.ones((8, 6), "u1").T)
    assert_array_equal(sw.open(path)["0"][...], [[noise(6, 8), np.ones((6, 8))]])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"shape": (None, 6, 8)}, "shape is"),
        ({"shape": {"t": None, "z": 2, "c": 2, "y": 6, "x": 8}}, "in that order"),
        ({"shape": {"t": 2, "y": None, "x": 8}}, "y is None"),
        ({"dtype": "pixel"}, "dtype is"),
        ({"scale": {"z": 1}}, "no axis z"),
        ({"channels": ["a", "b"]}, "channels"),
        ({"flush_seconds": -1}, "flush_seconds"),
        ({"chunks": {"t": 2}, "shards": {"t": 3}}, "no multiple"),
        ({"compressors": "best"}, "best"),
        ({"levels": 0}, "levels"),
    ],
)
def test_bad_arguments_write_nothing(path, arguments, message):
    with pytest.raises(sw.ShardwiseError, match=message):
        sw.ImageStream(path, **MOVIE | arguments)
    assert not path.exists()


def test_a_target_is_taken_only_as_asked(path):
    with sw.ImageStream(path, resume=True, **MOVIE) as stream:
        stream.append(noise(6, 8))
        for flags in ({}, {"resume": True}, {"overwrite": True}):
            with pytest.raises(FileExistsError, match=f"process {os.getpid()}"):
                sw.ImageStream(path, **MOVIE, **flags)
        with pytest.raises(FileExistsError, match=r"a stream to .* has not finished"):
            sw.open(path, "r+")["0"].append(noise(1, 6, 8))  # The next flush would replace it.
    with pytest.raises(FileExistsError, match="already exists"):
        sw.ImageStream(path, **MOVIE)
    others = {"dtype": "u1", "levels": 2, "chunks": (1, 2, 2), "scale": {"t": 2}}
    for name, value in others.items():
        with pytest.raises(ValueError, match=f"started with different {name}"):
            sw.ImageStream(path, resume=True, **MOVIE | {name: value})
    assert_array_equal(sw.open(path)["0"][0], noise(6, 8))
    assert not hidden_files(path)
