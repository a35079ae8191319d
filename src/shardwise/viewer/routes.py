"""What lies at each path below the token."""

import errno
import functools
import mimetypes
import secrets
import threading
import time
import warnings
from collections.abc import Callable
from typing import Generic, TypeVar

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from shardwise import opening
from shardwise.errors import ShardwiseError, StoreError
from shardwise.format.documents import (
    METADATA_KEYS,
    V2_ATTRIBUTES_KEY,
    V2_CONSOLIDATED_KEY,
    dump_document,
    is_array,
    node_files,
)
from shardwise.format.limits import MAX_RANK
from shardwise.format.metadata import parse_array
from shardwise.hierarchy.as_dataset import open_hierarchy
from shardwise.hierarchy.as_v2 import V2Dataset
from shardwise.nodes.documents import find_node
from shardwise.stores.base import Store
from shardwise.stores.strays import is_stray
from shardwise.viewer.confined import NotServed
from shardwise.viewer.layers import Layer, layers_dataset, open_layers
from shardwise.viewer.neuroglancer import client_files, viewer_state
from shardwise.viewer.ranges import RangeReader, held, respond

T = TypeVar("T")

# Some readers know Zarr by its suffix, and Neuroglancer starts only below "/v/" and a name.
DATA, V2, VIEWER = "data.zarr", "v2.zarr", "v/neuroglancer"
_LAYERS = "layers"

_METHODS = "GET, HEAD, OPTIONS"
_HEADERS = [
    (b"access-control-allow-origin", b"*"),
    (b"access-control-expose-headers", b"Accept-Ranges, Content-Length, Content-Range, ETag"),
    (b"cache-control", b"no-cache"),
    (b"referrer-policy", b"no-referrer"),  # It would tell the token.
    (b"x-content-type-options", b"nosniff"),  # A file among the data never runs as a page.
]
_PREFLIGHT = {
    "Access-Control-Allow-Methods": _METHODS,
    "Access-Control-Allow-Headers": "Range, If-Match, If-None-Match, If-Range, *",
    "Access-Control-Allow-Private-Network": "true",
    "Access-Control-Max-Age": "7200",
}


def build_app(store: Store, token: str) -> ASGIApp:
    routes = _Routes(store, token)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        response = await run_in_threadpool(routes.answer, Request(scope))
        response.raw_headers += _HEADERS
        await response(scope, receive, send)

    return app


class _Renewed(Generic[T]):
    """What is made of the dataset's metadata on first use, and again as the dataset grows."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make, self._making, self._expiry = make, threading.Lock(), 0.0

    def get(self, *, renew: bool) -> T:
        """Renewals take at most a twentieth of the time."""
        if renew or not self._expiry:
            with self._making:
                if (start := time.monotonic()) >= self._expiry:
                    self._value = self._make()
                    self._expiry = start + 20 * (time.monotonic() - start)
        return self._value


class _Routes:
    def __init__(self, store: Store, token: str) -> None:
        self._store, self._token, self._client = store, token, client_files()
        self._v2 = _Renewed(lambda: V2Dataset.of(open_hierarchy(store)))
        self._shown = _Renewed(self._open_layers)

    def answer(self, request: Request) -> Response:
        token, _, path = request.scope["path"].removeprefix("/").partition("/")
        response = None
        if secrets.compare_digest(token.encode(), self._token.encode()):
            if request.method == "OPTIONS":
                return Response(status_code=204, headers=_PREFLIGHT)
            if request.method not in ("GET", "HEAD"):
                return PlainTextResponse("This server only reads.", 405, {"Allow": _METHODS})
            try:
                response = self._get(request, path)
            except ShardwiseError as error:
                if not (isinstance(error, StoreError) and error.errno == errno.ENAMETOOLONG):
                    warnings.warn(str(error), stacklevel=1)  # Few readers show a reply's text.
                    return PlainTextResponse(str(error), 500)
        return response or PlainTextResponse("Not found.", 404)

    def _get(self, request: Request, path: str) -> Response | None:
        if path.startswith(f"{VIEWER}/"):
            return self._get_viewer(request, path.removeprefix(f"{VIEWER}/"))
        area, _, key = path.partition("/")
        names = key.split("/")
        if "\0" in key or any(name in ("", ".", "..") or is_stray(name) for name in names):
            return None
        is_document = names[-1] in METADATA_KEYS
        kind = "application/json" if is_document else "application/octet-stream"
        read: RangeReader | None = None
        if area == DATA:
            try:
                return respond(request, functools.partial(self._store.read, key), kind)
            except NotServed:
                # Not 403 either: Neuroglancer takes that for an absent chunk too.
                if names[-1] == V2_ATTRIBUTES_KEY or _is_shard(self._store, names):
                    raise
        elif area == V2:
            read = _v2_value(self._v2.get(renew=is_document), key)
        elif area == _LAYERS:
            read = _v2_value(self._shown.get(renew=False)[1], key)
        return respond(request, read, kind) if read else None

    def _get_viewer(self, request: Request, name: str) -> Response | None:
        if name in ("", "state.json"):  # If there is nothing to show, the page says why.
            layers, _ = self._shown.get(renew=True)
            if name:
                url = f"{request.url.scheme}://{request.url.netloc}/{self._token}/{_LAYERS}"
                state = viewer_state(layers, url, self._store.name)
                return respond(request, held(dump_document(state)), "application/json")
        if not (load := self._client.get(name := name or "index.html")):
            return None
        return respond(request, held(load()), mimetypes.guess_type(name)[0] or "text/plain")

    def _open_layers(self) -> tuple[list[Layer], V2Dataset]:
        layers = open_layers(opening.open(self._store), self._store.name)
        return layers, V2Dataset.of(layers_dataset(layers))


def _is_shard(top: Store, names: list[str]) -> bool:
    """Whether readers look for an array's values there, and take a 404 for fill values."""
    for depth in range(max(0, len(names) - MAX_RANK - 1), len(names)):
        document = find_node(store := top.child("/".join(names[:depth])))
        if document and is_array(document):
            key = "/".join(names[depth:])
            return parse_array(document, str(store)).shard_number(key) is not None
    return False


def _v2_value(dataset: V2Dataset, key: str) -> RangeReader | None:
    path, _, name = key.rpartition("/")
    if key == V2_CONSOLIDATED_KEY and "" not in dataset.arrays:
        return held(dump_document(dataset.consolidated()))
    if path in dataset.documents and name in (files := node_files(dataset.documents[path])):
        return held(dump_document(files[name]))
    while path and path not in dataset.arrays:
        path = path.rpartition("/")[0]
    array, rest = dataset.arrays.get(path), key.removeprefix(path).lstrip("/")
    if array and (coords := array.coords_of(rest)) is not None:
        for _, data in array.chunks_in(array.geometry.chunk_box(coords)):
            return held(data)
    if file := dataset.files.get(key):
        return functools.partial(file[0].read, file[1])
    return None
