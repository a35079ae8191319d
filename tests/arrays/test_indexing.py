"""NumPy decides what every index reads, writes or refuses."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst
from numpy.testing import assert_array_equal
from support.arrays import counting, layouts, scratch, stored

import shardwise as sw


def lists(length):
    return st.lists(st.integers(-length, length - 1), max_size=5) if length else st.just([])


@st.composite
def any_index(draw, shape):
    """Mostly valid: every kind of item, in any mixture."""
    items, axis = [], 0
    listed = draw(npst.array_shapes(min_dims=1, max_dims=2, min_side=0, max_side=3))
    while axis < len(shape) and draw(st.integers(0, 7)):
        length, kind = shape[axis], draw(st.integers(0, 9))
        if kind == 0:
            items.append(draw(st.sampled_from([None, None, True, False, ...])))
            continue
        if kind <= 2:
            items.append(draw(st.integers(-length - 1, length)))
        elif kind <= 4 and length:
            sides = tuple(draw(st.sampled_from([n, n, 1])) for n in listed)
            items.append(draw(npst.arrays("i2", sides, elements=st.integers(-length, length - 1))))
        elif kind == 5:
            items.append(draw(npst.arrays(bool, shape[axis : axis + draw(st.integers(1, 2))])))
            axis += items[-1].ndim - 1
        else:
            items.append(draw(st.slices(length)))
        axis += 1
    return tuple(items)


@given(layouts(), st.data())
def test_any_index_reads_and_writes_as_numpy(layout, data):
    shape, chunks, shards = layout
    expected = counting(shape)
    with scratch() as path:
        array = stored(path, expected, chunks=chunks, shards=shards)
        for _ in range(6):
            index = data.draw(any_index(shape))
            try:
                wanted = expected[index]
            except IndexError:
                with pytest.raises(IndexError):
                    array[index]
                continue
            assert type(array[index]) is type(wanted)
            assert_array_equal(array[index], wanted, strict=True)
            array[index] = expected[index] = -counting(wanted.shape)
            assert_array_equal(array[...], expected)


@given(layouts(min_rank=1), st.data())
def test_oindex_is_outer_indexing(layout, data):
    shape, chunks, shards = layout
    expected = counting(shape)
    index = tuple(data.draw(lists(n) | st.slices(n) | npst.arrays(bool, n)) for n in shape)
    outer = np.ix_(*(np.arange(n)[item] for n, item in zip(shape, index, strict=True)))
    with scratch() as path:
        array = stored(path, expected, chunks=chunks, shards=shards)
        assert_array_equal(array.oindex[index], expected[outer], strict=True)
        array.oindex[index] = expected[outer] = -counting(expected[outer].shape)
        assert_array_equal(array[...], expected)


@pytest.mark.parametrize("dtype", ["<i8", ">i8", "<u8", "<i2", np.longlong])
def test_index_arrays_may_lie_in_memory_in_any_way(path, dtype):
    values = np.arange(70).reshape(7, 10)
    array = sw.create_array(path, data=values, chunks=(2, 3), shards=(4, 6))
    table = np.random.default_rng(0).integers(7, size=(12, 2)).astype(dtype)
    records = np.zeros(12, [("flag", "u1"), ("row", dtype)])
    records["row"] = table[:, 0]
    for rows in (table[:, 0], table[::-1, 0], records["row"], np.broadcast_to(table[0, 0], 12)):
        assert_array_equal(array.vindex[rows, table[:, 1]], values[rows, table[:, 1]])
        assert_array_equal(array.oindex[rows, :], values[rows])
    assert_array_equal(array[table.T, table.T[::-1]], values[table.T, table.T[::-1]])


def test_vindex_puts_the_points_first(path):
    expected = counting((4, 5, 6))
    array = stored(path, expected, chunks=(2, 2, 2), shards=(4, 4, 4))
    assert_array_equal(array.vindex[:, [4, 0], [1, 5]], expected[:, [4, 0], [1, 5]].T)
    array.vindex[expected % 7 == 0] = 0
    assert_array_equal(array[...], np.where(expected % 7, expected, 0))


@pytest.mark.parametrize("rows", [[5, 0, 3], [5, 0, 5]])
def test_lists_and_integers_together(path, rows):
    expected = counting((12, 6, 8), "u1")
    array = stored(path, expected, chunks=(4, 3, 1), shards=(12, 6, 8))
    assert_array_equal(array[2:9, 4, [5, 1]], expected[2:9, 4, [5, 1]], strict=True)
    array.oindex[rows, 2, [4, 1]] = expected[np.c_[rows], 2, [4, 1]] = counting((3, 2), "u1")
    assert_array_equal(array[...], expected)


def test_a_list_costs_about_the_memory_of_a_slice(path):
    array = stored(path, counting((2000, 1000), "f8"), chunks=(1000, 50), shards=(1000, 250))
    peaks = []
    for index in (slice(1000), list(range(1000))):
        tracemalloc.start()
        array[index]
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.1 * peaks[0]


def test_more_chunks_than_one_plan_holds(path):
    expected = counting((300, 301))
    array = stored(path, expected, chunks=(1, 1), shards=(100, 100), compressors=None)
    assert_array_equal(array[...], expected)
    array[::-1] = expected
    assert_array_equal(array[...], expected[::-1])


@pytest.mark.parametrize("index", [np.s_[1:5, 2:9], np.s_[::-2, [1, 3]]])
def test_read_into_a_strided_out(path, index):
    expected = counting((6, 10))
    array = stored(path, expected, chunks=(3, 5), shards=(6, 10))
    out = np.zeros(expected[index].shape[::-1], "i4").T[::-1]
    assert array.read(index, out=out) is out
    assert_array_equal(out, expected[index])


@pytest.mark.parametrize(
    "out",
    [
        np.zeros(5, "i4"),
        np.zeros(4, "u4"),
        np.zeros(4, ">i4"),
        np.broadcast_to(np.int32(0), 4),
        [0] * 4,
    ],
)
def test_a_wrong_out_is_refused_untouched(path, out):
    array = stored(path, counting((8,)), chunks=(2,))
    with pytest.raises(ValueError, match="out "):
        array.read(np.s_[:4], out=out)
    assert not np.any(out)


@pytest.mark.parametrize("index", [8, -9, [8], 1.5, "a", (0, 0), 10**30, np.s_[::0], [True]])
def test_a_bad_index_is_a_clear_error(path, index):
    array = stored(path, counting((8,)), chunks=(2,))
    with pytest.raises(IndexError) as raised:
        array[index] = 0
    assert isinstance(raised.value, sw.ShardwiseError)
    assert_array_equal(array[...], counting((8,)))


def test_it_acts_as_a_numpy_array(path):
    expected = counting((5, 3))
    array = stored(path, expected, chunks=(2, 2))
    assert_array_equal(np.asarray(array), expected, strict=True)
    assert_array_equal(list(array), list(expected))
    assert (len(array), array.ndim, array.size, array.nbytes) == (5, 2, 15, 60)


def test_large_results_never_share_memory(path):
    expected = counting((4, 1100, 1000))
    array = stored(path, expected, chunks=(1, 1100, 1000), compressors=None)
    kept, row = array[0], array[1][5]
    for n in (2, 3, 2):
        assert np.array_equal(array[n], expected[n])
    assert np.array_equal(kept, expected[0])
    assert np.array_equal(row, expected[1, 5])
    assert kept.flags.owndata
