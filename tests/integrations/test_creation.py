"""Arrays from other libraries' arrays."""

import argparse
import functools
import threading

import dask
import dask.array as da
import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_array_equal
from support.arrays import assert_everyone_reads, counting, files_in, stored
from support.processes import peak_memory

import shardwise as sw
from shardwise.copying import from_dask
from shardwise.engine.coders import Coder
from shardwise.format.geometry import blocks_touched

VALUES = counting((9, 11, 5), "u2")
LAYOUT = {"chunks": (2, 3, 5), "shards": (4, 6, 5)}


def in_hdf5(folder):
    return h5py.File(folder / "in.h5", "w").create_dataset("x", data=VALUES.astype(">u2"))


def in_memory_map(folder):
    np.save(folder / "in.npy", VALUES)
    return np.load(folder / "in.npy", mmap_mode="r")


def in_netcdf(folder):
    xr.DataArray(VALUES, name="x").to_netcdf(folder / "in.nc")
    return xr.open_dataarray(folder / "in.nc")


def by_name(folder):
    np.save(folder / "in.npy", VALUES)
    return da.from_delayed(dask.delayed(np.load)(str(folder / "in.npy")), VALUES.shape, "u2")


def in_wrapped_store(folder):
    stored(folder / "in.zarr", VALUES)
    return zarr.open_array(zarr.storage.WrapperStore(zarr.storage.LocalStore(folder / "in.zarr")))


def in_global(folder):
    namespace = {"source": stored(folder / "in.zarr", VALUES)}
    read = eval("lambda _: (lambda: source[...])()", namespace)
    return da.zeros(VALUES.shape).map_blocks(read, dtype="u2")


def in_closure(folder):
    source = stored(folder / "in.zarr", VALUES)
    return da.zeros(VALUES.shape).map_blocks(lambda _: source[...], dtype="u2")


SOURCES = {
    "h5py": in_hdf5,
    "memory map": in_memory_map,
    "view of a memory map": lambda folder: np.asarray(in_memory_map(folder))[:],
    "zarr": lambda folder: zarr.create_array(folder / "in.zarr", data=VALUES, chunks=(5, 5, 2)),
    "wrapped zarr": in_wrapped_store,
    "xarray": in_netcdf,
    "xarray over dask": lambda folder: in_netcdf(folder).chunk(4) + 0,
    "dask over h5py": lambda folder: da.from_array(in_hdf5(folder), 4).T.T,
    "dask over zarr": lambda folder: da.from_zarr(SOURCES["zarr"](folder)) + 0,
    "dask over ours": lambda folder: sw.to_dask(stored(folder / "in.zarr", VALUES)).rechunk(3),
    "dask over a file's name": by_name,
    "dask over a global": in_global,
    "dask over a closure": in_closure,
}


@pytest.mark.parametrize("kind", SOURCES)
def test_a_source_is_copied_and_never_overwritten(tmp_path, kind):
    home, link, other = (tmp_path / name for name in ("home", "link", "other"))
    sw.create_group(home)
    link.symlink_to(home)
    source = SOURCES[kind](home)
    before = files_in(home)
    for target in (home, link):
        with pytest.raises(ValueError, match="source"):
            stored(target, source, overwrite=True)
    assert files_in(home) == before

    stored(other, [1, 2])
    stored(other, source, overwrite=True, **LAYOUT)
    assert_everyone_reads(other, VALUES)


def test_a_remote_source_is_never_overwritten(s3_env):
    source = stored(s3_env.url, VALUES)
    theirs = zarr.open_array(zarr.storage.ObjectStore(s3_env.obstore()), mode="r")
    for data in (sw.to_dask(source) + 1, da.from_zarr(theirs) + 1):
        with pytest.raises(ValueError, match="source"):
            stored(s3_env.url, data, overwrite=True)
    assert_array_equal(sw.open(s3_env.url)[...], VALUES)


def test_dask_fills_a_store_in_memory():
    store = zarr.storage.MemoryStore()
    stored(store, da.from_array(VALUES, 3), **LAYOUT)
    assert_array_equal(zarr.open_array(store)[...], VALUES)


def test_dask_computes_each_block_once(path):
    computed = []

    def note(block):
        computed.append(block.size)
        return block

    stored(path, da.from_array(VALUES, (1, 11, 5)).map_blocks(note, meta=VALUES), **LAYOUT)
    assert sum(computed) == VALUES.size


def test_shards_too_large_to_rechunk_are_filled_in_parts(path, monkeypatch):
    monkeypatch.setattr(from_dask, "_RECHUNK_BYTES", 1)
    monkeypatch.setattr(da, "store", None)
    stored(path, da.from_array(VALUES, 3), chunks=(2, 3, 5), shards=(10, 12, 5))
    assert_everyone_reads(path, VALUES)


@pytest.mark.parametrize("wrap", ["dataset", "dask.array.from_array(dataset, (4, 1024, 1024))"])
def test_memory_does_not_follow_the_source(tmp_path, wrap):
    code = f"""
        import sys, dask.array, h5py, shardwise as sw
        file = h5py.File(sys.argv[1] + "/in.h5", "w")
        dataset = file.create_dataset("x", (1024, 1024, 1024), "u1", chunks=(4, 1024, 1024))
        dask.config.set(num_workers=2)
        sw.create_array(sys.argv[1] + "/out", data={wrap}, shards=(8, 1024, 1024), fsync=False)
    """
    assert peak_memory(code, tmp_path) < 600e6


def test_a_copy_that_fails_cannot_be_opened(path):
    source = da.ones(4, chunks=2).map_blocks(lambda block: block[7], meta=np.empty(0))
    with pytest.raises(IndexError):
        stored(path, source)
    with pytest.raises(FileNotFoundError, match="unfinished"):
        sw.open(path)
    with pytest.raises(FileExistsError, match="unfinished"):
        stored(path, [1])
    assert stored(path, [1], overwrite=True)[0] == 1


def test_a_closed_source_replaces_nothing(tmp_path, path):
    source = in_hdf5(tmp_path)
    source.file.close()
    stored(path, VALUES)
    with pytest.raises((RuntimeError, OSError, ValueError), match="identifier"):
        stored(path, source, overwrite=True)
    assert_everyone_reads(path, VALUES)


def test_a_packed_netcdf_variable_keeps_its_fractions(tmp_path, path):
    with netCDF4.Dataset(tmp_path / "in.nc", "w") as file:
        file.createDimension("x", 3)
        variable = file.createVariable("v", "i2", ("x",))
        variable.scale_factor = 0.5
        variable[:] = [0.5, 1, 2.5]
        assert_array_equal(stored(path, variable, chunks=1, shards=1)[:], [0.5, 1, 2.5])


def test_dimension_names_carry_over(tmp_path):
    first = stored(tmp_path / "a", xr.DataArray(VALUES, dims=("z", "y", "x")))
    second = stored(tmp_path / "b", zarr.open_array(tmp_path / "a"))
    assert first.dimension_names == second.dimension_names == ("z", "y", "x")


def test_an_unknown_shape_is_named(path):
    lazy = da.arange(5)
    with pytest.raises(sw.ShardwiseError, match="compute_chunk_sizes"):
        stored(path, lazy[lazy > 2])


