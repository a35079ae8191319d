"""Jobs that race to create one array from data, and then write to it."""

import os
import signal
import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.arrays import counting, files_in
from support.racing import FORKING, race_in_processes, race_in_threads

import shardwise as sw
from shardwise.jobs import target as targets

pytestmark = FORKING

VALUES = counting((4, 6))
SETTINGS = {"chunks": (1, 3), "shards": (4, 3), "exist_ok": True, "fsync": False}


class Source:
    """Runs `pause` before it gives a shard's values."""

    shape, dtype = VALUES.shape, VALUES.dtype

    def __init__(self, pause):
        self.pause = pause

    def __getitem__(self, box):
        if VALUES[box].size > 1:
            self.pause()
        return VALUES[box]


def create_and_write(target, row, **settings):
    slow = Source(lambda: time.sleep(0.2))
    array = sw.create_array(target, data=slow, **SETTINGS, **settings)
    assert_array_equal(array[row], VALUES[row])
    array[row, 1:] = -1


def assert_nothing_lost(array):
    assert_array_equal(array[...], np.where(np.arange(6), -1, VALUES))


@pytest.mark.parametrize("race", [race_in_threads, race_in_processes])
def test_the_data_never_covers_what_a_racing_job_wrote(path, race):
    race(lambda row: create_and_write(path, row), 4)
    assert_nothing_lost(sw.open(path))
    assert set(files_in(path)) == {"zarr.json", "c/0/0", "c/0/1"}


def test_nor_in_a_bucket(s3):
    race_in_processes(lambda row: create_and_write(s3.url, row, storage_options=s3.options), 4)
    assert_nothing_lost(sw.open(s3.url, storage_options=s3.options))


@pytest.mark.parametrize("locking", [True, False])
def test_what_a_killed_creator_left_is_not_taken_for_the_array(path, locking, monkeypatch):
    monkeypatch.setattr(targets, "_PATIENCE_SECONDS", 0.1)
    if not (child := os.fork()):
        deadly = Source(lambda: os.kill(os.getpid(), signal.SIGKILL))
        try:
            sw.create_array(path, data=deadly, **SETTINGS)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL
    with pytest.raises(FileExistsError, match="unfinished job"):
        sw.create_array(path, data=VALUES, locking=locking, **SETTINGS)
