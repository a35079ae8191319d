"""`reshard` gives what `convert` gives, and leaves everything else alone."""

import io
import os
import shutil

import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from support.arrays import assert_everyone_reads, counting, layouts, scratch, stored
from support.commands import shardwise
from support.resharding import (
    SETTINGS,
    VALUES,
    interrupt,
    one_task_a_wave,
    tree,
    write_group,
    write_old,
)

import shardwise as sw
from shardwise.tools.reshard.rewrite import Rewrite

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")


def assert_as_convert(path, **arguments):
    expected = path.with_name("converted")
    sw.convert(path, expected, fsync=False, **arguments)
    sw.reshard(path, **arguments)
    ours, theirs = tree(path), tree(expected)
    assert ours.keys() == theirs.keys()
    assert all(ours[key] == theirs[key] for key in ours if key.endswith("zarr.json"))
    assert sw.verify(path, against=expected).ok


@settings(max_examples=25)
@given(st.data())
def test_any_layout_becomes_any_other(data):
    shape, chunks, shards = data.draw(layouts(max_rank=3))
    new = data.draw(layouts(len(shape), len(shape)))[1:]
    values = counting(shape)
    if shape and data.draw(st.booleans()):
        values[: shape[0] // 2] = 0
    with scratch() as path, one_task_a_wave():
        stored(path, values, chunks=chunks, shards=shards, compressors="zstd")
        array = sw.reshard(path, chunks=new[0], shards=new[1])
        assert array.chunks == new[0]
        assert_everyone_reads(path, values)
        assert {key.split("/")[0] for key in tree(path)} <= {"c", "zarr.json"}


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("arguments", [{}, {"chunks": "keep", "compressors": "keep"}], ids=str)
def test_a_group(zarr_format, arguments, path):
    assert_as_convert(write_group(path, zarr_format), **arguments)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "values",
    [
        np.array([["a", "", "größer"]] * 4, np.dtypes.StringDType()),
        np.array([[np.nan, -0.0, np.inf]] * 4, ">f4"),
        np.array([["2020-01-01", "NaT", "1970-01-01"]] * 4, "M8[s]"),
    ],
    ids=["text", "floats", "times"],
)
def test_other_types(values, path):
    assert_as_convert(write_old(path, values, (3, 2), order="F"))


@pytest.mark.filterwarnings("ignore")
def test_a_plate_of_fractal(path, test_data):
    shutil.copytree(test_data / "data/microscopy/plate_ones_mip.zarr", path)
    for place in [path, *path.rglob("*")]:
        place.chmod(0o755)
    assert_as_convert(path)
    assert sw.open(path / "B/03/0/0").shards[-2:] == (540, 640)


@pytest.mark.filterwarnings("ignore:.*fewer levels")
def test_a_label_gains_the_levels_that_it_lacks(path):
    sw.convert(sw.open_source(counting((8, 8), "u2"), axes="yx"), path, levels=3, fsync=False)
    sw.create_group(path / "labels", attributes={"ome": {"version": "0.5", "labels": ["cells"]}})
    label = sw.open_source(counting((8, 8), "u4"), axes="yx")
    sw.convert(label, path / "labels/cells", fsync=False)
    assert_as_convert(path, chunks=(2, 2))
    assert sw.open(path / "labels/cells/2").shape == (2, 2)


def test_a_huge_sparse_array_costs_what_it_stores(path):
    old = zarr.create_array(path, shape=(10**8, 10**8), chunks=(9, 9), dtype="u1", zarr_format=2)
    old[5, 5] = old[-1, -1] = 7
    new = sw.reshard(path, chunks=(64, 64), shards=(512, 512))
    assert (new[5, 5], new[-1, -1], new[6, 6]) == (7, 7, 0)


