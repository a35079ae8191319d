"""A conversion harms nothing that is there, and leaves nothing that looks whole but is not."""

import errno
import os
import zipfile

import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal
from support.arrays import assert_everyone_reads, counting, files_in, stored

import shardwise as sw
from shardwise.copying import passes, plan
from shardwise.jobs.target import SCRATCH, Target
from shardwise.stores.local import commit as local

VALUES = counting((8, 8), "f4")
LAYOUT = {"chunks": (2, 2), "shards": (2, 8), "fsync": False}


@pytest.fixture
def source(tmp_path):
    stored(tmp_path / "in" / "source", VALUES, chunks=(2, 2), shards=(4, 4), compressors="zstd")
    return tmp_path / "in" / "source"


class Stopped(Exception):
    pass


@pytest.fixture
def shards(monkeypatch):
    """Notes each shard that is written, and fails at those in `.failing`."""

    class Shards(list):
        failing = ()

    written, copy_shard = Shards(), passes.copy_shard

    def noting(target, number, *arguments):
        if (target.store.root.rpartition("/")[2], number) in written.failing:
            raise Stopped
        copy_shard(target, number, *arguments)
        written.append((target.store.root.rpartition("/")[2], number))

    monkeypatch.setattr(passes, "copy_shard", noting)
    monkeypatch.setattr(plan, "shard_workers", lambda _: 1)
    return written


def interrupt(shards, name, number, /, *arguments, **settings):
    shards.failing = [(name, number)]
    with pytest.raises(Stopped):
        sw.convert(*arguments, **settings)
    shards.failing = []
    shards.clear()


@pytest.mark.parametrize(
    "target", ["in/source", "in/source/", "link", "in", ".", "in/source/c/new", "link/x.zip"]
)
def test_a_target_that_overlaps_the_source_is_refused(tmp_path, source, target):
    (tmp_path / "link").symlink_to(source)
    before = files_in(tmp_path)
    with pytest.raises(ValueError, match="same place, or one lies inside"):
        sw.convert(source, f"{tmp_path}/{target}", overwrite=True)
    assert files_in(tmp_path) == before


@pytest.mark.parametrize("target", ["other", "other/notes.txt", "other/fake.zip"])
def test_other_files_are_never_replaced(tmp_path, source, target):
    (tmp_path / "other").mkdir()
    for name in ("notes.txt", "fake.zip"):
        (tmp_path / "other" / name).write_text("mine")
    before = files_in(tmp_path)
    with pytest.raises(FileExistsError):
        sw.convert(source, tmp_path / target, overwrite=True)
    assert files_in(tmp_path) == before


@pytest.mark.parametrize("resume", [False, True])
def test_a_finished_target_needs_overwrite(source, path, resume):
    stored(path, -VALUES)
    with pytest.raises(FileExistsError, match="use overwrite"):
        sw.convert(source, path, resume=resume)
    assert_everyone_reads(path, -VALUES)


def test_nobody_opens_any_part_of_an_unfinished_target(tmp_path, path, shards):
    group = sw.create_group(tmp_path / "group")
    for name in ("a", "b"):
        group.create_array(name, data=VALUES, chunks=(2, 2), compressors="zstd")
    interrupt(shards, "b", 2, group, path, **LAYOUT)
    assert "a/c/3/0" in files_in(path)
    assert not list(path.rglob("zarr.json"))
    with pytest.raises(FileNotFoundError, match="unfinished"):
        sw.open(path)
    with pytest.raises(FileNotFoundError):
        zarr.open(path, mode="r")
    with pytest.raises(FileExistsError, match="resume"):
        sw.convert(group, path, **LAYOUT)

    sw.convert(group, path, resume=True, memory="2GB", **LAYOUT)
    assert shards == [("b", 2), ("b", 3)]
    for name in ("a", "b"):
        assert_everyone_reads(path / name, VALUES)
    assert sorted(os.listdir(path)) == ["a", "b", "zarr.json"]


@pytest.mark.parametrize(
    "change", [{"chunks": (1, 2)}, {"shards": (4, 8)}, {"compressors": "gzip"}], ids=str
)
def test_resume_refuses_other_settings(source, path, shards, change):
    interrupt(shards, path.name, 2, source, path, **LAYOUT)
    before = files_in(path)
    with pytest.raises(ValueError, match=f"different {next(iter(change))}"):
        sw.convert(source, path, resume=True, **LAYOUT | change)
    assert files_in(path) == before
    sw.convert(source, path, overwrite=True, **LAYOUT | change)
    assert_everyone_reads(path, VALUES)


