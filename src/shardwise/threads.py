"""Python threads, for work that waits on storage or spends its time in the kernel."""

import contextvars
import functools
import itertools
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence, Sized
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")

# The failures of each `run_all` that this thread is working for, innermost last.
_failures = contextvars.ContextVar[tuple[list[BaseException], ...]]("failures", default=())


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(256, thread_name_prefix="shardwise")


os.register_at_fork(after_in_child=_pool.cache_clear)


def run_all(function: Callable[[T], object], items: Iterable[T], workers: int) -> None:
    """Call `function` on each item, `workers` at a time, and raise Ctrl-C or the first failure.

    The caller works too, so nested calls cannot deadlock. No call outlives this one.
    """
    if isinstance(items, Sized):
        workers = min(workers, len(items))
    queue, taking = iter(items), threading.Lock()
    failures: list[BaseException] = []
    enclosing = (*_failures.get(), failures)

    def work() -> None:
        _failures.set(enclosing)
        try:
            while True:
                stop_if_cancelled()
                with taking:
                    try:
                        item = next(queue)
                    except StopIteration:
                        return
                function(item)
                del item
        except BaseException as error:
            failures.append(error)

    # Each works in a copy of the context. Ctrl-C can skip a `finally` that resets the variable,
    # and every later call in that thread would then count as cancelled.
    helpers = []
    try:
        with suppress(RuntimeError):  # No new threads, as at exit: the caller does it all.
            for _ in range(workers - 1):
                helpers.append(_pool().submit(contextvars.copy_context().run, work))
        contextvars.copy_context().run(work)
        for helper in helpers:
            if not helper.cancel():
                helper.result()
    except BaseException as error:
        failures.insert(0, error)
        for helper in helpers:
            if not helper.cancel():
                helper.result()
    if failures:
        try:
            raise min(failures, key=lambda error: isinstance(error, Exception))
        finally:  # Their frames hold this list, and the cycle would keep those frames' files open.
            failures[:] = [CancelledError()]


def stop_if_cancelled() -> None:
    """Long tasks call this between steps, so that Ctrl-C or a failure stops every thread."""
    if any(_failures.get()):
        raise CancelledError


R = TypeVar("R")


def map_all(function: Callable[[T], R], items: Sequence[T], workers: int) -> list[R]:
    """Like `run_all`, with the results in the order of the items."""
    results: dict[int, R] = {}

    def call(number: int) -> None:
        results[number] = function(items[number])

    run_all(call, range(len(items)), workers)
    return [results[number] for number in range(len(items))]


def meanwhile(function: Callable[[], R]) -> Callable[[], R]:
    """Begin a call that changes nothing in another thread. Returns what waits for its result."""
    try:
        future = _pool().submit(function)
    except RuntimeError:  # No new threads, as at exit.
        return function
    return lambda: function() if future.cancel() else future.result()


def prefetched(
    function: Callable[[T], R], items: Iterable[T], ahead: int
) -> Generator[R, None, None]:
    """Like `map`, with the next `ahead` results under way while one is used.

    Threads do not survive a fork, so a child that goes on computes those results again.
    """
    queue, threaded, process = iter(items), True, os.getpid()
    pool = ThreadPoolExecutor(ahead, thread_name_prefix="shardwise")

    def start(item: T) -> tuple[T, Callable[[], R]]:
        nonlocal threaded
        if threaded:
            try:
                return item, pool.submit(function, item).result
            except RuntimeError:  # No new threads, as at exit: the caller does the rest.
                threaded = False
        return item, functools.partial(function, item)

    try:
        running = deque(map(start, itertools.islice(queue, ahead)))
        while running:
            if os.getpid() != process:
                process, pool = os.getpid(), ThreadPoolExecutor(ahead, "shardwise")
                running = deque(start(item) for item, _ in running)
            result = running.popleft()[1]()
            running.extend(map(start, itertools.islice(queue, 1)))
            yield result
    finally:
        # The garbage collector may close this in any thread, even one of the pool's own.
        if os.getpid() == process:
            pool.shutdown(wait=False, cancel_futures=True)


class Background:
    """Threads with a bounded queue. Once a task has failed, every call raises its error."""

    def __init__(self, workers: int, backlog: int) -> None:
        self._pool = ThreadPoolExecutor(workers, thread_name_prefix="shardwise")
        self._tasks: deque[Future[None]] = deque()
        self._backlog = backlog
        # The pool does not wait for a thread whose start was interrupted by Ctrl-C.
        self._running, self._is_stopped, self._idle = 0, False, threading.Condition()

    def submit(self, task: Callable[[], None]) -> Future[None]:
        self.wait(self._backlog - 1)
        self._tasks.append(self._pool.submit(self._run, task))
        return self._tasks[-1]

    def wait(self, left: int = 0) -> None:
        while len(self._tasks) > left or (self._tasks and self._tasks[0].done()):
            self._tasks[0].result()
            self._tasks.popleft()

    def stop(self) -> None:
        """Cancel the queued tasks, and wait for those that run."""
        self._pool.shutdown(cancel_futures=True)
        with self._idle:
            self._is_stopped = True
            self._idle.wait_for(lambda: not self._running)

    def _run(self, task: Callable[[], None]) -> None:
        with self._idle:
            if self._is_stopped:
                raise CancelledError
            self._running += 1
        try:
            task()
        finally:
            with self._idle:
                self._running -= 1
                self._idle.notify_all()


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    queue = iter(items)
    return iter(lambda: list(itertools.islice(queue, size)), [])
