import multiprocessing
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from support.arrays import assert_everyone_reads, counting, files_in, layouts, scratch, stored
from support.processes import peak_memory
from support.tiles import BLENDS, blended, counted_commits, tilings

import shardwise as sw
from shardwise.tiles import shard_assembly

LAYOUT = {"chunks": (4, 4), "shards": (8, 8)}
MEMORIES = st.sampled_from(["1GB", 1, 8000])


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """So that even these small shards have several blocks, of uneven sizes."""
    monkeypatch.setattr(shard_assembly, "_BLOCK_BYTES", 100)


def noise(tiling, dtype=float):
    rng = np.random.default_rng(0)
    return {tile: rng.uniform(0, 1000, tiling.tile).astype(dtype) for tile in tiling}


@given(st.data(), layouts(max_rank=3), MEMORIES, st.booleans())
def test_boxes_are_assigned_as_numpy_would(data, layout, memory, is_empty):
    shape, chunks, shards = layout
    expected = np.asarray(-counting(shape) * (not is_empty))
    axes = [st.slices(n).map(lambda s: slice(s.start, s.stop)) for n in shape]
    axes = [a | st.integers(-n, n - 1) if n else a for a, n in zip(axes, shape, strict=True)]
    with scratch() as path:
        array = stored(path, expected, chunks=chunks, shards=shards)
        with sw.TileWriter(array, memory=memory) as writer:
            for n, box in enumerate(data.draw(st.lists(st.tuples(*axes) | st.just(...)))):
                writer[box] = expected[box] = (counting(expected[box].shape) + 1000 * n) * (n != 2)
        assert_array_equal(zarr.open_array(path)[...], expected)


@pytest.mark.parametrize("memory", ["1GB", 1])
def test_each_shard_is_committed_once_from_any_thread_in_any_order(path, memory):
    image = counting((30, 21))
    array = stored(path, np.zeros_like(image), **LAYOUT)
    tiles = list(sw.Tiling(image.shape, (3, 5)))
    np.random.default_rng(0).shuffle(tiles)
    with (
        counted_commits() as commits,
        sw.TileWriter(array, memory=memory) as writer,
        ThreadPoolExecutor(4) as pool,
    ):
        list(pool.map(lambda t: writer.__setitem__(t.target, image[t.target]), tiles))
    assert list(commits.values()) == [1] * 12
    assert_everyone_reads(path, image)


def test_overlapping_boxes_commit_each_shard_once(path):
    expected = np.zeros((30, 21), "i4")
    array = stored(path, expected, **LAYOUT)
    with counted_commits() as commits, sw.TileWriter(array) as writer:
        for n, tile in enumerate(sw.Tiling(expected.shape, 5, 2)):
            writer[tile.source] = expected[tile.source] = n + 1
    assert list(commits.values()) == [1] * 12
    assert_everyone_reads(path, expected)


def test_values_may_be_reused_at_once(path):
    array, row = stored(path, np.zeros((8, 8), "i4"), **LAYOUT), np.empty(8, "i4")
    with sw.TileWriter(array) as writer:
        for n in range(8):
            row[:] = n
            writer[n] = row
    assert_array_equal(array[:, 3], range(8))


@given(tilings(), st.sampled_from(BLENDS), MEMORIES, st.randoms(use_true_random=False))
def test_blends_match_numpy_in_any_order(case, blend, memory, random):
    with scratch() as path:
        array = stored(path, np.zeros(case.shape), **case.storage)
        tiling = sw.Tiling(array, case.tile, case.overlap)
        results, outcomes = noise(tiling), []
        for tiles in (tiling, random.sample(tiling, len(tiling))):
            with (
                counted_commits() as commits,
                sw.TileWriter(array, tiling=tiling, blend=blend, memory=memory) as writer,
            ):
                for tile in tiles:
                    writer.add(tile, results[tile])
            assert set(commits.values()) == {1}
            outcomes.append(array[...])
    assert_allclose(outcomes[0], blended(case.shape, case.overlap, blend, results), rtol=1e-12)
    assert_array_equal(*outcomes)


@pytest.mark.parametrize(
    ("blend", "dtype", "left", "right", "expected"),
    [
        ("mean", "u1", 0.4, 0.8, [0, 1, 1]),
        ("mean", "u1", -100, 400, [0, 150, 255]),  # Clipping each first would give 128.
        ("mean", "u1", np.uint8(200), np.uint8(250), [200, 225, 250]),
        ("crop", "i1", 1.6, -1000, [2, -128, -128]),
        ("max", "u2", -3, 70000, [0, 65535, 65535]),
        ("mean", "i8", 1e30, -np.inf, [2**63 - 1, -(2**63), -(2**63)]),
        ("mean", "bool", 0.4, 0.9, [False, True, True]),
        ("mean", "c8", 2j, 4, [2j, 2 + 1j, 4]),
    ],
)
def test_results_are_rounded_and_clipped_once(path, blend, dtype, left, right, expected):
    array, tiling = stored(path, np.zeros(3, dtype)), sw.Tiling((3,), 2, 1)
    with sw.TileWriter(array, tiling=tiling, blend=blend) as writer:
        writer.add(tiling[0], np.full(2, left))
        writer.add(tiling[1], np.full(2, right))
    assert array[:].tolist() == expected


