"""Reads where each call waits: how many are in flight, and what failures leave. All on one core."""

import errno
import gc
import os
import shutil
import signal
import threading
import time
from contextlib import suppress
from unittest import mock

import numcodecs
import numpy as np
import psutil
import pytest
import zarr
from numpy.testing import assert_array_equal
from support.file_server import before_each_read, on_file_server, serve

import shardwise as sw
from shardwise.array import stored_of
from shardwise.copying import raw_chunks

VALUES = np.arange(1, 1 + 128 * 128, dtype="u2").reshape(128, 128)
LAYOUT = {"chunks": (4, 4), "shards": (8, 8)}
SHARDS = 256


def store(path, values=VALUES, **layout):
    return sw.create_array(path, data=values, fsync=False, **LAYOUT | layout)


def open_files():
    return sorted(file.path for file in psutil.Process().open_files())


def assert_threads_end(count):
    for _ in range(600):
        if psutil.Process().num_threads() <= count:
            return
        time.sleep(0.05)
    raise AssertionError("threads were left behind")


@on_file_server
def test_reads_keep_dozens_of_calls_in_flight(path):
    sharded, unsharded = store(path / "a"), store(path / "b", chunks=(8, 8), shards=None)
    absent = sw.create_array(path / "c", shape=VALUES.shape, dtype="u2", **LAYOUT)
    origins = np.mgrid[:128:8, :128:8].reshape(2, -1).T
    server = serve(path, 0.005)  # Only their latency tells these arrays that they lie on a server.
    for array, values, calls in [(sharded, VALUES, 3), (unsharded, VALUES, 2), (absent, 0, 5)]:
        server.count_anew()
        assert_array_equal(array[...], values)
        assert server.most_in_flight >= 24
        assert server.calls <= calls * SHARDS + 16
    for read in (
        lambda: sharded.read_crops(origins, (3, 3)),
        lambda: sharded.vindex[tuple(origins.T)],
        lambda: sharded.explain(...),
    ):
        server.count_anew()
        read()
        assert server.most_in_flight >= 24
        assert server.calls <= 3 * SHARDS


@on_file_server
def test_no_job_takes_a_round_trip_for_each_file(path):
    group = sw.create_group(path / "group", fsync=False)
    array = group.create_array("a", data=VALUES, **LAYOUT)
    store(path / "files", chunks=(8, 8), shards=None)
    sw.build_stats(array, over=[(0,)])
    server = serve(path, 0.002)
    quick = {"shards": VALUES.shape, "fsync": False}
    jobs = {
        "convert": lambda: sw.convert(path / "files", path / "1", chunks=(16, 16), **quick),
        "repack": lambda: sw.convert(path / "files", path / "2", chunks=(8, 8), **quick),
        "regroup": lambda: sw.convert(path / "group/a", path / "3", chunks=(4, 4), **quick),
        "verify": lambda: sw.verify(path / "group/a"),
        "pack": lambda: sw.pack(path / "group/a", path / "a.zip"),
        "read an archive": lambda: sw.open(path / "a.zip")[...],
        "check statistics": lambda: sw.open_stats(sw.open(path / "group")["a"]).mean(axis=0),
        "write": lambda: sw.open(path / "group/a", "r+", fsync=False).__setitem__(..., 1),
        "delete": lambda: store(path / "files", VALUES[:8, :8], overwrite=True),
    }
    for name, job in jobs.items():
        server.count_anew()
        job()
        assert server.calls > SHARDS, name
        assert server.most_in_flight >= 8, name
        # A job has about a hundred calls of its own, which follow each other.
        assert server.round_trips < 120 + server.calls / 4, name
    for copy in "123":
        assert_array_equal(sw.open(path / copy)[...], VALUES)


@on_file_server
def test_a_repack_into_one_shard_has_the_whole_budget_for_its_batches(path):
    values = np.arange(1 << 20, dtype="u4").reshape(64, -1)
    store(path / "files", values, chunks=(1, 1 << 14), shards=None)
    serve(path)
    with mock.patch.object(raw_chunks, "read_stored", wraps=raw_chunks.read_stored) as reading:
        copy = sw.convert(
            path / "files", path / "one", chunks="keep", shards=values.shape, memory="10MB"
        )
    lead, *batches = sorted(len(call.args[1]) for call in reading.call_args_list)
    assert (lead, len(batches)) == (1, 3)
    assert_array_equal(copy[...], values)


@on_file_server
def test_one_failure_among_many_names_its_shard_and_leaves_nothing(path):
    array = store(path)
    threads, files, server = psutil.Process().num_threads(), open_files(), serve(path)
    with (
        before_each_read(server, lambda file: file.endswith("c/9/3") and errno.EIO),
        pytest.raises(sw.ShardwiseError, match="c/9/3: Input/output error"),
    ):
        array[...]
    assert (server.in_flight, open_files()) == (0, files)
    assert_array_equal(array[...], VALUES)
    assert open_files() == files
    assert_threads_end(threads)


