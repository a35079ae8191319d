"""Work that one thread does in order, behind its caller."""

import threading
import time
from collections import deque
from collections.abc import Callable


class Backlog:
    """Tasks that hold up to `limit` bytes may wait. After a failure, every call raises it.

    `tick` runs between two tasks or after the last, `seconds` after the first since it ran before.
    """

    def __init__(
        self, limit: int, tick: Callable[[], None] = lambda: None, seconds: float | None = None
    ) -> None:
        self._limit, self._tick, self._seconds = limit, tick, seconds
        self._tasks: deque[tuple[Callable[[], None], int]] = deque()  # The first may be running.
        self._nbytes, self._is_stopping = 0, False
        self._failure: BaseException | None = None
        self._change = threading.Condition()
        self._thread = threading.Thread(target=self._work, name="shardwise-stream", daemon=True)
        self._thread.start()

    def make_room(self, nbytes: int) -> None:
        """Wait until a task of this size fits. One that never would is taken behind one other."""
        self._wait(lambda: len(self._tasks) < 2 or self._nbytes + nbytes <= self._limit)

    def add(self, task: Callable[[], None], nbytes: int = 0) -> None:
        with self._change:
            self._tasks.append((task, nbytes))
            self._nbytes += nbytes
            self._change.notify_all()

    def finish(self) -> None:
        """Wait for all tasks."""
        self._wait(lambda: not self._tasks)

    def stop(self) -> None:
        """Wait only for the task that is running."""
        with self._change:
            self._is_stopping = True
            self._change.notify_all()
        self._thread.join()
        self._tasks.clear()

    def _wait(self, is_ready: Callable[[], bool]) -> None:
        with self._change:
            self._change.wait_for(lambda: self._failure or is_ready())
        if self._failure:
            raise self._failure

    def _work(self) -> None:
        due = None
        try:
            while True:
                with self._change:
                    left = None if due is None else due - time.monotonic()
                    self._change.wait_for(lambda: self._tasks or self._is_stopping, left)
                if self._is_stopping:
                    return
                if due is not None and time.monotonic() >= due:
                    due = None
                    self._tick()
                elif self._tasks:
                    if due is None and self._seconds is not None:
                        due = time.monotonic() + min(self._seconds, threading.TIMEOUT_MAX)
                    self._tasks[0][0]()
                    with self._change:
                        self._nbytes -= self._tasks.popleft()[1]
                        self._change.notify_all()
        except BaseException as error:
            with self._change:
                self._failure = error
                self._change.notify_all()
