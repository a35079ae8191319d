"""Reads from a local folder."""

import itertools

import numpy as np
from numpy.testing import assert_array_equal

import shardwise as sw
from bench import limit, peers
from bench.data import (
    IMAGES,
    PLANES,
    Layout,
    boxes_at,
    random_origins,
    repeated,
    repeated_cells,
    store,
    volume,
)
from bench.harness import OURS, Contender, Trial, workload

CROP_2D, CROP_3D = (1, 5, 224, 224), (64, 64, 64)


def one_by_one(path, layout, crop, origins, *, integers=0):
    """The first `integers` axes are indexed by a number, not a slice."""
    values, boxes = store(path, layout), boxes_at(origins, crop)
    indexes = [(*(part.start for part in box[:integers]), *box[integers:]) for box in boxes]
    array = sw.open(path)

    def check(name, results):
        for result, index in zip(results, indexes, strict=True):
            assert np.array_equal(np.squeeze(result), np.squeeze(values[index])), name

    ours = {OURS: Contender(lambda: map(array.__getitem__, indexes))}
    decoding = limit.decoding(path, [[box] for box in boxes])
    return Trial(ours | peers.one_by_one(path, indexes), check, decoding)


def crops(path, layout, crop, count, **settings):
    return one_by_one(path, layout, crop, random_origins(layout.shape, crop, count), **settings)


def batch(path, layout, crop):
    origins = random_origins(layout.shape, crop, 64)
    values, boxes = store(path, layout), boxes_at(origins, crop)
    array, expected = sw.open(path), np.stack([values[box] for box in boxes])
    return Trial(
        {OURS: Contender(lambda: array.read_crops(origins, crop))} | peers.batched(path, boxes),
        lambda name, result: assert_array_equal(result, expected, name, strict=True),
        limit.decoding(path, [boxes]),
    )


@workload("planes", first=1.2, goal=3)
def planes(folder):
    origins = np.outer(range(24), [1, 0, 0])
    yield one_by_one(folder, PLANES, PLANES.chunks, origins, integers=1)


@workload("crop-2d", first=1.2, goal=1.6)
def crop_2d(folder):
    yield crops(folder, IMAGES, CROP_2D, 40)


@workload("batch-2d", first=1.15, goal=1.5)
def batch_2d(folder):
    yield batch(folder, IMAGES, CROP_2D)


@workload("crop-3d", first=1.5, goal=4)
def crop_3d(folder):
    yield crops(folder, volume(32, "blosc-lz4"), CROP_3D, 60)


@workload("batch-3d", first=1.3, goal=1.8)
def batch_3d(folder):
    yield batch(folder, volume(32, "blosc-zstd"), CROP_3D)


@workload("batch-small", first=3, goal=8)
def batch_small(folder):
    yield batch(folder, volume(16, "blosc-lz4"), CROP_3D)


@workload("point", first=2.5, goal=5)
def point(folder):
    layout = volume(16, "blosc-lz4")
    cells = random_origins(layout.shape, (1, 1, 1), 400)
    trial = one_by_one(folder, layout, (1, 1, 1), cells, integers=3)
    rust = peers.open_zarrista(folder)

    def by_chunk():
        indexes = rust.shard_cache()
        for cell in cells.tolist():
            chunk = rust.retrieve_subchunk([n // 16 for n in cell], shard_cache=indexes)
            yield chunk.to_numpy()[tuple(n % 16 for n in cell)]

    trial.contenders["zarrista, index cache"] = Contender(by_chunk)
    yield trial


@workload("read-all", first=1.1, goal=1.8)
def read_all(folder):
    layout = volume(64, "zstd")
    yield crops(folder, layout, layout.shape, 1)


@workload("small-files", first=1, goal=1.5)
def small_files(folder):
    yield crops(folder, Layout((4096, 4096), (32, 32), None, "zstd"), (224, 224), 40)


@workload("many-shards", first=0.5, goal=0.7)
def many_shards(folder):
    """The peer is our own read of a small array. Each call reads new crops."""
    crop, contenders, last_origins = (32, 32, 32), {}, {}
    for name, grid in {OURS: (10, 10, 20), "shardwise, 4 shards": (1, 2, 2)}.items():
        layout = Layout(tuple(256 * n for n in grid), (8, 8, 8), (256,) * 3, "blosc-lz4")
        shard = repeated(folder / name, layout)
        array, seeds = sw.open(folder / name), itertools.count()

        def draw(name=name, shape=layout.shape, seeds=seeds):
            last_origins[name] = random_origins(shape, crop, 640, next(seeds))

        def read(name=name, array=array):
            return array.read_crops(last_origins[name], crop)

        contenders[name] = Contender(read, draw)
        for _ in range(15):
            draw()
            read()

    def check(name, result):
        expected = [repeated_cells(shard, box) for box in boxes_at(last_origins[name], crop)]
        assert_array_equal(result, expected, name)

    yield Trial(contenders, check)