def test_a_bare_relative_path_is_a_source_and_a_variables_name_is_not(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stored("heat", VALUES)
    task = dask.delayed(lambda name: zarr.open_array(name)[...])("heat")
    with pytest.raises(ValueError, match="source"):
        stored("heat", da.from_delayed(task, VALUES.shape, VALUES.dtype), overwrite=True)
    assert_everyone_reads(tmp_path / "heat", VALUES)

    xr.Dataset({"heat": ("x", [1, 2])}, {"x": [0, 1]}).to_netcdf("in.nc")
    with xr.open_dataset("in.nc") as ds:
        assert_array_equal(stored("heat", ds.heat, overwrite=True), [1, 2])
        assert_array_equal(stored("heat", ds.heat.chunk(1) + 1, overwrite=True), [2, 3])


def test_a_path_stands_for_its_array_and_a_group_is_refused(tmp_path):
    group = sw.create_group(tmp_path / "g")
    group.create_array("a", data=VALUES)
    for source in (tmp_path / "g/a", str(tmp_path / "g/a")):
        assert_array_equal(stored(tmp_path / "copy", source, overwrite=True), VALUES)
    for source in (group, tmp_path / "g", zarr.open_group(tmp_path / "g"), xr.Dataset()):
        with pytest.raises(sw.ShardwiseError, match="one array"):
            stored(tmp_path / "copy", source, overwrite=True)


def test_text_is_copied_as_text(tmp_path):
    words = ["a", "çé", ""]
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["words"] = words
        for source in (file["words"], xr.DataArray(np.array(words, object))):
            stored(tmp_path / "out", source, overwrite=True)
            assert zarr.open_array(tmp_path / "out")[:].tolist() == words


def scaled(block, settings):
    return block * settings.gain


@pytest.mark.parametrize("held_by", ["closure", "partial", "argument"])
def test_a_script_whose_settings_name_its_output_runs_twice(path, held_by):
    settings, ones = argparse.Namespace(out=str(path), home=path, gain=2.0), da.ones(4)
    data = {
        "closure": ones.map_blocks(lambda block: scaled(block, settings)),
        "partial": ones.map_blocks(functools.partial(scaled, settings=settings)),
        "argument": ones.map_blocks(scaled, settings),
    }[held_by]
    for _ in range(2):
        assert_array_equal(stored(path, data, overwrite=True), [2] * 4)
    sw.write_dataset(xr.Dataset({"v": ("x", data)}), path, overwrite=True, fsync=False)
    assert_everyone_reads(path / "v", np.full(4, 2.0))


def test_text_in_a_function_counts_only_where_the_old_target_is_deleted_first(path, s3_env):
    def doubled(place):
        return da.zeros(2).map_blocks(lambda _: 2 * sw.open(place)[...], meta=np.empty(0))

    for place in (str(path), s3_env.url):
        stored(place, [1.0, 2.0])
    assert_array_equal(stored(path, doubled(str(path)), overwrite=True), [2, 4])
    with pytest.raises(ValueError, match="source"):
        stored(s3_env.url, doubled(s3_env.url), overwrite=True)
    assert_array_equal(sw.open(s3_env.url), [1, 2])


def test_a_dask_task_that_outlives_its_job_writes_nothing(path, monkeypatch):
    monkeypatch.setattr(from_dask, "_TASK_BYTES", 1)
    running, replaced, tried = (threading.Event() for _ in range(3))
    put = from_dask._Sink.__setitem__

    def noted(*arguments):
        try:
            put(*arguments)
        finally:
            tried.set()

    def compute(block):
        if block[0]:
            running.set()
            replaced.wait(20)
            return block
        running.wait(20)
        raise ZeroDivisionError

    monkeypatch.setattr(from_dask._Sink, "__setitem__", noted)
    data = da.arange(2, chunks=1).map_blocks(compute, meta=np.empty(0, int))
    with dask.config.set(num_workers=2), pytest.raises(ZeroDivisionError):
        stored(path, data, chunks=1, shards=1)
    stored(path, [7, 7], chunks=1, shards=1, overwrite=True)
    replaced.set()
    assert tried.wait(20)
    assert_array_equal(sw.open(path), [7, 7])


def test_variables_compute_what_they_share_once(path):
    computed = []
    shared = da.ones(6, chunks=2).map_blocks(lambda b: computed.append(1) or b, meta=np.empty(0))
    sw.write_dataset(xr.Dataset({"a": ("x", shared + 1), "b": ("x", shared * 3)}), path)
    assert len(computed) == 3
    assert_everyone_reads(path / "b", np.full(6, 3.0))


@pytest.mark.parametrize("job", ["create_array", "write_dataset"])
def test_planes_become_series_from_one_reading(tmp_path, path, job, monkeypatch):
    values, planes, get = counting((30, 8, 8), "f4"), [], xr.Variable.__getitem__
    source = xr.Dataset({"v": (("t", "y", "x"), values)})
    source.to_netcdf(tmp_path / "in.nc", encoding={"v": {"chunksizes": (1, 8, 8)}})

    def noted(variable, box):
        if variable.shape == values.shape and box != (slice(1),) * 3:
            planes.extend(blocks_touched(box, (1, 8, 8)))
        return get(variable, box)

    layout = {"chunks": (30, 2, 2), "shards": (30, 4, 4), "fsync": False}
    with xr.open_dataset(tmp_path / "in.nc") as ds:
        monkeypatch.setattr(xr.Variable, "__getitem__", noted)
        if job == "create_array":
            sw.create_array(path / "v", data=ds.v, **layout)
        else:
            sw.write_dataset(ds, path, **layout)
    assert len(planes) == 30
    assert_everyone_reads(path / "v", values)


@pytest.mark.parametrize("kind", ["shardwise", "zarr", "xarray", "xarray over dask"])
def test_a_sparse_zarr_source_is_copied_as_bytes(tmp_path, path, monkeypatch, kind):
    layout = {"chunks": (100, 100), "shards": (1000, 1000), "fsync": False}
    source = sw.create_group(tmp_path / "in").create_array(
        "v", shape=(10**6, 10**6), dtype="u2", dimension_names=["y", "x"], **layout
    )
    source[-3:, 500] = 9
    with monkeypatch.context() as patch:
        if kind.startswith("xarray"):
            chunks = 10**5 if "dask" in kind else None
            ds = xr.open_dataset(tmp_path / "in", engine="shardwise", chunks=chunks)
            patch.setattr(Coder, "encode", None)
            sw.write_dataset(ds, path, **layout)
        else:
            patch.setattr(Coder, "encode", None)
            data = source if kind == "shardwise" else zarr.open_array(tmp_path / "in/v")
            sw.create_array(path / "v", data=data, **layout)
    assert sorted(files_in(path / "v")) == ["c/999/0", "zarr.json"]
    assert zarr.open_array(path / "v")[-4:, 500].tolist() == [0, 9, 9, 9]


def test_a_stored_variable_with_a_new_encoding_is_encoded_again(tmp_path, path):
    ds = xr.Dataset({"v": ("x", [0.5, np.nan, 2.0])})
    packing = {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -1}
    ds.to_zarr(tmp_path / "in", encoding={"v": packing})
    for change, cells in [({}, [1, -1, 4]), ({"scale_factor": 0.25}, [2, -1, 8])]:
        source = xr.open_zarr(tmp_path / "in", chunks=None)
        source.v.encoding.update(change)
        assert sw.write_dataset(source, path, overwrite=True)["v"][:].tolist() == cells
        xr.testing.assert_equal(xr.open_zarr(path), ds)


@pytest.mark.parametrize(
    "value", [{1}, 1j, object(), [np.longdouble(1)]], ids=lambda v: type(v).__name__
)
def test_an_attribute_that_json_cannot_hold_is_named_and_replaces_nothing(path, value):
    stored(path, [1])
    odd = {"odd": value}
    for call in [
        lambda: stored(path, [2], attributes=odd, overwrite=True),
        lambda: sw.create_group(path, attributes=odd, overwrite=True),
        lambda: sw.write_dataset(xr.Dataset(attrs=odd), path, overwrite=True),
        lambda: sw.write_dataset(xr.Dataset({"v": ("x", [2], odd)}), path, overwrite=True),
    ]:
        with pytest.raises(sw.ShardwiseError, match=r"'odd'.*JSON cannot hold"):
            call()
    assert sw.open(path)[0] == 1
