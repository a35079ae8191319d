"""What the TIFF files of microscopes, cameras and GDAL say of their pixels."""

import json
import struct

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from support.ome import counting
from support.public_images import channels_of, converted, position_of, steps_of

import shardwise as sw

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def tif(tmp_path):
    return tmp_path / "image.tif"


def write_micro_manager(path, values, frames):
    """`values` has the axes t, position, c, y and x. Each plane follows its 13 tags at once."""
    _, positions, channels, height, width = values.shape
    counts = {"Frames": frames, "Positions": positions, "Channels": channels, "Slices": 1}
    stated = {"ChNames": ["DAPI", "GFP"], "Interval_ms": 5000, "MicroManagerVersion": "2.0"}
    body, index = json.dumps(counts | stated).encode().ljust(400), []
    for t, position, c in np.ndindex(values.shape[:3]):
        noted = json.dumps({"PixelSizeUm": 0.25, "XPositionUm": 100 + 50 * position}).ljust(63)
        pixels, at = values[t, position, c].tobytes(), 40 + len(body)
        after = at + 162 + len(pixels)
        numbers = {256: width, 257: height, 258: 16, 259: 1, 262: 1, 273: at + 162, 277: 1}
        numbers |= {278: height, 279: len(pixels), 296: 3}
        tags = [(tag, 4, 1, number) for tag, number in numbers.items()]
        tags += [(282, 5, 1, after), (283, 5, 1, after), (51123, 2, 64, after + 8)]
        index.append((c, 0, t, position, at))
        following = 0 if len(index) == values[..., 0, 0].size else after + 72
        body += struct.pack("<H" + "HHII" * 13 + "I", 13, *np.ravel(sorted(tags)), following)
        body += pixels + struct.pack("<II64s", 20_000, 1, noted.encode())
    marks = (54773648, 40 + len(body), 483765892, 0, 99384722, 0, 2355492, 400)
    table = struct.pack("<II", 3453623, len(index)) + np.array(index, "<u4").tobytes()
    path.write_bytes(struct.pack("<4s9I", b"II*", 440, *marks) + body + table)


def test_a_micro_manager_run_that_was_stopped_keeps_what_it_holds(tmp_path, out):
    values = counting((3, 1, 2, 5, 6))
    write_micro_manager(source := tmp_path / "run_MMStack.tif", values, 8)
    with pytest.warns(UserWarning, match="holds 6 of the 16 planes"):
        (image,) = converted(source, out)
    assert_array_equal(image["0"][...], values[:, 0], strict=True)


@pytest.mark.parametrize("kind", [{"imagej": True}, {}], ids=["ImageJ", "tifffile"])
def test_a_cut_stack_with_one_list_of_tags_is_refused(tif, kind):
    tifffile.imwrite(tif, counting((8, 20, 30)), truncate=True, metadata={"axes": "ZYX"}, **kind)
    tif.write_bytes(tif.read_bytes()[:5000])
    with pytest.raises(sw.CorruptDataError, match=r"image\.tif.*cut short"):
        sw.open_source(tif)


def test_each_position_of_micro_manager_is_an_image(tmp_path, out):
    values = counting((3, 2, 2, 5, 6))
    write_micro_manager(source := tmp_path / "run_MMStack.tif", values, 3)
    first, second = converted(source, out)
    assert_array_equal(second["0"][...], values[:, 1], strict=True)
    assert steps_of(second) == {"t": 5, "y": 0.25, "x": 0.25}
    assert (position_of(first), position_of(second)) == ({"x": 100}, {"x": 150})
    assert channels_of(second) == ["DAPI", "GFP"]


def test_an_acquisition_that_was_stopped_keeps_what_it_holds(tif, out):
    values = counting((3, 5, 6))
    xml = """<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06"><Image ID="Image:0">
        <Pixels ID="Pixels:0" DimensionOrder="XYTCZ" Type="uint16" SizeX="6" SizeY="5" SizeZ="1"
        SizeC="1" SizeT="8"><TiffData IFD="0" PlaneCount="3"/></Pixels></Image></OME>"""
    tifffile.imwrite(tif, values, photometric="minisblack", description=xml, metadata=None)
    with pytest.warns(UserWarning, match=r"image\.tif holds 3 of the 8 planes"):
        (image,) = converted(tif, out)
    assert_array_equal(image["0"][...], values, strict=True)


def test_channels_that_are_stored_last_come_first(tif, out):
    values = counting((7, 6, 2))
    tifffile.imwrite(tif, values, metadata={"axes": "YXC"})
    (image,) = converted(tif, out)
    assert_array_equal(image["0"][...], np.moveaxis(values, -1, 0), strict=True)


