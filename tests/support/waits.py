"""Count how many calls to a folder wait side by side, as they would on a file server."""

import threading
import time

from shardwise.stores.local.store import LocalStore


class Overlap:
    """Wraps `owner.name` so that each call takes a moment, and notes the most at once."""

    def __init__(self, monkeypatch, owner, name):
        self.most = self._running = 0
        lock, real = threading.Lock(), getattr(owner, name)

        def slow(*arguments, **named):
            with lock:
                self._running += 1
                self.most = max(self.most, self._running)
            time.sleep(0.005)
            with lock:
                self._running -= 1
            return real(*arguments, **named)

        monkeypatch.setattr(owner, name, slow)
        sixteen = property(lambda _: 16, lambda *_: None)
        monkeypatch.setattr(LocalStore, "concurrency", sixteen, raising=False)
