"""Whoever changes the data, the answer is right, and an update redoes little."""

import shutil
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from support.arrays import files_in, open_tensorstore, scratch, stored
from support.stats import EVERYTHING, STATISTICS, assert_matches, build, climate, examples

import shardwise as sw
from shardwise.stats.build import fill_nodes, task_size
from shardwise.stats.build.sum_shards import ShardSums
from shardwise.stats.format.stats_group import StatsGroup
from shardwise.stats.query import stats as queries

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SETTINGS = {"over": ["time", ("lat", "lon")], "block": (4, 2, 3), "keep": EVERYTHING}


def assert_all_right(stats, values):
    for statistic in STATISTICS:
        for axis in (0, (1, 2), None):
            assert_matches(getattr(stats, statistic)(axis=axis), statistic, values, axis)
    assert_array_equal(stats.nonzero(gt=30), np.nonzero(values > 30))


@pytest.fixture
def summed(monkeypatch):
    """The boxes of the data that are summed into blocks from now on."""
    boxes = []

    original = ShardSums._sum_piece

    def sum_piece(sums, read, piece):
        boxes.append(piece)
        return original(sums, read, piece)

    monkeypatch.setattr(ShardSums, "_sum_piece", sum_piece)
    return boxes


@pytest.mark.parametrize("opener", [lambda p: sw.open(p, "r+"), zarr.open_array, open_tensorstore])
def test_a_change_by_any_library_is_noticed_and_mended(path, summed, opener):
    array, values = climate(path)
    stats = build(array, **SETTINGS)
    opener(path)[20:22, 5, 7] = values[20:22, 5, 7] = np.float32(1000)
    with pytest.warns(UserWarning, match="1 of its shards were read raw") as warned:
        assert_all_right(stats, values)
    assert warned[0].filename == __file__
    assert stats.explain(axis="time").stale_shards == 1
    assert_matches(stats.mean(np.s_[32:], "time"), "mean", values[32:], 0)  # With no warning.

    summed.clear()
    assert str(stats.update()) == "Shards hashed: 1. Shards summed again: 1."
    assert summed == [np.s_[16:32, 4:8, 0:12]]
    assert_all_right(stats, values)


def test_a_deleted_shard_counts_as_fill(path):
    array, values = climate(path, fill_value=7)
    stats = build(array, **SETTINGS)
    (path / "c/1/0/0").unlink()
    values[16:32, :4] = 7
    with pytest.warns(UserWarning, match="has changed"):
        assert_all_right(stats, values)
    stats.update()
    assert_all_right(stats, values)


def test_a_change_that_keeps_every_length_and_checksum_valid_is_seen(path):
    """The CRC of a shard whose chunks end in their own CRC does not depend on their values."""
    array = stored(path, np.arange(1.0, 17), chunks=(2,), shards=(8,), compressors="crc32c")
    stats = build(array, over=0, block=2)
    array[:8] = np.arange(101.0, 109)
    assert stats.update().changed == 1
    assert stats.sum() == 936


def test_after_a_copy_an_update_only_hashes(path, tmp_path, summed):
    array, values = climate(path / "sst")
    build(array, **SETTINGS)
    shutil.copytree(path, tmp_path / "copy")
    stats = sw.open_stats(tmp_path / "copy/sst")
    with pytest.warns(UserWarning, match="10 of its shards"):
        assert_matches(stats.mean(), "mean", values)
    assert sw.open_stats(tmp_path / "copy/sst", check=False).explain().data_bytes == 0

    summed.clear()
    done = stats.update()
    assert (done.hashed, done.changed, summed) == (10, 0, [])
    assert_all_right(stats, values)
    before = files_in(tmp_path / "copy")
    assert stats.update().hashed == 0
    assert files_in(tmp_path / "copy") == before


def test_a_shard_whose_sums_exceed_memory_is_shared_by_tasks(path, tmp_path, monkeypatch, summed):
    monkeypatch.setattr(task_size, "_TILE_NODE_BYTES", 2000)
    array, values = climate(path / "sst", shards=(32, 8, 12))
    build(array, **SETTINGS)
    shutil.copytree(path, tmp_path / "copy")
    sw.open(tmp_path / "copy/sst", "r+")[40, 7, 11] = values[40, 7, 11] = 99
    stats = sw.open_stats(tmp_path / "copy/sst")
    summed.clear()
    assert str(stats.update()) == "Shards hashed: 3. Shards summed again: 1."
    assert len(summed) > 2
    assert all(box[0].start >= 32 and box[0].stop <= 64 for box in summed)
    assert_all_right(stats, values)


def test_an_append_leaves_earlier_blocks_alone(path, summed):
    array, values = climate(path, shape=(64, 8, 12))
    stats = build(array, **SETTINGS)
    zarr.open_array(path).append(values[:30] + 1)
    values = np.concatenate([values, values[:30] + 1])
    with pytest.warns(UserWarning, match="4 of its shards"):
        assert_all_right(stats, values)
    summed.clear()
    stats.update()
    assert min(box[0].start for box in summed) == 64
    assert_all_right(stats, values)


