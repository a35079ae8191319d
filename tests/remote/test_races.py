"""Writers that race each other, and readers that race writers, on S3."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorstore
from numpy.testing import assert_array_equal
from support.arrays import counting
from support.processes import run_python
from support.remote import assert_stored, create, once, reopen

import shardwise as sw

VALUES = counting((8, 8))


def as_strangers(s3, job, count=4):
    """Jobs whose options differ share no client and no lock, like jobs on several machines."""
    with ThreadPoolExecutor(count) as pool:
        options = [s3.options | {"user_agent": f"job {n}"} for n in range(count)]
        return list(pool.map(job, range(count), options))


def tiles(side, length=30):
    corners = itertools.product(range(0, length, side), repeat=2)
    return [np.s_[y : y + side, x : x + side] for y, x in corners]


@pytest.mark.parametrize("side", [5, 7])
def test_tiles_that_share_shards_and_chunks_all_arrive(s3, side):
    values = counting((30, 30))
    create(s3, None, (5, 5), (20, 20), shape=values.shape, dtype=values.dtype)

    def job(n, options):
        array = sw.open(s3.url, "r+", storage_options=options)
        for tile in tiles(side)[n::4]:
            array[tile] = values[tile]

    as_strangers(s3, job)
    assert_stored(s3, values)


def test_processes_lose_nothing(s3_env):
    create(s3_env, None, (4, 4), (16, 8), shape=(16, 16), dtype="i4")
    code = """
        import multiprocessing, sys, shardwise as sw
        array = sw.open(sys.argv[1], "r+")
        def write(row):
            array[row] = row + 1
        with multiprocessing.get_context("fork").Pool(4) as pool:
            pool.map(write, range(16), 1)
    """
    run_python(code, s3_env.url)
    assert_stored(s3_env, np.repeat(np.arange(1, 17, dtype="i4"), 16).reshape(16, 16))


def test_threads_of_one_process_do_not_conflict(proxied_s3):
    array = create(proxied_s3, shape=(8, 8), dtype="i4")
    proxied_s3.proxy.reset()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(array.__setitem__, range(8), VALUES))
    assert proxied_s3.proxy.methods() == ["GET", "PUT"] * 8
    assert_stored(proxied_s3, VALUES)


def test_a_write_by_tensorstore_between_our_read_and_our_put_is_kept(proxied_s3, s3_env):
    array, path = create(proxied_s3, VALUES), s3_env.url.removeprefix("s3://bucket/")
    kvstore = {"driver": "s3", "bucket": "bucket", "path": f"{path}/", "aws_region": "us-east-1"}
    kvstore |= {"endpoint": s3_env.endpoint, "aws_credentials": {"type": "environment"}}
    theirs = tensorstore.open({"driver": "zarr3", "kvstore": kvstore}).result()
    proxied_s3.proxy.fault = once(lambda: theirs[7].write(-7).result(), "PUT", "c/0/0")
    array[0] = -1
    assert_array_equal(theirs[:, 0].read().result(), [-1, *VALUES[1:7, 0], -7])


def test_attributes_and_appends_lose_nothing(s3):
    create(s3, shape=(0, 8), dtype="i4")

    def job(n, options):
        array = sw.open(s3.url, "r+", storage_options=options)
        for turn in range(3):
            array.append(np.full((1, 8), 1 + 3 * n + turn))
            array.attrs[f"{n} {turn}"] = True

    as_strangers(s3, job)
    array = reopen(s3)
    assert sorted(array[...].tolist()) == [[n] * 8 for n in range(1, 13)]
    assert len(array.attrs) == 12


@pytest.mark.parametrize("exist_ok", [True, False])
def test_one_of_many_creators_wins(s3, exist_ok):
    def job(n, options):
        try:
            array = sw.create_array(
                s3.url, shape=4, dtype="i4", exist_ok=exist_ok, storage_options=options
            )
        except FileExistsError:
            return 0
        array[n] = 1
        return 1

    wrote = as_strangers(s3, job)
    assert sum(wrote) == (4 if exist_ok else 1)
    assert_stored(s3, np.array(wrote, "i4"))


@pytest.mark.parametrize("shards", [(8, 8), None])
def test_a_shard_that_is_erased_meanwhile_does_not_come_back(proxied_s3, s3, shards):
    """MinIO accepts If-Match for a key that no longer exists."""
    array = create(proxied_s3, VALUES, (8, 8), shards)
    proxied_s3.proxy.fault = once(lambda: reopen(s3).__setitem__(..., 0), "PUT", "c/0/0")
    array[0, 0] = 1
    assert_stored(s3, np.where(VALUES == 1, VALUES, 0))


def test_emptying_a_shard_keeps_a_racing_write(proxied_s3, s3):
    array = create(proxied_s3, shape=(8, 8), dtype="i4")
    array[7, 7] = 5
    proxied_s3.proxy.fault = once(lambda: reopen(s3).__setitem__((0, 0), 1), "PUT", "c/0/0")
    array[7, 7] = 0
    assert_stored(s3, np.where(VALUES == 1, VALUES, 0))


def test_a_reader_sees_one_version_though_each_request_finds_a_new_one(proxied_s3, s3):
    values = counting((8, 1 << 16))
    reader = create(proxied_s3, values, (1, 1 << 16), values.shape, compressors=None)
    writer, versions = reopen(s3), itertools.count(1)

    def replace(request):
        writer[...] = values + next(versions)

    proxied_s3.proxy.fault = replace
    change = reader[[0, 7]] - values[[0, 7]]
    assert len(np.unique(change)) == 1
    assert change[0, 0] > 0
