"""Undecoded chunks, scattered points, and the freshness of cached indexes."""

import os

import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from support.arrays import counting, layouts, scratch, stored

import shardwise as sw
from shardwise.array import stored_of
from shardwise.engine import index_cache
from shardwise.engine.shard_reader import read_stored
from shardwise.engine.shards import Shard


@given(layouts(min_rank=1, min_side=1), st.sampled_from(["folder", "zip", "memory"]), st.data())
def test_undecoded_chunks_are_the_stored_bytes(layout, place, data):
    shape, chunks, shards = layout
    values = counting(shape, "u2")
    values[: data.draw(st.integers(0, shape[0]))] = 0
    with scratch() as path:
        target = zarr.storage.MemoryStore() if place == "memory" else path
        array = stored(target, values, chunks=chunks, shards=shards, compressors=None)
        if place == "zip":
            sw.pack(path, path.with_suffix(".zip"))
            array = sw.open(path.with_suffix(".zip"))
        geometry = stored_of(array).geometry
        wanted = data.draw(st.lists(st.sampled_from(list(np.ndindex(geometry.chunk_grid)))))
        found = read_stored(stored_of(array), list(map(geometry.chunk_key, wanted)))
    padded = np.pad(values, [(0, n) for n in chunks])
    expected = {}
    for coords in wanted:
        cells = padded[tuple(slice(n * c, n * c + c) for n, c in zip(coords, chunks, strict=True))]
        if cells.any():
            expected[geometry.chunk_key(coords)] = cells.tobytes()
    parts = np.split(np.frombuffer(found.data, "u1"), found.lengths.cumsum())[:-1]
    assert list(zip(found.keys, map(bytes, parts), strict=True)) == [
        (key, expected.pop(key)) for key in found.keys
    ]
    assert not expected


@pytest.mark.parametrize("side", [3, 300])
def test_many_points_with_repeats_match_numpy(path, side):
    expected = counting((300, 300))
    array = stored(path, expected, chunks=(7, 9), shards=(70, 180))
    points = tuple(np.random.default_rng(0).integers(-side, side, (2, 30_000)))
    assert_array_equal(array.vindex[points], expected[points], strict=True)
    array.vindex[points] = expected[points] = np.arange(30_000)
    assert_array_equal(array[...], expected)


def test_a_shard_of_the_same_size_and_inode_is_not_read_by_the_old_index(tmp_path):
    """The two versions differ only in their index, and follow each other within a clock's tick."""
    versions = []
    for n, values in enumerate([[1, 0], [0, 1]]):
        array = stored(tmp_path / str(n), np.array(values), chunks=(1,), shards=(2,))
        versions.append((values, (tmp_path / f"{n}/c/0").read_bytes()))
    with open(tmp_path / "1/c/0", "r+b") as shard:
        for values, data in versions * 200:
            os.pwrite(shard.fileno(), data, 0)
            assert array[...].tolist() == values


def test_a_read_leaves_no_file_open(path):
    array = stored(path, counting((8, 8)), chunks=(2, 2), shards=(4, 4))
    before = os.listdir("/dev/fd")
    array[...]
    array.explain(...)
    assert os.listdir("/dev/fd") == before
    assert sw.verify(path).ok


def test_the_cache_of_remote_indexes_grows_only_for_those_that_come_back(monkeypatch):
    monkeypatch.setattr(index_cache, "LEAST_CACHE_BYTES", 10 << 20)
    monkeypatch.setattr(index_cache, "cache_bytes", lambda: 30 << 20)
    cache, shard = index_cache.ShardCache(), Shard(np.zeros((1 << 16, 2), np.int64), 1, None)

    def held_after_a_pass(count):
        for n in range(count):
            if not cache.get((0, n)):
                cache.add((0, n), shard)
        return sum(bool(cache.get((0, n))) for n in range(count))

    assert [held_after_a_pass(count) for count in (20, 20, 50, 50, 50)] == [9, 20, 20, 29, 29]
