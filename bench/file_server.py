"""A web server for a folder, in a process of its own, that answers each request after a delay.

It shares the cores with the contenders, so it does as little as it can.
"""

import multiprocessing
import os
import re
import socket
import threading
import time
from contextlib import contextmanager, suppress


@contextmanager
def serving(folder, latency):
    """Yields the folder's URL, on the loopback interface."""
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        context = multiprocessing.get_context("spawn")
        server = context.Process(target=_accept, args=(listener, str(folder), latency))
        server.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.kill()
            server.join()


def _accept(listener, folder, latency):
    while True:
        connection, _ = listener.accept()
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        threading.Thread(target=_attend, args=(connection, folder, latency)).start()


def _attend(connection, folder, latency):
    with connection, connection.makefile("rb") as lines, suppress(ConnectionError):
        while first := lines.readline():
            method, target, _ = first.decode().split()
            headers = b"".join(iter(lambda: lines.readline().rstrip(), b"")).decode()
            time.sleep(latency)
            try:
                with open(folder + target, "rb") as file:
                    _send(connection, file, headers, method == "GET")
            except FileNotFoundError:
                connection.sendall(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n")


def _send(connection, file, headers, with_body):
    status = os.fstat(file.fileno())
    size, tag = status.st_size, f'"{status.st_ino}"'
    start, stop, reply = 0, size, "200 OK"
    if f"if-none-match: {tag}" in headers.lower():
        stop, reply = 0, "304 Not Modified"
    elif wanted := re.search(r"bytes=(\d*)-(\d*)", headers):
        first, last = wanted.groups()
        span = slice(int(first), int(last or size) + 1) if first else slice(-int(last), None)
        start, stop, _ = span.indices(size)
        reply = f"206 Partial Content\r\nContent-Range: bytes {start}-{stop - 1}/{size}"
    head = f"HTTP/1.1 {reply}\r\nContent-Length: {stop - start}\r\nETag: {tag}\r\n\r\n"
    connection.sendall(head.encode())
    if with_body and stop > start:
        connection.sendfile(file, start, stop - start)