def test_a_small_image_is_given_with_or_without_padding(path):
    image = counting((3, 10))
    array, tiling = stored(path, 0 * image), sw.Tiling(image, (4, 6), 2)
    with sw.TileWriter(array, tiling=tiling, blend="linear") as writer:
        writer.add(tiling[0], image[tiling[0].source])
        writer.add(tiling[1], np.pad(image[tiling[1].source], [(0, 1), (0, 0)]))
    assert_array_equal(array[...], image)


def test_text_is_written_too(path):
    array = stored(path, np.array(list("abcdef"), "T"), chunks=(4,), shards=(8,))
    with sw.TileWriter(array, memory=1) as writer:
        writer[1:3] = ["é", "long word"]
        writer[4:] = "z"
    assert array[:].tolist() == ["a", "é", "long word", "d", "z", "z"]


def test_cells_that_another_writer_appends_survive(path):
    array = stored(path, counting((6,)), chunks=(4,), shards=(8,))
    with sw.TileWriter(array) as writer:
        writer[:5] = 0
        sw.open(path, "r+").append([7, 8])
        writer[5] = -1
    assert sw.open(path)[:].tolist() == [0, 0, 0, 0, 0, -1, 7, 8]


def write_boxes(path, rank):
    image = counting((30, 21))
    with sw.TileWriter(path, fsync=False) as writer:
        for tile in sw.Tiling(image, 7)[rank::3]:
            writer[tile.target] = image[tile.target]


def write_partition(path, rank):
    tiling = sw.Tiling(path, (7, 6), 3)
    results, mine = noise(tiling), tiling.partition(rank, 3)
    with (
        counted_commits() as commits,
        sw.TileWriter(path, tiling=mine, blend="gaussian", fsync=False) as writer,
    ):
        for tile in mine:
            writer.add(tile, results[tile])
    assert list(commits.values()) == [1] * 4


def in_three_processes(function, path):
    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=function, args=(path, rank)) for rank in range(3)]
    for step in ("start", "join"):
        for process in processes:
            getattr(process, step)()
    assert [process.exitcode for process in processes] == [0, 0, 0]


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_processes_share_shards(path):
    stored(path, np.zeros((30, 21), "i4"), **LAYOUT)
    in_three_processes(write_boxes, path)
    assert_everyone_reads(path, counting((30, 21)))


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_blending_processes_split_the_shards(path):
    array = stored(path, np.zeros((30, 21)), **LAYOUT)
    in_three_processes(write_partition, path)
    expected = blended(array.shape, (3, 3), "gaussian", noise(sw.Tiling(array, (7, 6), 3)))
    assert_allclose(array[...], expected, rtol=1e-12)


