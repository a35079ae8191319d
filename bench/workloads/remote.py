"""Reads from a web server that takes 20 ms to answer."""

import asyncio
import functools
import os
import warnings

import numpy as np
import zarr
import zarrista
from numpy.testing import assert_array_equal
from obstore.store import HTTPStore
from zarr.storage import ObjectStore

import shardwise as sw
from bench import limit, peers
from bench.data import IMAGES, boxes_at, random_origins, store
from bench.file_server import serving
from bench.harness import OURS, Contender, Trial, workload
from bench.workloads.reads import CROP_2D


def remote_peers(url, boxes):
    """Waiting costs no CPU, so every peer gets all of the boxes in flight at once."""
    source, threads = HTTPStore(url, client_options={"allow_http": True}), peers.pool(len(boxes))

    def in_threads(read):
        return np.stack(list(threads.map(read, boxes)))

    contenders = {}
    warnings.filterwarnings("ignore", "Successfully reconstructed a store")
    for name in peers.PIPELINES:
        array = peers.open_zarr(ObjectStore(source, read_only=True), name)
        contenders[f"{name}, threads"] = Contender(functools.partial(in_threads, array.__getitem__))

    async def open_rust():
        return await zarrista.AsyncArray.open(source, path="/")

    async def gather(array):
        results = await asyncio.gather(*(array.retrieve_array_subset(box) for box in boxes))
        return np.stack([result.to_numpy() for result in results])

    rust = asyncio.run(open_rust())
    contenders["zarrista, async"] = Contender(lambda: asyncio.run(gather(rust)))
    return contenders | peers.with_tensorstore(url, peers.tensorstore_batches(boxes))


@workload("remote-crops", first=1, goal=2)
def remote_crops(folder):
    origins = random_origins(IMAGES.shape, CROP_2D, 64)
    values, boxes = store(folder, IMAGES), boxes_at(origins, CROP_2D)
    expected, held = np.stack([values[box] for box in boxes]), {}
    # zarrs waits for each request on one of its threads, of which it would have one for each core.
    os.environ["RAYON_NUM_THREADS"] = "64"
    wide = zarr.config.set({"async.concurrency": 64, "threading.max_workers": 64})
    with wide, serving(folder, latency=0.02) as url:
        # Like tensorstore, we begin each round with no index in the cache.
        ours = Contender(
            lambda: held["array"].read_crops(origins, CROP_2D),
            lambda: held.update(array=sw.open(url)),
        )
        yield Trial(
            {OURS: ours} | remote_peers(url, boxes),
            lambda name, result: assert_array_equal(result, expected, name, strict=True),
            limit.decoding(folder, [boxes]),
        )