@pytest.mark.parametrize("kind", ["zarr", "npy"])
def test_resume_refuses_a_source_that_changed(tmp_path, source, path, shards, kind):
    if kind == "npy":
        np.save(source := tmp_path / "source.npy", VALUES)
    interrupt(shards, path.name, 2, source, path, **LAYOUT)
    if kind == "npy":
        np.save(source, -VALUES)
    else:
        sw.open(source, "r+")[0, 0] = -1
    with pytest.raises(ValueError, match="different source data"):
        sw.convert(source, path, resume=True, **LAYOUT)


def test_a_staged_conversion_resumes_in_its_second_pass(tmp_path, path, shards):
    values = counting((64, 64))
    source = stored(tmp_path / "rows", values, chunks=(1, 64), shards=None)
    settings = {"chunks": (64, 1), "shards": (64, 8), "memory": 2048, "fsync": False}
    interrupt(shards, path.name, 5, source, path, **settings)
    assert (path / SCRATCH).exists()
    sw.convert(source, path, resume=True, **settings)
    assert shards == [(path.name, n) for n in (5, 6, 7)]
    assert_everyone_reads(path, values)
    assert sorted(os.listdir(path)) == ["c", "zarr.json"]


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(("before", "after"), [(2048, 8192), (8192, 2048), (8192, 10**6)])
def test_resume_repeats_nothing_when_tasks_are_cut_otherwise(
    tmp_path, path, shards, monkeypatch, before, after, sparse
):
    values = counting((4, 16, 64))
    values[1] *= not sparse
    source = stored(tmp_path / "rows", values, chunks=(1, 16, 64), shards=None)
    settings = {"chunks": (1, 16, 8), "shards": (1, 16, 16), "fsync": False}
    interrupt(shards, path.name, 8, source, path, memory=before, **settings)
    monkeypatch.setattr(plan, "thread_count", lambda: 64)
    sw.convert(source, path, resume=True, memory=after, **settings)
    empty = range(4, 8) if sparse else ()  # The first run had no task for these.
    assert [n for _, n in shards if n not in empty] == list(range(8, 16))
    assert_everyone_reads(path, values)


@pytest.mark.parametrize(("before", "after"), [(2048, 4096), (2048, 10**6), (10**6, 2048)])
def test_a_finished_array_stays_whether_or_not_it_is_staged(tmp_path, path, shards, before, after):
    values, group = counting((64, 64)), sw.create_group(tmp_path / "group")
    for name in ("a", "b"):
        group.create_array(name, data=values, chunks=(1, 64), shards=None)
    settings = {"chunks": (64, 1), "shards": (64, 8), "fsync": False}
    interrupt(shards, "b", 5, group, path, memory=before, **settings)
    sw.convert(group, path, resume=True, memory=after, **settings)
    assert "a" not in dict(shards)
    for name in ("a", "b"):
        assert_everyone_reads(path / name, values)
    assert sorted(os.listdir(path)) == ["a", "b", "zarr.json"]


def test_a_resumed_job_keeps_the_temporary_arrays_that_it_still_needs(tmp_path, path, shards):
    values, group = counting((64, 64)), sw.create_group(tmp_path / "group")
    for name in ("a", "b"):
        group.create_array(name, data=values, chunks=(1, 64), shards=None)
    settings = {"chunks": (64, 1), "shards": (64, 8), "memory": 2048, "fsync": False}
    interrupt(shards, "b", 5, group, path, **settings)
    sw.convert(group, path, resume=True, **settings)
    assert shards == [("b", n) for n in (5, 6, 7)]
    assert_everyone_reads(path / "b", values)


def test_overwrite_keeps_the_old_target_until_the_new_one_is_whole(tmp_path, source, path, shards):
    stored(path, counting((30,)), chunks=(1,), shards=(10,))
    before = files_in(path)
    interrupt(shards, f".{path.name}.shardwise-new", 2, source, path, overwrite=True, **LAYOUT)
    assert files_in(path) == before
    sw.convert(source, path, overwrite=True, resume=True, **LAYOUT)
    assert [number for _, number in shards] == [2, 3]
    assert_everyone_reads(path, VALUES)
    assert sorted(files_in(path)) == [*(f"c/{n}/0" for n in range(4)), "zarr.json"]
    assert sorted(os.listdir(tmp_path)) == [path.name, "in"]


def test_a_consolidated_group_above_learns_of_a_replacement(tmp_path, path):
    zarr.create_group(path).create_group("member").create_array("old", data=VALUES)
    with pytest.warns(UserWarning, match="Consolidated"):
        zarr.consolidate_metadata(path)
    sw.create_group(tmp_path / "source").create_array("new", data=VALUES)
    sw.convert(tmp_path / "source", path / "member", overwrite=True)
    members = zarr.open_group(path, mode="r", use_consolidated=True).members(max_depth=None)
    assert sorted(name for name, _ in members) == ["member", "member/new"]


