import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import obstore
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from support.arrays import assert_everyone_reads, counting, files_in, layouts, scratch
from support.processes import run_python
from zarr.core.codec_pipeline import BatchedCodecPipeline
from zarr.storage import FsspecStore, ObjectStore, ZipStore

import shardwise as sw
from shardwise.integrations.zarr import bridge
from shardwise.stores.zarr_places import NativePlace

OURS = {"codec_pipeline.path": "shardwise.CodecPipeline", "codec_pipeline.fsync": False}
GRID = {"shape": (9, 10), "chunks": (2, 3), "shards": (4, 6), "dtype": "int32"}


@pytest.fixture
def engine_only(monkeypatch):
    """Our pipeline, with zarr-python's own out of order."""
    monkeypatch.setattr(BatchedCodecPipeline, "read", None)
    monkeypatch.setattr(BatchedCodecPipeline, "write", None)
    with zarr.config.set(OURS):
        yield


def axis_indices(length, lists):
    cell = st.integers(0, length - 1)
    plain = cell | st.builds(slice, cell, st.integers(0, length + 1), st.integers(1, 5))
    masks = st.lists(st.booleans(), min_size=length, max_size=length).map(np.array)
    listed = st.lists(cell, min_size=1, max_size=4, unique=True).map(np.array)
    return plain | masks | listed if lists else plain


@settings(max_examples=100)
@given(layouts(min_side=1), st.sampled_from(["basic", "outer", "points"]), st.data())
def test_selections_match_numpy(engine_only, layout, style, data):
    shape, chunks, shards = layout
    expected = counting(shape)
    cells = np.arange(expected.size).reshape(shape)
    if style == "points" and shape:
        listed = st.lists(st.integers(0, expected.size - 1), min_size=1, unique=True)
        chosen = np.array(data.draw(listed))
        key = np.unravel_index(chosen, shape)
    else:
        style = style if shape else "basic"
        key, chosen = tuple(data.draw(axis_indices(n, style == "outer")) for n in shape), cells
        for axis, item in reversed(list(enumerate(key))):
            chosen = chosen[(*[slice(None)] * axis, item)]
    values = data.draw(st.sampled_from([-7, -counting(np.shape(chosen))]))
    encoding = {"name": data.draw(st.sampled_from(["default", "v2"]))}
    encoding["separator"] = data.draw(st.sampled_from("/."))

    with scratch() as path:
        array = zarr.create_array(
            path, data=expected, chunks=chunks, shards=shards or None, chunk_key_encoding=encoding
        )
        view = {"basic": array, "outer": array.oindex, "points": array.vindex}[style]
        assert_array_equal(view[key], expected.ravel()[chosen], strict=True)
        view[key] = values
        expected.ravel()[chosen] = values
        assert_array_equal(sw.open(path)[...], expected)


def test_the_entry_point_needs_no_import(path):
    code = """
        import sys, zarr
        zarr.config.set({"codec_pipeline.path": "shardwise.CodecPipeline"})
        array = zarr.create_array(sys.argv[1], shape=(4,), chunks=(1,), shards=(2,), dtype="i4")
        array[:] = [1, 2, 3, 4]
        print(type(array.async_array.codec_pipeline).__module__)
    """
    assert run_python(code, path).strip() == "shardwise"
    assert_everyone_reads(path, counting((4,)))


@pytest.fixture(params=["folder", "fsspec", "obstore", "s3"])
def store(request, path):
    if request.param == "s3":
        return ObjectStore(request.getfixturevalue("s3").obstore())
    if request.param == "obstore":
        return ObjectStore(obstore.store.LocalStore(path, mkdir=True))
    if request.param == "fsspec":
        return FsspecStore.from_url(f"file://{path}", storage_options={"auto_mkdir": True})
    return path


def test_writers_that_share_a_shard_lose_nothing(store, monkeypatch):
    expected = counting((9, 10))
    with zarr.config.set(OURS), monkeypatch.context() as patch:
        patch.setattr(BatchedCodecPipeline, "read", None)
        array = zarr.create_array(store, name="a b/é", **GRID)
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda at: array.__setitem__(at, expected[at]), np.ndindex(9, 10)))
        array.append(expected)
        array[8] = 0
        assert_array_equal(array[9:, [7, 1]], expected[:, [7, 1]])
    expected = np.vstack([expected[:8], np.zeros((1, 10)), expected])
    assert_array_equal(zarr.open_array(store, path="a b/é")[:], expected)


