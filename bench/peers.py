"""The other Zarr libraries, in each of the modes that may be their best."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tensorstore
import zarr
import zarrista

from bench.data import FILE_CONTEXT
from bench.harness import Contender

PIPELINES = {
    "zarr-python": "zarr.core.codec_pipeline.BatchedCodecPipeline",
    "zarr-python fused": "zarr.core.codec_pipeline.FusedCodecPipeline",
    "zarrs": "zarrs.ZarrsCodecPipeline",
}
if not hasattr(zarr.core.codec_pipeline, "FusedCodecPipeline"):  # As on Python 3.11.
    del PIPELINES["zarr-python fused"]
CORES = len(os.sched_getaffinity(0))


@functools.cache
def pool(threads=CORES):
    return ThreadPoolExecutor(threads)


def open_zarr(path, pipeline, mode="r"):
    """`pipeline` is a key of PIPELINES."""
    with zarr.config.set({"codec_pipeline.path": PIPELINES[pipeline]}):
        return zarr.open_array(path, mode=mode)


def open_zarrista(path):
    return zarrista.Array.open(zarrista.store.FilesystemStore(str(path)), path="/")


def open_tensorstore(location, *, cache=False, driver="zarr3"):
    """`location` is a path or a URL. With `cache`, 4 MB hold indexes, never checked again."""
    url = location if "://" in str(location) else f"file://{location}"
    context = FILE_CONTEXT | {"cache_pool": {"total_bytes_limit": 4_000_000 * cache}}
    return tensorstore.open(
        {"driver": driver, "kvstore": f"{url}/"},
        context=tensorstore.Context(context),
        recheck_cached_data="open" if cache else True,
    ).result()


def with_tensorstore(location, modes):
    """A contender for each function of an opened array in `modes`, with and without the cache.

    The cache starts each round empty, so that no decoded data is left from the round before.
    """
    contenders = {}
    for mode, function in modes.items():
        for cache in (False, True):
            held = {}
            contenders[f"tensorstore{mode}{', cache' * cache}"] = Contender(
                lambda held=held, function=function: function(held["array"]),
                lambda held=held, cache=cache: held.update(
                    array=open_tensorstore(location, cache=cache)
                ),
            )
    return contenders


def readers(path):
    """For each peer but tensorstore, a function from an index to a NumPy array."""
    rust = open_zarrista(path)
    functions = {name: open_zarr(path, name).__getitem__ for name in PIPELINES}
    return functions | {"zarrista": lambda index: rust[index].to_numpy()}


def one_by_one(path, indexes):
    """Each contender yields the values at each index in turn."""
    contenders = {
        n: Contender(functools.partial(map, f, indexes)) for n, f in readers(path).items()
    }
    loop = {"": lambda array: (array[index].read().result() for index in indexes)}
    return contenders | with_tensorstore(path, loop)


def batched(path, boxes):
    """Each contender returns the boxes as one stacked array."""
    contenders = {}
    for name, read in readers(path).items():
        for mode, run in {"": map, ", threads": pool().map}.items():
            contenders[name + mode] = Contender(functools.partial(stack, run, read, boxes))
    return contenders | with_tensorstore(path, tensorstore_batches(boxes))


def stack(run, read, boxes):
    """Each box is copied to its place by the thread that read it."""
    first = read(boxes[0])
    out = np.empty((len(boxes), *first.shape), first.dtype)
    out[0] = first
    list(run(lambda n: out.__setitem__(n, read(boxes[n])), range(1, len(boxes))))
    return out


def tensorstore_batches(boxes):
    """The ways in which tensorstore reads boxes into one stacked array."""

    def futures(array, batch=None):
        return [array[box].read(batch=batch) for box in boxes]

    def in_batch(array):
        with tensorstore.Batch() as batch:
            pending = futures(array, batch)
        return np.stack([future.result() for future in pending])

    def stacked(array):
        return tensorstore.stack([array[box].translate_to[0] for box in boxes]).read().result()

    return {
        "": lambda array: np.stack([future.result() for future in futures(array)]),
        ", threads": lambda array: stack(pool().map, lambda b: array[b].read().result(), boxes),
        ", batch": in_batch,
        ", stack": stacked,
        ", transaction": lambda array: in_batch(array.with_transaction(tensorstore.Transaction())),
    }
