"""The socket and the thread on which the routes are served."""

import socket
import threading
from typing import Any, Self

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from shardwise.errors import StoreError
from shardwise.stores.base import Store
from shardwise.viewer.routes import DATA, V2, VIEWER, build_app

_EVERY_ADDRESS = ("0.0.0.0", "::")


class _Unlogged(HttpToolsProtocol):
    """URLs hold the token. `access_log=False` would silence the program's other servers too."""

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self.access_log = False


class Server:
    """What `serve` returns. It answers from the moment that it is made."""

    def __init__(self, store: Store, host: str, port: int, token: str) -> None:
        config = uvicorn.Config(
            build_app(store, token),
            log_config=None,
            http=_Unlogged,
            lifespan="off",
            ws="none",
            server_header=False,
            timeout_graceful_shutdown=1,
        )
        config.load()
        listener = _listen(host, port)
        name = socket.gethostname() if host in _EVERY_ADDRESS else host
        name = f"[{name}]" if ":" in name else name
        top = f"http://{name}:{listener.getsockname()[1]}/{token}"
        self.url, self.v2_url, self.viewer_url = f"{top}/{DATA}", f"{top}/{V2}", f"{top}/{VIEWER}/"
        self._server, self._listener = uvicorn.Server(config), listener
        self._thread = threading.Thread(target=self._server.run, args=[[listener]], daemon=True)
        self._thread.start()

    def __repr__(self) -> str:
        return f"<shardwise server {self.viewer_url}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop serving, and free the port."""
        self._server.should_exit = True
        self._thread.join()
        self._listener.close()


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=1024)
    except OSError as error:
        raise StoreError(
            error.errno,
            f"Cannot listen on port {port} of {host}: {error.strerror}. Choose another.",
        ) from error
    # Connections inherit this. Without it, a small reply waits 40 ms between its head and its body.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener
