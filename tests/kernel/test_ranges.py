"""The kernel's entry points refuse whatever would take them outside their memory."""

import numpy as np
import pytest

from shardwise.format.codecs import Pipeline
from shardwise.format.geometry import Geometry
from shardwise.format.shard_index import IndexFormat
from shardwise.kernel import DamagedChunk, Grid, ShardFiles, decode_index
from shardwise.kernel._files import Latency

# Four chunks of eight bytes, in two shards.
GRID = Grid(Geometry((16,), (4,), (8,)), Pipeline((0,)), np.dtype("u2"), b"\0\0")
INDEX = np.array([[0, 8], [8, 8]])
CALLS = {
    "keys": (),
    "cells": (),
    "locate": (INDEX,),
    "requests": (0, 0),
    "supply": (bytes(16),),
    "release": (),
    "stored": (),
    "compact": (),
    "read": (),
    "encode": (),
}


@pytest.mark.parametrize("name", CALLS)
def test_ranges_of_chunks(name):
    call = getattr(GRID.plan_key(...), name)
    call(0, 4, *CALLS[name])
    for span in [(-1, 1), (0, 5), (3, 2), (5, 5), (0, 1 << 62)]:
        with pytest.raises(ValueError, match="has 4 chunks"):
            call(*span, *CALLS[name])


def test_tables_of_pieces():
    array, steps = np.zeros(4, "u2"), (2, 2)
    listed = np.array([0, 2, 6]), np.array([6, 0, 2])
    for row, loop in [
        ([3, 0, 0, 4, 0], steps),
        ([0, 0, 6, 4, 0], (2, -2)),
        ([0, 0, 0, 3, 0], listed),
    ]:
        GRID.plan_table(np.array([row]), [loop], array)
    for row, loop in [
        ([4, 0, 0, 4, 0], steps),
        ([-1, 0, 0, 4, 0], steps),
        ([0, 2, 0, 4, 0], steps),
        ([0, -2, 0, 4, 0], steps),
        ([0, 0, 2, 4, 0], steps),
        ([0, 0, 0, 0, 0], steps),
        ([0, 0, 0, 5, 0], (1 << 62, 1 << 62)),
        ([0, 0, 4, 4, 0], (2, -2)),
        ([0, 6, 0, 4, 0], (-2, 2)),
        ([0, 0, 0, 3, 1], listed),
        ([0, 0, 0, 1, -1], listed),
        ([0, 0, 2, 3, 0], listed),
        ([0, 0, 0, 3, 0], listed[::-1]),
    ]:
        with pytest.raises(ValueError, match="lies outside"):
            GRID.plan_table(np.array([row]), [loop], array)


@pytest.mark.parametrize("box", [(-1, 2, 0), (14, 17, 0), (0, 4, 1), (0, 4, -1), (0, 1 << 62, 0)])
def test_boxes(box):
    with pytest.raises(ValueError, match="lies outside"):
        GRID.plan_boxes(*np.reshape(box, (3, 1, 1)), np.zeros(4, "u2"))


def test_one_chunk_twice_does_not_pass_for_a_whole_shard(tmp_path):
    layout = IndexFormat((2, 2), (0, 1), False, False, True)
    files = ShardFiles(str(tmp_path), "c/", "/", (2,), layout, Latency(), False)
    starts, stops = np.array([[0], [0]]), np.array([[4], [4]])
    plan = GRID.plan_boxes(starts, stops, starts, np.ones(4, "u2"))
    assert plan.write_files(files, False, lambda: None) == plan.shards
    assert not list(tmp_path.iterdir())


def test_points_and_keys():
    for outside in (-1, 16):
        with pytest.raises(ValueError, match="lies outside"):
            GRID.sort_points([0], [np.array([outside])], np.array([0]))
        with pytest.raises(ValueError, match="lies outside"):
            GRID.plan_chunks(np.array([outside]))
    for axes, coords in [([1], [[0]]), ([0, 0], [[0], [0]]), ([0], [[0, 1]])]:
        with pytest.raises(ValueError, match="the points"):
            GRID.sort_points(axes, np.array(coords), np.array([0]))
    with pytest.raises(ValueError, match="missing"):
        GRID.plan_chunks(np.array([0])).read(0, 1)


def test_indexes_and_supplied_bytes():
    plan = GRID.plan_key(slice(1, 2))
    for index in (INDEX[:1], INDEX - [1, 0], INDEX << 59):
        with pytest.raises(ValueError, match=r"does not fit|outside any file"):
            plan.locate(0, 1, index)
    plan.locate(0, 1, INDEX)
    with pytest.raises(DamagedChunk):
        plan.supply(0, 1, bytes(3))
    plan.supply(0, 1, b"\x07\0", 2)
    plan.read(0, 1)
    assert plan.array.tolist() == [7]
    for use_whole_chunk in (plan.stored, plan.encode):
        with pytest.raises(ValueError, match="only a part"):
            use_whole_chunk(0, 1)
    with pytest.raises(ValueError, match="index alone needs 32"):
        decode_index(IndexFormat((2, 2), (0, 1), False, False, True), bytes(16), 100)