@pytest.mark.parametrize("shards", [None, (6, 6)])
@pytest.mark.parametrize("is_direct", [True, False])
def test_moved_chunks_are_read_once_where_files_can_be_read_past_the_cache(
    is_direct, shards, path, monkeypatch
):
    write_old(path, zarr_format=3, shards=shards)
    try:
        os.close(os.open(path / "zarr.json", os.O_DIRECT))
    except (AttributeError, OSError):
        pytest.skip("This file system has no direct reads.")
    compared, compare = [], Rewrite._compare
    monkeypatch.setattr(Rewrite, "_compare", lambda *given: compared.append(compare(*given)))
    if not is_direct:
        monkeypatch.delattr(os, "O_DIRECT")
    sw.reshard(path, chunks="keep", compressors="keep", shards=(9, 6))
    assert len(compared) == (0 if is_direct else 2)
    assert_everyone_reads(path, VALUES)


def test_a_second_call_changes_nothing(path):
    sw.reshard(write_group(path))
    before = {file: file.stat().st_ino for file in path.rglob("*")}
    assert "has this layout already" in shardwise("reshard", path).out
    sw.reshard(path)
    assert {file: file.stat().st_ino for file in path.rglob("*")} == before


def test_other_files_among_the_chunks_keep_their_names(path):
    write_old(path, zarr_format=3)
    for key in ("c/0/notes.txt", "c/9/9", "c/.DS_Store"):
        (path / key).parent.mkdir(exist_ok=True)
        (path / key).write_text(key)
    with pytest.warns(UserWarning, match="c/0/notes.txt"):
        sw.reshard(path, **SETTINGS)
    assert_everyone_reads(path, VALUES)
    assert all((path / k).read_text() == k for k in ("c/0/notes.txt", "c/9/9", "c/.DS_Store"))
    assert sorted(os.listdir(path)) == ["c", "zarr.json"]


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_links_are_unlinked_and_their_files_stay(zarr_format, path, tmp_path):
    (annex := tmp_path / "annex").mkdir()
    files = [file for file in write_old(path, zarr_format=zarr_format).rglob("*") if file.is_file()]
    for n, file in enumerate(files):
        file.symlink_to(os.path.relpath(file.rename(annex / str(n)), file.parent))
    before = tree(annex)
    sw.reshard(path, **SETTINGS)
    assert_everyone_reads(path, VALUES)
    assert tree(annex) == before
    assert not any(file.is_symlink() for file in path.rglob("*"))


def test_statistics_stay_with_a_warning(path):
    group = sw.create_group(path)
    rain = group.create_array("rain", data=VALUES, chunks=(2, 3), dimension_names=("t", "x"))
    sw.build_stats(rain, over=0, block=2)
    before = tree(path / "rain_stats")
    with pytest.warns(UserWarning, match="rain_stats stay.*Build them again"):
        sw.reshard(path, **SETTINGS)
    assert tree(path / "rain_stats") == before
    assert sw.verify(path).ok
    stats = sw.build_stats(sw.open(path / "rain"), over=0, overwrite=True)
    assert_array_equal(stats.sum(axis=0), VALUES.sum(axis=0))


def test_consolidated_metadata_above_follows(path):
    interrupt(write_group(path, 3) / "a")
    assert list(zarr.open_group(path, mode="r", use_consolidated=True)) == ["b"]
    sw.reshard(path / "a", **SETTINGS)
    assert_array_equal(zarr.open_group(path, mode="r", use_consolidated=True)["a"][...], VALUES)


def test_the_command_shows_its_plan_and_asks(path, monkeypatch):
    before = tree(write_old(path))
    for flags, answer, code in [(["--dry-run"], "", 0), ([], "n\n", 1), ([], "", 1)]:
        monkeypatch.setattr("sys.stdin", io.StringIO(answer))
        outcome = shardwise("reshard", path, *flags)
        assert outcome.code == code
        assert "10 files now, and at most 2 after" in outcome.out
        assert "It needs about" in outcome.out
        assert flags or "Stop every program" in outcome.out
        assert tree(path) == before
    monkeypatch.setattr("sys.stdin", io.StringIO("y\n"))
    assert shardwise("reshard", path).code == 0
    assert_everyone_reads(path, VALUES)


def test_the_command_finishes_what_the_function_began(path):
    interrupt(write_old(path))
    outcome = shardwise("reshard", path, "--chunks", "2x2", "--shards", "4,6", "--yes")
    assert "An unfinished run has 6 old files left" in outcome.out
    assert_everyone_reads(path, VALUES)
