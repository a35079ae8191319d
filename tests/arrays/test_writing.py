import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from support.arrays import assert_everyone_reads, counting, files_in, layouts, scratch, stored
from support.processes import peak_memory

import shardwise as sw
from shardwise.array import stored_of
from shardwise.engine.commit import Cover, commit_shard
from shardwise.engine.requests import box_request
from shardwise.engine.write import encode
from shardwise.kernel import thread_count


@pytest.mark.parametrize(
    "values",
    [
        counting((10, 6), "u2").T,
        counting((12, 20), "u2")[::2, ::2],
        counting((6, 10), "u2")[::-1, ::-1],
        counting((10,), "u2"),
        np.broadcast_to(counting((6, 1), "f8"), (6, 10)),
        counting((6, 10), ">u2"),
        counting((1, 1, 6, 10), "i8"),
        counting((6, 10)).tolist(),
        7,
    ],
)
def test_values_of_any_form_are_assigned_as_numpy_does(path, values):
    expected = np.zeros((6, 10), "u2")
    array = stored(path, expected, chunks=(3, 5), shards=(6, 10))
    array[...] = expected[...] = values
    assert_everyone_reads(path, expected)


@pytest.mark.parametrize("values", [np.ones((2, 3)), "text", -1, [[1], [2, 3]], None])
def test_values_that_do_not_fit_change_nothing(path, values):
    array = stored(path, counting((6, 10), "u2"), chunks=(3, 5))
    before = files_in(path)
    with pytest.raises(sw.ShardwiseError, match="alues"):
        array[:3] = values
    assert files_in(path) == before


@pytest.mark.parametrize(
    ("dtype", "fill", "values"),
    [(object, b"", [b"a", b"b", "c"]), ("m8", None, np.array([1, 2, 3], "m8[h]"))],
)
def test_values_that_only_numpy_could_hold_change_nothing(path, dtype, fill, values):
    array = sw.create_array(path, shape=3, dtype=dtype, fill_value=fill, chunks=1, shards=None)
    with pytest.raises(sw.ShardwiseError, match="cannot be stored"):
        array[...] = values
    assert list(files_in(path)) == ["zarr.json"]


@pytest.mark.parametrize(("dtype", "advice"), [(object, "dtype=str"), ("(2,)u1", "axes")])
def test_a_type_that_zarr_lacks_is_refused_with_advice(path, dtype, advice):
    with pytest.raises(sw.ShardwiseError, match=advice):
        sw.create_array(path, shape=3, dtype=dtype)


def test_a_mask_is_ignored_as_numpy_does(path):
    expected = np.zeros(3, "f4")
    array = stored(path, expected)
    array[...] = expected[...] = np.ma.array([1, -999, 3], mask=[0, 1, 0])
    assert_everyone_reads(path, expected)


def test_the_chunk_of_a_0d_array_is_an_array(path):
    chunk = sw.create_array(path, data=7).read_chunks([()])[()]
    assert isinstance(chunk, np.ndarray)
    assert chunk == 7


def test_mode_r_refuses_every_write(path):
    stored(path, counting((4,)), chunks=(2,))
    before, array = files_in(path), sw.open(path)
    for change in [
        lambda: array.__setitem__(0, 1),
        lambda: array.write_chunks({(0,): 1}),
        lambda: array.delete_chunks([(0,)]),
        lambda: array.resize((2,)),
        lambda: array.append([1]),
        lambda: array.attrs.update(a=1),
    ]:
        with pytest.raises(PermissionError, match=r"mode='r\+'"):
            change()
    assert files_in(path) == before


def test_negative_zero_is_not_the_fill_value(path):
    stored(path, np.full(8, -0.0, "f4"), chunks=(2,), shards=(4,))
    assert np.signbit(zarr.open_array(path)[...]).all()


@pytest.mark.parametrize("shards", [None, (4,)])
def test_the_fill_value_is_not_stored(path, shards):
    array = stored(path, counting((7,), "f4"), chunks=(2,), shards=shards, fill_value=np.nan)
    array[:3] = array[3:] = np.nan
    assert list(files_in(path)) == ["zarr.json"]


