"""Reads, writes and a conversion where each call to the file system takes 1 ms."""

import functools
import shutil
from dataclasses import replace

import numpy as np
import tensorstore
from numpy.testing import assert_array_equal

import shardwise as sw
from bench import peers, slow_folder
from bench.data import FILE_CONTEXT, Layout, boxes_at, create, pixels, random_origins, store
from bench.harness import OURS, Contender, Trial, workload
from bench.workloads.conversion import CHANNEL, SHAPE, convert_with_shardwise, store_v2
from bench.workloads.writes import write_everything

IMAGE, CROP = Layout((8192, 8192), (128, 128), (512, 512), "blosc-lz4"), (224, 224)


def on_server(name, goal):
    """The trial is set up at the disk's own speed, and its only peer is tensorstore."""

    def register(set_up):
        @workload(name, first=1, goal=goal, slow_folder=True)
        def served(folder):
            FILE_CONTEXT["file_io_concurrency"] = {"limit": 64}
            trial = set_up(folder / "server")
            ours_or_theirs = (OURS, "tensorstore")
            kept = {n: c for n, c in trial.contenders.items() if n.startswith(ours_or_theirs)}
            slow_folder.serve(folder / "server")
            yield replace(trial, contenders=kept)

    return register


def equal_to(expected):
    return lambda name, result: assert_array_equal(result, expected, name, strict=True)


def crops(path, layout):
    values, origins = store(path, layout), random_origins(layout.shape, CROP, 64)
    boxes, held = boxes_at(origins, CROP), {}
    # Like the peer's cache, ours starts each round without indexes.
    ours = Contender(
        lambda: held["array"].read_crops(origins, CROP), lambda: held.update(array=sw.open(path))
    )
    theirs = peers.with_tensorstore(path, peers.tensorstore_batches(boxes))
    return Trial({OURS: ours} | theirs, equal_to(np.stack([values[box] for box in boxes])))


@on_server("server-crops", goal=1.3)
def sharded_crops(path):
    return crops(path, IMAGE)


@on_server("server-unsharded", goal=1.2)
def unsharded_crops(path):
    return crops(path, replace(IMAGE, shards=None))


@on_server("server-read-all", goal=1.3)
def read_all(path):
    def theirs(cache):
        return peers.open_tensorstore(path, cache=cache).read().result()

    runs = {
        OURS: lambda: sw.open(path)[...],
        "tensorstore": functools.partial(theirs, False),
        "tensorstore, cache": functools.partial(theirs, True),
    }
    return Trial({name: Contender(run) for name, run in runs.items()}, equal_to(store(path, IMAGE)))


@on_server("server-write-all", goal=1.2)
def write_all(path):
    return write_everything(path, IMAGE)


@on_server("server-repack", goal=1.5)
def repack(path):
    values, layout = pixels(SHAPE), Layout(SHAPE, (1, 1, 64, 128), CHANNEL, "blosc-lz4")
    [name] = store_v2(path / "source", values, 1, layout.chunks)
    source, target = path / "source" / name, path / "target"

    def pair():
        return peers.open_tensorstore(source, driver="zarr"), create(target, layout)

    def directly():
        old, new = pair()
        new.write(old).result()

    def in_transaction():
        old, new = pair()
        with tensorstore.Transaction() as transaction:
            new.with_transaction(transaction).write(old).result()

    def through_memory():
        old, new = pair()
        new.write(old.read().result(), can_reference_source_data_indefinitely=True).result()

    runs = {
        OURS: lambda: convert_with_shardwise(source, target, layout),
        "tensorstore": directly,
        "tensorstore, transaction": in_transaction,
        "tensorstore, through memory": through_memory,
    }
    clear = functools.partial(shutil.rmtree, target, ignore_errors=True)
    return Trial(
        {name: Contender(run, clear) for name, run in runs.items()},
        lambda name, _: equal_to(values)(name, peers.open_tensorstore(target).read().result()),
    )
