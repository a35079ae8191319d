"""Threads, forks, signals and open files."""

import gc
import itertools
import multiprocessing
import operator
import sys
import threading
import weakref
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.arrays import counting, stored
from support.processes import run_python

from shardwise.threads import run_all, stop_if_cancelled


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
@pytest.mark.parametrize("scale", [1, 10_000])
def test_workers_read_an_array_that_the_parent_has_used(path, method, scale):
    expected = counting((90 * scale,), "i8")
    array = stored(path, expected, chunks=(5 * scale,), shards=(15 * scale,))
    array[...]
    with multiprocessing.get_context(method).Pool(2) as pool:
        for values in pool.starmap_async(operator.getitem, [(array, ...)] * 4).get(120):
            assert_array_equal(values, expected)


def test_a_fork_while_another_thread_opens_an_array(path):
    stored(path, counting((8,)), chunks=(2,), shards=(4,))
    stored(other := path.with_name("other"), counting((9,)))
    code = """
        import os, signal, sys, threading, shardwise as sw
        inside, forked = threading.Event(), threading.Event()
        def pause(frame, event, _):
            if frame.f_code.co_name == "chunks_per_shard":
                inside.set()
                forked.wait()
        sw.open(sys.argv[2])
        threading.setprofile(pause)
        threading.Thread(target=sw.open, args=[sys.argv[1]], daemon=True).start()
        assert inside.wait(60)
        if not os.fork():
            signal.alarm(30)
            os._exit(int(sw.open(sys.argv[1])[7]))
        forked.set()
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert int(run_python(code, path, other)) == 8


def test_threads_share_an_array(path):
    expected = counting((64, 128, 128))
    array = stored(path, expected, chunks=(8, 32, 32), shards=(16, 64, 64))
    boxes = [np.s_[z : z + 20, z : z + 70, 5:99] for z in range(44)] * 4
    with ThreadPoolExecutor(8) as pool:
        for box, values in zip(boxes, pool.map(array.read, boxes), strict=True):
            assert np.array_equal(values, expected[box])


@pytest.mark.parametrize("threads", [1, 5])
def test_the_environment_sizes_the_pool(path, threads):
    stored(path, counting((64, 128, 128)), chunks=(8, 32, 32))
    code = """
        import sys, psutil, shardwise
        array, count = shardwise.open(sys.argv[1]), psutil.Process().num_threads
        before = count()
        array[0, 0, :64]
        print(count() - before)
        array[...]
        print(count() - before)
    """
    assert run_python(code, path, SHARDWISE_THREADS=str(threads)).split() == ["0", str(threads - 1)]


def test_ctrl_c_stops_a_long_read_and_a_long_write(path):
    code = """
        import signal, sys, numpy as np, shardwise as sw
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        noise = np.random.default_rng(0).integers(1, 9, (64, 1 << 14), "u1")
        a = sw.create_array(sys.argv[1], shape=(100_000, *noise.shape), dtype="u1", fsync=False,
                            chunks=(1, 1, 1 << 14), shards=(10_000, *noise.shape),
                            compressors="gzip:1")
        def interrupted(call):
            signal.setitimer(signal.ITIMER_REAL, 0.03)
            try:
                call()
            except KeyboardInterrupt:
                return True
        assert interrupted(lambda: a.__setitem__(..., noise))
        assert not a[::10_000, 0, 0].any()
        a[:200] = noise
        out = np.zeros((200, *noise.shape), "u1")
        assert interrupted(lambda: a.read(np.s_[:200], out=out))
        assert not out.all()
    """
    run_python(code, path, SHARDWISE_THREADS="2")
    assert [p.name for p in path.rglob("*.__*")] == []


def test_ctrl_c_at_any_line_leaves_later_calls_working():
    def interrupt(frame, event, _):
        if frame.f_code.co_filename != run_all.__code__.co_filename:
            return None
        if event == "line" and next(lines) == last:
            raise KeyboardInterrupt
        return interrupt

    def interrupted():
        before = sys.gettrace()
        sys.settrace(interrupt)
        try:
            run_all(str, [1], 1)
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(before)

    for last in itertools.count():
        lines, done = itertools.count(), []
        was_interrupted = interrupted()
        run_all(done.append, [last], 1)
        assert done == [last]
        if not was_interrupted:
            break
    assert last > 10


def test_ctrl_c_is_not_lost_behind_another_threads_error():
    both, caller = threading.Barrier(2), threading.get_ident()

    def fail(_):
        both.wait(60)
        if threading.get_ident() != caller:
            raise OSError
        while True:
            try:
                stop_if_cancelled()
            except CancelledError:
                raise KeyboardInterrupt from None

    with pytest.raises(KeyboardInterrupt):
        run_all(fail, range(2), 2)


def test_what_a_failed_call_held_is_freed_without_the_collector():
    held = []

    def fail(_):
        values = np.zeros(1)
        held.append(weakref.ref(values))
        raise OSError

    gc.disable()
    try:
        with suppress(OSError):
            run_all(fail, [0], 1)
        assert held[0]() is None
    finally:
        gc.enable()


def test_many_files_under_a_low_limit_of_descriptors(path):
    stored(path, counting((600,)), chunks=(1,), shards=None)
    code = """
        import resource, sys, shardwise
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        print(sum(int(a[...].sum()) for a in [shardwise.open(sys.argv[1]) for _ in range(3)]))
    """
    assert int(run_python(code, path)) == 3 * counting((600,)).sum()


def test_importing_loads_no_heavy_library(path):
    stored(path, counting((4,)))
    code = "import sys, shardwise; shardwise.open(sys.argv[1])[0]; print(*sys.modules)"
    assert not {"zarr", "obstore", "rich", "typer"} & set(run_python(code, path).split())
