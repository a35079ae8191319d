"""Icechunk's sessions as sources and as targets. zarr-python judges what a commit holds."""

import multiprocessing
import pickle
from unittest import mock

import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal
from support.arrays import counting
from support.servers import ACCESS_KEY, SECRET_KEY

import shardwise as sw
from shardwise.copying import run

icechunk = pytest.importorskip("icechunk")
xr = pytest.importorskip("xarray")

VALUES = counting((20, 16))
LAYOUT = {"chunks": (4, 4), "shards": (8, 8)}
DATASET = xr.Dataset(
    {"c": (("y", "x"), VALUES), "cells": ("y", VALUES[:, 0]), "one": 1.5},
    {"x": [f"n{n}" for n in range(16)]},
)


@pytest.fixture
def repo():
    return icechunk.Repository.create(icechunk.in_memory_storage())


@pytest.fixture
def session(repo):
    return repo.writable_session("main")


def at(session, path):
    return zarr.storage.StorePath(session.store, path)


def committed(repo, session):
    session.commit("test")
    return repo.readonly_session("main")


@pytest.mark.parametrize("is_committed", [False, True])
def test_a_session_is_a_source_everywhere(repo, session, tmp_path, is_committed):
    dataset = DATASET.rename(c="v")
    dataset.to_zarr(session.store, consolidated=False, encoding={"v": LAYOUT})
    zarr.create_array(session.store, name="g/c", shape=(8,), chunks=(2,), dtype="u1")[2] = 5
    source = committed(repo, session) if is_committed else session
    assert xr.open_dataset(source.store, engine="shardwise").identical(dataset)
    sw.convert(source.store, tmp_path / "copy")
    sw.pack(source.store, tmp_path / "packed.zip")
    for copy in (tmp_path / "copy", tmp_path / "packed.zip"):
        assert xr.open_dataset(copy, engine="shardwise").identical(dataset)
        assert sw.open(copy)["g/c"][...].tolist() == [0, 0, 5, 0, 0, 0, 0, 0]
    assert sw.verify(source.store).ok
    assert sw.verify(tmp_path / "copy", against=source.store).ok
    assert_array_equal(sw.create_array(tmp_path / "one", data=at(source, "v"))[...], VALUES)
    array = sw.open(at(source, "v"))
    assert_array_equal(array.read_crops([[3, 5]], (9, 9))[0], VALUES[3:12, 5:14])
    mapped = sw.map_tiles(np.negative, array, tmp_path / "mapped", tile=(8, 8), overlap=0)
    assert_array_equal(mapped[...], -VALUES)


@pytest.mark.parametrize("shards", [None, (8, 8)])
def test_a_snapshot_costs_no_more_requests_than_with_zarr_python(proxied_s3, shards):
    storage = icechunk.s3_storage(
        bucket="bucket",
        prefix=proxied_s3.url.rpartition("/")[2],
        endpoint_url=proxied_s3.endpoint,
        region="us-east-1",
        access_key_id=ACCESS_KEY,
        secret_access_key=SECRET_KEY,
        allow_http=True,
        force_path_style=True,
    )
    config = icechunk.RepositoryConfig(inline_chunk_threshold_bytes=0)
    session = (repo := icechunk.Repository.create(storage, config)).writable_session("main")
    sw.create_array(session.store, data=VALUES, chunks=(4, 4), shards=shards)
    store = committed(repo, session).store

    def cost(array, index):
        proxied_s3.proxy.reset()
        assert array[index] == VALUES[index]
        return len(proxied_s3.proxy.requests)

    ours, theirs = sw.open(store), zarr.open_array(store, mode="r")
    cost(theirs, (0, 0))  # This fetches the manifest.
    assert cost(ours, (9, 9)) == cost(theirs, (9, 9)) == (2 if shards else 1)
    assert cost(ours, (13, 13)) == 1


def test_assignments_and_changes_of_shape(repo, session):
    array = sw.create_array(at(session, "a/b"), shape=(20, 16), dtype=VALUES.dtype, **LAYOUT)
    array[0] = 1
    assert array[0, 0] == 1
    array[...] = VALUES
    array[:8, :8] = 0
    array.resize((10, 16))
    array.append(VALUES[:9])
    array.attrs["note"] = 1
    found = zarr.open_group(committed(repo, session).store, mode="r")["a"]["b"]
    expected = np.vstack([VALUES[:10], VALUES[:9]])
    expected[:8, :8] = 0
    assert_array_equal(found[...], expected)
    assert found.attrs["note"] == 1


def test_common_slips_are_named(session):
    with pytest.raises(sw.ShardwiseError, match="Pass the `store` of a session"):
        sw.create_array(session, data=VALUES)
    array = sw.create_array(session.store, data=VALUES)
    session.commit("test")
    with pytest.raises(sw.ShardwiseError, match="is committed"):
        array[0] = 1


