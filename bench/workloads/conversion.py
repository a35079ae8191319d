"""A group of unsharded Zarr v2 arrays becomes sharded v3. Only `reshard` is synced."""

import functools
import os
import shutil

import numpy as np
import tensorstore
import zarr

import shardwise as sw
from bench import peers
from bench.data import Layout, bytes_in, create, pixels
from bench.harness import OURS, Contender, Trial, workload

SHAPE, CHUNKS, CHANNEL = (2, 4, 1024, 2048), (1, 1, 128, 256), (1, 4, 1024, 2048)


def store_v2(folder, values, count, chunks=CHUNKS):
    """Returns the names of `count` arrays, each with the values plus its number."""
    zarr.create_group(folder, zarr_format=2)
    compressor = {"id": "blosc", "cname": "lz4", "clevel": 5, "shuffle": 1}
    metadata = {"shape": values.shape, "chunks": chunks, "dtype": "<u2", "compressor": compressor}
    for n in range(count):
        spec = {"driver": "zarr", "kvstore": f"file://{folder}/{n}/", "metadata": metadata}
        context = tensorstore.Context({"file_io_sync": False})
        tensorstore.open(spec, create=True, context=context).result().write(values + n).result()
    return list(map(str, range(count)))


def convert_with_shardwise(source, target, layout):
    settings = {"chunks": layout.chunks, "shards": layout.shards, "compressors": layout.compressors}
    sw.convert(source, target, fsync=False, progress=False, **settings)


def convert_group(folder, chunks):
    source, target = folder / "source", folder / "target"
    values, layout = pixels(SHAPE), Layout(SHAPE, chunks, CHANNEL, "blosc-lz4")
    names = store_v2(source, values, 8)

    def pair(name):
        return peers.open_tensorstore(source / name, driver="zarr"), create(target / name, layout)

    def in_turn():
        for old, new in map(pair, names):
            new.write(old).result()

    def all_at_once():
        for future in [new.write(old) for old, new in map(pair, names)]:
            future.result()

    def in_transaction(name):
        old, new = pair(name)
        with tensorstore.Transaction() as transaction:
            new.with_transaction(transaction).write(old).result()

    def by_shard(name):
        old, new = pair(name)
        for channel in range(SHAPE[0]):
            cells = old[channel].read().result()
            new[channel].write(cells, can_reference_source_data_indefinitely=True).result()

    def through_zarr(pipeline, name):
        create(target / name, layout)
        old = peers.open_zarr(source / name, pipeline)
        peers.open_zarr(target / name, pipeline, "r+")[...] = old[...]

    def through_zarrista(name):
        create(target / name, layout)
        everything = tuple(slice(0, n) for n in SHAPE)
        cells = peers.open_zarrista(source / name)[everything].to_numpy()
        peers.open_zarrista(target / name)[everything] = cells

    runs = {
        OURS: lambda: convert_with_shardwise(source, target, layout),
        "tensorstore": in_turn,
        "tensorstore, all at once": all_at_once,
    }
    per_array = {
        "tensorstore, transaction": in_transaction,
        "tensorstore, by shard": by_shard,
        "zarrista": through_zarrista,
    } | {name: functools.partial(through_zarr, name) for name in peers.PIPELINES}
    for name, copy in per_array.items():
        for mode, run in {"": map, ", threads": peers.pool().map}.items():
            runs[name + mode] = functools.partial(run, copy, names)

    in_turn()
    their_bytes = bytes_in(target)

    def check(name, outcome):
        list(outcome or ())
        for n in names:
            stored = peers.open_tensorstore(target / n).read().result()
            assert np.array_equal(stored, values + int(n)), name
        assert name != OURS or bytes_in(target) <= 1.03 * their_bytes, (
            bytes_in(target) / their_bytes
        )

    clear = functools.partial(shutil.rmtree, target)
    return Trial({name: Contender(run, clear) for name, run in runs.items()}, check)


@workload("convert", first=1, goal=2)
def convert(folder):
    yield convert_group(folder, (1, 1, 256, 256))


@workload("repack", first=2, goal=4)
def repack(folder):
    yield convert_group(folder, CHUNKS)


@workload("reshard", first=1, goal=1)
def reshard(folder):
    original, source, target = folder / "original", folder / "source", folder / "target"
    values = pixels(SHAPE)
    names = store_v2(original, values, 8)
    settings = {"chunks": CHUNKS, "shards": CHANNEL, "compressors": "blosc-lz4", "progress": False}

    def prepare():
        for place in (source, target):
            shutil.rmtree(place, ignore_errors=True)
        shutil.copytree(original, source)
        os.sync()

    def in_place():
        sw.reshard(source, **settings)
        return source

    def convert_and_verify():
        sw.convert(source, target, **settings)
        assert sw.verify(target, against=source).ok
        return target

    def check(name, result):
        for n in names:
            stored = peers.open_tensorstore(result / n).read().result()
            assert np.array_equal(stored, values + int(n)), name

    runs = {OURS: in_place, "convert and verify": convert_and_verify}
    yield Trial({name: Contender(run, prepare) for name, run in runs.items()}, check)
