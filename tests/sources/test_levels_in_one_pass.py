"""Levels that `convert` computes from values in memory, and what it reads back instead."""

import math
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from support.plates import grid, tiled, write_plate

import shardwise as sw
from shardwise.copying import cascade
from shardwise.copying.any_array import StoredCells
from shardwise.format.geometry import box_shape

NOISE = np.random.default_rng(0).integers(0, 60_000, (64, 24, 48), "u2")
BY_PLANE = {"chunks": (1, 6, 8), "shards": (1, 24, 48), "levels": 3, "fsync": False}


class Watched:
    """A source that notes where its reads begin, and fails at one plane."""

    def __init__(self, values, fails_at=math.inf):
        self.values, self.shape, self.dtype = values, values.shape, values.dtype
        self.chunks, self.fails_at, self.planes = (1, *values.shape[1:]), fails_at, set()

    def __getitem__(self, box):
        if box[0].start == self.fails_at:
            raise OSError("the disk is gone")
        self.planes.add(box[0].start)
        return self.values[box]


@pytest.fixture(autouse=True)
def two_threads(monkeypatch):
    """More threads would want more tasks."""
    monkeypatch.setattr(cascade, "thread_count", lambda: 2)


@pytest.fixture
def read_back(monkeypatch):
    """The cells that are read from the target, by the shape of their level."""
    read, cells = StoredCells.__getitem__, {}

    def counting(self, box):
        cells[self.shape] = cells.get(self.shape, 0) + math.prod(box_shape(box))
        return read(self, box)

    monkeypatch.setattr(StoredCells, "__getitem__", counting)
    return cells


def assert_means(path, values, factors=(1, 2, 2), levels=3):
    for level in range(levels):
        assert_array_equal(sw.open(path / str(level))[...], values, strict=True)
        sums, counts = values.astype("f8"), np.ones(values.shape)
        for axis, factor in enumerate(factors):
            starts = range(0, values.shape[axis], factor)
            sums, counts = (np.add.reduceat(n, starts, axis) for n in (sums, counts))
        values = np.rint(sums / counts).astype(values.dtype)


@settings(max_examples=25)
@given(st.data())
def test_any_layout_gives_the_means(tmp_path, monkeypatch, data):
    def lengths(least, most):
        return np.array([data.draw(st.integers(least, most)) for _ in "zyx"])

    monkeypatch.setattr(cascade, "_TASKS_PER_THREAD", data.draw(st.sampled_from([0, 0, 2])))
    shape, chunks, factors = lengths(2, 11), lengths(2, 4), np.add(lengths(1, 3), (0, 0, 1))
    values = NOISE[tuple(map(slice, shape))]
    layout = {"chunks": tuple(chunks), "shards": tuple(chunks * lengths(1, 3))}
    shutil.rmtree(out := tmp_path / "out.zarr", ignore_errors=True)
    sw.convert(values, out, levels=3, coarsen=tuple(factors), fsync=False, **layout)
    assert_means(out, values, factors)


@pytest.mark.parametrize("factors", [(1, 2, 2), (2, 2, 2)])
def test_nothing_is_read_back_where_shards_nest(out, read_back, factors):
    sw.convert(NOISE, out, coarsen=factors, **BY_PLANE)
    assert read_back == {}
    assert_means(out, NOISE, factors)


def test_only_the_seams_are_read_back_where_shards_cut_blocks(out, read_back):
    sw.convert(NOISE, out, **BY_PLANE | {"shards": (1, 24, 16), "levels": 2, "coarsen": 3})
    assert read_back == {NOISE.shape: 64 * 24 * 2 * 3}
    assert_means(out, NOISE, (1, 3, 3), 2)


@pytest.mark.parametrize(("factor", "share"), [(2, 0), (3, 0.02)])
def test_a_plates_first_level_is_laid_out_for_one_pass(
    tmp_path, out, read_back, monkeypatch, factor, share
):
    monkeypatch.setattr(cascade, "_TASKS_PER_THREAD", 0)
    field = (108, 128)
    pixels = write_plate(raw := tmp_path / "raw", ["B03"], grid(4, 4, field), field, 1, 2)
    well = tiled(pixels["B03"][:, 0, 0], 4)
    plate = sw.convert(raw, out, levels=2, coarsen=factor, fsync=False)
    assert plate["B/03/0/1"].shards == plate["B/03/0/0"].shards == (1, 2, *field)
    assert sum(read_back.values()) <= share * well.size
    assert_means(out / "B/03/0", well[None], (1, 1, factor, factor), 2)


def test_a_level_that_would_leave_too_few_tasks_is_read_back(out, read_back):
    plane = NOISE.reshape(1, 256, 288)
    sw.convert(plane, out, chunks=(1, 8, 9), shards=(1, 8, 9 * 32), levels=7, fsync=False)
    assert (1, 8, 9) in read_back
    assert_means(out, plane, levels=7)


def test_a_level_that_the_budget_has_no_room_for_is_read_back(out, read_back, monkeypatch):
    monkeypatch.setattr("shardwise.copying.block_size.SLACK_BYTES", 0)
    monkeypatch.setattr(cascade, "_TASKS_PER_THREAD", 0)
    monkeypatch.setattr("shardwise.copying.plan._PARENT_BYTES", 0)
    values = np.tile(NOISE, (1, 4, 4))
    sw.convert(values, out, chunks=(1, 24, 48), shards=values.shape, levels=2, memory=400_000)
    assert read_back == {values.shape: values.size}
    assert_means(out, values, levels=2)


@pytest.mark.filterwarnings("ignore:Nothing tells")
def test_a_resumed_job_reads_back_the_finer_shards_that_it_has(out, read_back, monkeypatch):
    layout = BY_PLANE | {"shards": (2, 24, 48), "coarsen": (2, 2, 2), "levels": 2}
    monkeypatch.setattr(cascade, "_TASKS_PER_THREAD", 0)
    monkeypatch.setattr("shardwise.copying.plan._most_workers", lambda *_: 1)
    with pytest.raises(OSError, match="disk is gone"):
        sw.convert(Watched(NOISE, fails_at=42), out, **layout)
    sw.convert(source := Watched(NOISE), out, resume=True, **layout)
    assert source.planes & {40, 42} == {42}
    assert read_back == {NOISE.shape: NOISE[40:42].size}
    assert_means(out, NOISE, (2, 2, 2), 2)


def test_a_cluster_reads_nothing_back(out, read_back, client):
    sw.convert(NOISE, out, scheduler=client, **BY_PLANE)
    assert read_back == {}
    assert_means(out, NOISE)
