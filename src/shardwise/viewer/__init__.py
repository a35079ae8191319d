"""A read-only web server for one dataset, with Neuroglancer on it."""

from __future__ import annotations

import re
import secrets
from typing import TYPE_CHECKING, Any

from shardwise import opening
from shardwise.errors import ArgumentError, needs_extra
from shardwise.group import store_of
from shardwise.stores import StorageOptions
from shardwise.viewer.confined import confined

if TYPE_CHECKING:
    from shardwise.viewer.server import Server


def serve(
    source: Any,
    *,
    host: str = "127.0.0.1",
    port: int = 0,
    token: str | None = None,
    storage_options: StorageOptions = None,
) -> Server:
    """Serve an array or a group over HTTP, read-only, from a thread of this process.

    Args:
        source: A Zarr array or group, in a folder, a ZIP file or a bucket.
        host: The address to listen on. By default only this computer can connect.
        port: The port, or 0 for any free one.
        token: The secret with which every path begins; by default a random one.
        storage_options: Options for the source's URL.

    Returns:
        The running server, which stops on `close()` or at the end of its `with`. `url` has the
        dataset as it is, `v2_url` has it as unsharded Zarr v2 with OME-Zarr 0.4, and `viewer_url`
        shows it in Neuroglancer.

    Examples:
        >>> ramp = sw.create_array("ramp.zarr", data=np.arange(12).reshape(3, 4))
        >>> with sw.serve(ramp) as server:
        ...     sw.open(server.v2_url)[2]
        array([ 8,  9, 10, 11])
    """
    token = secrets.token_hex(16) if token is None else token
    if not isinstance(token, str) or not re.fullmatch(r"[\w~-][\w.~-]*", token, re.ASCII):
        raise ArgumentError(
            "The token must consist of letters, digits and the signs -_~. and begin with no dot."
        )
    if isinstance(port, bool) or not hasattr(port, "__index__") or not 0 <= port < 1 << 16:
        raise ArgumentError(f"port is {port!r}; expected a number from 1 to 65535, or 0 for any.")
    if not isinstance(host, str) or not host.strip():  # An empty one would mean every address.
        raise ArgumentError(f"host is {host!r}; expected a name or an address, like '127.0.0.1'.")
    store = confined(store_of(opening.open(source, storage_options=storage_options)))
    with needs_extra("view"):
        from shardwise.viewer.server import Server

        return Server(store, host.strip().strip("[]"), int(port), token)
