"""TIFF files with a maker's own tags, which are built here as tifffile reads them."""

import struct

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from support.ome import counting
from support.public_images import channels_of, converted, position_of, steps_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

PLAIN = {"metadata": None, "photometric": "minisblack"}
QUARTER = {"y": 0.25, "x": 0.25}


@pytest.fixture
def tif(tmp_path):
    return tmp_path / "image.tif"


def record(fields, **values):
    filled = np.zeros((), fields)
    for name, value in values.items():
        filled[name] = value
    return filled.tobytes()


def tag(code, data):
    return code, "B", len(data), data, True


def append(path, data):
    """Returns where it lies in the file."""
    offset = path.stat().st_size
    with path.open("ab") as file:
        file.write(data)
    return offset


def overwrite(path, code, data):
    """The start of the value of one of the first page's tags."""
    with tifffile.TiffFile(path) as file:
        offset = file.pages.first.tags[code].valueoffset
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def write_lsm(path, values, interval):
    """`values` has the axes position, t, z, c, y and x. A thumbnail follows each page."""
    size = np.dtype(tifffile.TIFF.CZ_LSMINFO).itemsize
    with tifffile.TiffWriter(path) as file:
        for page in values.reshape(-1, *values.shape[3:]):
            file.write(page, planarconfig="separate", extratags=[tag(34412, bytes(size))], **PLAIN)
            file.write(np.zeros((3, 2, 2), "u1"), subfiletype=1, planarconfig="separate", **PLAIN)
    names = b"".join(struct.pack("<I", len(name)) + name for name in (b"a\0", b"b\0", b"c\0"))
    colors = struct.pack("<9I", 36 + len(names), 3, 3, 24, 36, 0, 0xFF0000, 0xFF00, 0xFF)
    offsets = {
        "OffsetChannelColors": append(path, colors + names),
        "OffsetPositions": append(path, struct.pack("<I6d", 2, 1e-4, 2e-4, 0, 3e-4, 4e-4, 0)),
        "OffsetTimeStamps": append(path, struct.pack("<II2d", 24, 2, 10, 13)),
    }
    counts = zip(("P", "Time", "Z", "Channels", "Y", "X"), values.shape, strict=True)
    stated = {f"Dimension{axis}": n for axis, n in counts} | offsets
    stated |= {"MagicNumber": 67127628, "StructureSize": size, "ScanType": 6}
    stated |= {"VoxelSizeX": 25e-8, "VoxelSizeY": 25e-8, "VoxelSizeZ": 2e-6}
    overwrite(path, 34412, record(tifffile.TIFF.CZ_LSMINFO, TimeIntervall=interval, **stated))


def test_each_position_of_an_lsm_is_an_image(tif, out):
    write_lsm(tif, values := counting((2, 2, 4, 3, 5, 6)), interval=4)
    images = converted(tif, out)[:2]
    for image, own, (x, y) in zip(images, values, [(100, 200), (300, 400)], strict=True):
        assert_array_equal(image["0"][...], own.swapaxes(1, 2))
        assert steps_of(image) == pytest.approx(QUARTER | {"t": 4, "z": 2})
        assert position_of(image) == pytest.approx({"x": x, "y": y})
        assert channels_of(image) == ["a", "b", "c"]
        assert channels_of(image, "color") == ["0000FF", "00FF00", "FF0000"]


def test_an_lsm_without_an_interval_has_that_of_its_time_stamps(tif, out):
    write_lsm(tif, counting((1, 2, 4, 3, 5, 6)), interval=0)
    assert steps_of(converted(tif, out)[0])["t"] == 3


@pytest.mark.parametrize(("distance", "step"), [(3, {"z": 1.5}), (0, {"t": 2.5})])
def test_an_stk_is_a_stack_or_a_movie_behind_one_page(tif, out, distance, step):
    values = counting((3, 5, 6))
    tags = [(33628, "I", 4, [0] * 4, True), (33629, "2I", 3, [0, 1] * 3, True)]
    tifffile.imwrite(tif, values[0], extratags=tags, **PLAIN)
    append(tif, values[1:].tobytes())
    size = append(tif, struct.pack("<II", 1, 4))
    unit = append(tif, struct.pack("<I3s", 3, b"um"))
    # MetaMorph's tags are longer than their types and counts say, so they move to the end.
    settings = append(tif, struct.pack("<8I", 3, 1, 4, size, 5, size, 6, unit))
    planes = [(distance, 2, 2460000, 1000 + 2500 * n, 2460000, 0) for n in range(3)]
    moved = {33628: settings, 33629: append(tif, np.array(planes, "<u4").tobytes())}
    data = bytearray(tif.read_bytes())
    for code, offset in moved.items():
        struct.pack_into("<I", data, data.index(struct.pack("<H", code)) + 8, offset)
    tif.write_bytes(data)
    (image,) = converted(tif, out)
    assert_array_equal(image["0"][...], values)
    assert steps_of(image) == pytest.approx(QUARTER | step)


