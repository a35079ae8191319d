"""zarr-python's own API, over each codec pipeline."""

import functools

import numpy as np
import zarr

from bench import limit, peers
from bench.data import boxes_at, random_origins, store, volume
from bench.harness import OURS, Contender, Trial, workload
from bench.workloads.reads import CROP_3D


@workload("zarr-pipeline", first=2, goal=3)
def zarr_pipeline(folder):
    layout = volume(32, "blosc-lz4")
    values = store(folder, layout)
    boxes = boxes_at(random_origins(layout.shape, CROP_3D, 60), CROP_3D)
    arrays = {name: peers.open_zarr(folder, name) for name in peers.PIPELINES}
    with zarr.config.set({"codec_pipeline.path": "shardwise.CodecPipeline"}):
        arrays[OURS] = zarr.open_array(folder, mode="r")

    def check(name, results):
        for result, box in zip(results, boxes, strict=True):
            assert np.array_equal(result, values[box]), name

    contenders = {
        name: Contender(functools.partial(map, array.__getitem__, boxes))
        for name, array in arrays.items()
    }
    yield Trial(contenders, check, limit.decoding(folder, [[box] for box in boxes]))