def test_the_means_of_a_geotiff_skip_its_nodata(tif, out):
    values = np.array([[-9999, 10, -9999, -9999], [20, 30, -9999, -9999]], "int16")
    tifffile.imwrite(tif, values, extratags=[(42113, "s", 0, "-9999")])
    (image,) = converted(tif, out, levels=2)
    assert image["1"][...].tolist() == [[20, -9999]]
    assert image["0"].attrs["_FillValue"] == image["1"].attrs["_FillValue"] == -9999


@pytest.mark.parametrize(
    "kind",
    [
        {"ome": True, "metadata": {"axes": "CYXS", "Channel": {"Name": ["HE", "PAS"]}}},
        {"imagej": True, "metadata": {"axes": "CYXS", "Labels": ["HE", "PAS"]}},
    ],
    ids=["OME", "ImageJ"],
)
def test_channels_in_colour_name_all_their_samples(tif, out, kind):
    values = counting((2, 5, 6, 3)).astype("u1")
    tifffile.imwrite(tif, values, photometric="rgb", **kind)
    (image,) = converted(tif, out)
    names = channels_of(image)
    assert names == [f"{stain} {c}" for stain in ("HE", "PAS") for c in ("red", "green", "blue")]
    assert channels_of(image, "color") == ["FF0000", "00FF00", "0000FF"] * 2
    assert_array_equal(image["0"][names.index("PAS green")], values[1, ..., 1], strict=True)


@pytest.mark.parametrize(
    ("depths", "step"), [([10, 12.5, 15], {"z": 2.5}), ([7, 7, 7], {}), ([0, 1, 5], {})]
)
def test_evenly_spaced_planes_give_the_step_along_z(tif, out, depths, step):
    planes = {"PositionZ": np.repeat(depths, 2).tolist()}
    metadata = {"axes": "ZCYX", "Plane": planes}
    tifffile.imwrite(tif, counting((3, 2, 5, 6)), ome=True, metadata=metadata)
    (image,) = converted(tif, out)
    assert steps_of(image) == step


def test_a_step_from_the_planes_has_the_unit_of_the_pixels(tif, out):
    sizes = {f"PhysicalSize{a}{k}": v for a in "YX" for k, v in [("", 200), ("Unit", "nm")]}
    metadata = {"axes": "ZYX", "Plane": {"PositionZ": [1.0, 1.5]}, **sizes}
    tifffile.imwrite(tif, counting((2, 5, 6)), ome=True, metadata=metadata)
    (multiscale,) = converted(tif, out)[0].attrs["ome"]["multiscales"]
    assert {axis["unit"] for axis in multiscale["axes"]} == {"nanometer"}
    assert multiscale["datasets"][0]["coordinateTransformations"][0]["scale"] == [500, 200, 200]


@pytest.mark.parametrize("axes", ["tyxc", "tyxs", "tcyx"])
@pytest.mark.parametrize("files", [1, 2])
def test_axes_name_a_colour_file_in_the_order_that_tifffile_reads(tmp_path, out, axes, files):
    values = counting((2, 5, 6, 3)).astype("u1")
    for number, part in enumerate([values] if files == 1 else values):
        tifffile.imwrite(tmp_path / f"{number}.tif", part, photometric="rgb")
    (image,) = converted(sw.open_source(tmp_path / "*.tif", axes=axes), out)
    assert_array_equal(image["0"][...], np.moveaxis(values, -1, 1), strict=True)
    assert channels_of(image) == ["red", "green", "blue"]


def test_the_numbers_of_planes_are_no_names_of_channels(tmp_path, out):
    values = counting((2, 2, 5, 6), "u2")
    for z, planes in enumerate(values, 1):
        metadata = {"axes": "CYX", "Labels": [f"c:{c}/2 z:{z}/2 - yeast" for c in (1, 2)]}
        tifffile.imwrite(tmp_path / f"z{z}.tif", planes, imagej=True, metadata=metadata)
    (image,) = converted(tmp_path / "*.tif", out)
    assert_array_equal(image["0"][...], values.swapaxes(0, 1), strict=True)
    assert channels_of(image) == ["0", "1"]


def write_set(folder, values, run):
    """One file for each channel."""
    uuids = [f"urn:uuid:{run}-{c}" for c in range(len(values))]
    parts = "".join(
        f'<TiffData FirstC="{c}" PlaneCount="1"><UUID FileName="{c}.tif">{uuid}</UUID></TiffData>'
        for c, uuid in enumerate(uuids)
    )
    folder.mkdir()
    for c, uuid in enumerate(uuids):
        xml = f"""<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="{uuid}">
            <Image ID="Image:0"><Pixels ID="Pixels:0" DimensionOrder="XYCZT" Type="uint16" SizeX="6"
            SizeY="5" SizeZ="1" SizeC="{len(values)}" SizeT="1">{parts}</Pixels></Image></OME>"""
        tifffile.imwrite(folder / f"{c}.tif", values[c], description=xml, metadata=None)