def test_chunks_by_their_coordinates(path):
    expected = counting((5, 7))
    array = stored(path, expected, chunks=(2, 3), shards=(4, 6))
    array.write_chunks({(0, 1): np.full((2, 3), -1), (2, 2): [[-2]], (2, 0): np.full((2, 3), -3)})
    array.delete_chunks([(1, 1), (0, 2), (1, 1)])
    expected[:2, 3:6], expected[4, 6], expected[4, :3] = -1, -2, -3
    expected[2:4, 3:6] = expected[:2, 6:] = 0
    assert_everyone_reads(path, expected)
    chunks = array.read_chunks([(2, 1), (0, 0)])
    assert list(chunks) == [(2, 1), (0, 0)]
    assert_array_equal(chunks[2, 1], expected[4:, 3:6], strict=True)
    assert array.read_chunks([]) == {}
    with pytest.raises(IndexError, match=r"no chunk \(3, 0\)"):
        array.write_chunks({(0, 0): 0, (3, 0): 0})
    with pytest.raises(ValueError, match=r"do not fit chunk \(0, 1\)"):
        array.write_chunks({(0, 0): 0, (0, 1): np.ones((3, 3))})
    assert_array_equal(array[...], expected)


@given(layouts(min_rank=1, max_rank=3), st.sampled_from(["i4", "T"]), st.data())
def test_cells_that_are_cut_off_never_come_back(layout, dtype, data):
    shape, chunks, shards = layout
    expected = counting(shape, dtype)
    with scratch() as path:
        array = stored(path, expected, chunks=chunks, shards=shards)
        for _ in range(3):
            shape = data.draw(st.tuples(*[st.integers(0, 9)] * len(shape)))
            array.resize(shape)
            kept = tuple(map(slice, map(min, shape, expected.shape)))
            expected, before = np.zeros(shape, dtype), expected
            expected[kept] = before[kept]
            assert_array_equal(array[...], expected, strict=True)


def test_shrink_and_grow(path):
    array = stored(path, counting((9, 9)), chunks=(3, 3), shards=(6, 6))
    array.resize((2, 2))
    assert list(files_in(path)) == ["c/0/0", "zarr.json"]
    array.resize((9, 9))
    assert_everyone_reads(path, np.pad(counting((9, 9))[:2, :2], (0, 7)))


def test_a_sparse_petabyte_shrinks_at_once(path):
    array = sw.create_array(path, shape=(10**8, 10**7), dtype="u1", chunks=(8, 8), shards=(64, 64))
    array[5, 5] = array[-1, -1] = 1
    array.resize((6, 6))
    assert list(files_in(path)) == ["c/0/0", "zarr.json"]


def test_append(path):
    expected = counting((3, 9))
    array = sw.create_array(
        path, shape=(3, 0), dtype="i4", chunks=(2, 2), shards=(2, 4), dimension_names=("y", "t")
    )
    earlier = sw.open(path, "r+")
    array.append(expected[:, :5], axis="t")
    earlier.append(expected[:, 5:], axis=1)
    with pytest.raises(ValueError, match="other axes must match"):
        array.append(expected[:2], axis=1)
    assert_everyone_reads(path, expected)


def test_each_read_sees_earlier_writes_of_others(path):
    array = sw.create_array(path, shape=(8,), dtype="i4", chunks=(2,), shards=(4,))
    for value in (0, 1, 2, 0, 3):
        zarr.open_array(path)[...] = value
        assert_array_equal(array[...], np.full(8, value))


def test_an_abandoned_attempt_does_not_disturb_the_next(path):
    """A commit that fails leaves its generator to the garbage collector."""
    chunk_count = 2 * thread_count() + 1  # Several batches.
    ones = np.ones((chunk_count, 2 << 20), "u1")
    array = stored_of(stored(path, ones, chunks=(1, 2 << 20), shards=ones.shape))
    coder, column = array.coder(writing=True), np.zeros((chunk_count, 1), "u1")
    [plan] = box_request(np.s_[0:chunk_count, 0:1]).plans(coder, column)

    def produce(old):
        abandoned = encode(array, coder, plan, 0, chunk_count, old)
        next(abandoned)
        for batch in encode(array, coder, plan, 0, chunk_count, old):
            abandoned.close()
            yield batch

    commit_shard(array, 0, produce, Cover.PART)
    ones[:, 0] = 0
    assert np.array_equal(sw.open(path)[...], ones)


def test_a_shard_is_never_held_whole(path):
    code = """
        import sys, numpy as np, shardwise as sw
        shape = (600, 1000, 1000)
        a = sw.create_array(sys.argv[1], shape=shape, dtype="u1", chunks=(10, 100, 100),
                            shards=shape, compressors=None, fsync=False)
        a[...] = 1
        a[5, 5, 5] = 2
        assert a[5, 5, 4:7].tolist() == [1, 2, 1]
    """
    assert peak_memory(code, path) < 200e6
    assert (path / "c/0/0/0").stat().st_size > 600e6
    (path / "c/0/0/0").unlink()
