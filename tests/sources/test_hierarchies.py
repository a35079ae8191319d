import json
import shutil
import warnings

import numpy as np
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_array_equal
from ome_zarr_models.v05 import BioFormats2Raw
from support.ome import axes, counting, multiscale, transforms, valid, write_image, write_label

import shardwise as sw
from shardwise.sources import open_dataset

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")


def edit(file, change):
    document = json.loads(file.read_text())
    change(document)
    file.write_text(json.dumps(document))


def assert_same_arrays(source, target):
    arrays = [(p, a) for p, a in source.members(max_depth=None) if isinstance(a, zarr.Array)]
    assert arrays
    for name, array in arrays:
        assert_array_equal(target[name][...], array[...])
        assert dict(target[name].attrs) == dict(array.attrs)


def write_plate(path):
    plate = zarr.open_group(path, mode="w", zarr_format=2)
    wells = [{"path": "A/1", "rowIndex": 0, "columnIndex": 0}]
    rows, columns = [{"name": "A"}], [{"name": "1"}]
    plate.attrs["plate"] = {"version": "0.4", "rows": rows, "columns": columns, "wells": wells}
    plate.create_group("A/1").attrs["well"] = {"version": "0.4", "images": [{"path": "0"}]}
    write_image(path / "A/1/0", counting((2, 9, 8)), "cyx", levels=2)
    write_label(path / "A/1/0", "cells", counting((9, 8)), "yx", levels=2)
    return plate


