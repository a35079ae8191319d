"""How many threads, and how much memory for indexes, this process may use."""

import contextlib
import functools
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from shardwise.errors import ArgumentError
from shardwise.kernel._chunks import LEAST_CACHE_BYTES, set_cache_bytes, set_threads

# The part of a machine's memory that all of our processes on it may fill with indexes.
_CACHE_SHARE = 16


@functools.cache
def thread_count() -> int:
    """Size the kernel's pool and cache, once in each process, and return the pool's size."""
    wanted = os.environ.get("SHARDWISE_THREADS", "").strip()
    if wanted and not (wanted.isdecimal() and 1 <= int(wanted) <= 1024):
        raise ArgumentError(f"SHARDWISE_THREADS is {wanted!r}; expected a number from 1 to 1024.")
    count = int(wanted) if wanted else _share_of(_usable_cpus())
    set_threads(count)
    set_cache_bytes(cache_bytes())
    return count


@functools.cache
def cache_bytes() -> int:
    """The most that an index cache may hold. A worker's part of memory is its part of the CPUs."""
    memory = min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *memory_limits()])
    cpus = _usable_cpus()
    return max(LEAST_CACHE_BYTES, memory // _CACHE_SHARE * _share_of(cpus) // cpus)


def _share_of(cpus: int) -> int:
    """This process's part of the CPUs, where it is one of several workers."""
    if (torch := sys.modules.get("torch.utils.data")) and (worker := torch.get_worker_info()):
        return max(1, len(range(worker.id, cpus, worker.num_workers)))
    # Dask's workers in the user's own process share one pool with the user's other work.
    with contextlib.suppress(KeyError, ValueError):  # There is no Dask, or no worker.
        if (worker := sys.modules["distributed"].get_worker()).nanny:
            return min(cpus, int(worker.state.nthreads))
    return cpus


def _usable_cpus() -> int:
    if sys.platform != "linux":
        return os.cpu_count() or 1
    return min([len(os.sched_getaffinity(0)), *cpu_quotas()])


def cpu_quotas(
    membership: str = "/proc/self/cgroup", mounts: str = "/sys/fs/cgroup"
) -> Iterator[int]:
    """How many CPUs' time each control group around this process allows."""
    files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"], ["cpu.max"]
    return (math.ceil(n[0] / n[-1]) for n in _limits("cpu", *files, membership, mounts))


def memory_limits(
    membership: str = "/proc/self/cgroup", mounts: str = "/sys/fs/cgroup"
) -> Iterator[int]:
    """How many bytes each control group around this process allows."""
    files = ["memory.limit_in_bytes"], ["memory.max"]
    return (n[0] for n in _limits("memory", *files, membership, mounts))


def _limits(
    controller: str, old_files: list[str], new_files: list[str], membership: str, mounts: str
) -> Iterator[list[int]]:
    """The numbers in the files of each control group that sets a limit, in both versions.

    A container sees all of its host's CPUs. It may also see the host's name for its group, which
    it has mounted as the root; so every folder on the way up counts.
    """
    try:
        lines = os.fsdecode(Path(membership).read_bytes()).splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        group, files = Path(path.lstrip("/")), old_files if controllers else new_files
        for name in (group, *group.parents):
            folder = Path(mounts, controller if controllers else "", name)
            with contextlib.suppress(OSError, ValueError):  # No limit is "max", or -1.
                numbers = [int(n) for f in files for n in (folder / f).read_text().split()]
                if min(numbers) > 0:
                    yield numbers


os.register_at_fork(after_in_child=thread_count.cache_clear)
os.register_at_fork(after_in_child=cache_bytes.cache_clear)
