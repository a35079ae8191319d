"""LIF files. liffile reads those that are written here too, which shows that they are sound."""

import struct

import liffile
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.ome import counting
from support.public_images import (
    channels_of,
    check_public_files,
    check_spoilt_copies,
    converted,
    position_of,
    steps_of,
)

import shardwise as sw

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

# The number of each axis, its first value, its step and its unit.
AXES = {
    "X": (1, 0, 0.5e-6, "m"),
    "Y": (2, 0, 0.25e-6, "m"),
    "Z": (3, 0, -2e-6, "m"),
    "T": (4, 0, 30, "s"),
    "λ": (5, 500e-9, 10e-9, "m"),
    "A": (6, 0, 1, ""),
    "M": (10, 0, 1, ""),
}
TILES = """<Attachment Name="TileScanInfo">
    <Tile PosX="0.001" PosY="0.002"/><Tile PosX="0.003" PosY="0.002"/></Attachment>"""


def write_lif(path, values, letters, *, tags=(0, 0), extra="", cells=None, prolog=""):
    """`values` may be a view with padded rows. Only the first `cells` of it are stored."""
    strides, dimensions, channels = dict(zip(letters, values.strides, strict=True)), "", ""
    for letter, n in reversed(list(zip(letters, values.shape, strict=True))):
        if letter != "C":
            number, origin, step, unit = AXES[letter]
            dimensions += f"""<DimensionDescription DimID="{number}" NumberOfElements="{n}"
                Origin="{origin}" Length="{step * (n - 1)}" Unit="{unit}" BitInc="0"
                BytesInc="{strides[letter]}"/>"""
    for n in range(values.shape[letters.index("C")] if "C" in letters else 1):
        channels += f"""<ChannelDescription DataType="0" ChannelTag="{tags[n]}" Min="0" Max="255"
            Resolution="{8 * values.itemsize}" NameOfMeasuredQuantity="" Unit="" BitInc="0"
            LUTName="{["Green", "Red", "Blue"][n]}" IsLUTInverted="0"
            BytesInc="{n * strides.get("C", 0)}"/>"""
    data = (values if values.flags.c_contiguous else values.base).ravel()[:cells].tobytes()
    xml = f"""{prolog}<LMSDataContainerHeader Version="2"><Element Name="project"><Children>
        <Element Name="scan"><Data><Image><ImageDescription><Channels>{channels}</Channels>
        <Dimensions>{dimensions}</Dimensions></ImageDescription>{extra}</Image></Data>
        <Memory Size="{len(data)}" MemoryBlockID="m"/></Element></Children></Element>
        </LMSDataContainerHeader>"""
    head = struct.pack("<IIBI", 0x70, 2 * len(xml) + 5, 0x2A, len(xml)) + xml.encode("utf-16-le")
    block = struct.pack("<IIBQBI", 0x70, 16, 0x2A, len(data), 0x2A, 1) + "m".encode("utf-16-le")
    path.write_bytes(head + block + data)
    return path


@pytest.fixture
def lif(tmp_path):
    return tmp_path / "scan.lif"


def test_the_public_file(test_data, tmp_path):
    (tiles,) = check_public_files(test_data, "lif", tmp_path).values()
    assert len({tuple(position_of(tile).values()) for tile in tiles}) == 4
    check_spoilt_copies(next((test_data / "data/sources/lif").iterdir()), tmp_path)


def test_each_tile_of_a_movie_is_an_image(lif, out):
    values = counting((3, 2, 4, 2, 5, 6))
    assert_array_equal(liffile.imread(write_lif(lif, values, "TMZCYX", extra=TILES)), values)
    for n, tile in enumerate(tiles := converted(lif, out)):
        assert_array_equal(tile["0"][...], values[:, n].swapaxes(1, 2), strict=True)
        assert steps_of(tile) == pytest.approx({"t": 30, "z": 2, "y": 0.25, "x": 0.5})
        assert channels_of(tile, "color") == ["00FF00", "FF0000"]
    assert [position_of(tile) for tile in tiles] == [{"y": 2000, "x": x} for x in (1000, 3000)]


def test_an_xz_scan_gets_one_row(lif, out):
    values = counting((2, 4, 6))
    (image,) = converted(write_lif(lif, values, "CZX"), out)
    assert_array_equal(image["0"][...], values[:, :, None], strict=True)
    assert steps_of(image) == pytest.approx({"z": 2, "x": 0.5})


def test_the_wavelengths_of_a_sweep_are_channels(lif, out):
    values = counting((3, 5, 6))
    (image,) = converted(write_lif(lif, values, "λYX"), out)
    assert_array_equal(image["0"][...], values, strict=True)
    assert channels_of(image) == ["500 nm", "510 nm", "520 nm"]


def test_a_colour_camera_with_blue_first_and_padded_rows(lif, out):
    values = counting((5, 8, 3), "u1")[:, :7]
    write_lif(lif, values, "YXC", tags=(3, 2, 1))
    (image,) = converted(lif, out)
    assert_array_equal(image["0"][...], np.moveaxis(values[..., ::-1], -1, 0), strict=True)
    assert channels_of(image) == ["red", "green", "blue"]


def test_a_sixth_axis_is_kept(lif, out):
    values = counting((2, 3, 4, 2, 5, 6))
    with pytest.warns(UserWarning, match=r"scan\.lif.*no room for the axes rotation"):
        assert_array_equal(sw.convert(write_lif(lif, values, "ATZCYX"), out)["0"][...], values)


@pytest.mark.parametrize(("planes", "times", "depth"), [(8, 2, 4), (9, 3, 4), (3, 1, 3)])
def test_a_scan_that_was_stopped_keeps_every_plane(lif, out, planes, times, depth):
    values = counting((3, 4, 5, 6))
    with pytest.warns(UserWarning, match=r"scan\.lif.*(stopped early|stored as zeros)"):
        (image,) = converted(write_lif(lif, values, "TZYX", cells=30 * planes), out)
    values.reshape(-1, 30)[planes:] = 0
    assert_array_equal(image["0"][...], values[:times, :depth].squeeze(), strict=True)


def test_entities_are_not_expanded(lif):
    write_lif(lif, counting((5, 6)), "YX", prolog='<!DOCTYPE a [<!ENTITY b "c">]>')
    with pytest.raises(sw.ShardwiseError, match=r"scan\.lif.*entities"):
        sw.open_source(lif)


def test_a_part_of_a_project_is_refused(lif):
    lif.write_bytes(
        struct.pack("<IIBI", 0x70, 35, 0x2A, 15) + "LMS_Object_File".encode("utf-16-le")
    )
    with pytest.raises(sw.ShardwiseError, match=r"scan\.lif is a LOF file"):
        sw.open_source(lif)
