"""Values keep their meaning on their way into packed and timed arrays. xarray reads them back."""

import json
import warnings
import zlib

import cftime
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import shardwise as sw

pytestmark = pytest.mark.filterwarnings("ignore")
PACKED = {"scale_factor": 0.01, "add_offset": 10.0, "_FillValue": -999}
HOURS = {"units": "hours since 1900-01-01"}


def variable(path, attributes, dtype="i2"):
    return sw.create_group(path).create_array(
        "v", data=np.zeros(2, dtype), dimension_names=["t"], attributes=attributes
    )


def decoded(path):
    return xr.open_zarr(path, chunks=None).v.values


@pytest.mark.parametrize("how", ["append", "assign", "chunks", "writer", "other packing"])
def test_a_data_array_is_packed(path, how):
    array, values = variable(path, PACKED), xr.DataArray([28.29, np.nan], dims="t")
    if how == "assign":
        array[...] = values
    elif how == "chunks":
        array.write_chunks({(0,): values})
    elif how == "writer":
        with sw.TileWriter(array) as writer:
            writer[...] = values
    elif how == "append":
        array.append(values)
    else:
        own = {"scale_factor": 0.001, "missing_value": 7}
        array.append(xr.DataArray([28290, 7], dims="t", attrs=own))
    assert_allclose(decoded(path)[-2:], [28.29, np.nan])


@pytest.mark.parametrize(
    ("attributes", "value", "message"),
    [
        (PACKED, 400.0, "does not fit"),
        (PACKED, np.inf, "does not fit"),
        (PACKED, 0.01, "mark of a missing"),
        ({"scale_factor": 2}, np.nan, "no _FillValue"),
        (HOURS, np.datetime64("1900-01-01T00:30"), "finer units"),
        (HOURS, np.datetime64("2000-01-01"), "does not fit"),
        (HOURS, cftime.DatetimeNoLeap(1900, 1, 1), "calendar"),
    ],
)
def test_what_would_be_lost_is_refused_before_the_array_grows(path, attributes, value, message):
    with pytest.raises(sw.ShardwiseError, match=message):
        variable(path, attributes).append(xr.DataArray([value], dims="t"))
    assert sw.open(path)["v"].shape == (2,)


def test_times_are_counted_in_the_arrays_units(path):
    array = variable(path, HOURS, "i4")
    dates = np.array(["2020-02-29T06", "2000-01-03"], "M8[ns]")
    array.append(dates[:1])
    array.append(xr.DataArray([2], dims="t", attrs={"units": "days since 2000-01-01"}))
    assert_array_equal(decoded(path)[2:], dates)


def step(number, units):
    lat = ("lat", [10.0, 20.0], {"units": ["degrees_north", "degree_N"][number]})
    values = (("t", "lat"), [[number, 0.5]], {"units": units})
    return xr.Dataset({"v": values}, {"t": [number], "lat": lat})


@pytest.mark.parametrize(
    "units",
    [
        ("K", "kelvin"),
        ("degree_east", "degreesE"),
        ("millibars", "hPa"),
        ("m s**-1", "meters/s"),
        ("kg/m^2/s", "kg m-2 s-1"),
    ],
)
def test_a_unit_may_be_spelled_in_another_way(path, units):
    steps = [step(number, each) for number, each in enumerate(units)]
    for each in steps:
        sw.write_dataset(each, path, append_dim="t")
    xr.testing.assert_identical(xr.open_zarr(path).load(), xr.concat(steps, "t"))


def test_files_that_spell_a_unit_in_two_ways_join_without_a_warning(tmp_path):
    steps = [step(number, each).rename(t="time") for number, each in enumerate(["K", "kelvin"])]
    for number, each in enumerate(steps):
        each.to_netcdf(tmp_path / f"{number}.nc")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The files differ")
        sw.convert(f"{tmp_path}/*.nc", tmp_path / "all")
    xr.testing.assert_identical(xr.open_zarr(tmp_path / "all").load(), xr.concat(steps, "time"))


