"""Wherever a kill or a full disk falls, nothing opens wrongly, and the same call finishes."""

import errno
import itertools
import json
import os
import shutil
import signal
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal
from support.arrays import assert_everyone_reads
from support.racing import FORKING
from support.resharding import (
    SETTINGS,
    VALUES,
    assert_is_the_group,
    forked,
    interrupt,
    killed_at_system_call,
    one_task_a_wave,
    tree,
    write_group,
    write_old,
)

import shardwise as sw
from shardwise.jobs.cluster import Permit
from shardwise.jobs.shard_log import ShardLog
from shardwise.stores.base import Access
from shardwise.stores.local.store import LocalStore
from shardwise.tools.reshard import metadata
from shardwise.tools.reshard.rewrite import Rewrite
from shardwise.tools.reshard.run import Resharding
from shardwise.tools.reshard.waves import Schedule

pytestmark = [FORKING, pytest.mark.filterwarnings("ignore:Consolidated metadata")]


def each_stop(zarr_format, tmp_path, steps, stops):
    """`stops(step, work)` tells whether it stopped the work."""
    original, path = write_group(tmp_path / "original", zarr_format), tmp_path / "data"
    with one_task_a_wave():
        sw.reshard(shutil.copytree(original, path), **SETTINGS)
        assert_is_the_group(path)
        finished = tree(path)
        for count, step in enumerate(steps):  # noqa: B007
            shutil.rmtree(path)
            shutil.copytree(original, path)
            if not stops(step, lambda: sw.reshard(path, **SETTINGS)):
                break
            with suppress(FileNotFoundError):
                assert_is_the_group(path)
            for name, values in [("a", VALUES), ("b", VALUES[:4] + 1)]:
                with suppress(FileNotFoundError):
                    assert_array_equal(sw.open(path / name)[...], values)
            sw.reshard(path, **SETTINGS)
            assert tree(path) == finished, step
    print(count, "stops")
    assert count > 4


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_kill_at_every_system_call(zarr_format, tmp_path, sized):
    each_stop(zarr_format, tmp_path, itertools.count(0, sized(277, 1)), killed_at_system_call)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_disk_that_is_full_from_any_moment_on(zarr_format, tmp_path, sized):
    def fills_at(step, work):
        steps = itertools.count()

        def failing(call):
            def guarded(*arguments):
                if next(steps) >= step:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                return call(*arguments)

            return guarded

        with pytest.MonkeyPatch.context() as patch:
            for name in ("write", "mkdir", "rename", "replace", "fsync"):
                patch.setattr(os, name, failing(getattr(os, name)))
            try:
                work()
            except sw.ShardwiseError as error:
                return "No space left" in str(error) or pytest.fail(str(error))
        return False

    each_stop(zarr_format, tmp_path, itertools.count(0, sized(11, 1)), fills_at)


def test_kills_at_random_moments(tmp_path, sized):
    """Most runs go on from a killed one, with another budget and so with other tasks."""
    random, path, kills, rounds = np.random.default_rng(0), tmp_path / "data", 0, 0
    values = random.integers(1, 999, (sized(4, 24), 500, 500), "u2")
    values[:, 100:350, :250] = 0
    layout = {"chunks": (1, 64, 64), "shards": (1, 256, 256)}
    originals = [
        write_old(tmp_path / "v2", values, (2, 100, 125)),
        write_old(tmp_path / "v3", values, (2, 50, 50), 3, shards=(4, 150, 300)),
    ]
    start = time.monotonic()
    sw.reshard(shutil.copytree(originals[0], path), **layout)
    seconds, names = time.monotonic() - start, tree(path).keys()
    while kills < sized(6, 200):
        shutil.rmtree(path)
        shutil.copytree(originals[rounds % 2], path)
        for attempt in itertools.count(1):
            memory = random.choice(["1GB", "300kB"])
            child = forked(lambda: sw.reshard(path, memory=memory, **layout))  # noqa: B023
            time.sleep(random.uniform(0, seconds * attempt / 6))
            os.kill(child, signal.SIGKILL)
            if (status := os.waitpid(child, 0)[1]) != signal.SIGKILL:
                break
            kills += 1
        assert status == 0
        assert_everyone_reads(path, values)
        assert tree(path).keys() == names
        rounds += 1
    print(kills, "kills in", rounds, "runs")


