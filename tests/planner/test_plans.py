"""The planner's choices, judged by counting what the engine would do with them."""

import math
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.arrays import counting, files_in, stored

import shardwise as sw
from shardwise.copying.dataset import ArrayNode, Dataset, DerivedNode
from shardwise.copying.plan import count_files, plan_dataset
from shardwise.errors import ArgumentError
from shardwise.format.geometry import Geometry
from shardwise.format.metadata import new_array
from shardwise.layout.choose import choose_layout
from shardwise.layout.cost_model import mean_blocks, read_cost, storage_named
from shardwise.layout.read_patterns import resolve_reads
from shardwise.stores.remote.store import RemoteStore

WELL, FIELD = (3, 19, 19440, 20480), (1, 1, 2160, 2560)
LEVELS = [(3, 19, 19440 // 3**level, 20480 // 3**level) for level in range(5)]
CZYX = ("c", "z", "y", "x")
U2 = np.dtype("uint16")


def node(shape, names=None, dtype=U2):
    return ArrayNode(np.broadcast_to(np.zeros((), dtype), shape), dimension_names=names)


def plate():
    wells = [f"{row}/{column}" for row in "BC" for column in range(12)][:23]
    images = [f"{well}/0" for well in wells]
    arrays = {
        f"{image}/{level}": node(shape, CZYX)
        for image in images
        for level, shape in enumerate(LEVELS)
    }
    return Dataset(arrays, groups={path: {} for path in ["", "B", "C", *wells, *images]})


def counted_blocks(length, read, block):
    starts = np.arange(length - read + 1)
    return np.mean((starts + read - 1) // block - starts // block + 1)


def decoded_cells(shape, read, chunks):
    return math.prod(map(counted_blocks, shape, read, chunks)) * math.prod(chunks)


@given(st.data())
def test_the_mean_number_of_blocks_equals_a_count_over_every_start(data):
    length = data.draw(st.integers(1, 200))
    read, block = data.draw(st.integers(1, length)), data.draw(st.integers(1, 250))
    assert mean_blocks(length, read, block) == pytest.approx(counted_blocks(length, read, block))


def test_modelled_chunks_and_shards_equal_what_the_engine_explains(path):
    array = stored(path, counting((14, 17)), chunks=(3, 4), shards=(6, 8))
    seen = [array.explain(np.s_[y : y + 5, x : x + 6]) for y in range(10) for x in range(12)]
    cost = read_cost(Geometry((14, 17), (3, 4), (6, 8)), 4, (5, 6), storage_named("local"))
    assert cost.chunks == pytest.approx(np.mean([read.chunks for read in seen]))
    assert cost.shards == pytest.approx(np.mean([read.shards for read in seen]))


@pytest.mark.parametrize("reads", [None, (1, 1, 512, 512)])
def test_the_plate_takes_under_3000_files_and_a_view_decodes_at_most_4_times_itself(reads):
    dataset = plate()
    layouts = plan_dataset(dataset, reads=reads)
    shards = sum(
        math.prod(np.ceil(np.divide(array.cells.shape, layouts[path].shards)))
        for path, array in dataset.arrays.items()
    )
    assert (
        count_files(dataset, layouts) == shards + len(dataset.arrays) + len(dataset.groups) < 3000
    )
    for level, shape in enumerate(LEVELS):
        view = tuple(map(min, (1, 1, 512, 512), shape))
        assert decoded_cells(shape, view, layouts[f"B/0/0/{level}"].chunks) <= 4 * math.prod(view)


@pytest.mark.parametrize("shape", [WELL, (2, 236, 68, 67), (40, 540, 640)])
def test_by_default_a_view_decodes_only_its_own_plane(shape):
    assert set(sw.plan_layout(shape, "uint16").chunks[:-2]) == {1}


@pytest.mark.parametrize("budget", [1500, 600, 279])
def test_a_budget_counts_the_whole_hierarchy_and_wells_stay_alike(budget):
    dataset = plate()
    layouts = plan_dataset(dataset, max_files=budget)
    assert budget / 2 < count_files(dataset, layouts) <= budget
    assert len({(layout.chunks, layout.shards) for layout in layouts.values()}) == len(LEVELS)


def test_an_impossible_budget_names_the_least_that_works():
    with pytest.raises(ArgumentError, match="at least 279 files"):
        plan_dataset(plate(), max_files=278)
    with pytest.raises(ArgumentError, match=r"at least 4,105 files.*writes"):
        sw.plan_layout(WELL, "uint16", writes=FIELD, max_files=4000)


def test_a_petabyte_in_few_files_is_still_a_valid_array():
    plan = sw.plan_layout((10**5,) * 3, "uint8", max_files=100)
    assert plan.files <= 100
    assert new_array((10**5,) * 3, np.dtype("u1"), plan.chunks, plan.shards).index.nbytes < 1 << 24


def test_files_are_those_of_the_full_array(path):
    plan = sw.plan_layout((5, 60, 70), "int32", writes=(2, 30, None))
    stored(path, counting((5, 60, 70)), chunks=plan.chunks, shards=plan.shards)
    assert len(files_in(path)) == plan.files == 3 * 2 + 1


def test_chunks_follow_the_reads_and_their_weights():
    def depth(reads):
        return sw.plan_layout((17520, 90, 180), "float32", reads=reads).chunks[0]

    mostly_maps, mostly_series = [("planes", 50), "series"], ["planes", ("series", 50)]
    depths = [depth(reads) for reads in ["planes", mostly_maps, mostly_series, "time series"]]
    assert 1 == depths[0] < depths[1] < depths[2] < depths[3]


def test_a_field_with_a_time_axis_serves_maps_and_series():
    shape = (17520, 90, 180)
    chunks = sw.plan_layout(shape, "float32", dimension_names=("time", "lat", "lon")).chunks
    for read in [(1, 90, 180), (17520, 1, 1)]:
        assert decoded_cells(shape, read, chunks) < math.prod(shape) / 50


def test_a_small_field_is_not_cut_into_chunks_that_would_slow_other_readers():
    chunks = sw.plan_layout((240, 37, 49), "float32", dimension_names=("time", "y", "x")).chunks
    assert 4 * math.prod(chunks) > 100_000


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((10**8,), "f8"),
        ((10**7, 3), "f4"),
        ((10**7, 12), "f4"),
        ((0, 3), "f8"),
        ((3, 10**8), "i2"),
        ((4, 3, 10**8), "i2"),
        ((60000, 28, 28), "u1"),
        ((50000, 32, 32, 3), "u1"),
        ((10**6, 10, 10), "f8"),
        ((4000, 6000, 3), "u1"),
        ((0, 721, 1440), "f4"),
        ((2000, 2048, 2048), "u2"),
    ],
)
def test_everyday_shapes_get_chunks_of_a_size_that_suits_other_readers(shape, dtype):
    chunks = sw.plan_layout(shape, dtype).chunks
    assert 56 << 10 <= math.prod(chunks) * np.dtype(dtype).itemsize <= 256 << 10


def test_a_plane_is_found_by_its_names_wherever_its_axes_stand():
    assert (
        sw.plan_layout((2000, 2000, 200), "f4", dimension_names=("y", "x", "band")).chunks[2] == 1
    )
    shape = (721, 1440, 8760)
    chunks = sw.plan_layout(shape, "f4", dimension_names=("lat", "lon", "time")).chunks
    for read in [(721, 1440, 1), (1, 1, 8760)]:
        assert decoded_cells(shape, read, chunks) < math.prod(shape) / 100


@pytest.mark.parametrize("steps", [0, 1])
def test_a_field_that_will_grow_gets_tiles_of_one_step(steps):
    chunks = sw.plan_layout((steps, 721, 1440), "f4", dimension_names=("time", "lat", "lon")).chunks
    assert chunks[0] == 1
    assert max(chunks[1:]) <= 2 * min(chunks[1:])


def test_a_series_runs_along_the_longest_time_axis():
    (read,) = resolve_reads("series", (1, 240, 9, 9), ("reftime", "time", "lat", "lon"))
    assert read.shape == (1, 240, 1, 1)


def test_remote_storage_gets_larger_chunks_and_shards_that_fit_a_conditional_put():
    here, there = (
        sw.plan_layout(WELL, "uint16", reads=[(1, 1, 64, 64)], storage=kind)
        for kind in ("local", "remote")
    )
    assert math.prod(there.chunks) > math.prod(here.chunks)
    _, shards = choose_layout(WELL, U2, "auto", "auto", None, "remote")
    assert 2 * math.prod(shards) <= RemoteStore.max_conditional_bytes / 2


@pytest.mark.parametrize(
    ("reads", "shapes"),
    [
        ((1, 1, 8, 8), [(1, 1, 8, 8)]),
        ([1, None, 8, 9999], [(1, 19, 8, 700)]),
        (((1, 1, 8, 8), 2), [(1, 1, 8, 8)]),
        ([(1, 1, 8, 8), ((1, 2, 3, 4), 0.5)], [(1, 1, 8, 8), (1, 2, 3, 4)]),
        (np.array([1, 1, 8, 8]), [(1, 1, 8, 8)]),
        ({"y": 8, "x": 8}, [(1, 1, 8, 8)]),
        ({"y": 1, "x": 1}, [(3, 19, 1, 1)]),
        ({"c": 1}, [(1, 19, 600, 700)]),
        (["Views", "plane", "volumes"], [(1, 1, 512, 512), (1, 1, 600, 700), (1, 19, 64, 64)]),
        ([], []),
    ],
)
def test_reads_as_people_write_them(reads, shapes):
    assert [read.shape for read in resolve_reads(reads, (3, 19, 600, 700), CZYX)] == shapes


def test_the_colors_of_a_pixel_are_read_together():
    assert sw.plan_layout((9000, 9000, 3), "uint8").chunks[-1] == 3


@given(st.data())
def test_any_plan_is_valid_and_keeps_what_was_given(data):
    lengths = st.sampled_from([0, 1, 3, 19, 97, 1000, 2160, 10**6])
    shape = tuple(data.draw(st.lists(lengths, max_size=4)))

    def some(*values):
        return data.draw(st.tuples(*[st.sampled_from([None, *values])] * len(shape)))

    chunks, shards, writes = some(1, 2, 6), some(6, 12, 60), some(60, 2160)
    dtype = np.dtype(data.draw(st.sampled_from(["u1", "f8", "T"])))
    storage = data.draw(st.sampled_from(["local", "remote"]))
    reads = data.draw(st.sampled_from([None, "series", "volumes", [some(1, 50)]]))
    layout = choose_layout(shape, dtype, chunks, shards, None, storage, reads=reads, writes=writes)
    for length, wanted_chunk, wanted_shard, unit, chunk, shard in zip(
        shape, chunks, shards, writes, *layout, strict=True
    ):
        assert (chunk, shard) == (wanted_chunk or chunk, wanted_shard or shard)
        assert shard % chunk == 0
        assert not unit or 0 < length <= unit or unit % shard == 0


def test_the_plan_prints_its_reasons_and_what_alignment_saves():
    plan = sw.plan_layout(WELL, "uint16", reads=[(1, 1, 512, 512)], writes=FIELD)
    assert (plan.shards, plan.files) == (FIELD, 3 * 19 * 72 + 1)
    excess = decoded_cells(WELL, (1, 1, 512, 512), plan.chunks) / 512**2
    for part in [str(plan.chunks), "4,105", "11.06 MB", f"{excess:.1f}× its own", "runners-up"]:
        assert part in str(plan)
    assert re.search(r"Otherwise .* would rewrite \d+\.\d+ MB \(\d\d\.\d×\)", str(plan))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"reads": [(8, 8, 8)]}, "3 lengths for 2 axes"),
        ({"reads": [(0, 8)]}, "at least 1"),
        ({"reads": [((8, 8), 0)]}, "weight 0"),
        ({"reads": [((8, 8), float("nan"))]}, "weight nan"),
        ({"reads": "slabs"}, "'slabs' is no shape"),
        ({"reads": {"y": 8}}, "no axis 'y'"),
        ({"storage": "tape"}, "'tape'"),
        ({"max_files": 0}, "max_files is 0"),
        ({"max_files": 2.5}, "max_files is 2.5"),
        ({"dimension_names": ["y"]}, "dimension_names"),
        ({"shape": (-1, 4)}, "shape"),
        ({"shape": (2,) * 33}, "limit is 32"),
        ({"shape": (2**61,) * 32}, "chunks, the limit"),
        ({"dtype": "pixel"}, "pixel"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ArgumentError, match=message):
        sw.plan_layout(**{"shape": (100, 100), "dtype": "uint8"} | arguments)


