"""One client for each bucket and set of options, and what we have learned of its server."""

import ctypes
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from shardwise.stores.remote.client import Client
from shardwise.stores.remote.failures import Unanswered
from shardwise.stores.remote.helper import HelperClient
from shardwise.stores.remote.options import ENVIRONMENT_PREFIXES, max_retries, store_arguments
from shardwise.stores.remote.settings import ClientSettings

T = TypeVar("T")

_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC.


def _was_forked() -> bool:
    """For a process that imports this module only after its fork."""
    with suppress(OSError), open("/proc/self/stat") as file:
        return bool(int(file.read().rpartition(")")[2].split()[6]) & _FORKED_WITHOUT_EXEC)
    return False


class _Hidden(dict[str, Any]):
    def __repr__(self) -> str:
        return "<values that may be credentials>"


class Connection:
    """It pickles as its settings. Credentials from the environment stay with each process."""

    # Whether this process may hold a copy of another's obstore.
    needs_helper = "obstore" in sys.modules and _was_forked()

    def __init__(self, settings: ClientSettings, inputs: _Hidden) -> None:
        self.settings, self.inputs = settings, inputs
        self.was_warned_of_ranges = False
        # Whether If-Match needs an ETag without its quotes, as on Ceph.
        self.wants_bare_etags = False
        # Whether a condition fails on a deleted key. None until the conditions have been tested.
        self.notices_deletes: bool | None = None
        self._environment = _Hidden(os.environ)
        self._client: Client | HelperClient | None = None
        self._renew_locks()
        if not self.needs_helper:
            self._client = Client(settings)

    def __reduce__(self) -> tuple[object, tuple[ClientSettings]]:
        return connect, (self.settings,)

    @property
    def client(self) -> Client | HelperClient:
        if isinstance(self._client, Client):
            return self._client
        with self._starting:
            if self._client is None or not self._client.is_alive():
                self._client = HelperClient(self.settings, self._environment)
            return self._client

    def retry(self, attempt: Callable[[], T], after: type[Unanswered] = Unanswered) -> T:
        """For the client's methods that make one attempt."""
        import tenacity  # Slow to import, and most readers never get here.

        return tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(after),
            wait=tenacity.wait_random_exponential(0.05, max=10),
            stop=tenacity.stop_after_attempt(1 + max_retries(self.settings)),
            reraise=True,
        )(attempt)

    def key_lock(self, key: str) -> threading.Lock:
        """Threads of one process take turns, which is cheaper than conflicts at the server."""
        with self._starting:
            return self._key_locks.setdefault(key, threading.Lock())

    def leave_to_parent(self) -> None:
        if isinstance(self._client, HelperClient):
            self._client.close()
        # Freeing a client would signal the event queue that the parent still uses.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._client))
        self._client = None
        self._renew_locks()

    def _renew_locks(self) -> None:
        self._starting, self.probing = threading.Lock(), threading.Lock()
        self._key_locks = weakref.WeakValueDictionary[str, threading.Lock]()


_all = weakref.WeakSet[Connection]()
# Kept, so that opening or unpickling an array again finds its sockets open.
_recent = deque[Connection](maxlen=16)


def connect(settings: ClientSettings) -> Connection:
    # Keys in ~/.aws may have been renewed since the last call, and variables changed.
    names = (name for name in os.environ if name.startswith(ENVIRONMENT_PREFIXES))
    inputs = _Hidden({name: os.environ[name] for name in names} | store_arguments(settings))
    for connection in _recent.copy():
        if connection.settings == settings and connection.inputs == inputs:
            return connection
    connection = Connection(settings, inputs)
    _all.add(connection)
    _recent.appendleft(connection)
    return connection


def _after_fork() -> None:
    Connection.needs_helper = True
    for connection in _all:
        connection.leave_to_parent()


os.register_at_fork(after_in_child=_after_fork)
