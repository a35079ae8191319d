"""Every write that returned is there, whoever else was writing."""

import itertools
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.arrays import assert_everyone_reads, counting, files_in, open_tensorstore, stored
from support.racing import FORKING, race_in_processes, race_in_threads

import shardwise as sw
from shardwise.group import store_of
from shardwise.stores.base import Conflict

pytestmark = [FORKING, pytest.mark.filterwarnings("ignore:.*TileWriter")]
BZ2 = {"name": "numcodecs.bz2", "configuration": {"level": 1}}
in_both_ways = pytest.mark.parametrize("race", [race_in_threads, race_in_processes])


def empty(path, shape, chunks, shards, **settings):
    return sw.create_array(
        path, shape=shape, dtype="i4", chunks=chunks, shards=shards, fsync=False, **settings
    )


@in_both_ways
@pytest.mark.parametrize("tile", [10, 7])
def test_disjoint_tiles_that_share_shards(tmp_path, race, tile):
    values, sides = counting((60, 60)), [slice(at, at + tile) for at in range(0, 60, tile)]
    tiles = list(itertools.product(sides, sides))
    arrays = [empty(tmp_path / str(n), (60, 60), (10, 10), (30, 30)) for n in range(20)]

    def write(worker):
        for array, box in itertools.product(arrays, tiles[worker::4]):
            array[box] = values[box]

    race(write, 4)
    for array in arrays:
        assert_array_equal(array[...], values)


def test_the_first_writers_of_a_folder(path):
    """Each has found the shard absent before it holds the lock."""
    store = store_of(array := empty(path, (2, 2), (1, 1), (2, 2)))
    with store.transaction("c/0/0") as commit:
        array[0, 0] = 1
        with pytest.raises(Conflict):
            commit([b"made from nothing"], None)
    assert array[0, 0] == 1


def test_all_data_in_the_creating_call(path):
    stored(path, counting((60, 60)), chunks=(10, 10), shards=(30, 30))
    assert_everyone_reads(path, counting((60, 60)))


def test_8_processes_make_200_writes_each_within_shared_chunks(path):
    values = counting((8, 200, 3)).transpose(2, 0, 1).reshape(24, 200)
    array = empty(path, values.shape, (8, 10), (16, 100))

    def write(worker):
        for column in np.random.default_rng(worker).permutation(200):
            array[worker::8, column] = values[worker::8, column]

    race_in_processes(write, 8)
    assert_everyone_reads(path, values)
    assert not [key for key in files_in(path) if "__" in key]


@in_both_ways
def test_emptying_a_shard_spares_what_others_write(path, race):
    array = empty(path, (4,), (1,), (4,))

    def toggle(worker):
        for value in range(1, 60):
            array.delete_chunks([(worker,)])
            assert array[worker] == 0
            array[worker] = value
            assert array[worker] == value

    race(toggle, 4)
    assert_array_equal(array[...], 59)


def test_racing_tensorstore(path):
    values = counting((4, 100))
    ours, theirs = empty(path, values.shape, (2, 10), (4, 100)), open_tensorstore(path)

    def write(row):
        for column in range(100):
            (theirs if row % 2 else ours)[row, column] = values[row, column]

    race_in_threads(write, 4)
    assert_everyone_reads(path, values)


@in_both_ways
def test_attributes(path, race):
    empty(path, (4,), (1,), (4,))

    def note(worker):
        attrs = sw.open(path, "r+", fsync=False).attrs
        for n in range(25):
            attrs[f"{worker}-{n}"] = n

    race(note, 4)
    assert sw.open(path).attrs == {f"{worker}-{n}": n for worker in range(4) for n in range(25)}


@in_both_ways
@pytest.mark.parametrize(
    "layout",
    [
        {"chunks": (4, 2), "shards": (8, 4)},
        {"chunks": (5, 3), "shards": None},
        {"chunks": (4, 2), "shards": (8, 4), "compressors": BZ2},
    ],
)
@pytest.mark.filterwarnings("ignore:Numcodecs")
def test_appends_each_get_their_own_rows(path, race, layout):
    array = empty(path, (0, 3), **layout)
    blocks = counting((4, 15, 3, 3))

    def append(worker):
        for block in blocks[worker]:
            array.append(block)
            array.attrs[str(worker)] = int(block[0, 0])

    race(append, 4)
    found = sw.open(path)[...].reshape(-1, 3, 3)
    assert_array_equal(found[np.argsort(found[:, 0, 0])], blocks.reshape(-1, 3, 3))
    assert sw.open(path).attrs == {str(n): blocks[n, -1, 0, 0] for n in range(4)}


def test_a_writer_that_knows_an_older_shape_spares_appended_rows(path):
    old = stored(path, counting((3, 4)), chunks=(4, 4), shards=(8, 4))
    sw.open(path, "r+").append(np.full((4, 4), 7))
    old[...] = 0
    assert_array_equal(sw.open(path)[:, 0], [0, 0, 0, 7, 7, 7, 7])


@in_both_ways
def test_jobs_race_to_create_what_they_write(tmp_path, race):
    def job(worker):
        for n in range(15):
            plate = sw.create_group(tmp_path / str(n), exist_ok=True, fsync=False)
            settings = {"shape": (6,), "dtype": "i4", "chunks": (1,), "shards": (6,)}
            plate.create_array("B/03/0", **settings, exist_ok=True)[worker] = worker + 1

    race(job, 6)
    for n in range(15):
        assert_array_equal(sw.open(tmp_path / str(n))["B/03/0"][...], counting((6,)))


def test_without_exist_ok_exactly_one_creator_wins(path):
    def create(worker):
        try:
            sw.create_group(path, attributes={"by": worker})
        except FileExistsError:
            return None
        return worker

    with ThreadPoolExecutor(8) as pool:
        [winner] = set(pool.map(create, range(8))) - {None}
    assert sw.open(path).attrs["by"] == winner


def test_a_reader_sees_one_version_of_a_shard_and_never_an_older_one(path):
    array, rounds = empty(path, (32, 32), (4, 4), (32, 32)), 150

    def version(n):
        """Chunks change in size and come and go, so that every version has another index."""
        values = np.random.default_rng(n).integers(0, 1 << (n % 30 + 1), (32, 32))
        values[4 * (n % 8) :][:4], values[0, 0] = 0, n
        return values if n else np.zeros_like(values)

    def work(worker):
        seen = 0
        while seen < rounds:
            if worker == 0:
                array[...] = version(seen := seen + 1)
            else:
                values = array[...]
                assert values[0, 0] >= seen
                assert_array_equal(values, version(seen := values[0, 0]))

    race_in_processes(work, 3)


def test_a_child_forked_during_a_write_neither_keeps_nor_frees_the_lock(path):
    array, context = empty(path, (2,), (1,), (2,)), multiprocessing.get_context("fork")
    started, array[0] = context.Event(), 1

    def write():
        started.set()
        array[1] = 2

    child = context.Process(target=write)
    with store_of(array).transaction("c/0"):
        child.start()
        started.wait()
        child.join(0.3)
        assert child.is_alive()
    child.join(60)
    assert_array_equal(array[...], [1, 2])
