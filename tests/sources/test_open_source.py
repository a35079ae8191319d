"""Arrays as sources, and what a user says of any source."""

import json

import dask.array as da
import h5py
import numpy as np
import pytest
import tifffile
import xarray as xr
import zarr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from support.commands import shardwise
from support.ome import axes, counting, transforms, valid, write_image, write_label
from support.plates import grid, write_plate

import shardwise as sw
from shardwise.sources import open_dataset

VALUES = counting((3, 6, 7, 2))


class Sliceable:
    """It has nothing that it does not need, and notes the most cells that one read takes."""

    def __init__(self, values):
        self._values, self.shape, self.dtype, self.most = values, values.shape, values.dtype, 0

    def __getitem__(self, box):
        self.most = max(self.most, self._values[box].size)
        return self._values[box]


def in_hdf5(values, folder):
    return h5py.File(folder / "a.h5", "w").create_dataset("a", data=values)


def saved(values, folder):
    np.save(folder / "a.npy", values)
    return folder / "a.npy"


KINDS = {
    "numpy": lambda values, _: values,
    "dask": lambda values, _: da.from_array(values, chunks=2),
    "xarray": lambda values, _: xr.DataArray(values),
    "sliceable": lambda values, _: Sliceable(values),
    "h5py": in_hdf5,
    "npy": saved,
    "zarr": lambda values, folder: zarr.create_array(folder / "a.zarr", data=values),
    "shardwise": lambda values, folder: sw.create_array(folder / "a.zarr", data=values),
}


def channels(image, key="label"):
    return [channel[key] for channel in image.attrs["ome"]["omero"]["channels"]]


@pytest.mark.parametrize("kind", KINDS)
def test_any_array_converts_as_it_is_or_as_an_image(kind, tmp_path, out):
    array = KINDS[kind](VALUES, tmp_path)
    assert_array_equal(sw.convert(array, out)[...], VALUES, strict=True)
    assert sw.verify(out, against=array).ok
    assert not sw.verify(out, against=VALUES + 1).ok
    scale = {"t": "5 min", "Y": "170nm", "x": 0.25}
    source = sw.open_source(array, axes="TYXC", scale=scale, channels=["DAPI", "GFP"])
    sw.convert(source, out, levels=2, overwrite=True)
    image = valid(out)
    assert_array_equal(image["0"][...], np.moveaxis(VALUES, 3, 1), strict=True)
    assert axes(image) == [("t", "minute"), ("c", None), ("y", "micrometer"), ("x", "micrometer")]
    assert transforms(image)[0] == ("0", [5, 1, 0.17, 0.25])
    assert channels(image) == ["DAPI", "GFP"]
    assert sw.verify(out, against=source).ok


@given(st.permutations("tcszyx"), st.data())
def test_any_box_of_axes_in_any_order(order, data):
    lengths = dict(zip("tcszyx", (2, 2, 3, 1, 4, 5), strict=True))
    values = np.arange(240).reshape([lengths[axis] for axis in order])
    expected = np.einsum(f"{''.join(order)}->tcszyx", values).reshape(2, 6, 1, 4, 5)
    cells = open_dataset(values, axes=order).arrays["0"].cells
    ends = (st.lists(st.integers(0, n), min_size=2, max_size=2) for n in expected.shape)
    box = tuple(slice(*sorted(data.draw(pair))) for pair in ends)
    assert_array_equal(cells[box], expected[box], strict=True)


def test_an_array_is_read_within_the_budget(out):
    array = Sliceable(np.broadcast_to(np.uint8(1), (64, 1024, 1024)))
    sw.convert(sw.open_source(array, axes="zyx"), out, memory="16MB", fsync=False)
    assert 0 < array.most < 16e6


def test_an_array_resumes_only_with_the_same_values(out, monkeypatch):
    def fail(*_):
        raise OSError("the disk is full")

    with monkeypatch.context() as patch:
        patch.setattr("shardwise.copying.any_array.SlicedCells.__getitem__", fail)
        with pytest.raises(OSError, match="disk is full"):
            sw.convert(VALUES, out)
    with pytest.raises(sw.ShardwiseError, match="source"):
        sw.convert(VALUES + 1, out, resume=True)
    assert_array_equal(sw.convert(VALUES.copy(), out, resume=True)[...], VALUES)


def test_a_target_that_the_array_reads_is_refused(out):
    sw.convert(VALUES, out)
    with pytest.raises(sw.ShardwiseError, match="source"):
        sw.convert(da.from_zarr(out) + 1, out, overwrite=True)


def test_an_xarray_dataset_stays_the_same(out):
    ds = xr.Dataset({"rain": ("time", [1.0, np.nan])}, {"time": xr.date_range("2020", periods=2)})
    sw.convert(ds, out)
    xr.testing.assert_identical(xr.open_zarr(out), ds)
    assert sw.verify(out, against=ds).ok