def test_what_a_deletion_relies_on_is_synced_before_it(path, monkeypatch):
    """A crash of the machine loses what is not synced, which no kill can show."""
    write_old(path)
    unsynced, synced, deleted = set(), set(), []
    fsync, replace, unlink = os.fsync, os.replace, os.unlink

    def on_fsync(fd):
        fsync(fd)
        synced.add(name := os.readlink(f"/proc/self/fd/{fd}"))
        unsynced.discard(name)

    def on_replace(old, new):
        synced.remove(old)
        replace(old, new)
        unsynced.add(os.path.dirname(new))

    def on_unlink(file):
        if (name := os.path.basename(file))[0].isdigit():
            row = 3 * int(name[0])
            assert not unsynced
            assert not list(path.glob(".z*"))
            assert all((path / f"c/{y // 4}/0").exists() for y in (row, min(row + 2, 9)))
            assert json.loads((path / ".shardwise-job.json").read_text())["shards"]["old/"]
            deleted.append(name)
        unlink(file)
        if name == ".zattrs":
            unsynced.add(str(path))

    monkeypatch.setattr("shardwise.jobs.journal.Journal._keep_saving", lambda *_: None)
    monkeypatch.setattr(Schedule, "depth", property(lambda s: 1, lambda *_: None), False)
    for name, spy in [("fsync", on_fsync), ("replace", on_replace), ("unlink", on_unlink)]:
        monkeypatch.setattr(os, name, spy)
    with one_task_a_wave():
        sw.reshard(path, **SETTINGS)
    assert len(deleted) == 8


@pytest.mark.parametrize("layout", [SETTINGS, {"chunks": "keep", "compressors": "keep"}], ids=str)
def test_a_task_that_outlives_its_run_stores_nothing(layout, path, monkeypatch):
    """On a cluster it may go on after the next run has deleted its sources."""
    tasks, run, permit = [], Rewrite.run, Permit(LocalStore(str(path), Access()), "withdrawn")
    monkeypatch.setattr(Rewrite, "run", lambda *task: tasks.append(task) or run(*task))
    sw.reshard(write_old(path), **layout)
    for rewrite, number, _ in tasks:
        with pytest.raises(sw.ShardwiseError, match="does not see the job"):
            run(rewrite, number, ShardLog({}, {}, permit.check))
    assert_everyone_reads(path, VALUES)


@pytest.mark.parametrize("before_any_change", [True, False])
def test_what_is_written_while_the_data_opens_stays(before_any_change, path, monkeypatch):
    def fail(*_):
        raise KeyboardInterrupt

    write_old(path)
    with monkeypatch.context() as patch:
        if before_any_change:
            patch.setattr(metadata, "withdraw", fail)
        else:
            patch.setattr("shardwise.jobs.journal.Journal.delete", fail)
        with pytest.raises(KeyboardInterrupt):
            sw.reshard(path, **SETTINGS)
    zarr.open_array(path, mode="r+").append(VALUES)
    sw.reshard(path, **SETTINGS)
    assert_everyone_reads(path, np.concatenate([VALUES, VALUES]))


@pytest.mark.parametrize(("zarr_format", "made_as"), [(2, 2), (2, 3), (3, 3)])
@pytest.mark.parametrize("step", ["move_aside", "tidy", "publish"])
def test_nodes_that_a_program_makes_meanwhile_do_not_pass_for_the_data(
    step, zarr_format, made_as, path, monkeypatch
):
    """A pipeline that finds nothing there may create its arrays and groups again."""

    def fail(*_):
        raise KeyboardInterrupt

    write_group(path, zarr_format)
    with monkeypatch.context() as patch:
        patch.setattr(metadata, step, fail)
        with pytest.raises(KeyboardInterrupt):
            sw.reshard(path, **SETTINGS)
    zarr.open_group(path, mode="a", zarr_format=made_as).attrs["title"] = "made again"
    for name in "ab":
        zarr.open_array(path / name, mode="a", shape=(2, 2), dtype="f4", zarr_format=made_as)
    sw.reshard(path, **SETTINGS)
    assert_is_the_group(path)
    assert not list(path.rglob(".*"))


@pytest.mark.parametrize(("made_as", "key", "row"), [(2, "3.0", 3), (3, "c/0/0", 0)])
def test_files_that_such_a_program_overwrites_are_named(made_as, key, row, path):
    sound = (interrupt(write_old(path)) / key).read_bytes()
    time.sleep(0.02)  # Files' times go in steps.
    made = zarr.create_array(path, shape=(4, 1), chunks=(1, 1), dtype="u1", zarr_format=made_as)
    made[row] = 1
    with pytest.raises(sw.ShardwiseError, match=f"wrote over .*{key}.*delete"):
        sw.reshard(path, **SETTINGS)
    (path / key).write_bytes(sound)
    (path / {2: ".zarray", 3: "zarr.json"}[made_as]).unlink()
    assert_array_equal(sw.reshard(path, **SETTINGS)[...], VALUES)


