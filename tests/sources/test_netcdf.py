import json
import os
from pathlib import Path

import h5py
import iris_sample_data
import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_array_equal

import shardwise as sw
from shardwise.sources import open_dataset
from shardwise.sources.netcdf.deflated import read_deflated

IRIS = Path(iris_sample_data.path)
DAYS, HOURS = "days since 2000-01-01", "hours since 2000-01-01"


def write(path, values, times=(0, 1), units=DAYS, lat=5.0, calendar="standard", **attributes):
    with netCDF4.Dataset(path, "w") as file:
        file.createDimension("time", None)
        file.createDimension("ends", 2)
        file.createVariable("lat", "f8")[...] = lat
        time = file.createVariable("time", "i4", "time")
        time.setncatts({"units": units, "calendar": calendar, "bounds": "spans"})
        time[:] = times
        file.createVariable("spans", "i4", ("time", "ends"))[:] = np.add.outer(times, [0, 1])
        variable = file.createVariable("v", "i2", "time", fill_value=-999)
        variable[:] = values
        variable.setncatts(attributes)
    return path


@pytest.mark.parametrize("source", sorted(IRIS.glob("*.nc")), ids=lambda path: path.stem)
@pytest.mark.filterwarnings("ignore")
def test_real_files_are_identical_in_xarray(source, out):
    sw.convert(source, out, fsync=False)
    with xr.open_dataset(source) as expected:
        xr.testing.assert_identical(xr.open_zarr(out), expected)


@pytest.mark.filterwarnings("ignore")
def test_a_real_folder_is_joined_as_xarray_joins_it(out):
    sw.convert(IRIS / "NEMO", out)
    parts = [xr.load_dataset(path) for path in sorted(IRIS.glob("NEMO/*.nc"))]
    expected = xr.concat(parts, "time_counter", "minimal", "minimal", "equals", join="exact")
    xr.testing.assert_identical(xr.open_zarr(out), expected)


def test_the_missing_value_mark_is_masked_and_zero_is_not(tmp_path, out):
    sw.convert(write(tmp_path / "a.nc", [0, 5, -999], times=[0, 1, 2]), out)
    assert_array_equal(xr.open_zarr(out)["v"], [0, 5, np.nan])
    assert xr.open_zarr(out)["v"].mean() == 2.5


@pytest.mark.filterwarnings("ignore:The data type")
@pytest.mark.parametrize(("dtype", "mark"), [("S1", b" "), (str, "n/a")])
def test_text_with_a_mark_opens_in_xarray(tmp_path, out, dtype, mark):
    values = np.array(["a", "b"], dtype)
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("x", 2)
        file.createVariable("v", dtype, "x", fill_value=mark)[:] = values
    assert sw.convert(tmp_path / "a.nc", out)["v"].fill_value == mark
    assert xr.open_zarr(out, concat_characters=False)["v"].values.tolist() == values.tolist()


def test_files_are_joined_by_their_times_and_stay_packed(tmp_path, out):
    write(tmp_path / "jan.nc", [10, 20], scale_factor=0.5)
    write(tmp_path / "feb.nc", [30, -999, 50], times=[31, 32, 33], scale_factor=0.5)
    assert sw.convert(tmp_path / "*.nc", out)["v"].dtype == "i2"
    assert_array_equal(xr.open_zarr(out)["v"], [5, 10, 15, np.nan, 25])
    assert xr.open_zarr(out)["lat"].dims == ()


