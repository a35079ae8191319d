"""MRC and Imaris files, in the forms that the public ones lack."""

import h5py
import mrcfile
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.ome import counting
from support.public_images import channels_of, converted, position_of, steps_of

import shardwise as sw
from shardwise.errors import ArgumentError

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_the_axes_of_a_map_are_ordered_as_its_header_says(tmp_path, out):
    values = counting((3, 4, 5), "f4")
    with mrcfile.new(tmp_path / "a.map", values) as file:
        file.header.maps, file.header.mapr, file.header.mapc = 2, 1, 3
        file.header.mx, file.header.my, file.header.mz = 4, 3, 5
        file.voxel_size = (1, 2, 3)
    (image,) = converted(tmp_path / "a.map", out)
    assert_array_equal(image["0"][...], np.einsum("yxz->zyx", values), strict=True)
    assert steps_of(image) == pytest.approx({"z": 3e-4, "y": 2e-4, "x": 1e-4})


@pytest.mark.parametrize("size", [0, -1])
def test_a_map_without_a_size_gets_none(tmp_path, out, size):
    mrcfile.write(tmp_path / "a.mrc", counting((3, 4, 5)), voxel_size=size)
    assert steps_of(*converted(tmp_path / "a.mrc", out)) == {}


def test_imaris_loses_its_padding_and_keeps_its_meaning(tmp_path, out):
    def describe(name, **texts):
        for key, text in texts.items():
            file.require_group(name).attrs[key] = np.frombuffer(str(text).encode(), "S1")

    values = counting((2, 2, 3, 5, 6))
    with h5py.File(tmp_path / "a.ims", "w") as file:
        describe("/", ImarisDataSet="ImarisDataSet")
        for t, c in np.ndindex(2, 2):
            name = f"DataSet/ResolutionLevel 0/TimePoint {t}/Channel {c}"
            file[f"{name}/Data"] = np.pad(values[t, c], (0, 3))
            describe(name, ImageSizeZ=3, ImageSizeY=5, ImageSizeX=6)
            describe(f"DataSetInfo/Channel {c}", Name=["DAPI", "GFP"][c], Color=f"0 {c} 1")
            describe("DataSetInfo/TimeInfo", **{f"TimePoint{t + 1}": f"2024-01-01 10:0{t}:00.000"})
        describe("DataSetInfo/Image", Unit="um", ExtMin0=10, ExtMax0=13, ExtMin1=0, ExtMax1=5)
    (image,) = converted(tmp_path / "a.ims", out)
    assert_array_equal(image["0"][...], values, strict=True)
    assert (steps_of(image), position_of(image)) == ({"t": 60, "y": 1, "x": 0.5}, {"x": 10})
    assert channels_of(image) == ["DAPI", "GFP"]
    assert channels_of(image, "color") == ["0000FF", "00FFFF"]


def test_a_stack_of_images_has_no_step_along_z(tmp_path, out):
    with mrcfile.new(tmp_path / "a.mrcs", counting((3, 4, 5))) as file:
        file.set_image_stack()
        file.voxel_size = 2
    assert steps_of(*converted(tmp_path / "a.mrcs", out)) == pytest.approx({"y": 2e-4, "x": 2e-4})


@pytest.mark.parametrize("given", ["a.map.gz", "*.gz"])
def test_a_compressed_map_says_how_to_go_on(tmp_path, given):
    mrcfile.write(tmp_path / "a.map.gz", counting((3, 4, 5)))
    with pytest.raises(ArgumentError, match=r"a\.map\.gz is compressed: unpack it first"):
        sw.open_source(tmp_path / given)
