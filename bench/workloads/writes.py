"""Writes of a whole array into an empty one, without fsync."""

import functools

import numpy as np
import tensorstore

import shardwise as sw
from bench import peers
from bench.data import PLANES, bytes_in, create, pixels, volume
from bench.harness import OURS, Contender, Trial, workload


def write_everything(folder, layout):
    values, path = pixels(layout.shape, layout.dtype), folder / "target"
    everything = tuple(slice(0, n) for n in layout.shape)
    create(path, layout).write(values).result()
    their_bytes = bytes_in(path)

    def assign(array):
        array[everything] = values

    def in_transaction(array):
        with tensorstore.Transaction() as transaction:
            assign(array.with_transaction(transaction))

    def by_reference(array):
        array.write(values, can_reference_source_data_indefinitely=True).result()

    def contender(opener, write=assign):
        held = {}

        def prepare():
            create(path, layout)
            held["array"] = opener(path)

        return Contender(lambda: write(held["array"]), prepare)

    def check(name, _):
        assert np.array_equal(peers.open_tensorstore(path).read().result(), values), name
        assert name != OURS or bytes_in(path) <= 1.03 * their_bytes, bytes_in(path) / their_bytes

    contenders = {
        OURS: contender(functools.partial(sw.open, mode="r+", fsync=False)),
        "zarrista": contender(peers.open_zarrista),
        "tensorstore": contender(peers.open_tensorstore),
        "tensorstore, no copy": contender(peers.open_tensorstore, by_reference),
        "tensorstore, transaction": contender(peers.open_tensorstore, in_transaction),
    }
    for name in peers.PIPELINES:
        contenders[name] = contender(functools.partial(peers.open_zarr, pipeline=name, mode="r+"))
    return Trial(contenders, check)


@workload("write-all", first=1, goal=1.5)
def write_all(folder):
    yield write_everything(folder, volume(32, "blosc-lz4"))


@workload("write-planes", first=1, goal=1.3)
def write_planes(folder):
    yield write_everything(folder, PLANES)
