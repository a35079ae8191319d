"""Delete old files behind the tasks, and keep the tasks from getting too far ahead of that."""

import itertools
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self

from shardwise.threads import stop_if_cancelled
from shardwise.tools.reshard.waves import Share

# One deletes while the other waits for its journal to be synced.
_THREADS = 2
_CANCEL_SECONDS = 0.05


@dataclass
class _Wave:
    shares: list[Share]
    tasks_left: int
    is_gone: bool = False


class Pacer:
    """A wave is released once it and all before it have finished. Use it in a `with` block."""

    def __init__(self, release: Callable[[list[Share]], None], depth: int) -> None:
        """At most `depth` waves are begun and still have their old files."""
        self._release, self._depth = release, depth
        self._unreleased, self._in_room = deque[_Wave](), deque[_Wave]()
        self._pool = ThreadPoolExecutor(_THREADS, "shardwise")
        self._changed = threading.Condition()
        self._failure: BaseException | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self._pool.shutdown()
        if self._failure and not failure:
            raise self._failure

    def begin(self, shares: list[Share]) -> Callable[[int], None]:
        """Wait for room. Returns what to tell how many of the wave's tasks have just finished."""
        wave = _Wave(shares, sum(len(share.tasks) for share in shares))
        with self._changed:
            while len(self._in_room) == self._depth and not self._failure:
                self._changed.wait(_CANCEL_SECONDS)
                stop_if_cancelled()
            if self._failure:
                raise self._failure
            self._unreleased.append(wave)
            self._in_room.append(wave)

        def finish(count: int) -> None:
            with self._changed:
                wave.tasks_left -= count
                if not wave.tasks_left:
                    self._pool.submit(self._release_finished)

        finish(0)
        return finish

    def _release_finished(self) -> None:
        with self._changed:
            waves = list(itertools.takewhile(lambda wave: not wave.tasks_left, self._unreleased))
            for _ in waves:
                self._unreleased.popleft()
        try:
            if waves:
                self._release([share for wave in waves for share in wave.shares])
        except BaseException as error:
            self._failure = self._failure or error
        with self._changed:
            for wave in waves:
                wave.is_gone = True
            while self._in_room and self._in_room[0].is_gone:
                self._in_room.popleft()
            self._changed.notify_all()