def test_new_packing_attributes_make_everything_stale(path):
    values = np.arange(40, dtype="int16")
    array = stored(path, values, chunks=(2,), shards=(8,))
    stats = build(array, over=0, block=4)
    array.attrs.update({"scale_factor": 0.5, "_FillValue": 39})
    with pytest.warns(UserWarning, match="5 of its shards"):
        assert stats.mean() == 9.5
    stats.update()
    assert (stats.mean(), stats.explain().data_bytes) == (9.5, 0)


@examples(9)
@given(
    st.lists(st.sampled_from(["write", "resize", "update"]), min_size=3, max_size=7),
    st.integers(0, 999),
)
def test_any_history_matches_a_model(history, seed):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(21, 7))
    with scratch() as path, warnings.catch_warnings(action="ignore"):
        array = stored(path, values, chunks=(2, 2), shards=(6, 4), fill_value=3)
        stats = build(array, over=[0, (0, 1)], block=(rng.integers(1, 5), 2), keep="std")
        for step in history:
            if step == "write":
                box = tuple(slice(*np.sort(rng.integers(0, n + 1, 2))) for n in values.shape)
                array[box] = values[box] = rng.normal(size=values[box].shape)
            elif step == "resize":
                array.resize(shape := (rng.integers(40), rng.choice([5, 7, 9])))
                values = np.pad(values, (0, 40), constant_values=3)[: shape[0], : shape[1]]
            else:
                stats.update()
                assert stats.explain().stale_shards == 0
            assert_matches(stats.std(axis=0), "std", values, 0)
            assert_matches(stats.sum(np.s_[3:]), "sum", values[3:])


def test_an_interrupted_update_leaves_right_answers(path, monkeypatch):
    array, values = climate(path, shape=(18, 8, 12), shards=(2, 8, 12), chunks=(2, 2, 3))
    stats = build(array, **SETTINGS)
    array.append(values)
    with monkeypatch.context() as patch:
        patch.setattr(fill_nodes, "_fill_level", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            stats.update()
    values = np.concatenate([values, values])
    with pytest.warns(UserWarning, match="has changed"):
        assert_all_right(sw.open_stats(path), values)
    stats.update()
    assert_all_right(stats, values)


def test_a_slow_update_cannot_put_old_sums_under_a_later_ones_records(path, monkeypatch):
    array, values = climate(path)
    stats, write_nodes = build(array, **SETTINGS), StatsGroup.write_nodes
    summed, go_on = threading.Event(), threading.Event()

    def write_late_and_die(*arguments):
        monkeypatch.setattr(StatsGroup, "write_nodes", write_nodes)
        summed.set()
        go_on.wait()
        write_nodes(*arguments)
        raise ZeroDivisionError

    array[69, 0, 0] = 100
    monkeypatch.setattr(StatsGroup, "write_nodes", write_late_and_die)
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(stats.update)
        summed.wait()
        array[69, 0, 0] = values[69, 0, 0] = 200
        later = pool.submit(sw.open_stats(path).update)
        wait([later], timeout=1)  # Time to overtake, if it could.
        go_on.set()
    assert isinstance(slow.exception(), ZeroDivisionError)
    assert later.result().changed == 1
    assert_all_right(stats, values)


def test_in_a_bucket_a_second_writer_is_refused(s3, monkeypatch):
    url, options = f"{s3.url}/sst", {"storage_options": s3.options}
    array = sw.create_array(url, data=np.ones(16), chunks=(2,), shards=(8,), **options)
    stats = build(array, over=0, block=2)

    def fill_leaves(*arguments):
        for rival in (sw.open_stats(array).update, lambda: build(array, over=0, overwrite=True)):
            with pytest.raises(OSError, match="is being written by process"):
                rival()
        raise ZeroDivisionError

    array[0] = 5
    with monkeypatch.context() as patch:
        patch.setattr(fill_nodes, "fill_leaves", fill_leaves)
        with pytest.raises(ZeroDivisionError):
            stats.update()
    assert (stats.update().changed, stats.sum()) == (1, 20)


def test_a_shard_that_changes_during_the_build_stays_stale(path, monkeypatch):
    array, values = climate(path)
    original = fill_nodes.fill_leaves

    def fill_leaves(*arguments):
        original(*arguments)
        array[0, 0, 0] = values[0, 0, 0] = 500

    with monkeypatch.context() as patch:
        patch.setattr(fill_nodes, "fill_leaves", fill_leaves)
        stats = build(array, **SETTINGS)
    with pytest.warns(UserWarning, match="1 of its shards"):
        assert stats.max() == 500
    assert stats.update().changed == 1
    assert_all_right(stats, values)


def test_a_rebuild_under_a_running_query_restarts_it(path, monkeypatch):
    array, values = climate(path)
    stats, add_up = build(array, **SETTINGS), queries.add_up

    def rebuild_first(*arguments):
        monkeypatch.setattr(queries, "add_up", add_up)
        build(array, **SETTINGS | {"block": (8, 2, 3)}, overwrite=True)
        add_up(*arguments)

    stats.mean(axis=0)
    monkeypatch.setattr(queries, "add_up", rebuild_first)
    assert_matches(stats.mean(axis=0), "mean", values, 0)


def test_weights_do_not_reach_appended_cells(path):
    array, values = climate(path)
    stats = build(array, over="time", weights={"time": np.ones(70)}, block=8)
    array.append(values[:3])
    for attempt in (lambda: stats.mean(weighted=True), stats.update):
        with pytest.raises(ValueError, match="grown past the 70 weights"):
            attempt()
