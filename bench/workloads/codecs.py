"""Our quickest codecs against another format."""

import blosc2
import numpy as np

import shardwise as sw
from bench import limit, peers
from bench.data import boxes_at, pixels, random_origins
from bench.harness import OURS, Contender, Trial, workload
from bench.workloads.reads import CROP_3D


@workload("crop-blosc2", first=1, goal=2)
def crop_blosc2(folder):
    """blosc2 has the settings that nnU-Net gives it, on one thread and on all."""
    values, path, theirs = pixels((256, 512, 512)), folder / "ours", str(folder / "theirs.b2nd")
    boxes = boxes_at(random_origins(values.shape, CROP_3D, 60), CROP_3D)
    array = sw.create_array(
        path, data=values, chunks=(32,) * 3, shards=(256,) * 3, compressors="fast", fsync=False
    )
    codec = {"codec": blosc2.Codec.LZ4HC, "clevel": 5, "filters": [blosc2.Filter.SHUFFLE]}
    blosc2.asarray(values, chunks=(128, 256, 256), blocks=(32,) * 3, cparams=codec, urlpath=theirs)

    def mapped(threads):
        return blosc2.open(theirs, mode="r", mmap_mode="r", dparams={"nthreads": threads})

    def check(name, results):
        for result, box in zip(results, boxes, strict=True):
            assert np.array_equal(result, values[box]), name

    arrays = {OURS: array, "blosc2": mapped(1), "blosc2, threads": mapped(peers.CORES)}
    yield Trial(
        {name: Contender(lambda a=a: map(a.__getitem__, boxes)) for name, a in arrays.items()},
        check,
        limit.decoding(path, [[box] for box in boxes]),
    )
