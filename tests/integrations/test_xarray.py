import pickle
import shutil

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_array_equal
from support.arrays import counting, files_in
from xarray.testing import assert_identical

import shardwise as sw

pytestmark = [
    pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning"),
    pytest.mark.filterwarnings("ignore::zarr.errors.UnstableSpecificationWarning"),
]
AXES = ("time", "lat", "lon")


@pytest.fixture
def ds():
    heat = counting((7, 5, 6), "f8") / 2
    heat[0, 0, :2] = np.nan
    made = xr.Dataset(
        {
            "heat": (AXES, heat, {"units": "K", "range": np.array([0, 200])}),
            "packed": (AXES, heat),
            "count": (AXES[1:], counting((5, 6), "i2") - 1),
            "land": (AXES[1:], counting((5, 6)) % 2 == 0),
            "name": ("lat", np.array(["a", "", "çé", "dd", "e"], object)),
            "code": ("lat", ["a", "bb", "c", "d", "e"]),
            "age": ("lon", pd.to_timedelta(range(6), unit="h")),
            "crs": ((), 4326),
            "nothing": ("none", np.zeros(0)),
        },
        {
            "time": pd.date_range("2001-02-03", periods=7),
            "lat": np.linspace(-60, 60, 5),
            "height": ("lon", np.arange(6.0)),
        },
        {"title": "Made up"},
    )
    made.packed.encoding = {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -999}
    return made


def opened(path, **arguments):
    return xr.open_dataset(path, engine="shardwise", **arguments)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("arguments", [{}, {"decode_cf": False}, {"drop_variables": "heat"}])
def test_it_opens_what_open_zarr_opens(ds, path, version, arguments):
    layout = {"chunks": (2, 2, 3)} | ({"shards": (4, 4, 6)} if version == 3 else {})
    ds.to_zarr(path, zarr_format=version, encoding={"heat": layout})
    ours, theirs = opened(path, chunks={}, **arguments), xr.open_zarr(path, **arguments)
    assert_identical(ours, theirs)
    for name, variable in theirs.variables.items():
        assert (ours[name].dtype, ours[name].chunks) == (variable.dtype, variable.chunks)
        np.testing.assert_equal(
            {k: ours[name].encoding[k] for k in variable.encoding}, variable.encoding
        )


@pytest.mark.parametrize(
    "key",
    [
        {"time": 3, "lat": 1, "lon": -1},
        {"time": slice(None, None, -2), "lon": slice(1, 1)},
        {"time": [5, 0, 5], "lat": 2, "lon": [4, 1]},
        {"time": xr.Variable("p", [1, 6]), "lon": xr.Variable("p", [5, 0])},
        {"lat": xr.Variable(("p", "q"), [[1, 4], [0, 0]]), "lon": xr.Variable("q", [5, 0])},
    ],
)
def test_lazy_indexing(ds, path, key):
    sw.write_dataset(ds, path, chunks=(2, 2, 3), shards=(4, 4, 6), fsync=False)
    assert_identical(pickle.loads(pickle.dumps(opened(path))).isel(key), ds.isel(key))


def test_only_what_is_asked_for_is_read(ds, path):
    sw.write_dataset(ds, path, chunks=(2, 5, 6), shards=(4, 5, 6), fsync=False)
    (path / "heat/c/1/0/0").write_bytes(b"damaged")
    heat = opened(path).heat
    assert_identical(heat[:4], ds.heat[:4])
    with pytest.raises(sw.CorruptDataError):
        heat.load()


def test_an_object_store(ds, s3):
    sw.write_dataset(ds[["heat"]].chunk(time=3), s3.url, storage_options=s3.options)
    assert_identical(opened(s3.url, storage_options=s3.options), ds[["heat"]])


def test_a_web_server_and_a_zip(ds, path, http_server):
    sw.write_dataset(ds, path, fsync=False)
    for place in (http_server.url_of(path), shutil.make_archive(path, "zip", path)):
        assert_identical(opened(place), xr.open_zarr(path))


