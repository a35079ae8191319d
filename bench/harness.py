"""Time contenders against each other: checked first, then in interleaved rounds."""

import ctypes
import gc
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

OURS = "shardwise"
WORKLOADS = {}

# A peer this many times slower than the best one cannot win, and is dropped after two rounds.
_HOPELESS = 2.5


@dataclass
class Contender:
    """`run` is timed, and exhausted if it returns an iterator. `prepare` runs untimed before it."""

    run: Callable
    prepare: Callable = lambda: None


@dataclass
class Trial:
    """Contenders by name. `check(name, result)` raises unless the result equals NumPy's."""

    contenders: dict[str, Contender]
    check: Callable
    limit: Contender | None = None


@dataclass
class Workload:
    name: str
    first: float
    goal: float
    trial: Callable  # Given a scratch folder, a context manager for the Trial.
    slow_folder: bool  # Whether its process needs `bench.slow_folder`.


@dataclass
class Result:
    seconds: dict[str, float] = field(default_factory=dict)
    peak_bytes: dict[str, int] = field(default_factory=dict)
    limit: float | None = None

    @property
    def best_peer(self):
        return min((name for name in self.seconds if name != OURS), key=self.seconds.get)

    @property
    def ratio(self):
        return self.seconds[self.best_peer] / self.seconds[OURS]


def workload(name, *, first, goal, slow_folder=False):
    """Register a generator that takes a scratch folder, sets up, and yields a Trial."""

    def register(function):
        WORKLOADS[name] = Workload(name, first, goal, contextmanager(function), slow_folder)
        return function

    return register


def measure(trial, rounds):
    for name, contender in trial.contenders.items():
        contender.prepare()
        trial.check(name, contender.run())
    result, running = Result(), list(trial.contenders)
    for number in range(rounds):
        for name in running:
            seconds = timed(trial.contenders[name])
            result.seconds[name] = min(seconds, result.seconds.get(name, seconds))
        if number and len(running) > 1:
            slowest = _HOPELESS * result.seconds[result.best_peer]
            running = [name for name in running if name == OURS or result.seconds[name] < slowest]
    for name in [OURS, result.best_peer] if len(running) > 1 else [OURS]:
        result.peak_bytes[name] = peak_growth(trial.contenders[name])
    if trial.limit:
        result.limit = fastest(trial.limit, rounds)
    return result


def fastest(contender, rounds):
    return min(timed(contender) for _ in range(rounds))


def timed(contender):
    contender.prepare()
    gc.collect()
    time.sleep(0.01)  # The threads of the contender before this one go to sleep.
    start = time.perf_counter()
    outcome = _run(contender)
    seconds = time.perf_counter() - start
    del outcome
    return seconds


def peak_growth(contender):
    """How far one run raises the process's resident memory, in bytes. Linux only."""
    contender.prepare()
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _peak()
    _run(contender)
    return _peak() - before


def markdown_table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def milliseconds(seconds):
    return f"{1000 * seconds:,.{0 if seconds >= 0.1 else 1 if seconds >= 0.001 else 2}f}"


def _run(contender):
    outcome = contender.run()
    return deque(outcome, maxlen=0) if isinstance(outcome, Iterator) else outcome


def _peak():
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