@pytest.mark.parametrize(
    "name", ["tubhiswt4D_sub", "6001240_labels_v0.5", "plate_ones_mip", "plate_ones"]
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_real_microscopy_becomes_valid_with_every_array(test_data, name, out):
    source = test_data / "data/microscopy" / f"{name}.zarr"
    sw.convert(source, out, fsync=False)
    assert_same_arrays(zarr.open_group(source, mode="r"), valid(out))


def test_an_image_below_the_root_keeps_all_levels_and_labels(path, out):
    source = zarr.open_group(path, mode="w", zarr_format=2, attributes={"lab": "ours"})
    write_image(path / "image", counting((2, 23, 27, 29), "u1"), "czyx", levels=3, note=[1])
    label = counting((1, 23, 27, 29), "u1")
    write_label(path / "image", "cells", label, "czyx", levels=3, chunks=(1, 6, 7, 15))
    with warnings.catch_warnings(action="error"):
        sw.convert(path, out)
    root = valid(out)
    assert_same_arrays(source, root)
    assert dict(root.attrs) == {"lab": "ours"}
    assert root["image"].attrs.keys() == {"note", "ome"}
    assert "version" not in multiscale(root["image"])
    assert root["image/labels"].attrs["ome"] == {"version": "0.5", "labels": ["cells"]}
    for image in ("image", "image/labels/cells"):
        for level in "012":
            assert root[image][level].metadata.dimension_names == tuple("czyx")


@pytest.mark.parametrize("separator", "./")
@pytest.mark.parametrize("declared", ["truly", "wrongly", "not"])
@pytest.mark.filterwarnings("ignore:.*chunks' names use")
def test_chunks_are_found_under_either_separator(path, out, separator, declared):
    values = counting((4, 6), "u1")
    write_image(path, values, "yx", chunks=(2, 3), separator=separator)
    if declared == "not":
        edit(path / "0/.zarray", lambda array: array.pop("dimension_separator"))
    elif declared == "wrongly":
        other = "./".replace(separator, "")
        edit(path / "0/.zarray", lambda array: array.update(dimension_separator=other))
    assert_array_equal(sw.convert(path, out)["0"][...], values, strict=True)


@pytest.mark.parametrize(("version", "names"), [("0.1", None), ("0.3", list("tczyx"))])
def test_versions_without_scales_get_them_from_the_shapes(path, out, version, names):
    group = write_image(path, counting((1, 2, 3, 21, 18)), "tczyx", levels=3)
    old = {"version": version, "datasets": [{"path": level} for level in "012"]}
    group.attrs["multiscales"] = [old | ({"axes": names} if names else {})]
    with pytest.warns(UserWarning, match="no scale"):
        sw.convert(path, out)
    assert [name for name, _ in axes(valid(out))] == list("tczyx")
    assert transforms(valid(out)) == [(str(n), [1, 1, 1, 2**n, 2**n]) for n in range(3)]


def test_an_untidy_plate_is_mended_with_warnings(path, out):
    plate = write_plate(path)
    edit(path / ".zattrs", lambda attributes: attributes["plate"]["wells"][0].pop("rowIndex"))
    for lost in ("A/.zgroup", "A/1/.zattrs", "A/1/0/labels/.zattrs"):
        (path / lost).unlink()
    shutil.rmtree(path / "A/1/0/1")
    plate["A/1/0"].attrs["omero"] = {"channels": [{"color": "#00FF00"}, {"window": {"end": "9"}}]}
    with pytest.warns(UserWarning, match="A/1") as caught:
        sw.convert(path, out)
    assert len(caught) == 5
    image = valid(out)["A/1/0"]
    assert [level[0] for level in transforms(image)] == ["0"]
    assert image["labels"].attrs["ome"]["labels"] == ["cells"]
    green, other = image.attrs["ome"]["omero"]["channels"]
    assert green["color"] == "00FF00"
    assert other["window"] == {"min": 0, "max": 65535, "start": 0, "end": 9}


def test_a_label_with_more_levels_than_its_image_becomes_valid_and_loses_none(path, out):
    source = write_image(path, counting((8, 8)), "yx")
    write_label(path, "cells", counting((8, 8)), "yx", levels=3)
    with pytest.warns(UserWarning, match="no longer listed"):
        sw.convert(path, out)
    assert_same_arrays(source, valid(out))
    sw.build_pyramid(out, levels=2, overwrite=True)
    assert sorted(valid(out)["labels/cells"]) == ["0", "1"]


def test_a_label_with_fewer_levels_than_its_image_gets_the_others(path, out):
    source = write_image(path, counting((2, 24, 32)), "cyx", levels=4)
    cells = counting((3, 4))
    write_label(path, "cells", cells.repeat(8, 0).repeat(8, 1), "yx", levels=2)
    with pytest.warns(UserWarning, match="fewer levels"):
        sw.convert(path, out)
    assert_same_arrays(source, valid(out))
    label = valid(out)["labels/cells"]
    assert transforms(label)[2:] == [("2", [2, 2], [0.5, 0.5]), ("3", [4, 4], [1.5, 1.5])]
    assert_array_equal(label["3"][...], cells, strict=True)
    with pytest.warns(UserWarning, match="fewer levels"):
        report = sw.verify(out, against=path)
    assert report
    assert report.compared == 6


SCALE, SHIFT = {"type": "scale", "scale": [1, 2, 2]}, {"type": "translation"}


@pytest.mark.parametrize(
    ("untidy", "shift"),
    [
        ({"path": "/0"}, None),
        ({"path": "./0/"}, None),
        ({"coordinateTransformations": [SHIFT | {"translation": [0, 1, 3]}, SCALE]}, [0, 2, 6]),
        ({"coordinateTransformations": [SCALE | {"scale": ["2", "2"]}]}, [0, 0, 0]),
        ({"coordinateTransformations": [{"type": "identity"}, SCALE]}, [0, 0, 0]),
    ],
)
def test_untidy_levels_become_valid_and_stay_in_place(path, out, untidy, shift):
    source = write_image(path, counting((2, 4, 5)), "cyx")
    level = {"path": "0", "coordinateTransformations": [SCALE]} | untidy
    changes = {"datasets": [level], "coordinateTransformations": []}
    source.attrs["multiscales"] = [source.attrs["multiscales"][0] | changes]
    with pytest.warns(UserWarning, match="are now"):
        sw.convert(path, out)
    assert transforms(valid(out)) == [("0", [1, 2, 2], *filter(None, [shift]))]


def test_a_label_of_floats_keeps_its_values_with_a_warning(path, out):
    write_image(path, counting((4, 5)), "yx")
    write_label(path, "cells", counting((4, 5), "f4") / 2, "yx")
    with pytest.warns(UserWarning, match="labels are integers"):
        assert_array_equal(sw.convert(path, out)["labels/cells/0"][...], counting((4, 5)) / 2)


def test_metadata_past_mending_is_kept_with_a_warning(path, out):
    write_image(path, counting((3, 4, 5)), "yx")
    with pytest.warns(UserWarning, match="not valid.*2 axes"):
        result = sw.convert(path, out)
    assert axes(result) == [("y", None), ("x", None)]
    assert_array_equal(result["0"][...], counting((3, 4, 5)))


def test_bioformats2raw_keeps_its_series_and_its_xml(path, out):
    root = zarr.open_group(path, mode="w", zarr_format=2, attributes={"bioformats2raw.layout": 3})
    root.create_group("OME").attrs["series"] = ["0", "1"]
    (path / "OME/METADATA.ome.xml").write_text("<OME/>")
    for name in "01":
        write_image(path / name, counting((5, 6)), "yx")
    sw.convert(path, out)
    BioFormats2Raw.from_zarr(valid(out))
    assert valid(out)["OME"].attrs["ome"] == {"version": "0.5", "series": ["0", "1"]}
    assert (out / "OME/METADATA.ome.xml").read_text() == "<OME/>"


@pytest.mark.parametrize(
    "attributes",
    [
        {"labels": ["cat", "dog"], "plate": "P7", "well": {"row": 2}, "series": ["a"]},
        {"multiscales": [{"datasets": [{"path": "tiles"}]}]},
        {"multiscales": {"layout": []}, "ome": "sweet ome"},
        {"ome": {"version": "0.6", "multiscales": [{"datasets": [{"path": "a"}]}], "scene": {}}},
    ],
)
def test_other_conventions_and_later_versions_stay_as_they_are(path, out, attributes):
    group = zarr.open_group(path, mode="w", attributes=attributes)
    group.create_array("a", data=counting((2, 3)))
    group.create_group("tiles")
    assert dict(sw.convert(path, out).attrs) == attributes


def test_files_that_are_not_zarr_come_along_and_strays_do_not(path, out):
    write_image(path, counting((4, 6)), "yx")
    kept = ["README.txt", "notes/day 1/log.csv", "0/provenance.json"]
    for name in [*kept, ".DS_Store", "0/Thumbs.db", "notes/.DS_Store"]:
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_text(name)
    assert sorted(open_dataset(path).files) == sorted(kept)
    sw.convert(f"{path}/", out)
    assert [(out / name).read_text() for name in kept] == kept
    assert not (out / "notes/zarr.json").exists()


def test_a_linked_member_is_converted_and_protected(path, out, tmp_path):
    zarr.open_group(path, mode="w")
    zarr.create_array(tmp_path / "elsewhere", data=counting((3,)))
    (path / "linked").symlink_to(tmp_path / "elsewhere")
    (path / "loop").symlink_to(path)
    with pytest.warns(UserWarning, match="loop links to its own folder"):
        assert_array_equal(sw.convert(path, out)["linked"][...], counting((3,)))
    with pytest.warns(UserWarning, match="loop"), pytest.raises(ValueError, match="same place"):
        sw.convert(path, tmp_path / "elsewhere", overwrite=True)


@pytest.mark.parametrize("form", ["zip", "zarr-python", "shardwise", "s3", "http"])
def test_every_form_of_a_plate_gives_the_same(path, out, form, request):
    source = plate = write_plate(path)
    if form == "zip":
        source = shutil.make_archive(str(path), "zip", path)
    elif form == "shardwise":
        source = sw.open(path)
    elif form == "s3":
        s3 = request.getfixturevalue("s3")
        for file in filter(lambda file: file.is_file(), path.rglob("*")):
            s3.obstore().put(file.relative_to(path).as_posix(), file)
        source = sw.open(s3.url, storage_options=s3.options)
    elif form == "http":
        source = request.getfixturevalue("http_server").url_of(path)
    with warnings.catch_warnings(record=True, action="always") as caught:
        sw.convert(source, out)
    assert any("cannot be listed" in str(each.message) for each in caught) == (form == "http")
    assert_same_arrays(plate, valid(out))


def test_a_plain_group_on_a_web_server_is_refused_not_emptied(path, out, http_server):
    zarr.open_group(path, mode="w").create_array("a", data=counting((3,)))
    with pytest.raises(sw.ShardwiseError, match="no listing"):
        sw.convert(http_server.url_of(path), out)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_xarray_sees_the_same_dataset(path, out, zarr_format):
    times = xr.date_range("2000-02-28", periods=4, calendar="360_day", use_cftime=True)
    dataset = xr.Dataset(
        {
            "packed": ("time", [0.0, 0.5, np.nan, 2.5]),
            "marked": ("time", [0.0, np.nan, 1.0, 2.0]),
            "counts": ("time", np.array([0, 5, 7, 0], "i2")),
            "names": ("time", np.array(["a", "", "ccc", "é"], object)),
            "flags": ("time", [True, False, True, False]),
            "scalar": 3.5,
        },
        {"time": times, "site": ["x", "yy"]},
        {"title": "test"},
    )
    packing = {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -999}
    encoding = {"packed": packing, "marked": {"_FillValue": -1.0}}
    dataset.to_zarr(path, zarr_format=zarr_format, encoding=encoding)
    sw.convert(path, out)
    xr.testing.assert_identical(xr.open_zarr(out), xr.open_zarr(path))
    assert xr.open_zarr(out)["counts"].mean() == 3
    assert zarr.open_array(out / "packed").dtype == "i2"


def test_an_unfinished_member_is_not_taken_for_files(path, out):
    write_image(path, counting((4, 6)), "yx")
    (path / "half").mkdir()
    (path / "half/.shardwise-job.json").write_text("{}")
    with pytest.raises(FileNotFoundError, match="half is unfinished"):
        sw.convert(path, out)