@on_file_server
def test_signals_and_forks_in_the_middle_of_a_read(path):
    array, files = store(path), open_files()
    nbytes, server = sum(file.stat().st_size for file in path.glob("c/*/*")), serve(path, 0.05)
    main, children = threading.get_ident(), []

    def read_with(act):
        def once_under_way():
            while server.calls < 50:
                time.sleep(0.001)
            act()

        server.count_anew()
        threading.Thread(target=once_under_way).start()
        return array[...]

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A job in the background ignores it.
    with pytest.raises(KeyboardInterrupt):
        read_with(lambda: signal.pthread_kill(main, signal.SIGINT))
    assert server.bytes_read < nbytes
    assert (server.in_flight, open_files()) == (0, files)

    # The child of a signal handler goes on with the very same read.
    signal.signal(signal.SIGUSR1, lambda *_: children.append(os.fork()))
    values = read_with(lambda: signal.pthread_kill(main, signal.SIGUSR1))
    if children == [0]:
        os._exit(int(not np.array_equal(values, VALUES)))
    assert_array_equal(values, VALUES)

    results = []
    reader = threading.Thread(target=lambda: results.append(array[...]))
    reader.start()
    while server.in_flight < 8 and reader.is_alive():
        time.sleep(0.001)
    if not (child := os.fork()):
        signal.alarm(60)
        os._exit(int(not np.array_equal(array[...], VALUES)))
    reader.join()
    assert_array_equal(results, [VALUES])
    assert [os.waitpid(pid, 0)[1] for pid in (*children, child)] == [0, 0]


@on_file_server
def test_ctrl_c_during_any_call_leaves_no_file_open(path):
    values = VALUES[:8, :8]
    array = store(path / "ours", values)
    zarr.create_array(path / "bz2", data=values, zarr_format=2, compressors=numcodecs.BZ2())
    calls = [
        lambda: assert_array_equal(sw.open(path / "bz2")[...], values),
        lambda: sw.open(path / "ours", "r+").__setitem__(0, values[0]),
    ]
    for call in calls:
        call()
    server, main = serve(path, 0.005), threading.get_ident()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    gc.collect()
    gc.freeze()  # This makes the later collections quick.
    descriptors = psutil.Process().num_fds()

    def interrupt(count, ended):
        while server.calls < count and not ended.wait(0.001):
            pass
        signal.pthread_kill(main, signal.SIGINT)

    for call in calls:
        server.count_anew()
        call()
        for count in range(1, server.calls):
            server.count_anew()
            thread = threading.Thread(target=interrupt, args=(count, ended := threading.Event()))
            with suppress(KeyboardInterrupt):
                thread.start()
                call()
                ended.set()
                time.sleep(60)
            thread.join()
            gc.collect()
            assert psutil.Process().num_fds() == descriptors, count
    assert_array_equal(array[...], values)


@on_file_server
def test_a_read_starts_over_if_its_file_changed(path):
    values = VALUES[:8, :8]
    store(path, values)
    shard, server = path / "c/0/0", serve(path, 0)
    whole = shard.read_bytes()
    reads = [
        lambda array: assert_array_equal(array[...], values),
        lambda array: stored_of(array).load_shard(0),
        lambda array: stored_of(array).find_shard(0),
    ]

    def publish(_):
        server.before_read = type(server.before_read)()
        path.joinpath("new").write_bytes(whole)
        path.joinpath("new").replace(shard)

    for read in reads:
        array = sw.open(path)
        shard.write_bytes(whole + b"the start of an append")
        with pytest.raises(sw.CorruptDataError, match="checksum of its index"):
            read(array)
        with before_each_read(server, publish):
            read(array)
        array = sw.open(path)
        with before_each_read(server, lambda file: publish(file) or errno.ESTALE):
            read(array)


@on_file_server
def test_an_index_is_read_once_however_many_shards_there_are(path):
    slots, count = 1 << 16, 80  # Their indexes take more than the cache holds at first.
    array = sw.create_array(
        path, shape=(count, slots), dtype="u1", chunks=(1, 1), shards=(1, slots)
    )
    array[0, 5] = 7
    for n in range(1, count):
        shutil.copytree(path / "c/0", path / f"c/{n}", copy_function=os.link)
    time.sleep(0.05)  # The index of a file that has only just changed is not trusted again.
    server, rounds = serve(path, 0), []
    sw.kernel.thread_count()
    for least in (True, False):
        sw.kernel._chunks.set_cache_bytes(0 if least else 1 << 30)
        for _ in range(4):
            server.count_anew()
            assert_array_equal(array[:, 5], 7)
            rounds.append(server.bytes_read / (16 * slots))
    assert rounds[0] >= count
    assert rounds[3] < count / 16  # A full cache reads a few entries in place of an index.
    assert rounds[-1] < 0.01


@on_file_server
def test_whole_shards_take_few_calls_and_respect_other_writers(path):
    store(path)
    server, array = serve(path), sw.open(path, "r+", fsync=False)
    server.count_anew()
    array[...] = VALUES + 2
    assert server.calls <= 5 * SHARDS

    (path / "c/0/1.__lock").write_bytes(b"what a dead writer left" * 100)
    shutil.rmtree(path / "c/5")
    with stored_of(array).store.transaction("c/0/0"):
        (writer := threading.Thread(target=array.__setitem__, args=(..., VALUES))).start()
        while array[127, 127] != VALUES[127, 127]:
            time.sleep(0.01)
        assert writer.is_alive()
        assert array[0, 0] == VALUES[0, 0] + 2
    writer.join()
    assert_array_equal(zarr.open_array(path)[...], VALUES)
    assert sw.verify(path).leftovers == []

    path.rename(path.with_name("moved"))
    with pytest.raises(sw.ShardwiseError, match="is gone"):
        array.write_chunks({(y, x): 1 for y in range(2) for x in range(2)})
    assert not path.exists()
