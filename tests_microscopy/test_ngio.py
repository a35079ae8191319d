"""What a conversion makes, as Fractal's reader sees it."""

import ngio
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.ome import counting, valid
from support.plates import grid, tiled, write_plate

import shardwise as sw

SHAPE = (12, 20)


@pytest.mark.parametrize("times", [1, 2])
def test_the_table_of_a_plate_finds_each_field(tmp_path, out, times):
    pixels = write_plate(tmp_path / "raw", ["B03", "C10"], grid(2, 3, SHAPE), SHAPE, times=times)
    sw.convert(sw.open_source(tmp_path / "raw", channels=["DAPI", "GFP"]), out, levels=2)
    valid(out)
    plate = ngio.open_ome_zarr_plate(out, mode="r")
    assert plate.wells_paths() == ["B/03", "C/10"]
    well, fields = plate.get_image("C", 10, "0"), pixels["C10"][:, 0 if times == 1 else slice(None)]
    image = well.get_image()
    assert (image.channel_labels, image.wavelength_ids) == (["DAPI", "GFP"], ["A01_C01", "A01_C02"])
    assert (well.levels, image.pixel_size.zyx) == (2, (2, 0.5, 0.5))
    assert_array_equal(image.get_as_numpy(), tiled(fields, 3))
    rois = well.get_roi_table("FOV_ROI_table").rois()
    assert_array_equal([image.get_roi_as_numpy(roi) for roi in rois], fields)


def test_fields_that_overlap_are_an_image_each(tmp_path, out):
    (fields,) = write_plate(tmp_path / "raw", ["B03"], [(0, 0), (9, 0)], SHAPE).values()
    sw.convert(tmp_path / "raw", out)
    images = ngio.open_ome_zarr_plate(out, mode="r").get_well_images("B", 3).values()
    assert_array_equal([image.get_image().get_as_numpy() for image in images], fields[:, 0])


def test_an_array_with_its_channels_last_and_no_pixel_size(out):
    values = counting((3, 6, 7, 2))
    sw.convert(sw.open_source(values, axes="ZYXC"), out)
    image = ngio.open_ome_zarr_container(out, mode="r").get_image()
    assert_array_equal(image.get_as_numpy(), np.moveaxis(values, -1, 0))