def test_fluoview_names_and_measures_its_axes(tif, out):
    values = counting((2, 3, 2, 5, 6))
    axes = [("X", 6, 0, 0.25, "um"), ("Y", 5, 0, 0.25, "um"), ("Ch", 2, 0, 1, "")]
    axes += [("Z", 3, 0, -2, "um"), ("T", 2, 0, 4, "s"), *[("", 1, 0, 0, "")] * 5]
    header = tag(34361, record(tifffile.TIFF.MM_HEADER, Dimensions=axes))
    tifffile.imwrite(tif, values, extratags=[header, tag(34362, bytes(64))], **PLAIN)
    (image,) = converted(tif, out)
    assert_array_equal(image["0"][...], values.swapaxes(1, 2))
    assert steps_of(image) == pytest.approx(QUARTER | {"t": 4, "z": 2})


def write_scanimage(path, values, **settings):
    settings |= {"hChannels_channelSave": "[1;3]", "hChannels_channelName": "{'a' 'b' 'c'}"}
    settings |= {"hRoiManager_scanFramePeriod": 0.5, "hStackManager_stackZStepSize": 2}
    text = "\n".join(f"SI.{name.replace('_', '.')} = {value}" for name, value in settings.items())
    resolution = {"resolution": (40_000, 40_000), "resolutionunit": "centimeter"}
    with tifffile.TiffWriter(path) as file:
        for page in values.reshape(-1, *values.shape[-2:]):
            file.write(page, software=text, **resolution, **PLAIN)


def test_the_frames_of_scanimage_are_a_movie(tif, out):
    write_scanimage(tif, values := counting((4, 2, 5, 6)), hScan2D_logAverageFactor=3)
    (image,) = converted(tif, out)
    assert_array_equal(image["0"][...], values)
    assert steps_of(image) == pytest.approx(QUARTER | {"t": 1.5})
    assert channels_of(image) == ["a", "c"]


def test_a_slow_stack_of_scanimage_has_frames_for_each_slice(tif, out):
    values = counting((3, 4, 2, 5, 6))
    write_scanimage(tif, values, hStackManager_numSlices=3, hStackManager_framesPerSlice=4)
    (image,) = converted(tif, out)
    assert_array_equal(image["0"][...], values.transpose(1, 2, 0, 3, 4))
    assert steps_of(image) == pytest.approx(QUARTER | {"t": 0.5, "z": 2})


def test_fast_volumes_of_scanimage_that_stopped_midway_say_so(tif, out):
    values = counting((2, 3, 2, 5, 6)) + 1
    fast = {"hFastZ_enable": "true", "hFastZ_numFramesPerVolume": 3}
    write_scanimage(tif, values.reshape(6, 2, 5, 6)[:5], hRoiManager_scanVolumeRate=4, **fast)
    with pytest.warns(UserWarning, match="image.tif"):
        (image,) = converted(tif, out)
    values[1, 2] = 0
    assert_array_equal(image["0"][...], values.swapaxes(1, 2))
    assert steps_of(image) == pytest.approx(QUARTER | {"t": 0.25, "z": 2})


def test_olympus_sis(tif, out):
    tifffile.imwrite(tif, counting((5, 6)), extratags=[tag(33560, bytes(68))], **PLAIN)
    sizes = append(tif, struct.pack("<10xhdd84x", -9, 250, 250))
    overwrite(tif, 33560, struct.pack("<4s54xHhhI", b"SIS0", 1, 1, 1, sizes))
    assert steps_of(converted(tif, out)[0]) == pytest.approx(QUARTER)


def test_akoya_names_a_channel_on_each_page(tif, out):
    values = counting((2, 5, 6))
    with tifffile.TiffWriter(tif) as file:
        for page, name, color in zip(values, ("DAPI", "CD8"), ("0,0,255", "255,0,0"), strict=True):
            xml = f"<Page><Name>{name}</Name><Color>{color}</Color></Page>"
            file.write(page, description=xml, software="PerkinElmer-QPI", **PLAIN)
    (image,) = converted(tif, out)
    assert_array_equal(image["0"][...], values)
    assert channels_of(image) == ["DAPI", "CD8"]
    assert channels_of(image, "color") == ["0000FF", "FF0000"]