@pytest.mark.parametrize("given", ["0.tif", "1.tif", ""])
def test_files_of_a_set_that_have_swapped_names_are_refused(tmp_path, given):
    write_set(folder := tmp_path / "set", counting((3, 5, 6)), "a")
    for old, new in [("1.tif", "held"), ("2.tif", "1.tif"), ("held", "2.tif")]:
        (folder / old).rename(folder / new)
    with pytest.raises(sw.CorruptDataError, match=r"1\.tif was written as 2\.tif"):
        sw.open_source(folder / given)


def test_a_file_from_another_set_gets_a_warning(tmp_path, out):
    for run in "ab":
        write_set(tmp_path / run, values := counting((2, 5, 6)), run)
    assert_array_equal(converted(tmp_path / "a", out)[0]["0"][...], values, strict=True)
    (tmp_path / "b/1.tif").replace(tmp_path / "a/1.tif")
    with pytest.warns(UserWarning, match=r"1\.tif, which may thus be from another acquisition"):
        sw.open_source(tmp_path / "a/0.tif")


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("axes", ["channels=2", "channels=2\nslices=3"])
def test_imagej_axes_that_are_too_short_lose_no_planes(tif, out, axes, compression):
    values, text = counting((8, 5, 6)), f"ImageJ=1.54\nimages=8\n{axes}\n"
    tifffile.imwrite(tif, values, description=text, metadata=None, compression=compression)
    with pytest.warns(UserWarning, match="of its 8 planes, so all become one plain stack"):
        (image,) = converted(tif, out)
    assert_array_equal(image["0"][...], values, strict=True)


def test_values_that_imagej_calibrates_get_a_warning(tif):
    tifffile.imwrite(tif, counting((5, 6)), imagej=True, metadata={"cf": 0, "c0": -32768, "c1": 1})
    with pytest.warns(UserWarning, match="without the calibration"):
        sw.open_source(tif)


@pytest.mark.parametrize(("unit", "size"), [(r"\u212B", 1e-4), (r"\u03BCm", 1)])
def test_units_that_imagej_escapes(tif, out, unit, size):
    tifffile.imwrite(tif, counting((5, 6)), imagej=True, resolution=(2, 1), metadata={"unit": unit})
    assert steps_of(*converted(tif, out)) == pytest.approx({"y": size, "x": size / 2})


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        ({"photometric": "rgb", "extrasamples": ["unspecified"]}, ["red", "green", "blue", "3"]),
        ({"photometric": "rgb", "extrasamples": ["unassalpha"]}, ["red", "green", "blue", "alpha"]),
        ({"photometric": "ycbcr", "subsampling": (1, 1)}, ["Y", "Cb", "Cr"]),
    ],
)
def test_samples_are_named_for_what_they_hold(tif, out, kind, names):
    tifffile.imwrite(tif, values := counting((5, 6, len(names)), "u1"), **kind)
    (image,) = converted(tif, out)
    assert channels_of(image) == names
    assert_array_equal(image["0"][...], np.moveaxis(values, -1, 0), strict=True)


def test_unnamed_channels_last_get_a_warning(tif, out):
    tifffile.imwrite(tif, values := counting((40, 50, 2)))
    with pytest.warns(UserWarning, match="axes that end in yxc"):
        sw.open_source(tif)
    (image,) = converted(sw.open_source(tif, axes="yxc"), out)
    assert_array_equal(image["0"][...], np.moveaxis(values, -1, 0), strict=True)


def test_a_rotated_geotiff_has_its_pixel_size_in_a_matrix(tif, out):
    matrix = (24, 12, 0, 5e5, 18, -16, 0, 4e6, *[0] * 7, 1)
    tags = [(34264, "d", 16, matrix), (34735, "H", 8, (1, 1, 0, 1, 3076, 0, 1, 9001))]
    tifffile.imwrite(tif, counting((5, 6)), extratags=tags, metadata=None)
    (multiscale,) = converted(tif, out)[0].attrs["ome"]["multiscales"]
    assert multiscale["datasets"][0]["coordinateTransformations"][0]["scale"] == [20, 30]


@pytest.mark.parametrize(("text", "mark"), [("-1.#INF", -np.inf), ("1.#QNAN", np.nan)])
def test_nodata_as_windows_spells_it(tif, out, text, mark):
    values = np.array([[mark, 10], [20, 30]], "f4")
    tifffile.imwrite(tif, values, extratags=[(42113, "s", 0, text)])
    assert converted(tif, out, levels=2)[0]["1"][...].tolist() == [[20]]


@pytest.mark.parametrize("pattern", [None, "{t}.tif"])
def test_files_that_differ_in_their_nodata_get_a_warning(tmp_path, pattern):
    for number, text in enumerate(["-9999", "-1"]):
        tags = [(42113, "s", 0, text)]
        tifffile.imwrite(tmp_path / f"{number}.tif", counting((5, 6), "i2"), extratags=tags)
    with pytest.warns(UserWarning, match="marks missing values otherwise"):
        sw.open_source(tmp_path, pattern=pattern)
