"""Which shards a job has finished. That a shard exists, or is absent, does not tell."""

import threading
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator

from shardwise.jobs.source import Source

# The starts and stops of ranges of shards, in order, by a name that the job gives each array.
ShardRanges = dict[str, list[int]]


class ShardLog:
    """A task asks this what is left to do, and tells it what is done."""

    def __init__(
        self, earlier: ShardRanges, finished: ShardRanges, check: Callable[[], None]
    ) -> None:
        """The two may be one. `check` raises once the run has lost its right to write."""
        self._earlier, self._finished, self.check = earlier, finished, check
        self._lock = threading.Lock()
        self.changed = threading.Event()

    def pending(self, name: str, shards: Iterable[int], source: Source | None) -> Iterator[int]:
        """Yield the unfinished ones to be written. They count as finished once the loop ends."""
        if left := self.left(name, shards):
            for shard in left:
                self.check()
                yield shard
            self.finish(name, left, source)

    def left(self, name: str, shards: Iterable[int]) -> list[int]:
        with self._lock:
            edges = self._earlier.get(name, [])
            return [shard for shard in map(int, shards) if bisect_right(edges, shard) % 2 == 0]

    def done(self, name: str) -> list[range]:
        """The finished shards, for an array with too many to ask about each."""
        with self._lock:
            edges = self._earlier.get(name, [])
            return list(map(range, edges[::2], edges[1::2]))

    def finish(self, name: str, shards: Iterable[int], source: Source | None) -> None:
        """Record shards that were computed from `source`, if that is still there."""
        if source:
            source.check()
        for shard in map(int, shards):
            self._add(name, shard, shard + 1)

    def merge(self, ranges: ShardRanges) -> None:
        for name, edges in ranges.items():
            for start, stop in zip(edges[::2], edges[1::2], strict=True):
                self._add(name, start, stop)

    def snapshot(self) -> ShardRanges:
        with self._lock:
            return {name: list(edges) for name, edges in self._finished.items()}

    def _add(self, name: str, start: int, stop: int) -> None:
        with self._lock:
            edges = self._finished.setdefault(name, [])
            low, high = bisect_left(edges, start), bisect_right(edges, stop)
            edges[low:high] = [start] * (low % 2 == 0) + [stop] * (high % 2 == 0)
        self.changed.set()


# Does the work of one number. It owns whole shards, and is safe to run twice: a worker may die
# after doing its work. On a cluster it is pickled.
Task = Callable[[int, ShardLog], object]
