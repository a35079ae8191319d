import shutil

import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal
from support.plates import grid, tiled, write_plate

import shardwise as sw
from shardwise.integrations.napari import get_reader

components = pytest.importorskip("napari.components", reason="napari is not installed")


@pytest.fixture
def viewer(tmp_path, monkeypatch):
    import npe2

    monkeypatch.setenv("NAPARI_CONFIG", str(tmp_path / "settings.yaml"))
    npe2.PluginManager.instance().discover()
    return components.ViewerModel()


@pytest.mark.parametrize("kind", ["image", "plate"])
@pytest.mark.parametrize("place", ["folder", "url", "zip"])
def test_channels_and_labels_line_up(request, viewer, path, kind, place):
    values, cells = request.getfixturevalue(kind)
    if place == "url":
        path = request.getfixturevalue("http_server").url_of(path)
    elif place == "zip":
        path = shutil.make_archive(path, "zip", path)
    first, second, labels = viewer.open(path, plugin="shardwise")
    assert (first.name, first.contrast_limits, labels.name) == ("DAPI", [1, 90], "cells")
    assert_array_equal(first.colormap.colors[-1], [0, 0, 1, 1])
    assert (list(second.scale), list(labels.scale)) == ([1, 0.5, 0.5], [1, 1, 1])
    assert_array_equal(np.asarray(second.data[0]), values[1])

    viewer.dims.set_point(0, 2)
    assert_array_equal(second._slice.image.raw, values[1, 2, ::2, ::2])
    assert_array_equal(labels._slice.image.raw, cells[::2, ::2])
    viewer.dims.ndisplay = 3
    assert_array_equal(second._slice.image.raw, values[1, :, ::2, ::2])


def test_labels_take_their_colours_and_none_is_hidden(viewer, image, path):
    colors = [
        {"label-value": 2, "rgba": [255, 0, 51, 255]},
        {"label-value": 300, "rgba": [0, 255, 0, 255]},
        {"label-value": 3, "rgba": "red"},
        {"label-value": 4},
        None,
    ]
    attributes = zarr.open_group(path / "labels/cells").attrs
    attributes["ome"] = attributes["ome"] | {"image-label": {"colors": colors}}
    labels = viewer.open(path, plugin="shardwise")[-1]
    shown = labels.colormap.map(np.array([0, 2, 3, 4, 5], "u1"))
    np.testing.assert_allclose(shown, [[0] * 4, [1, 0, 0.2, 1], *[[0.5, 0.5, 0.5, 1]] * 3])


def test_labels_and_arrays_open_alone(viewer, image, path):
    [labels] = viewer.open(path / "labels/cells", plugin="shardwise")
    [plain] = viewer.open(path / "s1", plugin="shardwise")
    assert (type(labels).__name__, plain.data.shape) == ("Labels", (2, 3, 4, 6))


@pytest.mark.parametrize(
    ("name", "labels", "count"),
    [
        ("6001240_labels_v0.5.zarr", "labels/0/0", 3),
        ("tubhiswt4D_sub.zarr", "labels/embryo/0", 2),
        ("plate_ones_mip.zarr", "B/03/0/labels/organoids/0", 3),
    ],
)
def test_public_data(viewer, test_data, name, labels, count):
    path = test_data / "data/microscopy" / name
    layers = viewer.open(path, plugin="shardwise")
    assert len(layers) == count
    expected = zarr.open_array(path / labels, mode="r")[...]
    assert_array_equal(np.asarray(layers[-1].data[0]).squeeze(), expected.squeeze())


def test_a_plate_from_a_microscopes_folder(viewer, tmp_path, path):
    pixels = write_plate(tmp_path / "raw", ["B03", "B04"], grid(2, 2, (8, 12)), (8, 12))
    sw.convert(sw.open_source(tmp_path / "raw", channels=["DAPI", "GFP"]), path, levels=2)
    first, second = viewer.open(path, plugin="shardwise")
    assert (first.name, second.name, list(second.scale)) == ("DAPI", "GFP", [2, 0.5, 0.5])
    assert 100 <= second.contrast_limits[0] < second.contrast_limits[1] < 4000
    wells = [tiled(fields[:, 0, 1], 2) for fields in pixels.values()]
    assert_array_equal(np.asarray(second.data[0]), tiled(wells, 2))


def test_other_files_are_left_to_other_readers(tmp_path):
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos/notes.txt").write_text("Not Zarr")
    assert get_reader(str(tmp_path / "photos")) is None
    assert get_reader(shutil.make_archive(tmp_path / "photos", "zip", tmp_path / "photos")) is None
