"""Contenders that fill an empty array, without fsync."""

import functools

import numpy as np
import tensorstore

import shardwise as sw
from bench import peers
from bench.data import bytes_in, create
from bench.harness import OURS, Contender, Trial


def writing(path, layout, expected, writers):
    """`writers` has, by name, a function that opens the empty target and one that fills it."""
    create(path, layout).write(expected).result()
    their_bytes = bytes_in(path)

    def contender(opener, write):
        held = {}

        def prepare():
            create(path, layout)
            held["array"] = opener(path)

        return Contender(lambda: write(held["array"]), prepare)

    def check(name, _):
        assert np.array_equal(peers.open_tensorstore(path).read().result(), expected), name
        assert name != OURS or bytes_in(path) <= 1.03 * their_bytes, bytes_in(path) / their_bytes

    return Trial({name: contender(*pair) for name, pair in writers.items()}, check)


def open_ours(path):
    return sw.open(path, "r+", fsync=False)


def assigning_peers():
    """The peers that can only assign. Threads would lose tiles that share a shard."""
    zarrs = {n: functools.partial(peers.open_zarr, pipeline=n, mode="r+") for n in peers.PIPELINES}
    return zarrs | {"zarrista": peers.open_zarrista}


def in_transaction(write):
    def run(array):
        with tensorstore.Transaction() as transaction:
            write(array.with_transaction(transaction))

    return run
