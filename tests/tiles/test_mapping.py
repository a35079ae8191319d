import json
import subprocess
import sys
import textwrap
import threading

import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage
from support.arrays import assert_everyone_reads, counting, files_in, scratch, stored
from support.processes import peak_memory
from support.tiles import BLENDS, Counted, blended, counted_commits, tilings

import shardwise as sw

LAYOUT = {"chunks": (4, 4), "shards": (8, 8)}
IMAGE = counting((30, 21))


@pytest.fixture
def source(path):
    return stored(path, IMAGE, dimension_names=["y", "x"], **LAYOUT)


@pytest.fixture
def target(tmp_path):
    return tmp_path / "result.zarr"


def mapped(fn, image, case, **settings):
    with scratch() as path:
        source, target = stored(path, image), path.with_name("result")
        sw.map_tiles(fn, source, target, fsync=False, **case.tiles, **case.storage, **settings)
        return zarr.open_array(target)[...]


@pytest.mark.parametrize("blend", BLENDS)
@given(data=st.data(), case=tilings())
def test_the_identity_reproduces_its_input(blend, data, case):
    dtype = data.draw(st.sampled_from(["?", "u1", "i2", "u4", "i4", "i8", "f2", "f4", "f8"]))
    finite = {"min_value": -1e300, "max_value": 1e300} if dtype == "f8" else None
    image = data.draw(arrays(dtype, case.shape, elements=finite))
    result = mapped(lambda x: x, image, case, blend=blend, batch_size=3)
    if image.itemsize <= 4 or blend in ("crop", "max"):
        assert_array_equal(result, image, strict=True)
        assert_array_equal(np.signbit(result[image == 0]), np.signbit(image[image == 0]))
    else:
        assert_allclose(result, image, rtol=1e-13, atol=1e-300)


