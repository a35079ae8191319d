"""The one runner of long jobs: numbered tasks that each own whole shards, on threads or Dask."""

import functools
import itertools
import operator
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from shardwise.errors import ArgumentError, ExistsError, StoreError, needs_extra
from shardwise.jobs.journal import Journal
from shardwise.jobs.target import clear_node, holds_node
from shardwise.nodes.documents import JOURNAL_KEY
from shardwise.stores.base import Store
from shardwise.text import printable
from shardwise.threads import run_all

# A task must be safe to run twice: a worker may die after doing its work.
Task = Callable[[int], object]

# A cluster gets its tasks in batches: few enough to leave the driver idle, and small enough that
# an interruption loses under one percent of the work. Its workers may not have started yet.
_BATCHES_PER_THREAD, _QUEUED_PER_THREAD, _LEAST_THREADS = 128, 4, 16


@dataclass(frozen=True)
class Job:
    """The arguments that every job takes."""

    memory: int
    scheduler: Any = None  # A Dask client, or its scheduler's address.
    resume: bool = False
    overwrite: bool = False
    progress: bool | None = None  # None shows it on a terminal.

    def begin(self, target: Store, settings: Mapping[str, Any]) -> Journal:
        """Claim a target that this job creates. The job ends with `journal.delete()`."""
        if self.scheduler is not None:
            with _connected(self.scheduler):  # A wrong address must not cost the old target.
                pass
        journal = Journal(target, settings)
        if self.resume and journal.load():
            return journal
        if holds_node(target):
            if not self.overwrite:
                raise ExistsError(
                    f"{target} holds an unfinished job. Go on with resume, or start again with "
                    "overwrite."
                    if target.stat(JOURNAL_KEY)
                    else f"{target} already exists. To replace it, use overwrite."
                )
            clear_node(target)
        journal.save()
        return journal

    def run(
        self, journal: Journal, stage: str, task: Task, count: int, workers: int, label: str = ""
    ) -> None:
        """Run the unfinished ones of `count` tasks. On one machine, `workers` run at a time."""
        todo = journal.unfinished(stage, count)
        left = sum(map(len, todo))
        with journal.saving(), progress_bar(label or stage, count, self.progress) as advance:
            advance(count - left)

            def finish(tasks: range) -> None:
                journal.finish(stage, tasks)
                advance(len(tasks))

            def run_one(number: int) -> None:
                task(number)
                finish(range(number, number + 1))

            if self.scheduler is None or not left:
                run_all(run_one, itertools.chain(*todo), min(workers, left))
            else:
                journal.save()
                work = functools.partial(_run_batch, task, journal.store)
                with _connected(self.scheduler) as client:
                    _run_on_cluster(client, work, todo, finish)


@contextmanager
def progress_bar(label: str, total: int, show: bool | None) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances the bar."""
    if not (sys.stderr.isatty() if show is None else show):
        yield lambda _: None
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True)) as progress:
        bar = progress.add_task(escape(printable(label)), total=total)
        yield lambda steps: progress.advance(bar, steps)


@contextmanager
def _connected(scheduler: Any) -> Iterator[Any]:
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


def _run_on_cluster(
    client: Any, work: Callable[[range], None], todo: list[range], finish: Callable[[range], None]
) -> None:
    import cloudpickle
    import distributed

    def threads() -> int:
        return max(_LEAST_THREADS, sum(client.nthreads().values()))

    size = 1 + sum(map(len, todo)) // (_BATCHES_PER_THREAD * threads())
    batches = (span[at : at + size] for span in todo for at in range(0, len(span), size))
    # A result, unlike scattered data, is made again when its worker dies.
    shared = client.submit(cloudpickle.loads, cloudpickle.dumps(work), pure=False)
    running, queued = distributed.as_completed(loop=client.loop), dict[Any, range]()

    def submit(count: int) -> None:
        for batch in itertools.islice(batches, max(0, count)):
            future = client.submit(operator.call, shared, batch, pure=False)
            queued[future] = batch
            running.add(future)

    try:
        submit(_QUEUED_PER_THREAD * threads())
        for number, future in enumerate(running, 1):
            # Asking for a result is a round trip, and only a failure has one worth it.
            if future.status != "finished":
                future.result()
            finish(queued.pop(future))
            # Workers join and leave, as a batch system starts and ends them.
            submit(1 if number % 16 else _QUEUED_PER_THREAD * threads() - len(queued))
    finally:
        client.cancel(list(queued))


def _run_batch(task: Task, target: Store, batch: range) -> None:
    if not target.stat(JOURNAL_KEY):
        raise StoreError(
            f"A worker does not see the job in {target}. Every worker must reach the target under "
            "the same path or URL."
        )
    for number in batch:
        task(number)