def test_files_with_other_packing_and_time_units_are_joined_by_meaning(tmp_path, out):
    write(tmp_path / "1.nc", [10, 20], [0, 1], DAYS, scale_factor=0.1)
    write(tmp_path / "2.nc", [10, 20], [54, 60], HOURS, scale_factor=2)
    write(tmp_path / "3.nc", [-999, 1], [0, 1], "hours since 2000-01-04 06:00", add_offset=7.0)
    with pytest.warns(UserWarning, match="differ in the (packing|time units)"):
        sw.convert(tmp_path / "*.nc", out)
    joined = xr.open_zarr(out)
    assert_array_equal(joined["v"], [1, 2, 20, 40, np.nan, 8])

    def hours(name):
        return (joined[name].values - np.datetime64("2000-01-01")) / np.timedelta64(1, "h")

    assert_array_equal(hours("time"), [0, 24, 54, 60, 78, 79])
    assert_array_equal(hours("spans")[:, 1], [24, 48, 55, 61, 79, 80])


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"calendar": "360_day"}, "calendars"),
        ({"units": "months since 2000-01-01"}, "units"),
    ],
)
def test_files_that_do_not_belong_together_are_refused(tmp_path, out, other, message):
    write(tmp_path / "1.nc", [1, 2])
    write(tmp_path / "2.nc", [3, 4], [2, 3], **other)
    with pytest.raises(ValueError, match=rf"2\.nc to .*1\.nc.*{message}"):
        sw.convert(tmp_path / "*.nc", out)
    assert not out.exists()


def write_days(folder, *days):
    for number, variables in enumerate(days):
        times = ("time", [2 * number, 2 * number + 1], {"units": DAYS})
        xr.Dataset(variables, {"time": times}).to_netcdf(folder / f"{number}.nc")
    return folder / "*.nc"


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (((), 5.0), ((), 6.0), [5, 5, 6, 6]),
        (((), 5.0), ("time", [6.0, 7.0]), [5, 5, 6, 7]),
        (("x", [1, 2]), ("x", [3, 4]), [[1, 2], [1, 2], [3, 4], [3, 4]]),
        (
            ("v", [1.6e9], {"units": DAYS}),
            ("v", [1.6e9 + 1], {"units": DAYS}),
            [[1.6e9]] * 2 + [[1.6e9 + 1]] * 2,
        ),
    ],
)
def test_what_differs_from_file_to_file_joins_along_time(tmp_path, out, first, second, expected):
    with pytest.warns(UserWarning, match="differ in v, so that is joined along time"):
        sw.convert(write_days(tmp_path, {"v": first}, {"v": second}), out)
    assert xr.open_zarr(out, decode_times=False).v.values.tolist() == expected


def test_grids_are_one_only_within_float32s_precision(tmp_path, out):
    lat = np.arange(-3, 4) * 0.1
    with pytest.warns(UserWarning, match="differ in lat only within float32's precision"):
        sw.convert(write_days(tmp_path, {"lat": lat}, {"lat": lat + 1e-14}), out)
    assert_array_equal(xr.open_zarr(out).lat, lat)
    with pytest.raises(ValueError, match=r"1\.nc to .*0\.nc.*values of 'lat'"):
        open_dataset(write_days(tmp_path, {"lat": lat}, {"lat": lat + 1e-6}))


def test_other_units_or_variables_are_refused(tmp_path, out):
    for number, units in enumerate(["K", "degC"]):
        with netCDF4.Dataset(write(tmp_path / f"{number}.nc", [1, 2]), "a") as file:
            file["v"].units = units
    with pytest.raises(ValueError, match="'v' has the units"):
        sw.convert(tmp_path / "*.nc", out)
    with netCDF4.Dataset(tmp_path / "1.nc", "a") as file:
        file.renameVariable("v", "w")
    with pytest.raises(ValueError, match="only one has 'v'"):
        sw.convert(tmp_path / "*.nc", out)


def test_overlapping_times_are_all_kept_with_a_warning(tmp_path, out):
    paths = [write(tmp_path / "1.nc", [1, 2]), write(tmp_path / "2.nc", [3, 4], [1, 2])]
    with pytest.warns(UserWarning, match="overlap"):
        assert sw.convert(paths, out)["v"][...].tolist() == [1, 2, 3, 4]