def test_a_full_disk_is_named_and_the_job_goes_on_later(source, path, monkeypatch):
    stored(path, -VALUES)
    write_part, room = local.write_part, iter(range(5))

    def filling_up(fd, part):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write_part(fd, part)

    with monkeypatch.context() as patch:
        patch.setattr(local, "write_part", filling_up)
        with pytest.raises(sw.ShardwiseError, match=r"Cannot write .*No space left"):
            sw.convert(source, path, overwrite=True, **LAYOUT)
    assert_everyone_reads(path, -VALUES)
    sw.convert(source, path, overwrite=True, resume=True, **LAYOUT)
    assert_everyone_reads(path, VALUES)


def test_a_source_that_goes_away_is_not_taken_for_empty(tmp_path, source, path, monkeypatch):
    claim = Target.claim

    def unmounting(*arguments):
        source.rename(tmp_path / "elsewhere")
        return claim(*arguments)

    monkeypatch.setattr(Target, "claim", unmounting)
    with pytest.raises(OSError, match="is gone"):
        sw.convert(source, path, **LAYOUT)


def test_an_archive_is_one_file_and_resumes(tmp_path, source, shards):
    target = tmp_path / "My Data.ZIP"
    interrupt(shards, "contents", 3, source, target, **LAYOUT)
    assert not target.exists()
    assert_array_equal(sw.convert(source, target, resume=True, **LAYOUT)[...], VALUES)
    assert shards == [("contents", 3)]
    assert sorted(os.listdir(tmp_path)) == [target.name, "in"]
    with zipfile.ZipFile(target) as archive:
        assert archive.namelist() == ["zarr.json", *(f"c/{n}/0" for n in range(4))]
    assert_array_equal(zarr.open(zarr.storage.ZipStore(target, mode="r"), mode="r")[...], VALUES)

    sw.convert(target, tmp_path / "back", fsync=False)
    assert_everyone_reads(tmp_path / "back", VALUES)
    with pytest.raises(FileExistsError, match="use overwrite"):
        sw.convert(source, target)
    assert sw.convert(source, target, chunks=(4, 4), overwrite=True).chunks == (4, 4)


@pytest.mark.parametrize(
    ("target", "settings", "message"),
    [
        ("out.ozx", {}, r"use \.zip"),
        ("out", {"max_files": 1}, "max_files"),
        ("out", {"chunks": (3, 3), "shards": (4, 4)}, "no multiple"),
        ("out", {"compressors": "brotli"}, "not known"),
        ("out", {"memory": "lots"}, "not a size"),
        ("out", {"chunks": (20_000, 20_000), "memory": "100MB"}, r"needs .* GB of memory"),
    ],
)
def test_what_cannot_work_is_refused_before_writing(tmp_path, source, target, settings, message):
    with pytest.raises(ValueError, match=message):
        sw.convert(source, tmp_path / target, **settings)
    assert os.listdir(tmp_path) == ["in"]


def test_to_and_from_an_object_store(tmp_path, source, s3):
    remote = {"storage_options": s3.options}
    sw.create_array(s3.url, data=counting((30,)), chunks=(1,), shards=(10,), **remote)
    sw.convert(source, s3.url, overwrite=True, chunks=(8, 1), shards=(8, 4), memory=32, **remote)
    assert s3.keys() == ["c/0/0", "c/0/1", "zarr.json"]
    theirs = zarr.open_array(zarr.storage.ObjectStore(s3.obstore(), read_only=True), mode="r")
    assert_array_equal(theirs[...], VALUES)
    sw.convert(sw.open(s3.url, **remote), tmp_path / "back", chunks="keep", shards=(8, 8))
    assert_everyone_reads(tmp_path / "back", VALUES)


def test_an_archive_in_an_object_store(source, s3):
    archived = sw.convert(source, f"{s3.url}/data.zip", storage_options=s3.options)
    assert s3.keys() == ["data.zip"]
    assert_array_equal(archived[...], VALUES)


@pytest.mark.parametrize("shards", [None, (4, 4)])
@pytest.mark.parametrize("compressors", ["keep", "gzip"])
def test_from_a_web_server_that_cannot_list(tmp_path, path, http_server, shards, compressors):
    values = np.where(VALUES > 32, VALUES, 0)
    stored(tmp_path / "served", values, chunks=(2, 2), shards=shards)
    url = http_server.url_of(tmp_path / "served")
    sw.convert(url, path, compressors=compressors, **LAYOUT)
    assert_everyone_reads(path, values)