def test_an_exception_leaves_whole_shards_and_no_other_files(path, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    expected = counting((16, 8))
    array = stored(path, expected, **LAYOUT)

    def fail():
        with sw.TileWriter(array, memory=1) as writer:
            writer[:13] = -1
            raise KeyError("the user's")

    with pytest.raises(KeyError, match="the user's"):
        fail()
    expected[:8] = -1
    assert_everyone_reads(path, expected)
    assert set(files_in(tmp_path)) == {f"data.zarr/{k}" for k in ("zarr.json", "c/0/0", "c/1/0")}


def test_a_failure_in_the_background_is_raised(path):
    array = stored(path, counting((8, 8)), **LAYOUT)
    (path / "c/0/0").write_bytes(b"cut")
    writer = sw.TileWriter(array)
    writer[:3] = 0
    with pytest.raises(sw.CorruptDataError, match="c/0/0"):
        writer.close()


def test_a_writer_that_is_never_closed_warns(path):
    writer = sw.TileWriter(stored(path, counting((8, 8))))
    writer[0] = 0
    with pytest.warns(UserWarning, match="never closed"):
        del writer


def test_a_missing_tile_is_named_and_its_shards_stay(path):
    expected = counting((8, 24))
    array = stored(path, expected, **LAYOUT)
    tiling = sw.Tiling(array, 8, 2)
    writer = sw.TileWriter(array, tiling=tiling, blend="mean")
    for tile in tiling[:-1]:
        writer.add(tile, np.zeros((8, 8)))
    with pytest.raises(ValueError, match=r"1 never came, starting with tile \(0, 3\) at \[0:8, 16"):
        writer.close()
    expected[:, :16] = 0
    assert_everyone_reads(path, expected)


def test_opposite_infinities_have_no_mean_among_integers(path):
    array = stored(path, counting((8, 14)), **LAYOUT)
    tiling = sw.Tiling(array, 8, 2)
    with (  # noqa: PT012
        pytest.raises(sw.ShardwiseError, match=r"inf and -inf.*\(0, 0\), \(0, 1\)"),
        sw.TileWriter(array, tiling=tiling, blend="mean") as writer,
    ):
        writer.add(tiling[0], np.full((8, 8), np.inf))
        writer.add(tiling[1], np.full((8, 8), -np.inf))
    assert_array_equal(array[:, :8], counting((8, 14))[:, :8])


def test_bad_tiles_are_named_and_change_nothing(path):
    array = stored(path, counting((8, 14)), **LAYOUT)
    tiling, ones = sw.Tiling(array, 8, 2), np.ones((8, 8))
    with sw.TileWriter(array, tiling=tiling, blend="mean") as writer:
        writer.add(tiling[0], ones)
        for tile, values, message in [
            (tiling[0], 9 * ones, r"tile \(0, 0\) .* added twice"),
            (tiling[1], ones[:6], r"tile \(0, 1\) .* shape \(6, 8\), not \(8, 8\)"),
            (tiling[1], np.nan * ones, r"NaN in the values of tile \(0, 1\)"),
            (tiling[1], 1j * ones, r"complex128 values of tile \(0, 1\)"),
            (sw.Tiling(array, 4)[1], ones, r"has no tile \(0, 1\)"),
            (np.s_[:8, :8], ones, "has no"),
        ]:
            with pytest.raises(sw.ShardwiseError, match=message):
                writer.add(tile, values)
        with pytest.raises(ValueError, match="use add"):
            writer[:2] = 5
        writer.add(tiling[1], ones)
    assert (array[...] == 1).all()
    with pytest.raises(ValueError, match="closed"):
        writer.add(tiling[1], ones)


@pytest.mark.parametrize("box", [np.s_[::2], np.s_[[1, 2]], 8, np.s_[0, 0, 0], None, True])
def test_bad_boxes(path, box):
    with (
        sw.TileWriter(stored(path, counting((8, 8)))) as writer,
        pytest.raises(IndexError, match="box"),
    ):
        writer[box] = 0


def test_bad_settings(path, tmp_path):
    array = stored(path, counting((8, 8)), **LAYOUT)
    other = stored(tmp_path / "other", counting((8, 8)), chunks=2, shards=4)
    for settings, message in [
        ({"blend": "mean"}, "needs a tiling"),
        ({"blend": "median"}, "expected one of"),
        ({"tiling": sw.Tiling((8, 9), 4)}, r"covers shape \(8, 9\)"),
        ({"tiling": sw.Tiling(other, 4).partition(0, 2)}, "partitioned by shards"),
        ({"memory": "lots"}, "not a size"),
    ]:
        with pytest.raises(sw.ShardwiseError, match=message):
            sw.TileWriter(array, **settings)
    with pytest.raises(PermissionError, match="open for reading"):
        sw.TileWriter(sw.open(path))


def test_memory_is_bounded_when_no_chunk_completes_until_the_end(path):
    code = """
        import sys, numpy as np, shardwise as sw
        array = sw.create_array(sys.argv[1], shape=(64, 2048, 1024), dtype="u2", chunks=64,
                                shards=(64, 2048, 1024), fsync=False, overwrite=True)
        with sw.TileWriter(array, memory="32MB") as writer:
            for z in range(int(sys.argv[2])):
                writer[z] = z + 1
    """
    idle = peak_memory(code, path, 0)
    assert peak_memory(code, path, 64) - idle < 48e6  # The image has 268 MB.
    assert_array_equal(sw.open(path)[:, 2000, 1000], np.arange(64) + 1)


def test_a_writer_follows_its_array_as_that_grows(path, monkeypatch):
    array = sw.create_array(path, shape=(0, 4), dtype="u1", chunks=(1, 4), shards=(8, 4))
    keys, replace = [], os.replace
    monkeypatch.setattr(os, "replace", lambda old, new: keys.append(new) or replace(old, new))
    with sw.TileWriter(array) as writer:
        for row in range(20):
            array.resize({0: row + 1})
            writer[-1] = row + 1
    assert sw.open(path)[:, 0].tolist() == list(range(1, 21))
    assert len([key for key in keys if "/c/" in key]) <= 4
