"""How many threads the kernel may use."""

import contextlib
import functools
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from shardwise.errors import ArgumentError
from shardwise.kernel._chunks import set_threads


@functools.cache
def thread_count() -> int:
    """Size the kernel's pool, once in each process, and return that size."""
    wanted = os.environ.get("SHARDWISE_THREADS", "").strip()
    if wanted and not (wanted.isdecimal() and 1 <= int(wanted) <= 1024):
        raise ArgumentError(f"SHARDWISE_THREADS is {wanted!r}; expected a number from 1 to 1024.")
    count = int(wanted) if wanted else _share_of(_usable_cpus())
    set_threads(count)
    return count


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
    """How many CPUs' time each control group around this process allows, in both versions.

    A container sees all of its host's CPUs. It may also see the host's name for its group, which
    it has mounted as the root; so every folder on the way up counts.
    """
    try:
        lines = os.fsdecode(Path(membership).read_bytes()).splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        group = Path(path.lstrip("/"))
        for name in (group, *group.parents):
            folder = Path(mounts, "cpu" if controllers else "", name)
            with contextlib.suppress(OSError, ValueError):  # No limit is "max", or -1.
                quota, period = map(int, " ".join((folder / f).read_text() for f in files).split())
                if quota > 0:
                    yield math.ceil(quota / period)


os.register_at_fork(after_in_child=thread_count.cache_clear)
