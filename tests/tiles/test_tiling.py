import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from support.arrays import counting, scratch
from support.tiles import tilings

import shardwise as sw


def empty(path, shape, chunks, shards, **settings):
    layout = {"chunks": chunks, "shards": shards, "fsync": False}
    return sw.create_array(path, shape=shape, dtype="u1", **layout, **settings)


@given(tilings(min_side=0))
def test_targets_cover_the_image_once_with_the_cells_of_the_sources(case):
    image, hits = counting(case.shape), np.zeros(case.shape, int)
    with scratch() as path:
        tiling = sw.Tiling(empty(path, *case.layout), case.tile, case.overlap)
    for tile in tiling:
        assert tuple(part.stop - part.start for part in tile.source) == case.tile
        assert_array_equal(image[tile.source][tile.keep], image[tile.target])
        hits[tile.target] += 1
        cells = np.argwhere(np.ones(case.shape, bool)[tile.target])
        corner = [part.start for part in tile.target]
        assert set(tile.shards) == set(map(tuple, (cells + corner) // (case.shards or case.chunks)))
    assert (hits == 1).all()
    assert list(tiling) == [tiling[n] for n in range(len(tiling))] == tiling[:]
    assert set(tiling) == set(sw.Tiling(case.shape, case.tile, case.overlap))


def test_tiles_come_shard_by_shard(path):
    tiling = sw.Tiling(empty(path, (16, 16), (4, 4), (8, 8)), (4, 4))
    shards = [shard for tile in tiling for shard in tile.shards]
    assert shards == [(0, 0)] * 4 + [(0, 1)] * 4 + [(1, 0)] * 4 + [(1, 1)] * 4


def test_the_last_tile_shifts_inward():
    boxes = [(*tile.source, *tile.target) for tile in sw.Tiling((11,), 6, 2)]
    s = np.s_
    assert boxes == [(s[0:6], s[0:5]), (s[4:10], s[5:9]), (s[5:11], s[9:11])]


def test_one_overlap_serves_the_axes_that_are_tiled(path):
    array = empty(path, (3, 2, 20, 20), 2, 4, dimension_names=["c", "z", "y", "x"])
    tiling = sw.Tiling(array, {"z": 1, "y": 8, "x": 8}, 4)
    assert tiling.tile == (3, 1, 8, 8)
    assert len(tiling) == 2 * 4 * 4


def test_a_vast_tiling_costs_nothing_and_its_tiles_are_small():
    tiling = sw.Tiling((10**8, 10**8), 100, 0)
    assert len(tiling) == 10**12
    last = tiling[-1]
    assert last.target == (slice(10**8 - 100, 10**8),) * 2
    assert pickle.loads(pickle.dumps(last)) == last
    assert len(pickle.dumps(last)) < 400


@given(tilings(), st.integers(1, 5))
def test_partitions_hold_every_tile_in_order(case, world_size):
    with scratch() as path:
        tiling = sw.Tiling(empty(path, *case.layout), case.tile, case.overlap)
    parts = [pickle.loads(pickle.dumps(tiling.partition(n, world_size))) for n in range(world_size)]
    assert set().union(*parts) == set(tiling)
    for part in parts:
        assert part[:] == [tile for tile in tiling if tile in set(part)]


@pytest.mark.parametrize(
    ("tile", "overlap", "message"),
    [
        ((4, 4), 4, r"overlap of 4 along axis 0 .* tile \(4, 4\)"),
        ((4, 6), (0, 7), "overlap of 7 along axis 1"),
        ((4, 4, 4), 0, "3 lengths for 2 axes"),
        ((4, 0), 0, "at least 1"),
        (4, -1, "at least 0"),
        (4, 0.25, "whole numbers"),
        ({"y": 4}, 0, "no axis 'y'"),
    ],
)
def test_bad_tiles(tile, overlap, message):
    with pytest.raises(sw.ShardwiseError, match=message):
        sw.Tiling((10, 10), tile, overlap)


def test_bad_partitions(path):
    with pytest.raises(ValueError, match="needs shards"):
        sw.Tiling((10, 10), 4).partition(0, 2)
    with pytest.raises(ValueError, match="less than world_size"):
        sw.Tiling(empty(path, (10, 10), 2, 4), 4).partition(2, 2)