@pytest.mark.parametrize(
    ("step", "name"), [("tidy", "kept"), ("publish", "kept"), ("publish", "a")]
)
def test_overwritten_shards_are_named_in_any_array_and_stage(step, name, path, monkeypatch):
    def fail(*_):
        raise KeyboardInterrupt

    sw.create_array(write_group(path, 3) / "kept", data=VALUES, **SETTINGS)
    with monkeypatch.context() as patch:
        patch.setattr(metadata, step, fail)
        with pytest.raises(KeyboardInterrupt):
            sw.reshard(path, **SETTINGS)
    sound = (path / name / "c/0/0").read_bytes()
    time.sleep(0.02)
    zarr.create_array(path / name, data=np.ones((1, 1)))
    with pytest.raises(sw.ShardwiseError, match=f"wrote over .*{name}/c/0/0.*delete"):
        sw.reshard(path, **SETTINGS)
    (path / name / "c/0/0").write_bytes(sound)
    (path / name / "zarr.json").unlink()
    assert_array_equal(sw.reshard(path, **SETTINGS)[name][...], VALUES)


def test_what_is_written_to_a_published_member_stays(path, monkeypatch):
    def write_and_fail(*arguments):
        write_members(*arguments)
        raise KeyboardInterrupt

    write_members = metadata.write_members
    with monkeypatch.context() as patch:
        patch.setattr(metadata, "write_members", write_and_fail)
        with pytest.raises(KeyboardInterrupt):
            sw.reshard(write_group(path), **SETTINGS)
    time.sleep(0.02)
    zarr.open_array(path / "a", mode="r+")[...] = VALUES + 1
    assert_array_equal(sw.reshard(path, **SETTINGS)["a"][...], VALUES + 1)


@pytest.mark.parametrize(
    ("chunks", "shards", "free_shards"),
    [
        ((1, 256, 256), (1, 512, 1024), 10**4),
        ((1, 256, 256), (1, 512, 1024), 2),
        ((4, 256, 256), (1, 256, 512), 10**4),
    ],
    ids=["gathering", "gathering on a full disk", "splitting"],
)
def test_one_array_needs_room_for_few_shards(chunks, shards, free_shards, path, monkeypatch, sized):
    """The use of the disk is measured at the end of each task, where it peaks."""
    shape = sized((4, 1024, 4096), (32, 8192, 8192))
    chunks, shards = (np.multiply(n, sized(1, (1, 4, 4))).tolist() for n in (chunks, shards))
    plane = np.random.default_rng(0).integers(0, 1 << 16, shape[1:], "u2")
    old = {"chunks": chunks, "shards": None, "compressors": None, "fsync": False}
    sw.create_array(path, data=np.broadcast_to(plane, shape), **old)
    uses, planned, check_room, run = [], [], Resharding.check_room, Rewrite.run

    def used():
        total = 0
        for file in path.rglob("*"):
            with suppress(FileNotFoundError):
                total += 512 * file.stat().st_blocks
        return total

    before, free = used(), int(free_shards * 2 * np.prod(shards))
    usage = shutil.disk_usage(path)._replace(free=free)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    monkeypatch.setattr(
        Resharding, "check_room", lambda r: check_room(r) or planned.append(r.needed)
    )
    monkeypatch.setattr(Rewrite, "run", lambda *given: run(*given) or uses.append(used()))
    monkeypatch.setattr("shardwise.tools.reshard.run._MAX_WIDTH", 4)
    new = sw.reshard(path, chunks=(1, 256, 256), shards=shards, compressors="crc32c")
    extra = max(uses) - before
    print(f"{before:,} bytes took {extra:,} more; the plan said {planned[0]:,.0f}")
    assert 0 < extra <= planned[0] <= min(free, before / sized(3, 20))
    assert_array_equal(new[-1], plane)
    shutil.rmtree(path)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_journal_of_version_1_is_finished(zarr_format, path):
    shutil.copytree(Path(__file__).parent / f"fixtures/version-1-from-v{zarr_format}.zarr", path)
    sw.reshard(path, **SETTINGS)
    assert_is_the_group(path)
    assert sw.verify(path).ok