def test_files_of_one_moment_each_get_a_time_axis(tmp_path, out):
    times = np.array(["2000-01-01", "2000-01-02", "2000-01-03"], "M8[ns]")
    whole = xr.Dataset(
        {"v": (("time", "x"), np.arange(6.0).reshape(3, 2))},
        {"time": times, "x": [1, 2], "lon": ("x", [7.0, 8.0])},
    )
    for day in range(3):
        whole.isel(time=day).to_netcdf(tmp_path / f"{day}.nc")
    with pytest.warns(UserWarning, match="time units"):
        sw.convert(tmp_path / "*.nc", out)
    xr.testing.assert_identical(xr.open_zarr(out), whole)


def test_awkward_attributes_become_strict_json(tmp_path, out):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("x", 4)
        variable = file.createVariable("v", "f4", "x", fill_value=np.nan)
        variable[:] = [1, 2, np.nan, 4]
        variable.setncatts(
            {
                "missing_value": np.float32("nan"),
                "top": np.inf,
                "list": np.array([1, 2], "i2"),
                "bytes": b"raw",
            }
        )
    sw.convert(tmp_path / "a.nc", out)
    for document in out.rglob("zarr.json"):
        json.loads(document.read_text(), parse_constant=pytest.fail)
    attributes = dict(zarr.open_array(out / "v").attrs)
    assert attributes.pop("_FillValue")
    assert attributes == {"missing_value": "NaN", "top": "Infinity", "list": [1, 2], "bytes": "raw"}
    assert_array_equal(xr.open_zarr(out)["v"], [1, 2, np.nan, 4])


@pytest.mark.filterwarnings("ignore")
def test_groups_and_text(tmp_path, out):
    child = xr.Dataset({"names": ("n", [b"ab", b"c"]), "words": ("n", ["é", "long word"])})
    tree = xr.DataTree.from_dict({"/": xr.Dataset(attrs={"a": 1}), "/child": child})
    tree.to_netcdf(tmp_path / "tree.h5", engine="netcdf4")
    sw.convert(tmp_path / "tree.h5", out)
    xr.testing.assert_identical(xr.open_datatree(out, engine="zarr"), tree)


@pytest.mark.parametrize("form", ["NETCDF3_CLASSIC", "NETCDF3_64BIT", "NETCDF4"])
def test_a_file_that_lacks_its_last_value_is_refused(tmp_path, out, form):
    source = tmp_path / "a.nc"
    xr.Dataset({"v": ("x", np.arange(9.0), {"note": "é"})}).to_netcdf(source, format=form)
    assert_array_equal(sw.convert(source, out)["v"][...], np.arange(9))
    os.truncate(source, source.stat().st_size - 8)
    with pytest.raises(sw.CorruptDataError, match=r"a\.nc"):
        sw.convert(source, out, overwrite=True)


def test_a_damaged_chunk_is_named(tmp_path, out):
    source = tmp_path / "a.nc"
    xr.Dataset({"v": ("x", np.arange(999.0))}).to_netcdf(source, encoding={"v": {"zlib": True}})
    with h5py.File(source) as file:
        offset = file["v"].id.get_chunk_info(0).byte_offset
    with source.open("r+b") as file:
        file.seek(offset + 20)
        file.write(b"damage")
    with pytest.raises(sw.CorruptDataError, match=r"'v' in .*a\.nc"):
        sw.convert(source, out)


@pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")
def test_plain_hdf5_keeps_every_dataset_and_attribute(tmp_path, out):
    arrays = {
        "volumes/raw": np.arange(24, dtype=">u2").reshape(2, 3, 4),
        "half": np.array([0.5, 1.5], "f2"),
        "mask": np.array([True, False]),
        "records": np.array([(1, 2.0)], [("a", "i4"), ("b", "f8")]),
        "scalar": np.array(7),
    }
    with h5py.File(tmp_path / "a.H5", "w") as file:
        for name, values in arrays.items():
            file.create_dataset(name, data=values, compression="lzf" if values.ndim else None)
        file["words"], file["word"] = ["a", "é"], "one"
        file["volumes/raw"].dims[0].label = "z"
        file["volumes"].attrs.update({"size": [0.5, 2], "text": np.bytes_(b"abc"), "z": 1j})
        file["broken"] = h5py.SoftLink("/nowhere")
    with pytest.warns(UserWarning, match="'broken' is not converted"):
        sw.convert(tmp_path / "a.H5", out)
    root = zarr.open_group(out, mode="r")
    for name, values in arrays.items():
        reader = sw.open(out) if values.dtype.names else root  # zarr 3.1 fails on sharded records.
        assert_array_equal(reader[name][...], values)
    assert (root["words"][...].tolist(), root["word"][...]) == (["a", "é"], "one")
    assert root["volumes/raw"].metadata.dimension_names == ("z", None, None)
    assert dict(root["volumes"].attrs) == {"size": [0.5, 2], "text": "abc", "z": "1j"}


@pytest.mark.parametrize(("maxshape", "shape"), [((None, 3), (4, 3)), (None, (2, 2, 3))])
def test_hdf5_files_go_on_along_a_growing_axis_or_else_are_stacked(tmp_path, out, maxshape, shape):
    for number, values in enumerate(np.arange(12).reshape(2, 2, 3)):
        with h5py.File(tmp_path / f"{number}.h5", "w") as file:
            file.create_dataset("v", data=values, maxshape=maxshape)
    assert_array_equal(sw.convert(tmp_path / "*.h5", out)["v"][...], np.arange(12).reshape(shape))


@pytest.mark.parametrize("form", ["CLASSIC", "64BIT_OFFSET", "64BIT_DATA"])
@pytest.mark.parametrize("types", [["i2"], ["i2", "i1", "f4"]], ids=str)
@pytest.mark.parametrize("length", [None, 50])
def test_netcdf3_must_hold_its_last_value(tmp_path, form, types, length):
    source = tmp_path / "a.nc"
    with netCDF4.Dataset(source, "w", format=f"NETCDF3_{form}") as file:
        file.setncatts({"title": "é", "range": np.arange(3, dtype="i2")})
        file.createDimension("time", length)
        file.createDimension("x", 3)
        for dtype in types:
            file.createVariable(dtype, dtype, ("time", "x"))[:] = np.full((50, 3), 1.1)
            file[dtype].units = "K"
    last = np.array(1.1).astype(f">{types[-1]}").tobytes()
    end = source.read_bytes().rindex(last) + len(last)
    os.truncate(source, end)
    assert len(open_dataset(source).arrays) == len(types)
    os.truncate(source, end - 1)
    with pytest.raises(sw.CorruptDataError, match=r"a\.nc has .* cut short"):
        open_dataset(source)


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_float32_packing_decodes_as_after_xarrays_own_writer(tmp_path, out):
    packing = {"scale_factor": np.float32(0.1), "add_offset": np.float32(273.15)}
    source = write(tmp_path / "a.nc", [31_111, -999], **packing)
    sw.convert(source, out)
    xr.load_dataset(source).to_zarr(tmp_path / "theirs.zarr")
    xr.testing.assert_identical(xr.open_zarr(out), xr.open_zarr(tmp_path / "theirs.zarr"))
    assert sw.open(out)["v"][...].tolist() == [31_111, -999]


def test_times_from_different_origins_stay_exact(tmp_path, out):
    starts = np.array(["2001-01-01T00:10:01", "2011-02-01T07:00:07", "2024-05-05T13:31"], "M8[ns]")
    times = starts[:, None] + np.arange(3) * np.timedelta64(1, "D")
    for number, part in enumerate(times):
        xr.Dataset(coords={"time": part}).to_netcdf(tmp_path / f"{number}.nc")
    with pytest.warns(UserWarning, match="time units"):
        sw.convert(tmp_path / "*.nc", out)
    assert_array_equal(xr.open_zarr(out).time, times.ravel())


