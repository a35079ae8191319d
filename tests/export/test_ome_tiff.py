import functools
import importlib.util
from pathlib import Path

import numpy as np
import pytest
import tifffile
import xmlschema
import zarr
from numpy.testing import assert_array_equal
from support.commands import shardwise
from support.ome import axes, counting, transforms, write_image, write_label

import shardwise as sw
from shardwise.array import Array


@functools.cache
def schema():
    folder = Path(importlib.util.find_spec("ome_types").origin).parent
    return xmlschema.XMLSchema(folder / "ome-2016-06.xsd", allow="local")


def levels_of(path):
    """Of a file that is tiled, and whose XML is valid."""
    with tifffile.TiffFile(path) as file:
        schema().validate(file.ome_metadata)
        [series] = file.series
        assert series.kind == "ome"
        assert all(level.keyframe.is_tiled for level in series.levels)
        return [level.asarray() for level in series.levels]


def test_converting_it_back_gives_the_same_image(path, tmp_path):
    values = np.random.default_rng(0).integers(0, 99, (2, 2, 3, 530, 70), "u2")
    scale = {"t": "5 min", "z": 2, "y": "170 nm", "x": "170 nm"}
    names = ['α <b a="1">&amp;', "GFP"]
    source = sw.open_source(values, axes="tczyx", scale=scale, channels=names)
    image = sw.convert(source, path, levels=3, chunks=(1, 1, 2, 64, 64), fsync=False)
    tiff = tmp_path / "a.ome.tif"
    assert shardwise("export", path, tiff, "--memory", "1MB").code == 0
    for number, level in zip("012", levels_of(tiff), strict=True):
        assert_array_equal(level, image[number][...], strict=True)
    back = sw.convert(tiff, tmp_path / "back", fsync=False)
    assert_array_equal(back["0"][...], values, strict=True)
    assert (axes(back), transforms(back)[0]) == (axes(image), transforms(image)[0])
    shown = [
        [
            (channel["label"], channel["color"])
            for channel in group.attrs["ome"]["omero"]["channels"]
        ]
        for group in (image, back)
    ]
    assert shown[0] == shown[1]
    assert sorted(p.name for p in tmp_path.iterdir()) == ["a.ome.tif", "back", "data.zarr"]


@pytest.mark.parametrize("dtype", ["?", "i1", "u4", "f2", "f8", "c8"])
def test_a_bare_array_gets_levels(dtype, path, tmp_path):
    small = counting((300, 4), dtype)
    sw.create_array(path, data=(values := small.repeat(2, 0).repeat(2, 1)), fsync=False)
    sw.export(path, tmp_path / "a.tiff")
    for level, expected in zip(levels_of(tmp_path / "a.tiff"), (values, small), strict=True):
        assert_array_equal(level, expected)


def test_levels_that_shrink_z_are_made_anew(path, tmp_path):
    source = sw.open_source(counting((4, 600, 8)), axes="zyx")
    sw.convert(source, path, levels=2, coarsen={"z": 2, "y": 2, "x": 2}, fsync=False)
    sw.export(path, tmp_path / "a.tif")
    assert [level.shape for level in levels_of(tmp_path / "a.tif")] == [(4, 600, 8), (4, 300, 4)]


def test_labels_are_exported_by_their_own_path(path, tmp_path):
    labels = np.tile(np.array([[1, 9], [9, 9]], "u1"), (300, 2))
    write_image(path, counting(labels.shape), "yx")
    write_label(path, "cells", labels, "yx")
    with pytest.warns(UserWarning, match="leaves out labels/cells"):
        sw.export(path, tmp_path / "image.tif")
    sw.export(path / "labels/cells", tmp_path / "cells.tif")
    assert (levels_of(tmp_path / "cells.tif")[1] == 9).all()