def test_chunks_that_straddle_two_writers_are_refused():
    with pytest.raises(ArgumentError, match="two writers would share"):
        choose_layout(WELL, U2, (1, 1, 256, 256), "auto", None, writes=FIELD)


def test_in_a_hierarchy_a_dict_goes_by_names_and_a_tuple_by_rank():
    arrays = {
        "rain": node((100, 90, 180), ("time", "lat", "lon")),
        "land": node((90, 180), ("lat", "lon")),
        "lat": node((90,), ("lat",)),
    }
    dataset = Dataset(arrays, {"": {}}, {"coarse": DerivedNode("land", (45, 90), lambda c: c)})

    def chunks(given):
        return [layout.chunks for layout in plan_dataset(dataset, chunks=given).values()]

    auto = chunks("auto")
    by_name = chunks({"lat": 9, "lon": 18})
    assert [by_name[0][1:], *by_name[1:]] == [(9, 18), (9, 18), auto[2], (9, 18)]
    assert chunks((5, 5)) == [auto[0], (5, 5), auto[2], (5, 5)]
    with pytest.raises(ArgumentError, match=r"fits no array.*'time', 'lat', 'lon'"):
        chunks({"y": 4})
    with pytest.raises(ArgumentError, match=r"reads: .* fits no array"):
        plan_dataset(dataset, reads=[(1, 1, 1, 1)])


@pytest.mark.parametrize("four", [4, np.array(4)])
def test_one_number_serves_every_axis(tmp_path, four):
    values = counting((600, 600))
    array = sw.convert(values, tmp_path / "a", chunks=four, shards=np.array(600))
    assert (array.chunks, array.shards) == ((4, 4), (600, 600))
    assert np.array_equal(array.read_crops([[1, 2]], four), [values[1:5, 2:6]])
    assert sw.create_array(tmp_path / "b", shape=four, dtype="u1").shape == np.zeros(four).shape
    for name, reads, shape in [("c", four, (4, 4)), ("d", (four, 600), (4, 600))]:
        planned = sw.plan_layout(values.shape, values.dtype, reads=shape)
        assert sw.convert(values, tmp_path / name, reads=reads).chunks == planned.chunks


@pytest.mark.parametrize("wrong", [np.array(2.5), np.ones((2, 2), int)])
@pytest.mark.parametrize("name", ["shape", "reads", "writes", "max_files"])
def test_arrays_that_are_no_lengths_are_named(name, wrong):
    with pytest.raises(ArgumentError, match=name):
        sw.plan_layout(**{"shape": (8, 8), "dtype": "u1", name: wrong})
