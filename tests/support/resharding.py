"""Datasets to reshard, and ways to stop a run."""

import ctypes
import itertools
import os
import signal
import traceback
from contextlib import contextmanager
from pathlib import Path

import pytest
import zarr
from numpy.testing import assert_array_equal

import shardwise as sw
from shardwise.stores.local.store import LocalStore
from support.arrays import counting
from support.jobs import Stopped

# The new shards cut across the old chunks, so some old files serve two of them.
SETTINGS = {"chunks": (2, 2), "shards": (4, 6)}
VALUES = counting((10, 6), "u2")


def write_old(path, values=VALUES, chunks=(3, 3), zarr_format=2, **settings):
    zarr.create_array(path, data=values, chunks=chunks, zarr_format=zarr_format, **settings)
    return path


def write_group(path, zarr_format=2):
    """Two arrays with consolidated metadata, and a file that is not Zarr."""
    zarr.create_group(path, zarr_format=zarr_format, attributes={"title": "two arrays"})
    nested = {"name": "v2", "separator": "/"}
    write_old(path / "a", zarr_format=zarr_format, attributes={"unit": "K"})
    write_old(path / "b", VALUES[:4] + 1, (2, 6), zarr_format, chunk_key_encoding=nested)
    zarr.consolidate_metadata(path)
    (path / "a/notes.txt").write_text("mine")
    return path


def assert_is_the_group(path):
    group = zarr.open_group(path, mode="r")
    assert group.attrs["title"] == "two arrays"
    assert group["a"].attrs["unit"] == "K"
    assert_array_equal(group["a"][...], VALUES)
    assert_array_equal(group["b"][...], VALUES[:4] + 1)


def tree(folder):
    """Each file's bytes, and None for each folder."""
    paths = Path(folder).rglob("*")
    return {str(p.relative_to(folder)): p.read_bytes() if p.is_file() else None for p in paths}


@contextmanager
def one_task_a_wave():
    """Small data then takes the same steps as large data does."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("shardwise.tools.reshard.run._WAVE_BYTES_PER_NODE", 0)
        patch.setattr("shardwise.tools.reshard.run._MAX_WIDTH", 1)
        yield


def interrupt(path, at="c/1/0", **settings):
    """Run until the shard `at` is about to be written."""
    transaction = LocalStore.transaction

    def stop(store, key, **how):
        if key == at:
            raise Stopped
        return transaction(store, key, **how)

    with one_task_a_wave(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(LocalStore, "transaction", stop)
        patch.setattr("shardwise.tools.reshard.run._workers_of", lambda _: 1)
        with pytest.raises(Stopped):
            sw.reshard(path, **(settings or SETTINGS))
    return path


def forked(work):
    if not (child := os.fork()):
        try:
            work()
            os._exit(0)
        finally:
            traceback.print_exc()
            os._exit(1)
    return child


_TRACEME, _SYSCALL, _SETOPTIONS = 0, 24, 0x4200
_MARK_CALLS, _FOLLOW_THREADS, _ALL_THREADS = 1, 8, 0x40000000


def killed_at_system_call(number, work):
    """Whether `work`, in all its threads together, got as far as that call. Linux only."""
    ptrace = ctypes.CDLL(None).ptrace
    ptrace.argtypes = [ctypes.c_long] * 4

    def traced():
        os.setpgid(0, 0)
        assert ptrace(_TRACEME, 0, 0, 0) == 0, "This system forbids ptrace."
        signal.raise_signal(signal.SIGSTOP)
        work()

    thread, status = os.waitpid(child := forked(traced), 0)
    ptrace(_SETOPTIONS, child, 0, _MARK_CALLS | _FOLLOW_THREADS)
    calls, inside = itertools.count(), set()
    while thread != child or os.WIFSTOPPED(status):
        if os.WIFSTOPPED(status):
            if os.WSTOPSIG(status) == signal.SIGTRAP | 0x80:
                inside ^= {thread}
                if thread in inside and next(calls) == number:
                    os.kill(child, signal.SIGKILL)
            ptrace(_SYSCALL, thread, 0, 0)
        thread, status = os.waitpid(-child, _ALL_THREADS)
    assert status in (0, signal.SIGKILL)
    return bool(status)
