"""Byte ranges from our web server, and from Starlette's own."""

import http.client
import multiprocessing
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from urllib.parse import urlsplit

import numpy as np
import uvicorn
from starlette.staticfiles import StaticFiles

import shardwise as sw
from bench.data import pixels
from bench.harness import OURS, Contender, Trial, workload

RANGES, CONNECTIONS = 1000, 8


def ours(folder, urls):
    with sw.serve(folder) as server:
        urls.put(server.url)
        threading.Event().wait()


def static_files(folder, urls):
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    urls.put(f"http://127.0.0.1:{listener.getsockname()[1]}")
    settings = {"log_config": None, "access_log": False, "lifespan": "off", "server_header": False}
    uvicorn.Server(uvicorn.Config(StaticFiles(directory=folder), **settings)).run([listener])


@contextmanager
def in_a_process(server, folder):
    context = multiprocessing.get_context("spawn")
    process = context.Process(target=server, args=(str(folder), urls := context.Queue()))
    process.start()
    try:
        yield urls.get(timeout=60)
    finally:
        process.kill()
        process.join()


def fetch_all(url, ranges):
    _, place, top, *_ = urlsplit(url)

    def fetch(share):
        with closing(http.client.HTTPConnection(place)) as connection:
            for key, start, stop in share:
                wanted = {"Range": f"bytes={start}-{stop - 1}"}
                connection.request("GET", f"{top}/{key}", headers=wanted)
                yield connection.getresponse().read()

    step = len(ranges) // CONNECTIONS
    shares = [fetch(ranges[at : at + step]) for at in range(0, len(ranges), step)]
    with ThreadPoolExecutor(CONNECTIONS) as pool:
        return [body for bodies in pool.map(list, shares) for body in bodies]


@workload("serve", first=1, goal=1)
def serve(folder):
    """Each server has a process of its own, with the same settings of uvicorn."""
    path, chunks = folder / "image", []
    sw.create_array(path, data=pixels((4096, 4096)), chunks=128, shards=2048, fsync=False)
    shards = {key: (path / key).read_bytes() for key in ("c/0/0", "c/0/1", "c/1/0", "c/1/1")}
    for key, data in shards.items():
        index = np.frombuffer(data[-16 * 256 - 4 : -4], "<u8").reshape(-1, 2).tolist()
        chunks += [(key, start, start + length) for start, length in index]
    ranges = [chunks[n] for n in np.random.default_rng(0).permutation(len(chunks))[:RANGES]]

    def check(name, bodies):
        assert bodies == [shards[key][start:stop] for key, start, stop in ranges], name

    with in_a_process(ours, path) as our_url, in_a_process(static_files, path) as their_url:
        urls = {OURS: our_url, "StaticFiles": their_url}
        runs = {name: Contender(partial(fetch_all, url, ranges)) for name, url in urls.items()}
        yield Trial(runs, check)
