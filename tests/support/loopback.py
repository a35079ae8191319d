"""HTTP servers on the loopback interface that count requests, and fail when a test says so."""

import http.client
import re
import socket
import struct
import threading
import time
from contextlib import closing, suppress
from email.message import Message
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit


class Request(NamedTuple):
    method: str
    target: str
    headers: Message
    body: bytes

    @property
    def path(self):
        return unquote(urlsplit(self.target).path)

    @property
    def query(self):
        fields = parse_qs(urlsplit(self.target).query, keep_blank_values=True)
        return {name: values[0] for name, values in fields.items()}


class Reply(NamedTuple):
    status: int
    headers: dict = {}  # noqa: RUF012
    body: bytes = b""


class Server(ThreadingHTTPServer):
    """Serves from threads of this process while it is used as a context manager.

    `requests` lists what arrived (without bodies), and `bytes_sent` counts the replies' bodies.
    `latency` delays each request by so many seconds. `fault` is called with each request, may
    change its headers, and returns what to do with it:

    None        answer it
    500, 403…   reply with this status, and do nothing
    a Reply     reply with that, and do nothing
    "cut"       reset the connection, and do nothing
    "lost"      carry it out, and close the connection without a reply
    "lost 500"  carry it out, and reply with status 500
    "short"     carry it out, and close the connection halfway through the body
    """

    request_queue_size = 512

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.reset()

    def reset(self):
        self.requests, self._sizes, self.latency, self.fault = [], [], 0, lambda request: None

    @property
    def bytes_sent(self):
        return sum(self._sizes)

    def methods(self):
        """The methods of the requests since the last call."""
        requests, self.requests = self.requests, []
        return [request.method for request in requests]

    def respond(self, request):
        raise NotImplementedError

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):  # A client may hang up on a reply that it does not want.
            super().handle()

    def answer(self):
        server, length = self.server, int(self.headers.get("Content-Length", 0))
        request = Request(self.command, self.path, self.headers, self.rfile.read(length))
        if len(request.body) < length:
            raise ConnectionError
        server.requests.append(request._replace(body=b""))
        time.sleep(server.latency)
        fault = server.fault(request)
        if fault == "cut":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            socket.close(self.connection.detach())
            raise ConnectionError
        if isinstance(fault, int | Reply):
            return self.send(Reply(fault) if isinstance(fault, int) else fault)
        reply = server.respond(request)
        if fault == "lost":
            raise ConnectionError
        return self.send(Reply(500) if fault == "lost 500" else reply, fault == "short")

    def send(self, reply, short=False):
        self.send_response_only(reply.status)
        length, body = {"Content-Length": len(reply.body)}, reply.body
        if "Transfer-Encoding" in reply.headers:
            length, body = {}, b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), bytes(body))
        for name, value in (length | reply.headers).items():
            self.send_header(name, value)
        body = b"" if self.command == "HEAD" else body
        self.server._sizes.append(len(body))
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if short else body)
        self.close_connection = short and bool(body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer

    def log_message(self, *_):
        pass


class Proxy(Server):
    """Passes requests to another loopback port. The Host header stays, so signatures hold."""

    def __init__(self, port):
        super().__init__()
        self._port = port

    def respond(self, request):
        with closing(http.client.HTTPConnection("127.0.0.1", self._port)) as upstream:
            upstream.request(request.method, request.target, request.body, dict(request.headers))
            reply = upstream.getresponse()
            hops = ("connection", "transfer-encoding")
            headers = {name: text for name, text in reply.getheaders() if name.lower() not in hops}
            return Reply(reply.status, headers, reply.read())


class WebServer(Server):
    """Serves the files in `folder`, without listings.

    `ranges` is True, False or "no suffix". `validators` names the headers that tell a version.
    """

    def __init__(self, folder):
        super().__init__()
        self.folder, self.ranges, self.validators = Path(folder), True, ("ETag", "Last-Modified")

    def url_of(self, path):
        return f"{self.url}/{Path(path).relative_to(self.folder).as_posix()}"

    def respond(self, request):
        file = self.folder / request.path.lstrip("/")
        if request.method not in ("GET", "HEAD"):
            return Reply(405)
        if not file.is_file():
            return Reply(404)
        status = file.stat()
        known = {
            "ETag": f'"{status.st_ino}-{status.st_mtime_ns}"',
            "Last-Modified": formatdate(status.st_mtime, usegmt=True),
        }
        wanted = request.headers["Range"] if self.ranges else None
        if self.ranges == "no suffix" and wanted and "=-" in wanted:
            return Reply(400)
        return ranged(file.read_bytes(), wanted, {name: known[name] for name in self.validators})


def ranged(data, wanted, headers):
    """The reply to a request whose Range header is `wanted`, as RFC 9110 has it."""
    if not wanted:
        return Reply(200, headers, data)
    first, last = re.fullmatch(r"bytes=(\d*)-(\d*)", wanted).groups()
    part = slice(int(first), int(last) + 1 if last else None) if first else slice(-int(last), None)
    start, stop, _ = part.indices(len(data))
    if start >= stop:
        return Reply(416)
    place = {"Content-Range": f"bytes {start}-{stop - 1}/{len(data)}"}
    return Reply(206, headers | place, memoryview(data)[part])
