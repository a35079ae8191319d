"""Start workers at the same moment. Each gets its number."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

FORKING = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")


def race_in_threads(work, count):
    with ThreadPoolExecutor(count) as pool:
        barrier = threading.Barrier(count)
        for worker in [pool.submit(_start, barrier, work, n) for n in range(count)]:
            worker.result()


def race_in_processes(work, count):
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(count)
    workers = [context.Process(target=_start, args=(barrier, work, n)) for n in range(count)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(120)
        worker.kill()
    assert [worker.exitcode for worker in workers] == [0] * count


def _start(barrier, work, number):
    barrier.wait()
    work(number)