@given(tilings(padded=False))
def test_a_filter_of_half_the_overlap_leaves_no_seam(case):
    rng = np.random.default_rng(0)
    image = rng.integers(0, 1000, case.shape)
    kernel = rng.integers(1, 9, [n // 2 * 2 + 1 for n in case.overlap])
    result = mapped(lambda x: ndimage.correlate(x, kernel[None], mode="constant"), image, case)
    assert_array_equal(result, ndimage.correlate(image, kernel, mode="constant"), strict=True)


@given(tilings(), st.sampled_from(BLENDS))
def test_results_that_depend_on_the_tile_are_blended(case, blend):
    def fn(batch):
        return batch - batch.mean(axis=tuple(range(1, batch.ndim)), keepdims=True)

    image = np.random.default_rng(0).random(case.shape)
    padding = [(0, max(0, t - n)) for t, n in zip(case.tile, case.shape, strict=True)]
    padded = np.pad(image, padding, "reflect")
    results = {t: fn(padded[None, *t.source])[0] for t in sw.Tiling(image, **case.tiles)}
    expected = blended(case.shape, case.overlap, blend, results)
    assert_allclose(mapped(fn, image, case, blend=blend, batch_size=2), expected, atol=1e-12)


def test_each_tile_is_computed_once_in_this_thread_and_each_shard_committed_once(source, target):
    sizes = []

    def fn(batch):
        assert threading.current_thread() is threading.main_thread()
        sizes.append(len(batch))
        return batch + 1

    with counted_commits() as commits:
        result = sw.map_tiles(fn, source, target, tile=6, overlap=2, blend="linear", batch_size=4)
    assert sizes == [1] + [4] * 8 + [2]
    assert list(commits.values()) == [1] * 12
    assert (result.chunks, result.shards, result.dimension_names) == ((4, 4), (8, 8), ("y", "x"))
    assert_everyone_reads(target, IMAGE + 1)
    assert set(files_in(target)) == {"zarr.json", *commits}


def test_fn_changes_the_type_and_the_channels(path, target):
    image = counting((2, 9, 11), "u1")
    stored(path, image, dimension_names=["c", "y", "x"])

    def fn(batch):
        return np.stack([batch[:, 0], batch[:, 1], batch.mean(axis=1)], axis=1, dtype="f4")

    layout = {"chunks": (1, 4, 4), "shards": (2, 8, 8), "compressors": "zstd"}
    result = sw.map_tiles(fn, path, target, tile={"y": 5, "x": 6}, overlap=2, **layout)
    assert (result.chunks, result.shards) == ((1, 4, 4), (2, 8, 8))
    assert_everyone_reads(target, fn(image[None])[0])


@pytest.mark.parametrize("opener", [sw.open, zarr.open_array])
def test_an_opened_target_is_written_into(source, target, opener):
    stored(target, np.zeros(IMAGE.shape, "u1"), attributes={"kept": 1}, **LAYOUT)
    sw.map_tiles(lambda x: x * 0.6, source, opener(target, mode="r+"), tile=7, fsync=False)
    assert_everyone_reads(target, np.rint(IMAGE * 0.6).clip(0, 255).astype("u1"))
    assert dict(sw.open(target).attrs) == {"kept": 1}


def test_in_place_every_tile_sees_the_old_values(source):
    def fn(batch):
        return batch + batch.sum(axis=(1, 2), keepdims=True)

    results = {t: fn(IMAGE[None, *t.source])[0] for t in sw.Tiling(IMAGE, 4)}
    sw.map_tiles(fn, source, source, tile=4, memory=300)
    assert_array_equal(source[...], blended(IMAGE.shape, (0, 0), "crop", results))


def test_an_empty_image(path, target):
    assert sw.map_tiles(Counted(0), stored(path, np.zeros((0, 5))), target, tile=4).shape == (0, 5)


def test_progress(source, target, capsys):
    sw.map_tiles(Counted(), source, target, tile=8, progress=True)
    assert "12/12" in capsys.readouterr().err


def test_a_failing_fn_names_the_tile_and_resume_does_only_the_rest(source, target):
    with pytest.raises(ZeroDivisionError) as raised:
        sw.map_tiles(Counted(4 * 5 + 1), source, target, tile=(4, 4))
    assert "tile (2, 5) at [8:12, 17:21]" in raised.value.__notes__[0]
    with pytest.raises(FileNotFoundError, match="unfinished"):
        sw.open(target)
    with pytest.raises(FileExistsError, match="resume"):
        sw.map_tiles(Counted(), source, target, tile=4)
    for changed in ({"tile": 5}, {"overlap": 1}, {"blend": "max"}, {"shards": 16}):
        with pytest.raises(ValueError, match=f"different .*{next(iter(changed))}"):
            sw.map_tiles(Counted(), source, target, **{"tile": 4} | changed, resume=True)

    with counted_commits() as commits:
        sw.map_tiles(fn := Counted(), source, target, tile=4, resume=True)
    assert sorted(commits) == [f"c/{y}/{x}" for y in range(4) for x in range(3)][5:]
    assert fn.tiles == 1 + 48 - 4 * 5  # One tile shows what fn returns.
    assert_everyone_reads(target, IMAGE + 1)


def test_resume_after_a_kill(source, path, target):
    code = """
        import json, os, pathlib, signal, sys, time
        import shardwise as sw
        journal = pathlib.Path(sys.argv[2], ".shardwise-job.json")

        def fn(batch):
            while batch.min() > 400:
                if json.loads(journal.read_text())["shards"] == {"": [0, 6]}:
                    os.kill(os.getpid(), signal.SIGKILL)
                time.sleep(0.01)
            return batch + 1

        sw.map_tiles(fn, *sys.argv[1:], tile=6, overlap=2, blend="gaussian")
    """
    killed = subprocess.run([sys.executable, "-c", textwrap.dedent(code), path, target], timeout=60)
    assert killed.returncode == -9
    with counted_commits() as commits:
        sw.map_tiles(Counted(), source, target, tile=6, overlap=2, blend="gaussian", resume=True)
    assert sorted(commits) == [f"c/{y}/{x}" for y in (2, 3) for x in range(3)]
    assert_everyone_reads(target, IMAGE + 1)


@pytest.fixture(scope="module")
def client():
    import distributed

    settings = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with distributed.Client(host="127.0.0.1", set_as_default=False, **settings) as client:
        yield client


@pytest.mark.parametrize("blend", BLENDS)
def test_a_cluster_stores_the_same_bytes(path, tmp_path, client, blend):
    stored(path, np.random.default_rng(0).random((50, 45)), **LAYOUT)
    for name, scheduler in [("here", None), ("there", client.scheduler.address)]:
        settings = {"tile": (5, 7), "overlap": 3, "blend": blend, "fsync": False}
        sw.map_tiles(lambda x: x / x.sum(), path, tmp_path / name, scheduler=scheduler, **settings)
    assert files_in(tmp_path / "there") == files_in(tmp_path / "here")


def test_a_job_moves_between_one_machine_and_a_cluster(source, target, client):
    def fails_late(batch):
        return batch + 1 // int(batch.max() < 600)

    with pytest.raises(ZeroDivisionError):
        sw.map_tiles(Counted(20), source, target, tile=2)
    first = (target / "c/0/0").stat()
    with pytest.raises(ZeroDivisionError):
        sw.map_tiles(fails_late, source, target, tile=2, scheduler=client, resume=True)
    assert json.loads((target / ".shardwise-job.json").read_text())["shards"][""]
    sw.map_tiles(Counted(), source, target, tile=2, resume=True)
    assert (target / "c/0/0").stat().st_mtime_ns == first.st_mtime_ns
    assert_everyone_reads(target, IMAGE + 1)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: x[:, 1:], r"shape \(3, 4\) for tile \(0, 0\)"),
        (lambda x: x[0], r"shape \(4, 4\) for the batch .* tile \(0, 0\)"),
        (lambda x: None, r"shape \(\) for the batch"),
        ("model", "must be a function"),
    ],
)
def test_a_wrong_result_leaves_the_old_target(source, target, fn, message):
    stored(target, IMAGE)
    with pytest.raises(sw.ShardwiseError, match=message):
        sw.map_tiles(fn, source, target, tile=4, overwrite=True)
    assert_everyone_reads(target, IMAGE)


