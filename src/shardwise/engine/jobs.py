"""The one runner of long jobs: numbered tasks that each own whole shards, on threads or Dask."""

import functools
import itertools
import operator
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from shardwise.engine.journal import Journal
from shardwise.engine.nodes import JOURNAL_KEY
from shardwise.engine.targets import clear_node, holds_node
from shardwise.engine.threads import run_all
from shardwise.errors import ExistsError, StoreError
from shardwise.extras import needs_extra
from shardwise.format.text import printable
from shardwise.stores.base import Store

# A task must be safe to run twice: a worker may die after doing its work.
Task = Callable[[int], object]

# A cluster gets its tasks in at most about this many batches, so that the driver stays idle.
_CLUSTER_BATCHES = 20_000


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
                size = 1 + left // _CLUSTER_BATCHES
                batches = (
                    span[at : at + size] for span in todo for at in range(0, len(span), size)
                )
                journal.save()
                work = functools.partial(_run_batch, task, journal.store)
                _run_on_cluster(self.scheduler, work, batches, finish)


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


def _run_on_cluster(
    scheduler: Any,
    work: Callable[[range], range],
    batches: Iterator[range],
    finish: Callable[[range], None],
) -> None:
    with needs_extra("dask"):
        import cloudpickle
        import distributed

    with ExitStack() as stack:
        client = scheduler
        if not isinstance(scheduler, distributed.Client):
            client = stack.enter_context(distributed.Client(scheduler, set_as_default=False))
        # A result, unlike scattered data, is made again when its worker dies.
        shared = client.submit(cloudpickle.loads, cloudpickle.dumps(work), pure=False)
        running = distributed.as_completed(loop=client.loop)
        stack.callback(lambda: client.cancel(list(running.futures)))

        def submit(count: int) -> None:
            for batch in itertools.islice(batches, count):
                running.add(client.submit(operator.call, shared, batch, pure=False))

        submit(max(256, 4 * sum(client.nthreads().values())))
        for future in running:
            finish(future.result())
            submit(1)


def _run_batch(task: Task, target: Store, batch: range) -> range:
    if not target.stat(JOURNAL_KEY):
        raise StoreError(
            f"A worker does not see the job in {target}. Every worker must reach the target under "
            "the same path or URL."
        )
    for number in batch:
        task(number)
    return batch
