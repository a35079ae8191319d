import dask
import dask.array as da
import distributed
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from support.arrays import assert_everyone_reads, counting, layouts, scratch, stored

import shardwise as sw


@pytest.fixture(scope="module")
def client():
    settings = {"host": "127.0.0.1", "dashboard_address": None, "set_as_default": False}
    with distributed.Client(n_workers=2, threads_per_worker=2, **settings) as running:
        yield running


@given(layouts(), st.integers(1, 2000))
def test_blocks_follow_the_layout(layout, nbytes):
    shape, chunks, shards = layout
    with scratch() as path, dask.config.set({"array.chunk-size": nbytes}):
        stored(path, counting(shape), chunks=chunks, shards=shards)
        lazy = sw.to_dask(path)
        assert_array_equal(lazy.compute(scheduler="sync"), counting(shape), strict=True)
    assert 4 * np.prod(lazy.chunksize) <= max(nbytes, 4 * np.prod(chunks))
    for lengths, chunk, shard in zip(lazy.chunks, chunks, shards or chunks, strict=True):
        borders = set(np.cumsum(lengths)[:-1])
        assert all(border % chunk == 0 for border in borders)
        whole_shards = all(border % shard == 0 for border in borders)
        assert whole_shards or borders >= set(range(shard, sum(lengths), shard))


def test_a_slice_reads_only_its_own_cells(path):
    lazy = sw.to_dask(stored(path, counting((8, 8)), chunks=2, shards=4))
    (path / "c/1/1").write_bytes(b"damaged")
    assert lazy.npartitions == 1
    assert_array_equal(lazy[1, :3].compute(), counting((8, 8))[1, :3])


@pytest.mark.filterwarnings("ignore:.*TileWriter")
def test_store_needs_no_lock_on_a_cluster(client, path):
    values = counting((60, 60))
    layout = {"chunks": (10, 10), "shards": (30, 30), "fsync": False}
    array = sw.create_array(path, shape=(60, 60), dtype="i4", **layout)
    da.store(da.from_array(values, (7, 7)), array, lock=False, scheduler=client)
    assert_everyone_reads(path, values)


def test_a_cluster_sees_later_writes(client, path):
    array = stored(path, counting((4, 4)))
    held = client.persist(sw.to_dask(array))
    client.gather(client.futures_of(held))
    array[...] = 7
    assert sw.to_dask(array).sum().compute(scheduler=client) == 7 * 16


def test_a_cluster_creates_an_array(client, path):
    with dask.config.set(scheduler=client):
        stored(path, da.from_array(counting((20, 30)), (3, 7)), chunks=(4, 5), shards=(8, 10))
    assert_everyone_reads(path, counting((20, 30)))
