"""Work ahead of a consumer."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def prefetched(
    function: Callable[[T], R], items: Iterable[T], ahead: int
) -> Generator[R, None, None]:
    """Like `map`, with the next `ahead` results under way while one is used."""
    queue = iter(items)
    pool = ThreadPoolExecutor(ahead, thread_name_prefix="shardwise")
    try:
        running = deque(pool.submit(function, item) for item in itertools.islice(queue, ahead))
        while running:
            result = running.popleft().result()
            running.extend(pool.submit(function, item) for item in itertools.islice(queue, 1))
            yield result
    finally:
        # The garbage collector may close this in any thread, even one of the pool's own.
        pool.shutdown(wait=False, cancel_futures=True)


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    queue = iter(items)
    return iter(lambda: list(itertools.islice(queue, size)), [])
