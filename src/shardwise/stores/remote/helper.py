"""A client in a process of its own, for forked processes.

obstore's threads do not survive a fork, but its sockets and its event queue do. A request from
the child would hang, and could crash the parent.
"""

import os
import pickle
import socket
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection as Channel
from typing import Any

from shardwise.errors import ArgumentError, ShardwiseError, StoreError
from shardwise.stores.base import Conflict, Entry
from shardwise.stores.remote.client import Client, Lineage, ObjectVersion, Reply
from shardwise.stores.remote.settings import ClientSettings

_UNSENDABLE = (
    "In a forked process, storage_options must pickle: define a credential_provider in a module "
    "that can be imported."
)


class HelperClient:
    """The methods of `Client`. Each call in flight has its own channel and helper thread."""

    def __init__(self, settings: ClientSettings, environment: Mapping[str, str]) -> None:
        try:
            self._settings = pickle.dumps(settings)
        except (pickle.PicklingError, AttributeError, TypeError):
            raise ArgumentError(_UNSENDABLE) from None
        self._root = settings.root
        self._idle: list[Channel] = []
        self._control, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env={**environment, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                start_new_session=True,  # Ctrl-C is for the process that it serves.
            )

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def close(self) -> None:
        """The helper ends once no process holds its socket."""
        self._control.close()

    def get(self, key: str, span: Any, expected: ObjectVersion | None) -> Reply:
        return Reply(*self._call("get", key, span, expected))

    def scan(self, key: str, start: int, stop: int | None, expected: ObjectVersion | None) -> Reply:
        return Reply(*self._call("scan", key, start, stop, expected))

    def head(self, key: str) -> ObjectVersion:
        version: ObjectVersion = self._call("head", key)
        return version

    def put(self, key: str, lineage: Lineage, pieces: Iterable[Any], part_bytes: int) -> None:
        self._upload("put", key, lineage, pieces, part_bytes)

    def put_if(
        self, key: str, lineage: Lineage, pieces: Iterable[Any], expected: ObjectVersion | None
    ) -> None:
        self._upload("put_if", key, lineage, pieces, expected)

    def delete(self, keys: list[str]) -> None:
        self._call("delete", keys)

    def pages(self, prefix: str) -> Iterator[list[Entry]]:
        with self._channel("pages", prefix) as channel:
            while page := _receive(channel):
                yield page

    def children(self, prefix: str) -> list[str]:
        return list(self._call("children", prefix))

    def _call(self, method: str, *arguments: Any) -> Any:
        with self._channel(method, *arguments) as channel:
            return _receive(channel)

    def _upload(
        self, method: str, key: str, lineage: Lineage, pieces: Iterable[Any], how: Any
    ) -> None:
        with self._channel(method, key, lineage, how) as channel:
            for piece in filter(len, pieces):
                channel.send_bytes(piece)
            channel.send_bytes(b"")
            _receive(channel)

    @contextmanager
    def _channel(self, method: str, *arguments: Any) -> Iterator[Channel]:
        """A channel that has carried a request. After any failure it is closed, not reused."""
        channel = None
        try:
            channel = self._idle_channel()
            channel.send((method, arguments))
            yield channel
            self._idle.append(channel)
            channel = None
        except (EOFError, ConnectionError) as error:
            raise StoreError(f"The helper process for {self._root} has ended.") from error
        finally:
            if channel:
                channel.close()

    def _idle_channel(self) -> Channel:
        with suppress(IndexError):
            return self._idle.pop()
        ours, theirs = socket.socketpair()
        with theirs:
            for end in (ours, theirs):
                end.setblocking(True)  # Whatever socket.setdefaulttimeout says.
            socket.send_fds(self._control, [b"+"], [theirs.fileno()])
        channel = Channel(ours.detach())
        channel.send_bytes(self._settings)
        return channel


def _receive(channel: Channel) -> Any:
    value = channel.recv()
    if isinstance(value, Exception):
        raise value
    if isinstance(value, Reply):
        return value.version, memoryview(channel.recv_bytes())
    return value


def serve() -> None:
    """The helper's main function. Its standard input is a socket that delivers channels."""
    control = socket.socket(fileno=0)
    control.setblocking(True)
    clients: dict[bytes, Client] = {}
    building = threading.Lock()

    def client_for(settings: bytes) -> Client:
        with building:
            if settings not in clients:
                try:
                    clients[settings] = Client(pickle.loads(settings))
                except (AttributeError, ImportError):
                    raise ArgumentError(_UNSENDABLE) from None
            return clients[settings]

    def attend(channel: Channel) -> None:
        with channel, suppress(EOFError, ConnectionError):
            settings = channel.recv_bytes()
            while True:
                method, arguments = channel.recv()
                pieces = _pieces(channel) if method.startswith("put") else iter(())
                try:
                    _answer(channel, client_for(settings), method, arguments, pieces)
                except (ShardwiseError, Conflict, MemoryError) as error:
                    for _ in pieces:  # The caller listens only once it has sent them all.
                        pass
                    channel.send(error)

    with suppress(ConnectionError):
        while descriptors := socket.recv_fds(control, 1, 1)[1]:
            threading.Thread(target=attend, args=[Channel(descriptors[0])], daemon=True).start()
    os._exit(0)  # Requests in flight have nobody to answer to.


def _pieces(channel: Channel) -> Iterator[bytes]:
    """A channel that closes early raises EOFError, which aborts the upload."""
    return iter(channel.recv_bytes, b"")


def _answer(
    channel: Channel, client: Client, method: str, arguments: Any, pieces: Iterator[bytes]
) -> None:
    if method.startswith("put"):
        arguments = (*arguments[:2], pieces, arguments[2])
    result = getattr(client, method)(*arguments)
    if isinstance(result, Reply):
        channel.send(result._replace(data=None))  # type: ignore[arg-type]
        channel.send_bytes(result.data)
    elif isinstance(result, Iterator):
        for page in result:
            channel.send(page)
        channel.send(None)
    else:
        channel.send(result)