def test_a_later_result_of_the_wrong_shape_is_named(source, target):
    with pytest.raises(ValueError, match=r"tile \(0, 1\) .* shape \(1, 4\)"):
        sw.map_tiles(lambda x: x if x.min() == 1 else x[:, :1], source, target, tile=4)


def test_bad_targets_and_settings(source, path, target):
    small = stored(target, IMAGE[:5])
    before = files_in(path.parent)
    for place, settings, message in [
        (source, {"overlap": 2}, r"is the source, so tiles of \(4, 4\) that overlap"),
        (source, {"resume": True}, "through fn twice"),
        (path, {"overwrite": True}, "the same place"),
        (target, {}, "already exists"),
        (small, {}, r"has shape \(5, 21\)"),
        (small, {"chunks": 2}, "keeps its own chunks"),
        (target, {"overlap": 4}, "overlap of 4"),
        (target, {"batch_size": 0}, "batch_size is 0"),
        (target, {"batch_size": 10**6, "memory": "1MB"}, "need 256 MB, but memory is 1 MB"),
    ]:
        with pytest.raises(sw.ShardwiseError, match=message):
            sw.map_tiles(Counted(), source, place, tile=4, **settings)
    assert files_in(path.parent) == before


@pytest.mark.parametrize("blend", ["crop", "linear"])
def test_memory_is_bounded_even_in_one_shard(path, target, blend):
    code = """
        import sys, numpy as np, shardwise as sw
        side = int(sys.argv[3])
        source = sw.create_array(sys.argv[1], shape=(side, side), dtype="u1", overwrite=True)
        noise = np.random.default_rng(0).integers(0, 2**32, (1, 512, 512), "u4")
        sw.map_tiles(lambda x: noise, source, sys.argv[2], tile=512, overlap=32, blend=sys.argv[4],
                     chunks=128, shards=side, compressors=None, memory="32MB", overwrite=True,
                     fsync=False)
    """
    idle = peak_memory(code, path, target, 512, blend)
    assert peak_memory(code, path, target, 7168, blend) - idle < 48e6  # The result has 205 MB.
