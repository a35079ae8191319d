"""How many threads the kernel may use."""

import contextlib
import functools
import math
import os
import sys

from shardwise.errors import ArgumentError
from shardwise.kernel._chunks import set_threads


@functools.cache
def thread_count() -> int:
    """Size the kernel's pool, once in each process, and return that size."""
    wanted = os.environ.get("SHARDWISE_THREADS", "").strip()
    if wanted and not (wanted.isdecimal() and 1 <= int(wanted) <= 1024):
        raise ArgumentError(f"SHARDWISE_THREADS is {wanted!r}; expected a number from 1 to 1024.")
    count = int(wanted) if wanted else _usable_cpus()
    set_threads(count)
    return count


def _usable_cpus() -> int:
    if sys.platform != "linux":
        return os.cpu_count() or 1
    cpus = len(os.sched_getaffinity(0))
    # A container sees all of its host's CPUs, but may have the time of only a few.
    with contextlib.suppress(OSError, ValueError), open("/sys/fs/cgroup/cpu.max") as file:
        quota, period = map(int, file.read().split())
        cpus = min(cpus, math.ceil(quota / period))
    return cpus


os.register_at_fork(after_in_child=thread_count.cache_clear)