LEICA = """<scn xmlns="urn:scn"><collection><image name="a"><pixels><dimension ifd="0"/></pixels>
    <view sizeX="1500" sizeY="1250" offsetX="7000" offsetY="9000"/></image></collection></scn>"""


def test_leica_gives_the_place_on_the_slide(tif, out):
    tifffile.imwrite(tif, counting((5, 6)), description=LEICA, **PLAIN)
    (image,) = converted(tif, out)
    assert steps_of(image) == pytest.approx(QUARTER)
    assert position_of(image) == pytest.approx({"x": 7, "y": 9})


def test_hamamatsu_gives_the_place_on_the_slide(tif, out):
    tags = [(271, "s", 0, "Hamamatsu"), (65420, "I", 1, 1), (65421, "f", 1, 20)]
    tags += [(65422, "i", 1, 7000), (65423, "i", 1, -9000)]
    resolution = {"resolution": (40_000, 40_000), "resolutionunit": "centimeter"}
    tifffile.imwrite(tif, counting((5, 6)), extratags=tags, **resolution, **PLAIN)
    (image,) = converted(tif, out)
    assert steps_of(image) == pytest.approx(QUARTER)
    assert position_of(image) == pytest.approx({"x": 7, "y": -9})


def test_philips_gives_a_pixel_size_for_each_level(tif, out):
    level = """<DataObject ObjectType="PixelDataRepresentation">
        <Attribute Name="DICOM_PIXEL_SPACING">"{0}" "{0}"</Attribute></DataObject>"""
    xml = f"<DataObject><Array>{level.format(0.00025)}{level.format(0.0005)}</Array></DataObject>"
    values, alike = counting((32, 32)), {"software": "Philips DP v1.0", "tile": (16, 16)} | PLAIN
    with tifffile.TiffWriter(tif) as file:
        file.write(values, description=xml, **alike)
        file.write(values[::2, ::2], **alike)
    (image,) = converted(tif, out)
    assert_array_equal(image["1"][...], values[::2, ::2])
    assert steps_of(image) == pytest.approx(QUARTER)


TVIPS = record(tifffile.TIFF.TVIPS_HEADER_V1, Version=2) + record(
    tifffile.TIFF.TVIPS_HEADER_V2, Magic=0xAAAAAAAA, PixelSizeX=250, PixelSizeY=250
)
METAMORPH = """<MetaData><PlaneInfo><prop id="spatial-calibration-state" type="bool" value="on"/>
    <prop id="spatial-calibration-x" type="float" value="0.25"/>
    <prop id="spatial-calibration-y" type="float" value="0.25"/>
    <prop id="spatial-calibration-units" type="string" value="um"/></PlaneInfo></MetaData>"""
MAKERS = {
    "Aperio": {"description": "Aperio Image Library v12\n6x5|MPP = 0,25", "tile": (16, 16)},
    "MetaMorph": {"description": METAMORPH, "software": "MetaSeries"},
    "FEI": {"extratags": [(34682, "s", 0, "[Scan]\nPixelWidth=2.5e-7\nPixelHeight=2.5e-7\n")]},
    "Zeiss": {"extratags": [(34118, "s", 0, "AP_PIXEL_SIZE\nPixel Size = 250 nm\n")]},
    "TVIPS": {"extratags": [tag(37706, TVIPS)]},
}


@pytest.mark.parametrize("maker", MAKERS)
def test_a_makers_pixel_size_counts_before_the_resolution(tif, out, maker):
    tifffile.imwrite(tif, counting((5, 6)), resolution=(77, 77), **PLAIN, **MAKERS[maker])
    (image,) = converted(tif, out)
    assert steps_of(image) == pytest.approx(QUARTER)


def test_ventana_says_that_its_tiles_overlap(tif, out):
    tags = [tag(700, b'<Metadata><iScan ScanRes="0.25"/></Metadata>')]
    texts = {"description": "level=0", "software": "Ventana"}
    tifffile.imwrite(tif, counting((5, 6)), extratags=tags, **texts, **PLAIN)
    with pytest.warns(UserWarning, match="not stitched"):
        (image,) = converted(tif, out)
    assert steps_of(image) == pytest.approx(QUARTER)
