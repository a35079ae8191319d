"""Any layout from any other, within any budget."""

import math
from dataclasses import dataclass, field

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.arrays import assert_everyone_reads, counting, files_in, layouts, scratch, stored

import shardwise as sw
from shardwise.copying.block_size import Copy
from shardwise.copying.plan import plan_fill
from shardwise.copying.run import run_fills
from shardwise.copying.staging import choose_route
from shardwise.engine.stored_array import StoredArray
from shardwise.format.geometry import Geometry, blocks_touched, split_box
from shardwise.format.limits import MAX_CHUNK_BYTES
from shardwise.format.metadata import new_array
from shardwise.jobs.runner import Job
from shardwise.jobs.target import Target
from shardwise.stores import open_store
from shardwise.stores.base import Access


@dataclass
class CountedCells:
    values: np.ndarray
    chunks: tuple
    decoded: list = field(default_factory=list)
    largest: int = 0

    shape = property(lambda self: self.values.shape)
    dtype = property(lambda self: self.values.dtype)

    def __getitem__(self, box):
        self.decoded += blocks_touched(box, self.chunks)
        self.largest = max(self.largest, self.values[box].nbytes)
        return self.values[box]


def fill(path, cells, chunks, shards, memory, **settings):
    store, job = open_store(path, Access(write=True, fsync=False)), Job(memory)
    target = StoredArray(store, new_array(cells.shape, cells.dtype, chunks, shards, **settings))
    planned = plan_fill(target, cells, job)
    with (place := Target(store, job)).claim() as journal:
        run_fills({"": planned}, job, journal)
        place.publish({"": target.metadata.document})
    return planned


@given(st.data())
def test_any_layout_from_any_other(data):
    shape, chunks, shards = data.draw(layouts(max_rank=3, max_side=13))
    _, new_chunks, new_shards = data.draw(layouts(min_rank=len(shape), max_rank=len(shape)))
    if data.draw(st.booleans(), label="same chunks"):
        new_chunks, new_shards = chunks, new_shards and tuple(2 * n for n in chunks)
    values = counting(shape)
    if data.draw(st.booleans(), label="sparse"):
        values = np.where(np.random.default_rng(0).random(shape) < 0.03, values, 0)
    with scratch() as source, scratch() as target:
        cells = stored(source, values, chunks=chunks, shards=shards)
        fill(target, cells, new_chunks, new_shards, data.draw(st.sampled_from([1, 200, 10**6])))
        assert_everyone_reads(target, values)
        assert all(key == "zarr.json" or key[0] == "c" for key in files_in(target))


def test_planes_to_series_is_staged_and_reads_each_plane_once(path):
    cells = CountedCells(counting((400, 30, 60), "f4"), (1, 30, 60))
    planned = fill(path, cells, (400, 5, 5), (400, 10, 10), memory=400_000)
    assert len(planned.route.hops) == 2
    assert len(cells.decoded) == 400
    assert cells.largest <= 400_000
    assert_everyone_reads(path, cells.values)
    assert sorted(p.name for p in path.iterdir()) == ["c", "zarr.json"]


def test_a_little_rereading_beats_staging(path):
    cells = CountedCells(counting((40, 32, 32), "f4"), (1, 32, 32))
    planned = fill(path, cells, (40, 4, 4), (40, 32, 32), memory=cells.values.nbytes)
    assert len(planned.route.hops) == 1
    assert len(cells.decoded) == 2 * 40
    assert_everyone_reads(path, cells.values)


def test_a_source_chunk_that_spans_many_shards_is_read_once(path):
    cells = CountedCells(counting((3, 64, 64)), (1, 64, 64))
    fill(path, cells, (1, 8, 8), (1, 16, 16), memory=10**7)
    assert len(cells.decoded) == 3
    assert_everyone_reads(path, cells.values)


def test_absent_chunks_keep_their_value_under_another_fill_value(tmp_path, path):
    values = np.array([7, 7, 1, 2, 7, 7], "i2")
    cells = stored(tmp_path / "source", values, chunks=(2,), shards=None, fill_value=7)
    fill(path, cells, (2,), (6,), memory=10**6, fill_value=0)
    assert_everyone_reads(path, values)


def test_text_is_staged_too(tmp_path, path):
    values = counting((30, 30)).astype("T")
    cells = stored(tmp_path / "source", values, chunks=(1, 30), shards=None)
    assert len(fill(path, cells, (30, 1), (30, 2), memory=2000).route.hops) > 1
    assert sw.open(path)[...].tolist() == values.tolist()


@given(layouts(min_rank=1, max_rank=3, min_side=1, max_side=30), st.data())
def test_the_predicted_rereading_is_exact(layout, data):
    shape, chunks, shards = layout
    geometry = Geometry(shape, chunks, shards or chunks)
    source = data.draw(st.tuples(*[st.integers(1, 12)] * len(shape)))
    block = tuple(
        min(shard, n * data.draw(st.integers(1, 3)))
        for n, shard in zip(chunks, geometry.shards, strict=True)
    )
    decoded = [
        coords
        for number in range(geometry.shard_count)
        for box in split_box(geometry.shard_box(number), block)
        for coords in blocks_touched(box, source)
    ]
    expected = len(decoded) / len(set(decoded))
    assert Copy(geometry, source, 1).rereads(block) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("steps", "plane", "memory"),
    [(2000, (90, 180), 32e6), (350_640, (1800, 3600), 1e9), (350_640, (18000, 3600), 1e9)],
)
def test_transposing_is_planned_within_the_budget_at_any_scale(steps, plane, memory):
    target = Geometry((steps, *plane), (steps, 5, 5), (steps, 30, 30))
    route = choose_route(Copy(target, (1, *plane), 4, threads=16), int(memory), 16)
    assert route.memory <= memory
    assert sum(hop.copy.rereads(hop.block) for hop in route.hops) < 10
    for hop in route.hops:
        assert 4 * math.prod(hop.copy.target.chunks) < MAX_CHUNK_BYTES