@pytest.mark.parametrize(
    "units",
    [("degree_N", "degree_E"), ("Pa", "hPa"), ("m/s", "m s"), ("m/s2", "m/s"), ("10^3 m", "103 m")],
)
def test_other_units_are_refused(path, units):
    sw.write_dataset(step(0, units[0]), path, append_dim="t")
    with pytest.raises(sw.ShardwiseError, match="not in"):
        sw.write_dataset(step(1, units[1]), path, append_dim="t")


def test_dates_of_a_model_calendar(path):
    date = cftime.Datetime360Day(2001, 2, 30)
    array = variable(path, {"units": "days since 2000-01-01", "calendar": "360_day"})
    array.append(xr.DataArray([date], dims="t"))
    assert decoded(path)[2] == date


@pytest.mark.parametrize("lazy", [False, True])
def test_an_inherited_packing_must_hold_the_values(path, lazy):
    ds = xr.Dataset({"v": ("t", [10.0, 900.0])})
    ds = ds.chunk(1) if lazy else ds
    ds.v.encoding = {"dtype": "i2", "scale_factor": 0.001, "_FillValue": -999}
    with pytest.raises(sw.ShardwiseError, match=r"'v'.*900\.0 does not fit"):
        sw.write_dataset(ds, path)


@pytest.mark.parametrize("mark", [np.nan, 1e20, 0.5])
def test_a_mark_that_the_type_cannot_hold_masks_nothing(tmp_path, mark):
    from scipy.io import netcdf_file

    with netcdf_file(tmp_path / "a.nc", "w") as file:
        file.createDimension("t", 2)
        stored = file.createVariable("v", "i2", ("t",))
        stored[:], stored._FillValue = [0, 2], np.float64(mark)
    sw.convert(tmp_path / "a.nc", tmp_path / "converted")
    sw.write_dataset(xr.load_dataset(tmp_path / "a.nc"), tmp_path / "written")
    assert decoded(tmp_path / "converted").tolist() == [0, 2]
    assert decoded(tmp_path / "written").tolist() == [0, 2]


@pytest.mark.parametrize("size", [0, "0", "2"])
def test_the_shuffle_of_netcdf_c(tmp_path, size):
    values = np.arange(100, 108, dtype="<u2")
    document = {"zarr_format": 2, "shape": [8], "chunks": [8], "dtype": "<u2", "order": "C"}
    document |= {"fill_value": None, "compressor": {"id": "zlib", "level": "4"}}
    document["filters"] = [{"id": "shuffle", "elementsize": size}]
    (tmp_path / ".zarray").write_text(json.dumps(document))
    (tmp_path / "0").write_bytes(zlib.compress(values.view("u1").reshape(-1, 2).T.tobytes()))
    assert_array_equal(sw.open(tmp_path)[...], values)


@pytest.mark.parametrize("shards", [None, 8])
def test_deleting_a_chunk_keeps_what_was_appended_since(path, shards):
    early = sw.create_array(path, data=np.ones(5, "u1"), chunks=4, shards=shards)
    sw.open(path, "r+").append([7, 7])
    early.delete_chunks([(0,), (1,)])
    assert sw.open(path)[...].tolist() == [0, 0, 0, 0, 0, 7, 7]


@pytest.mark.parametrize("name", ["a\0b", "a\0*.nc", "s3://bucket/a\0", "file://{}%00b"])
def test_a_nul_in_a_path_is_named(path, name):
    array = sw.create_array(path, data=np.ones(2))
    for call in (
        sw.open,
        sw.verify,
        sw.create_group,
        lambda text: sw.convert(text, f"{path}2"),
        lambda text: sw.convert(array, text),
        lambda text: sw.pack(array, f"{text}.zip"),
        lambda text: sw.verify(array, against=text),
    ):
        with pytest.raises(sw.ShardwiseError, match="NUL"):
            call(name.format(path))
