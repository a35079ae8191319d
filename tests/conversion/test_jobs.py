"""A conversion after kill -9, and on a cluster that loses a worker."""

import logging
import os
import signal
import subprocess
import sys
import textwrap
import tracemalloc
from pathlib import Path

import pytest
from distributed import Client, LocalCluster
from support.arrays import assert_everyone_reads, counting, files_in, stored
from support.commands import shardwise

import shardwise as sw
from shardwise.jobs.runner import Job
from shardwise.nodes.documents import JOURNAL_KEY

VALUES = counting((24, 8))
LAYOUT = {"chunks": (1, 4), "shards": (1, 8)}


@pytest.fixture
def source(tmp_path):
    stored(tmp_path / "source", VALUES, chunks=(1, 8), shards=None)
    return tmp_path / "source"


@pytest.fixture(scope="module")
def client():
    settings = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with LocalCluster(n_workers=2, **settings) as cluster, Client(cluster) as client:
        yield client


def test_resume_after_kill_9_redoes_only_unfinished_shards(source, path):
    code = f"""
        import json, os, pathlib, sys, time
        import shardwise as sw
        from shardwise.copying import plan
        from shardwise.stores.local import commit as local

        write_part, journal = local.write_part, pathlib.Path(sys.argv[2], {JOURNAL_KEY!r})

        def die_within_a_shard(fd, part):
            write_part(fd, part)
            if "/c/10/" in os.readlink(f"/proc/self/fd/{{fd}}"):
                while list(json.loads(journal.read_text())["shards"].values()) != [[0, 10]]:
                    time.sleep(0.01)
                os.kill(os.getpid(), 9)

        local.write_part, plan.shard_workers = die_within_a_shard, lambda _: 1
        sw.convert(*sys.argv[1:], **{LAYOUT})
    """
    killed = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code), source, path], timeout=100
    )
    assert killed.returncode == -signal.SIGKILL
    assert "c/10/0.__lock" in files_in(path)
    inodes = [(path / f"c/{n}/0").stat().st_ino for n in range(10)]

    assert shardwise("convert", source, path, "--chunks=1,4", "--shards=1,8", "--resume").code == 0
    assert [(path / f"c/{n}/0").stat().st_ino for n in range(10)] == inodes
    assert set(files_in(path)) == {"zarr.json", *(f"c/{n}/0" for n in range(24))}
    assert_everyone_reads(path, VALUES)


def test_a_worker_that_is_killed_midway_loses_nothing(tmp_path, source, path, client, monkeypatch):
    # Dask's record of a lost result can be malformed, which under pytest alone is an error.
    monkeypatch.setattr(logging.getLogger("distributed.scheduler"), "disabled", True)

    def arm(marker):
        from shardwise.copying import passes

        copy_shard = passes.copy_shard

        def dying(target, number, read, *rest):
            def read_or_die(box):
                if number == 12 and not os.path.exists(marker):
                    Path(marker).write_text(str(os.getpid()))
                    os.kill(os.getpid(), signal.SIGKILL)
                return read(box)

            copy_shard(target, number, read_or_die, *rest)

        passes.copy_shard = dying
        return os.getpid()

    workers = client.run(arm, str(tmp_path / "killed")).values()
    sw.convert(source, path, scheduler=client, **LAYOUT)
    assert int((tmp_path / "killed").read_text()) in workers
    assert set(files_in(path)) == {"zarr.json", *(f"c/{n}/0" for n in range(24))}
    assert_everyone_reads(path, VALUES)


def test_the_command_stages_and_coarsens_on_a_cluster(tmp_path, source, path, client):
    flags = ["--chunks=6,1", "--shards=24,1", "--memory=96", "--levels=2"]
    assert "2 passes" in shardwise("convert", source, path, *flags, "--dry-run").out
    assert shardwise("convert", source, tmp_path / "local", *flags).code == 0
    outcome = shardwise("convert", source, path, *flags, "--scheduler", client.scheduler.address)
    assert outcome.code == 0, outcome.err
    assert_everyone_reads(path / "0", VALUES)
    assert_everyone_reads(path / "1", sw.open(tmp_path / "local" / "1")[...])


def test_a_workers_error_reaches_the_user(source, path, client):
    (source / "c/5/0").write_bytes(b"damaged")
    with pytest.raises(sw.CorruptDataError, match="'c/5/0'"):
        sw.convert(source, path, scheduler=client, **LAYOUT)


def test_the_driver_holds_nothing_for_each_of_a_million_shards(
    tmp_path, path, monkeypatch, http_server
):
    # A web server cannot be listed, so every shard is a task.
    sw.create_array(tmp_path / "vast", shape=(10**6, 8), dtype="u1", chunks=(1, 8), shards=None)
    source, counts = sw.open(http_server.url_of(tmp_path / "vast")), []
    monkeypatch.setattr(Job, "run", lambda *args: counts.append(args[3]))
    sw.convert(source, tmp_path / "imports", **LAYOUT)
    tracemalloc.start()
    sw.convert(source, path, **LAYOUT)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert counts == [10**6] * 2
    assert peak < 10**6