def test_deep_chunks_are_decoded_once(path, tmp_path, monkeypatch):
    array = sw.create_array(path, shape=(64, 512, 512), dtype="u2", chunks=(32, 64, 64))
    boxes, read = [], Array.__getitem__
    monkeypatch.setattr(Array, "__getitem__", lambda a, box: boxes.append(box) or read(a, box))
    sw.export(array, tmp_path / "a.tif")
    assert [box[0] for box in boxes if box[1].stop == 512] == [slice(0, 32), slice(32, 64)]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (np.ones((4, 4), "i8"), "holds int64"),
        (np.ones(4, "u1"), "has 1 axes"),
        (np.ones((0, 4), "u1"), "cannot be empty"),
    ],
)
def test_what_a_tiff_cannot_hold(values, message, path, tmp_path):
    with pytest.raises(sw.ShardwiseError, match=message):
        sw.export(sw.create_array(path, data=values), tmp_path / "a.tif")
    assert list(tmp_path.iterdir()) == [path]


def test_several_images_are_refused_with_their_paths(path, tmp_path):
    group = sw.create_group(path)
    for name in ("left", "right"):
        sw.convert(np.ones((4, 4), "u1"), path / name, levels=1, fsync=False)
    with pytest.raises(sw.ShardwiseError, match="left, right"):
        sw.export(group, tmp_path / "a.tif")


def test_only_a_tiff_is_replaced(path, tmp_path):
    array, target = sw.create_array(path, data=np.ones((4, 4), "u1")), tmp_path / "a.tif"
    target.write_text("notes")
    for overwrite, message in [(False, "already exists"), (True, "is no TIFF")]:
        with pytest.raises(FileExistsError, match=message):
            sw.export(array, target, overwrite=overwrite)
    assert target.read_text() == "notes"


def test_a_level_by_itself_gets_a_warning_that_names_its_image(path, tmp_path):
    sw.convert(sw.open_source(values := counting((6, 7)), scale={"y": 2, "x": 2}), path)
    with pytest.warns(UserWarning, match=f"no pixel sizes .* export .*{Path(path).name}\\.$"):
        sw.export(f"{path}/0", tmp_path / "a.tif")
    assert_array_equal(levels_of(tmp_path / "a.tif")[0], values, strict=True)


@pytest.mark.parametrize("lengths", [(1, 1, 1), (1, 1, 3), (2, 1, 3), (2, 1, 1)])
def test_axes_of_length_1_survive_the_check_and_the_way_back(lengths, path, tmp_path):
    values, tiff = counting((*lengths, 520, 6), "u2"), tmp_path / "a.ome.tif"
    scale = {"z": 2, "y": 0.25, "x": 0.5}
    sw.convert(sw.open_source(values, axes="tczyx", scale=scale, channels=["GFP"]), path)
    group = zarr.open_group(path, mode="r+", use_consolidated=False)
    keys = group.attrs["ome"]
    keys["omero"]["channels"][0]["color"] = "00FF00"
    group.attrs["ome"] = keys
    sw.export(path, tiff)
    assert_array_equal(levels_of(tiff)[0], values.squeeze(), strict=True)
    report = sw.verify(path, against=tiff)
    assert (report.ok, report.compared) == (True, 1)

    back = sw.convert(tiff, tmp_path / "back", fsync=False)
    (channel,) = back.attrs["ome"]["omero"]["channels"]
    assert (channel["label"], channel["color"]) == ("GFP", "00FF00")
    steps = dict(zip(back["0"].dimension_names, transforms(back)[0][1], strict=True))
    assert all(steps[axis] == scale[axis] for axis in ("zyx" if lengths[2] > 1 else "yx"))
    assert sw.verify(back, against=path).ok

    group["0"][-1, 0, -1, 7, 5] += 1
    (finding,) = sw.verify(path, against=tiff).different
    assert f"at {(lengths[0] - 1, 0, lengths[2] - 1, 7, 5)}" in str(finding)


def test_a_plane_does_not_pass_for_its_stack(path, tmp_path):
    sw.convert(sw.open_source(np.ones((1, 2, 5, 6), "u1"), axes="czyx"), path)
    tifffile.imwrite(tmp_path / "a.tif", np.ones((5, 6), "u1"))
    (finding,) = sw.verify(path, against=tmp_path / "a.tif").different
    assert "its shape is (1, 2, 5, 6)" in str(finding)
