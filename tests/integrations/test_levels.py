import shutil

import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices
from numpy.testing import assert_array_equal

import shardwise as sw


@pytest.mark.parametrize("kind", ["image", "plate"])
@pytest.mark.parametrize("place", ["folder", "url", "zip"])
def test_levels_from_anywhere(request, path, kind, place):
    values, cells = request.getfixturevalue(kind)
    if place == "url":
        path = request.getfixturevalue("http_server").url_of(path)
    elif place == "zip":
        path = shutil.make_archive(path, "zip", path)
    for expected, labels in [(values, None), (cells, "cells")]:
        fine, coarse = sw.open_levels(path, labels=labels)
        assert_array_equal(np.asarray(fine), expected, strict=True)
        assert_array_equal(np.asarray(coarse), expected[..., ::2, ::2], strict=True)


@given(st.data())
def test_a_mosaic_is_indexed_like_numpy(plate, path, data):
    key = data.draw(basic_indices(plate[0].shape, allow_newaxis=True))
    assert_array_equal(sw.open_levels(path)[0][key], plate[0][key], strict=True)


def test_a_plate_reads_only_the_fields_in_view(plate, path, http_server):
    mosaic = sw.open_levels(http_server.url_of(path))[0]
    (path / "B/2/1/zarr.json").write_text("broken")
    assert_array_equal(mosaic[..., :8], plate[0][..., :8])
    with pytest.raises(sw.ShardwiseError, match="B/2/1"):
        mosaic[..., :9]


def test_a_well_shows_its_fields(plate, path):
    assert_array_equal(sw.open_levels(path / "B/2")[0][...], plate[0][:, :1, :6, :16])


def test_a_field_that_does_not_fit_is_never_cut(plate, path):
    sw.open(path / "B/2/1/s0", "r+").resize((2, 1, 5, 9))
    with pytest.raises(sw.ShardwiseError, match="B/2/1/s0"):
        sw.open_levels(path)[0][...]


@pytest.mark.parametrize("kind", ["image", "plate"])
def test_unknown_labels_name_the_known_ones(request, path, kind):
    request.getfixturevalue(kind)
    with pytest.raises(KeyError, match="cells"):
        sw.open_levels(path, labels="nuclei")


def test_a_plain_group_is_refused(path):
    with pytest.raises(sw.ShardwiseError, match="not an OME-Zarr image"):
        sw.open_levels(sw.create_group(path))


@pytest.mark.parametrize("name", ["plate_ones.zarr", "plate_ones_mip.zarr"])
def test_public_plates(test_data, name):
    path = test_data / "data/microscopy" / name
    levels = sw.open_levels(path)
    expected = zarr.open_array(path / f"B/03/0/{len(levels) - 1}", mode="r")[...]
    assert_array_equal(levels[-1][...], expected, strict=True)