@pytest.mark.parametrize("kind", ["zip", "web"])
def test_it_reads_archives_and_web_servers(path, kind, request):
    """With no group above it, the array lies in a folder that wraps all of the archive."""
    zarr.create_array(path / "a", **GRID)[:] = counting((9, 10))
    if kind == "zip":
        store = ZipStore(shutil.make_archive(path, "zip", path))
    else:
        url = request.getfixturevalue("http_server").url_of(path)
        store = ObjectStore(obstore.store.HTTPStore(url, client_options={"allow_http": True}))
    request.getfixturevalue("engine_only")
    array = zarr.open_array(store, path="a", zarr_format=3)
    assert_array_equal(array[1:, 2:], counting((9, 10))[1:, 2:])
    store.close()


def test_a_place_without_the_array_is_not_read_as_fill_values(path, tmp_path, monkeypatch):
    zarr.create_array(path, **GRID)[:] = 1
    elsewhere = NativePlace(str(tmp_path / "elsewhere"))
    monkeypatch.setattr(bridge, "native_place", lambda store, writing: elsewhere)
    with zarr.config.set(OURS), pytest.warns(RuntimeWarning, match="without the safe commit"):
        assert_array_equal(zarr.open_array(path)[:], 1)


def test_it_follows_a_resize_and_a_nested_path(engine_only, path):
    array = zarr.open_group(path, mode="w").create_array("c/0", **GRID)
    array[:] = counting((9, 10))
    array.append(counting((8, 10)))
    array.append(counting((17, 9)), axis=1)
    expected = np.hstack([np.vstack([counting((9, 10)), counting((8, 10))]), counting((17, 9))])
    assert_array_equal(pickle.loads(pickle.dumps(array))[:], expected)
    assert_array_equal(sw.open(path / "c/0")[:], expected)


def test_cells_beyond_the_shape_that_it_knows_survive(engine_only, path):
    array = zarr.create_array(path, **GRID)
    array.resize((12, 12))
    sw.open(path, "r+")[...] = expected = counting((12, 12))
    array[:9, :10] = expected[:9, :10] = 0
    assert_array_equal(array[:], expected)


def test_it_reads_v2_in_fortran_order(path, request):
    zarr.create_array(path, data=counting((5, 7)), chunks=(2, 3), zarr_format=2, order="F")
    request.getfixturevalue("engine_only")
    assert_array_equal(zarr.open_array(path)[1:, 2:], counting((5, 7))[1:, 2:])


def test_damage_names_the_shard(engine_only, path):
    array = zarr.create_array(path, **GRID)
    array[:] = 1
    (path / "c/2/1").write_bytes(b"cut")
    with pytest.raises(sw.CorruptDataError, match="c/2/1"):
        array[:]
    array[:] = 2
    assert (array[:] == 2).all()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "differences",
    [
        {"store": None},
        {"dtype": str},
        {"zarr_format": 2, "shards": None},
        {"compressors": zarr.codecs.BloscCodec(cname="blosclz")},
        {"filters": zarr.codecs.numcodecs.Delta(dtype="int32")},
    ],
)
def test_the_rest_goes_back_to_zarr_python(path, differences):
    with zarr.config.set(OURS):
        array = zarr.create_array(**({"store": path} | GRID | differences))
        values = counting((9, 10)).astype(array.dtype)
        array[:] = values
        assert_array_equal(array[1:, 2:], values[1:, 2:])


def test_zarr_pythons_settings_hold(path):
    with zarr.config.set(OURS):
        zarr.create_array(path, **GRID, config={"write_empty_chunks": True})[:] = 0
        before = files_in(path)
        assert len(before) == 7
        with pytest.raises(ValueError, match="read-only"):
            zarr.open_array(path, mode="r")[:] = 1
    assert files_in(path) == before
