"""Assignments that cover many small shards, which the kernel commits by itself."""

import resource
import subprocess
import sys
from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path

import pytest
from numpy.testing import assert_array_equal
from support.arrays import assert_everyone_reads, counting, files_in, stored
from support.file_server import on_file_server, serve
from support.processes import run_python
from support.racing import FORKING, race_in_processes

import shardwise as sw
from shardwise.engine import stored_array, write

VALUES = counting((32, 36), "u2")
LAYOUT = {"chunks": (4, 4), "shards": (8, 8)}


@pytest.mark.parametrize("compressors", ["auto", None])
@pytest.mark.parametrize("layout", [LAYOUT, {"chunks": (8, 8), "shards": None}])
def test_they_store_the_bytes_that_the_one_commit_would(path, monkeypatch, layout, compressors):
    values, left = VALUES.copy(), []
    values[:8, :8] = values[12:16, 8:12] = 0
    settings = {"shape": values.shape, "dtype": "u2", "compressors": compressors, **layout}
    sw.create_array(path / "python", locking=False, **settings)[...] = values

    commit = write.commit_shard
    monkeypatch.setattr(write, "commit_shard", lambda *a: left.append(a[1]) or commit(*a))
    array = sw.create_array(path / "kernel", **settings)
    for written in (VALUES, values):
        left.clear()
        array[...] = written
        assert_array_equal(array[...], written)
    assert sorted(left) == [0, 4, 9, 14, 19]  # The empty one, and the ragged ones.
    assert files_in(path / "kernel") == files_in(path / "python")
    assert_everyone_reads(path / "kernel", values)


@FORKING
def test_a_refusal_by_the_system_is_named_and_leaves_nothing(path):
    array = stored(path, VALUES, **LAYOUT, compressors=None)
    before = files_in(path)

    def fail(_):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        with pytest.raises(OSError, match=r"c/\d/\d: File too large"):
            array[...] = 9999

    race_in_processes(fail, 1)
    assert files_in(path) == before


@pytest.mark.skipif(sys.platform != "linux", reason="the kernel writes shards only on Linux")
def test_a_rename_that_only_seems_to_fail_deletes_no_other_writers_lock(path):
    source = Path(__file__).parents[1] / "kernel/c/lost_reply.c"
    library, next_lock = path.with_name("lost_reply.so"), path.with_name("next")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)
    next_lock.touch()
    stored(path, VALUES, **LAYOUT)
    code = "import sys, shardwise as sw; sw.open(sys.argv[1], 'r+')[:, :32] += 1"
    run_python(code, path, LD_PRELOAD=str(library), NEXT_LOCK=str(next_lock))
    assert_array_equal(sw.open(path)[:, :32], VALUES[:, :32] + 1)
    # Nobody held it, so it was taken over and became the shard.
    assert sum(map(next_lock.samefile, path.glob("c/*/*"))) == 1
    assert sw.verify(path).leftovers == []


@FORKING
@pytest.mark.filterwarnings("ignore:.*TileWriter")
def test_they_exclude_writers_of_parts(path):
    sw.create_array(path, shape=(32, 32), dtype="u2", fsync=False, **LAYOUT)

    def work(number):
        array = sw.open(path, "r+", fsync=False)
        for step in range(1, 41):
            if number:
                array[::8, ::8] = 999
                continue
            array[...] = step
            assert (array[1::8] == step).all()

    race_in_processes(work, 3)
    assert sw.verify(path).leftovers == []


@pytest.mark.skipif(sys.platform != "linux", reason="the kernel writes shards only on Linux")
def test_a_thread_that_sees_no_ctrl_c_can_be_cancelled(path, monkeypatch):
    def cancel_once_begun():
        if (path / "c").exists():
            raise CancelledError

    values = counting((2100,), "u2") + 1
    array = sw.create_array(path, shape=2100, dtype="u2", chunks=1, shards=None, fsync=False)
    with ThreadPoolExecutor() as pool:
        with monkeypatch.context() as patch:
            patch.setattr(stored_array, "stop_if_cancelled", cancel_once_begun)
            with pytest.raises(CancelledError):
                pool.submit(array.__setitem__, ..., 9999).result()
        assert 0 < (array[...] == 9999).sum() < len(values)
        pool.submit(array.__setitem__, ..., values).result()
    assert_array_equal(array[...], values)


@on_file_server
def test_each_is_synced_with_its_folder(path):
    stored(path, VALUES[:, :32], **LAYOUT)
    server, calls = serve(path, 0), []
    for fsync in (False, True):
        array = sw.open(path, "r+", fsync=fsync)
        server.count_anew()
        array[...] = 7
        calls.append(server.calls)
    assert calls == [4 * 16, 7 * 16]  # Syncing the file, and opening and syncing its folder.