def test_a_data_array_gives_its_names_and_coordinates(out):
    coords = {"C": ["a", "b"], "X": ("X", 10 + 0.5 * np.arange(7), {"units": "um"})}
    array = xr.DataArray(VALUES, coords, dims=tuple("ZYXC"), attrs={"note": "mine"})
    image = sw.convert(sw.open_source(array, scale={"z": 2}), out)
    assert (channels(image), image["0"].attrs["note"]) == (["a", "b"], "mine")
    assert transforms(image) == [("0", [1, 2, 1, 0.5], [0, 0, 0, 10])]
    with pytest.warns(UserWarning, match="no room for the coordinates"):
        sw.open_source(array)


def test_levels_give_a_bare_array_the_axes_of_ome(tmp_path, out):
    array = sw.create_array(tmp_path / "a.zarr", data=VALUES, dimension_names=tuple("ZYXC"))
    sw.convert(array, out, levels=2, coarsen={"Y": 3, "X": 2}, chunks={"Y": 2})
    assert [name for name, _ in axes(valid(out))] == list("czyx")
    assert (valid(out)["1"].shape, valid(out)["0"].chunks[2]) == ((2, 3, 2, 4), 2)
    assert channels(valid(out), "window")[0]["end"] < 256
    assert sw.verify(out, against=array).ok


@pytest.mark.parametrize("names", ["ZYX", ("time", "y", "x")])
def test_build_pyramid_keeps_names_and_warns_of_those_that_ngio_rejects(out, names):
    sw.create_array(out / "0", data=VALUES[..., 0], dimension_names=tuple(names))
    with pytest.warns(UserWarning, match="ngio"):
        assert sw.build_pyramid(out, levels=2)["1"].dimension_names == tuple(names)


def test_windows_leave_out_outliers_and_values_that_are_no_numbers(out):
    values = np.random.default_rng(0).uniform([100, 0], [200, 0.01], (200, 200, 2))
    values[100, 100], values[:50] = 1e9, np.nan
    image = sw.convert(sw.open_source(values, axes="yxc"), out)
    ends = [(window["start"], window["end"]) for window in channels(image, "window")]
    assert ends == [pytest.approx((100, 200), abs=1), pytest.approx((0, 0.01), abs=1e-4)]


def test_a_file_is_corrected_and_keeps_the_rest(tmp_path, out):
    sizes = {"axes": "ZYX", "spacing": 3, "unit": "um"}
    stack = VALUES[..., 0]
    tifffile.imwrite(tmp_path / "a.tif", stack, imagej=True, resolution=(4, 4), metadata=sizes)
    assert shardwise("convert", tmp_path / "a.tif", out, "--axes=TYX", "--scale=t=2s").code == 0
    assert axes(valid(out))[0] == ("t", "second")
    assert transforms(valid(out)) == [("0", [2, 0.25, 0.25])]


def test_ome_zarr_is_corrected_with_its_levels_and_labels(tmp_path, out):
    write_image(old := tmp_path / "a.zarr", counting((2, 8, 8)), "cyx", levels=2)
    write_label(old, "cells", counting((8, 8)), "yx", levels=2)
    sw.convert(sw.open_source(old, scale={"y": 2, "x": 3}, channels=["a", "b"]), out)
    assert transforms(valid(out)) == [("0", [1, 2, 3]), ("1", [1, 4, 6])]
    assert transforms(valid(out)["labels/cells"]) == [("0", [2, 3]), ("1", [4, 6])]
    assert channels(valid(out)) == ["a", "b"]


def test_an_empty_list_of_labels_stays_valid(tmp_path, out):
    write_image(tmp_path / "a.zarr", counting((8, 8)), "yx").create_group(
        "labels", attributes={"labels": []}
    )
    sw.convert(tmp_path / "a.zarr", out)
    assert dict(valid(out)["labels"].attrs) == {"ome": {"version": "0.5", "labels": []}}


@pytest.mark.parametrize("name", ["a.mat", "a.tif", "a"])
def test_formats_are_told_by_content(tmp_path, out, name):
    with h5py.File(tmp_path / name, "w", userblock_size=8192) as file:
        file["v"] = VALUES
    assert_array_equal(sw.convert(tmp_path / name, out)["v"][...], VALUES)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"axes": "zyx"}, "names 3 axes, and the array has 4"),
        ({"axes": "zzyx"}, "at most once"),
        ({"axes": "qzyx"}, "one of t, c, z, y and x"),
        ({"scale": {"x": 1}}, "Name them with axes"),
        ({"axes": "zyxc", "scale": {"z": "1 furlong"}}, "'furlong' is no unit for z"),
        ({"axes": "zyxc", "scale": {"z": "5 min"}}, "'min' is no unit for z"),
        ({"axes": "zyxc", "scale": {"z": 0}}, "above 0"),
        ({"axes": "zyxc", "scale": {"z": float("nan")}}, "above 0"),
        ({"axes": "zyxc", "scale": {"t": 1}}, "has no axis t"),
        ({"axes": "zyxc", "scale": 0.5}, "expected a step for some"),
        ({"axes": "zyxc", "channels": ["DAPI"]}, "the array has 2"),
        ({"pattern": "{z}.tif"}, "needs a local folder"),
    ],
)
def test_arguments_that_cannot_work_say_why(arguments, message):
    with pytest.raises(sw.ShardwiseError, match=message):
        sw.open_source(VALUES, **arguments)