def test_trees(ds, path):
    small = ds[["heat"]]
    tree = xr.DataTree.from_dict({"/": small, "a/b": small * 2, "c": ds[["count"]]})
    sw.write_dataset(tree, path, fsync=False)
    assert_identical(xr.open_datatree(path, engine="zarr"), tree)
    for group in (None, "a", "/a/b"):
        ours = xr.open_datatree(path, engine="shardwise", group=group)
        assert_identical(ours, xr.open_datatree(path, engine="zarr", group=group))
    assert_identical(opened(path, group="c"), xr.open_zarr(path, group="c"))


@pytest.mark.parametrize("dask_chunks", [None, 1, {"time": (1, 4, 2), "lon": (5, 1)}])
def test_it_stores_what_to_zarr_stores(ds, tmp_path, dask_chunks):
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    ds.to_zarr(theirs)
    if dask_chunks:
        ds = ds.assign(ds[["heat", "packed", "count", "land", "code"]].chunk(dask_chunks))
    layout = {"chunks": {"time": 2, "lat": 2, "lon": 3}, "shards": (4, 4, 6)}
    group = sw.write_dataset(ds, ours, **layout, fsync=False)
    assert (group["packed"].chunks, group["packed"].shards) == ((2, 2, 3), (4, 4, 6))
    for decode in (True, False):
        stored = xr.open_zarr(ours, consolidated=True, decode_cf=decode)
        assert_identical(stored, xr.open_zarr(theirs, decode_cf=decode))


def test_a_lazy_netcdf_file_is_streamed(ds, tmp_path, path):
    ds.heat.encoding["missing_value"] = np.nan
    ds[["heat", "packed"]].to_netcdf(tmp_path / "in.nc")
    with xr.open_dataset(tmp_path / "in.nc") as source:
        group = sw.write_dataset(source, path, chunks=(2, 5, 6), shards=(2, 5, 6), fsync=False)
        assert not source.packed.variable._in_memory
        assert group["packed"].dtype == "i2"
        assert_identical(opened(path), source)
    opened(path).to_netcdf(tmp_path / "out.nc")


@pytest.mark.parametrize("engine", ["shardwise", "zarr"])
@pytest.mark.parametrize("chunks", [None, {}])
def test_overwrite_spares_the_source(ds, path, engine, chunks):
    sw.write_dataset(ds[["heat"]], path, fsync=False)
    before, source = files_in(path), xr.open_dataset(path, engine=engine, chunks=chunks)
    with pytest.raises(ValueError, match="source"):
        sw.write_dataset(source.isel(time=[0]), path, overwrite=True)
    with pytest.raises(ValueError, match="source"):
        sw.create_array(path / "heat", data=source.heat.T, overwrite=True)
    assert files_in(path) == before
    sw.write_dataset(source.load().isel(time=[0]), path, overwrite=True, fsync=False)
    assert_array_equal(opened(path).heat, ds.heat[:1])


@pytest.mark.parametrize("name", ["../up", "a/b", "", "zarr.json", 3])
def test_bad_names_are_refused_before_writing(path, name):
    with pytest.raises(sw.ShardwiseError, match="Rename"):
        sw.write_dataset(xr.Dataset({name: ("x", [1])}), path)
    assert not path.exists()


def test_an_array_without_dimension_names_is_named(path):
    sw.create_group(path).create_array("bare", shape=(2,), dtype="u1")
    with pytest.raises(KeyError, match="bare"):
        opened(path)
    assert not opened(path, drop_variables=["bare"])


def test_stale_consolidated_metadata_can_be_passed_over(path):
    old, new = (xr.Dataset({"v": ("x", np.arange(n))}) for n in (2, 5))
    new["w"] = new.v + 1
    old.to_zarr(path, group="g")
    new.to_zarr(path / "g", mode="w", consolidated=False)
    assert dict(opened(path, group="g", consolidated=True).sizes) == {"x": 2}
    assert_identical(opened(path, group="g", consolidated=False), new)
    assert_identical(xr.open_groups(path, engine="shardwise", consolidated=False)["/g"], new)