@pytest.mark.parametrize(("feb", "joined"), [([3, 4], [1, 2, 3, 4]), ([2, 3], [2, 3, 1, 2])])
@pytest.mark.filterwarnings("ignore:The times of")
def test_times_without_dates_order_the_files_unless_they_overlap(tmp_path, out, feb, joined):
    for name, times in [("jan", [1, 2]), ("feb", feb)]:
        xr.Dataset({"v": ("time", times)}, {"time": times}).to_netcdf(tmp_path / f"{name}.nc")
    assert sw.convert(tmp_path / "*.nc", out)["v"][...].tolist() == joined


@pytest.mark.parametrize("lost", ["file", "dataset"])
def test_a_virtual_dataset_needs_all_its_parts(tmp_path, out, lost):
    layout = h5py.VirtualLayout((2, 3), "i8")
    for number, name in enumerate(["0.h5", "/moved/since/1.h5"]):
        with h5py.File(tmp_path / f"{number}.h5", "w") as file:
            file["part"] = [number + 1] * 3
        layout[number] = h5py.VirtualSource(name, "part", (3,))
    with h5py.File(tmp_path / "all.h5", "w") as file:
        file.create_virtual_dataset("v", layout)
    assert sw.convert(tmp_path / "all.h5", out)["v"][...].tolist() == [[1] * 3, [2] * 3]
    (tmp_path / "1.h5").unlink()
    if lost == "dataset":
        h5py.File(tmp_path / "1.h5", "w").close()
    with pytest.raises(sw.CorruptDataError, match=r"1\.h5, which is missing"):
        sw.convert(tmp_path / "all.h5", out, overwrite=True)


def test_hdf5_cells_that_are_arrays_become_axes(tmp_path, out):
    values = np.arange(24, dtype="f4").reshape(2, 3, 4)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("v", (2,), np.dtype(("f4", (3, 4))))[...] = values
        file["long"] = np.zeros(2, np.longdouble)
    with pytest.warns(UserWarning, match="'long' is not converted"):
        sw.convert(tmp_path / "a.h5", out, chunks=(1, 2, 2), shards=None)
    assert_array_equal(zarr.open_array(out / "v")[...], values, strict=True)


def test_a_filter_that_hdf5_lacks_is_named(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("v", (4,), "u1", compression=300, allow_unknown_filter=True)
    with pytest.raises(ValueError, match=r"filter 300.*HDF5_PLUGIN_PATH"):
        open_dataset(tmp_path / "a.h5")


def test_dates_order_the_files_rather_than_a_counter(tmp_path, out):
    for name, day in [("jan", 0), ("feb", 31)]:
        dates = {"date": ("time", [day], {"units": DAYS})}
        xr.Dataset(dates, {"time": [0]}).to_netcdf(tmp_path / f"{name}.nc")
    assert sw.convert(tmp_path / "*.nc", out)["date"][...].tolist() == [0, 31]


@pytest.mark.parametrize(("dtype", "shuffle"), [("<f4", True), (">i2", True), (">f8", False)])
def test_deflated_chunks_are_inflated_outside_the_library(tmp_path, dtype, shuffle):
    values, path = np.arange(150 * 210).reshape(150, 210).astype(dtype), tmp_path / "a.h5"
    with h5py.File(path, "w") as file:
        layout = {"chunks": (100, 100), "compression": "gzip", "shuffle": shuffle}
        file.create_dataset("whole", data=values, **layout)
        file.create_dataset("part", values.shape, dtype, fillvalue=9, **layout)[:100] = 1
    box = np.s_[7:150, 95:205]
    assert_array_equal(read_deflated(str(path), "whole", box), values[box])
    assert_array_equal(sw.convert(path, tmp_path / "out")["part"][99:101, 0], [1, 9])