def test_a_change_within_a_session_is_seen(session):
    """The new shard has the same size, with its chunks in another order."""
    writer = sw.create_array(session.store, data=VALUES, compressors=None, **LAYOUT)
    reader = sw.open(session.store.with_read_only(True))
    assert reader[0, 0] == 1
    writer[7, 7] = -1
    assert (reader[0, 0], reader[7, 7]) == (1, -1)


@pytest.mark.parametrize("write", [sw.write_dataset, sw.convert])
def test_a_dataset_is_written_and_replaced(repo, session, write):
    write(DATASET.drop_vars("cells").rename(one="old"), at(session, "g"))
    with pytest.raises(FileExistsError, match="overwrite"):
        write(DATASET, at(session, "g"))
    write(DATASET.chunk(y=7), at(session, "g"), overwrite=True)
    store = committed(repo, session).store
    assert xr.open_zarr(store, group="g", consolidated=False).identical(DATASET)
    assert "consolidated_metadata" not in sw.open(store)["g"]._document


def test_an_image_gets_levels_and_leaves_other_files_out(repo, session, path):
    sw.create_array(path / "0", data=VALUES, dimension_names=("y", "x"))
    sw.build_pyramid(path, levels=1)
    (path / "notes.txt").write_text("not Zarr")
    with pytest.warns(UserWarning, match=r"notes\.txt.*left out"):
        sw.convert(path, session.store, levels=2)
    levels = sw.open_levels(committed(repo, session).store)
    assert [level.shape for level in levels] == [(20, 16), (10, 8)]
    assert_array_equal(levels[0][...], VALUES)


def test_a_snapshot_is_rechunked_in_its_own_place_through_temporary_arrays(repo, session):
    values = counting((128, 2048))
    sw.create_array(at(session, "a"), data=values, chunks=(2, 2048), shards=None)
    old, new = committed(repo, session), repo.writable_session("main")
    with pytest.raises(sw.ShardwiseError, match="same place"):
        sw.convert(at(new, "a"), at(new, "a"), overwrite=True)
    lazy = sw.to_dask(at(new, "a")) + 1
    with pytest.raises(sw.ShardwiseError, match="same place"):
        sw.create_array(at(new, "a"), data=lazy, overwrite=True)
    layout = {"chunks": (128, 32), "shards": None}
    with mock.patch.object(run, "_stage", wraps=run._stage) as stage:
        sw.convert(at(old, "a"), at(new, "a"), overwrite=True, memory="250kB", **layout)
    assert stage.called
    assert_array_equal(zarr.open_array(committed(repo, new).store, path="a", mode="r")[:], values)


def test_a_copy_that_fails_leaves_nothing_to_commit(session):
    class Failing:
        shape, dtype = VALUES.shape, VALUES.dtype

        def __getitem__(self, box):
            if VALUES[box].size > 1:
                raise OSError("unplugged")
            return VALUES[box]

    with pytest.raises(OSError, match="unplugged"):
        sw.create_array(at(session, "a"), data=Failing(), **LAYOUT)
    assert not list(zarr.open_group(session.store, mode="r"))


JOBS = {
    "resume": lambda array, new: sw.convert(VALUES, new, resume=True),
    "scheduler": lambda array, new: sw.convert(VALUES, new, scheduler="tcp://127.0.0.1:1"),
    "map_tiles": lambda array, new: sw.map_tiles(np.negative, array, new, tile=(8, 8), overlap=0),
    "build_pyramid": lambda array, new: sw.build_pyramid(array),
    "build_stats": lambda array, new: sw.build_stats(array, over=["y"]),
    "stream": lambda array, new: sw.ImageStream(new, shape={"t": None, "y": 4, "x": 4}, dtype="u1"),
}


@pytest.mark.parametrize("job", JOBS)
def test_other_jobs_are_refused_before_they_change_anything(repo, session, job):
    sw.create_array(at(session, "image/0"), data=VALUES, dimension_names=("y", "x"))
    session.commit("test")
    session = repo.writable_session("main")
    with pytest.raises(sw.ShardwiseError, match="is in an Icechunk session"):
        JOBS[job](sw.open(at(session, "image/0"), "r+"), at(session, "new"))
    assert not session.has_uncommitted_changes


def test_a_snapshot_pickles_and_a_forked_worker_is_told_why_it_cannot_read(tmp_path):
    repo = icechunk.Repository.create(icechunk.local_filesystem_storage(str(tmp_path)))
    sw.create_array((session := repo.writable_session("main")).store, data=VALUES, **LAYOUT)
    array = sw.open(committed(repo, session).store)
    assert_array_equal(pickle.loads(pickle.dumps(array))[...], VALUES)

    def read():
        with pytest.raises(sw.ShardwiseError, match="spawn"):
            array[0, 0]

    (worker := multiprocessing.get_context("fork").Process(target=read, daemon=True)).start()
    worker.join(60)
    assert worker.exitcode == 0
