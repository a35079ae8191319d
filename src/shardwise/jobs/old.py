"""The runner and journal of version 1, for the jobs that are not yet on `jobs/target`."""

import functools
import itertools
import json
import operator
import threading
import time
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from shardwise.errors import ArgumentError, ExistsError, StoreError
from shardwise.jobs.cluster import connected as _connected
from shardwise.jobs.journal import digest
from shardwise.jobs.runner import progress_bar
from shardwise.jobs.target import clear_node, holds_node
from shardwise.nodes.documents import JOURNAL_KEY, read_document
from shardwise.stores.base import Store
from shardwise.threads import run_all

_VERSION = 1


class Journal:
    """Tasks are numbered within named stages, and finished ones are kept as ranges."""

    def __init__(self, store: Store, settings: Mapping[str, Any]) -> None:
        """`settings` is everything that decides what the tasks write, as JSON values."""
        self.store = store
        self._settings = {name: digest(value) for name, value in settings.items()}
        self.stages: dict[str, Any] = {}  # What a job notes of a stage for later runs, as JSON.
        self._done: dict[str, list[list[int]]] = {}
        self._lock, self._changed = threading.Lock(), threading.Event()

    def load(self) -> bool:
        """Take over an unfinished job's record. False if there is none."""
        found = read_document(self.store, JOURNAL_KEY)
        if found is None or "settings" not in found[0]:
            return False
        if found[0].get("version") != _VERSION:
            raise ArgumentError(
                f"Cannot resume {self.store}: another version of shardwise started it. "
                "Finish it with that version, or start again with overwrite."
            )
        before, now = found[0]["settings"], self._settings
        if changed := sorted(n for n in before.keys() | now.keys() if before.get(n) != now.get(n)):
            raise ArgumentError(
                f"Cannot resume {self.store}: it was started with different {', '.join(changed)}. "
                "Use the same settings, or start again with overwrite."
            )
        self._done, self.stages = found[0]["done"], found[0].get("stages", {})
        return True

    def save(self) -> None:
        with self._lock:
            record = {"settings": self._settings, "stages": self.stages, "done": self._done}
            data = json.dumps({"version": _VERSION, **record}).encode()
        self.store.put(JOURNAL_KEY, [data])

    def delete(self) -> None:
        self.store.put(JOURNAL_KEY, None)

    def unfinished(self, stage: str, count: int) -> list[range]:
        edges = [0, *(edge for span in self._done.get(stage, []) for edge in span), count]
        return [span for span in map(range, edges[::2], edges[1::2]) if span]

    def finish(self, stage: str, tasks: range) -> None:
        with self._lock:
            spans = self._done.setdefault(stage, [])
            at = bisect_left(spans, [tasks.start])
            spans.insert(at, [tasks.start, tasks.stop])
            for n in (at, at - 1):
                if 0 <= n < len(spans) - 1 and spans[n][1] == spans[n + 1][0]:
                    spans[n][1] = spans.pop(n + 1)[1]
        self._changed.set()

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Save soon after each change, spending at most a twentieth of the time on it."""
        ended = threading.Event()

        def keep_saving() -> None:
            while self._changed.wait() and not ended.is_set():
                self._changed.clear()
                start = time.monotonic()
                self._save_if_possible()
                if ended.wait(20 * (time.monotonic() - start)):
                    return

        saver = threading.Thread(target=keep_saving, daemon=True)
        saver.start()
        try:
            yield
        finally:
            ended.set()
            self._changed.set()
            saver.join()
            self._changed.clear()
            self._save_if_possible()

    def _save_if_possible(self) -> None:
        """A record that lags only costs a resumed job some work, so it must not end this one."""
        with suppress(OSError):
            self.save()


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