@pytest.mark.parametrize("text", ["z=0,5", "0.5", "z=1,z=2", ""])
def test_a_scale_that_is_typed_wrongly_is_refused(tmp_path, out, text):
    outcome = shardwise("convert", saved(VALUES, tmp_path), out, "--axes=zyxc", "--scale", text)
    assert outcome.code == 2
    assert "--scale" in outcome.err


def test_info_and_a_dry_run_speak_of_images(tmp_path, out):
    write_plate(raw := tmp_path / "raw", ["B03", "B04", "C03"], grid(1, 2, (8, 8)), (8, 8))
    planned = shardwise("convert", raw, out, "--levels", 2, "--dry-run").out
    sw.convert(raw, out, levels=2)
    for text in (planned, shardwise("info", out).out, shardwise("info", raw).out):
        assert "3 wells: B/03, B/04, C/03" in text
        assert "z 2 μm, y 0.5 μm, x 0.5 μm" in text
        assert "A01_C01, A01_C02" in text
        assert "FOV_ROI_table: roi_table, 2 rows, in 3 images" in text
        assert len(text.splitlines()) < 20
    for path in (raw, out):
        members = json.loads(shardwise("info", path, "--json").out)["members"]
        assert [member["path"] for member in members] == ["B", "C"]


def test_info_leaves_out_the_insides_of_tables(test_data):
    text = shardwise("info", test_data / "data/microscopy/plate_ones.zarr").out
    assert text.count("FOV_ROI_table") == 1
    assert "some-label-1, some-label-2" in text


def test_info_lists_the_arrays_of_other_sources(tmp_path):
    assert "(3, 6, 7, 2) uint16" in shardwise("info", saved(VALUES, tmp_path)).out


@pytest.mark.parametrize("name", ["day.nc", "*.nc"])
def test_info_takes_files_in_a_bucket(tmp_path, s3_env, name):
    xr.Dataset({"rain": ("time", [1.0, 2.0])}).to_netcdf(tmp_path / "day.nc")
    s3_env.obstore().put("day.nc", (tmp_path / "day.nc").read_bytes())
    assert "(2,) float64, axes time" in shardwise("info", f"{s3_env.url}/{name}").out


def test_the_order_of_the_result_is_not_taken_for_the_files_without_a_word(test_data):
    source = test_data / "data/sources/nd2/cluster.nd2"
    with pytest.warns(UserWarning, match="stores t, z, y, x, c, in this order"):
        sw.open_source(source, axes="tczyx")
    with pytest.raises(sw.ShardwiseError, match="and the axes t, z, y, x, c"):
        sw.open_source(source, axes="zyx")


def test_samples_are_red_green_and_blue(out):
    values = counting((6, 7, 3))
    sw.convert(sw.open_source(values, axes="yxs"), out)
    image = valid(out)
    shown = [(c["label"], c["color"]) for c in image.attrs["ome"]["omero"]["channels"]]
    assert shown == [("red", "FF0000"), ("green", "00FF00"), ("blue", "0000FF")]
    assert_array_equal(image["0"][...], np.moveaxis(values, -1, 0), strict=True)


def test_a_name_that_another_channel_had_gets_a_warning(out):
    sw.convert(sw.open_source(VALUES, axes="zyxc", channels=["DAPI", "GFP"]), out)
    with pytest.warns(UserWarning, match="not moved, so 'gfp' now names another channel"):
        sw.open_source(out, channels=["gfp", "Hoechst"])


@pytest.mark.parametrize("start", [np.datetime64("2020-01-01", "ns"), np.timedelta64(0, "ns")])
def test_a_data_array_gives_its_time_step_and_warns_of_uneven_depths(out, start):
    coords = {"t": start + np.arange(2) * np.timedelta64(5, "m"), "z": [0, 1, 5]}
    array = xr.DataArray(np.ones((2, 3, 4, 5), "u1"), coords, list("tzyx"))
    with pytest.warns(UserWarning, match="coordinate z does not rise evenly"):
        image = sw.convert(sw.open_source(array, axes="tzyx"), out)
    (multiscale,) = image.attrs["ome"]["multiscales"]
    assert multiscale["axes"][0]["unit"] == "second"
    assert multiscale["datasets"][0]["coordinateTransformations"][0]["scale"] == [300, 1, 1, 1]


def test_a_mask_is_not_lost_without_a_word(out):
    with pytest.warns(UserWarning, match="mask is not stored"):
        sw.convert(np.ma.masked_equal([[-9, 10], [20, 30]], -9), out)
