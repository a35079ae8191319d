"""Run a job's tasks on a Dask cluster, and leave none of them running."""

import functools
import itertools
import operator
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from shardwise.errors import ArgumentError, StoreError, needs_extra
from shardwise.jobs.journal import Journal
from shardwise.jobs.shard_log import ShardLog, ShardRanges, Task
from shardwise.stores.base import Store

# A cluster gets its tasks in batches: few enough to leave the driver idle, and small enough that
# an interruption loses under one percent of the work. Its workers may not have started yet.
_BATCHES_PER_THREAD, _QUEUED_PER_THREAD, _LEAST_THREADS = 128, 4, 16
_POLL_SECONDS = 0.05

# The key of the permit that each running task of this process uses.
_users: dict[object, str] = {}


@contextmanager
def connected(scheduler: Any) -> Iterator[Any]:
    with needs_extra("dask"):
        import distributed

    if isinstance(scheduler, distributed.Client):
        yield scheduler
        return
    try:
        client = distributed.Client(scheduler, set_as_default=False)
    except (ValueError, TypeError) as error:
        raise ArgumentError(
            f"scheduler: {scheduler!r} is neither a Dask client nor an address such as "
            "'tcp://head-node:8786'."
        ) from error
    with client:
        yield client


def thread_estimate(scheduler: Any) -> int:
    with connected(scheduler) as client:
        return max(_LEAST_THREADS, int(sum(client.nthreads().values())))


class Permit(NamedTuple):
    """The right of one run's tasks to write, wherever they run. It pickles."""

    store: Store
    key: str

    @contextmanager
    def used(self) -> Iterator[None]:
        """A task writes within this block, for which the run waits before it ends."""
        _users[user := object()] = self.key
        try:
            self.check()
            yield
        finally:
            del _users[user]

    def check(self) -> None:
        if not self.store.stat(self.key):
            raise StoreError(
                f"A worker does not see the job in {self.store}. Every worker must reach the "
                "target under the same path or URL."
            )


@contextmanager
def permitting(journal: Journal, client: Any = None) -> Iterator[Permit]:
    """On leaving, end the permit, and wait for its users here and on the `client`'s workers.

    Dask can neither stop a task that runs, nor tell when a cancelled one has ended.
    """
    permit = Permit(journal.store, journal.permit)
    permit.store.put(permit.key, [b"\n"])
    try:
        yield permit
    finally:
        with suppress(OSError):  # It must not hide a task's failure, or skip the waiting.
            permit.store.put(permit.key, None)
        try:
            while _is_used(permit.key) or _is_used_on(client, permit.key):
                time.sleep(_POLL_SECONDS)
        except KeyboardInterrupt:
            warnings.warn(
                f"Stopped waiting. Each running task may still write a shard to {permit.store}.",
                stacklevel=3,
            )
            raise


def _is_used(key: str) -> bool:
    return key in list(_users.values())


def _is_used_on(client: Any, key: str) -> bool:
    if client is not None and client.status == "running":
        with suppress(OSError):  # The scheduler is gone.
            return any(client.run(_is_used, key, on_error="ignore").values())
    return False


def run_on_cluster(
    client: Any, journal: Journal, task: Task, count: int, advance: Callable[[int], None]
) -> None:
    import cloudpickle
    import distributed

    threads = functools.partial(thread_estimate, client)
    size = 1 + count // (_BATCHES_PER_THREAD * threads())
    batches = (range(count)[at : at + size] for at in range(0, count, size))
    # Without `with_results`: it waits for ever if fetching a result from a dying worker fails.
    ending = distributed.as_completed(loop=client.loop)
    queued: dict[Any, range] = {}

    def submit(count: int) -> None:
        for batch in itertools.islice(batches, max(0, count)):
            future = client.submit(operator.call, shared, batch, pure=False)
            queued[future] = batch
            ending.add(future)

    with permitting(journal, client) as permit:
        work = functools.partial(_run_batch, task, journal.log.snapshot(), permit)
        # A result, unlike scattered data, is made again when its worker dies.
        shared = client.submit(cloudpickle.loads, cloudpickle.dumps(work), pure=False)
        try:
            submit(_QUEUED_PER_THREAD * threads())
            for number, ended in enumerate(ending.batches(), 1):
                for finished in client.gather(ended):
                    journal.log.merge(finished)
                journal.check()
                advance(sum(len(queued.pop(future)) for future in ended))
                # Workers join and leave, as a batch system starts and ends them.
                submit(len(ended) if number % 16 else _QUEUED_PER_THREAD * threads() - len(queued))
        finally:
            client.cancel(list(queued))


def _run_batch(task: Task, earlier: ShardRanges, permit: Permit, batch: range) -> ShardRanges:
    finished: ShardRanges = {}
    log = ShardLog(earlier, finished, permit.check)
    with permit.used():
        for number in batch:
            task(number, log)
    return finished
