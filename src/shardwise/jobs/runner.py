"""The one runner of jobs: numbered tasks that each own whole shards, on threads or on Dask."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from shardwise.jobs.cluster import connected, run_on_cluster
from shardwise.jobs.journal import Journal
from shardwise.jobs.shard_log import Task
from shardwise.text import printable
from shardwise.threads import run_all


@dataclass(frozen=True)
class Job:
    """The arguments that jobs have in common."""

    memory: int = 10**9
    scheduler: Any = None  # A Dask client, or its scheduler's address.
    resume: bool | None = None  # None for a call that has no such argument.
    overwrite: bool = False
    progress: bool | None = None  # None shows it on a terminal.

    def check_scheduler(self) -> None:
        """Call this before deleting anything, so that a wrong address costs nothing."""
        if self.scheduler is not None:
            with connected(self.scheduler):
                pass

    def run(self, journal: Journal, task: Task, count: int, workers: int, label: str = "") -> None:
        """Call `task` with each number below `count`. On one machine, `workers` run at a time.

        No task outlives this call. With a `label`, a bar counts them.
        """
        with progress_bar(label, count, bool(label) and self.progress) as advance:

            def run_one(number: int) -> None:
                task(number, journal.log)
                advance(1)

            if self.scheduler is None or not count:
                run_all(run_one, range(count), workers)
            else:
                with connected(self.scheduler) as client:
                    run_on_cluster(client, journal, task, count, advance)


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
