"""Whatever stops a write, each shard is wholly old or wholly new, and the next writer goes on."""

import errno
import itertools
import multiprocessing
import os
import resource
import signal
import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.arrays import assert_everyone_reads, counting, files_in, stored
from support.racing import FORKING, race_in_processes

import shardwise as sw

pytestmark = [FORKING, pytest.mark.filterwarnings("ignore:.*TileWriter")]

OLD = counting((5, 70), "u2")
LAYOUT = {"chunks": (1, 16), "shards": (5, 80)}
# Every call by which a write changes the disk.
STEPS = ("mkdir", "open", "ftruncate", "write", "copy_file_range", "fsync", "replace", "unlink")


def interrupt(monkeypatch, step, action):
    """Run `action` in place of the step of this number."""
    steps = itertools.count()

    def counted(call):
        return lambda *given, **named: action() if next(steps) == step else call(*given, **named)

    for name in STEPS:
        if hasattr(os, name):
            monkeypatch.setattr(os, name, counted(getattr(os, name)))


def killed_at(step, work):
    """Whether `work` got as far as that step."""

    def run():
        interrupt(pytest.MonkeyPatch(), step, lambda: os.kill(os.getpid(), signal.SIGKILL))
        work()

    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    child.join()
    assert child.exitcode in (0, -signal.SIGKILL)
    return child.exitcode != 0


def test_kills_at_random_moments_lose_nothing(path, sized):
    context, random = multiprocessing.get_context("fork"), np.random.default_rng(0)
    noise = random.integers(0, 1000, (2, 64, 256), "i4")
    array = stored(path, noise, chunks=(2, 8, 64), shards=(2, 32, 256))
    returned = context.RawValue("i", 0)

    def keep_writing(started):
        for n in itertools.count(first := returned.value + 1):
            array[0] = noise[0] + n
            returned.value = n
            if n == first:
                started.send(None)

    for _ in range(sized(30, 200)):
        listening, started = context.Pipe(duplex=False)
        writer = context.Process(target=keep_writing, args=(started,))
        writer.start()
        listening.recv()
        time.sleep(random.uniform(0, 0.015))
        writer.kill()
        writer.join()
        assert writer.exitcode == -signal.SIGKILL

        added = array[...] - noise
        assert_array_equal(added[1], 0)
        for shard in np.split(added[0], 2):
            assert set(np.unique(shard)) in ({returned.value}, {returned.value + 1})
    assert returned.value > 0
    array[...] = noise
    assert_everyone_reads(path, noise)
    assert set(files_in(path)) == {"zarr.json", "c/0/0/0", "c/0/1/0"}


@pytest.mark.parametrize("locking", [True, False])
@pytest.mark.parametrize("sel", [np.s_[1:3, 20:40], np.s_[...]])
def test_a_kill_before_each_step(path, sel, locking):
    array, new = stored(path, OLD, **LAYOUT), OLD.copy()
    new[sel] = 9999
    writer, outcomes = sw.open(path, "r+", locking=locking), []
    while killed_at(len(outcomes), lambda: writer.__setitem__(sel, 9999)):
        outcomes.append(array[1, 20] == 9999)
        assert_array_equal(array[...], new if outcomes[-1] else OLD)
        array[...] = OLD
    assert outcomes == sorted(outcomes)
    assert set(outcomes) == {False, True}


def test_a_kill_at_each_step_of_an_overwrite_never_mixes_two_arrays(path):
    def overwrite():
        sw.create_array(path, shape=OLD.shape, dtype="u2", overwrite=True, **LAYOUT)

    for step in itertools.count():
        stored(path, OLD, **LAYOUT, attributes={"old": True}, overwrite=True)
        if not killed_at(step, overwrite):
            break
        if (path / "zarr.json").exists():
            assert_array_equal(sw.open(path)[...], OLD if sw.open(path).attrs else 0)
    assert step > 10


@pytest.mark.parametrize("locking", [True, False])
def test_a_full_disk_at_each_step(path, locking):
    def no_space():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    array, new = stored(path, OLD, **LAYOUT), OLD.copy()
    new[2] = 9999
    writer = sw.open(path, "r+", locking=locking)
    for step in itertools.count():
        with pytest.MonkeyPatch.context() as patch:
            interrupt(patch, step, no_space)
            try:
                writer[2] = 9999
                break
            except sw.ShardwiseError as error:
                failure = error
        assert failure.errno == errno.ENOSPC
        assert f"{path}/c/0/0" in str(failure)
        assert_array_equal(array[...], new if array[2, 0] == 9999 else OLD)
        array[...] = OLD
        assert set(files_in(path)) == {"zarr.json", "c/0/0"}
    assert step > 5
    assert_everyone_reads(path, new)


def test_a_real_refusal_by_the_system_midway_through_a_file(path):
    array = stored(path, OLD, **LAYOUT, compressors=None)
    before = files_in(path)

    def write(_):
        resource.setrlimit(resource.RLIMIT_FSIZE, (300, 300))
        with pytest.raises(OSError, match="c/0/0: File too large"):
            array[2] = 9999
        with pytest.raises(OSError, match=r"zarr\.json: File too large"):
            array.attrs["x"] = 1

    race_in_processes(write, 1)
    assert files_in(path) == before


def test_a_torn_shard_is_an_error_until_it_is_written_whole(path):
    array = stored(path, OLD, **LAYOUT)
    os.truncate(path / "c/0/0", (path / "c/0/0").stat().st_size // 2)
    (path / "c/0/0.__lock").write_bytes(b"what a dead writer left" * 1000)
    for use in (lambda: array[0, 0], lambda: array.__setitem__(0, 1)):
        with pytest.raises(sw.CorruptDataError, match="c/0/0"):
            use()
    array[...] = OLD
    assert_everyone_reads(path, OLD)


def test_a_sources_failure_is_not_blamed_on_the_target(path):
    class Unplugged:
        shape, dtype = OLD.shape, OLD.dtype

        def __getitem__(self, box):
            raise FileNotFoundError(errno.ENOENT, "No such file", "camera.raw")

    with pytest.raises(FileNotFoundError, match=r"camera\.raw"):
        stored(path, Unplugged(), **LAYOUT)
