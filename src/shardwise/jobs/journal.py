"""A job's record of its settings and finished tasks. That a shard exists shows neither."""

import hashlib
import json
import threading
import time
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from shardwise.errors import ArgumentError
from shardwise.format.documents import to_json
from shardwise.nodes.documents import JOURNAL_KEY, read_document
from shardwise.stores.base import Store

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


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(to_json(value), sort_keys=True).encode()).hexdigest()[:16]
