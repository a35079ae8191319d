import logging
import os
import pickle
import threading
from contextlib import suppress

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from ome_zarr_models.v05 import BioFormats2Raw
from support.ome import axes, counting, transforms, valid
from support.processes import peak_memory

import shardwise as sw
from shardwise.format.geometry import whole_box
from shardwise.sources import open_dataset
from shardwise.sources.tiff import pages

GREY = {"photometric": "minisblack"}
ENCODINGS = [
    {},
    {"byteorder": ">"},
    {"bigtiff": True, "rowsperstrip": 3},
    {"tile": (16, 32)},
    {"compression": "lzw", "predictor": True, "rowsperstrip": 5},
    {"compression": "zlib", "tile": (16, 16), "byteorder": ">"},
    {"compression": "zstd", "metadata": None},
    {"compression": "packbits"},
    {"volumetric": True, "tile": (2, 16, 16), "compression": "zlib"},
    {"truncate": True},
]


@pytest.fixture
def tif(tmp_path):
    return tmp_path / "my image.TIF"


@pytest.mark.parametrize("encoding", ENCODINGS, ids=str)
def test_any_box_of_any_encoding(tif, encoding):
    values = np.random.default_rng(0).integers(0, 60_000, (5, 37, 45), "u2")
    tifffile.imwrite(tif, values, **GREY, **encoding)
    cells = pickle.loads(pickle.dumps(open_dataset(tif).arrays["0"].cells))

    @given(st.tuples(*(st.lists(st.integers(0, n), min_size=2, max_size=2) for n in values.shape)))
    def check(ends):
        box = tuple(slice(*sorted(pair)) for pair in ends)
        assert_array_equal(cells[box], values[box], strict=True)

    check()


@pytest.mark.parametrize("dtype", ["?", "i1", "f2", "f4", "u8", "c8"])
def test_types(tif, out, dtype):
    values = (counting((9, 11)) % 3).astype(dtype)
    tifffile.imwrite(tif, values)
    assert_array_equal(sw.convert(tif, out)["0"][...], values, strict=True)


@pytest.mark.parametrize(
    "encoding",
    [
        {},
        {"planarconfig": "separate"},
        {"compression": "jpeg", "tile": (16, 16)},
        {"ome": True, "metadata": {"axes": "ZYXS"}},
    ],
    ids=str,
)
def test_colours_become_channels(tif, out, encoding):
    is_planar = "planarconfig" in encoding
    values = counting((2, 3, 20, 24) if is_planar else (2, 20, 24, 3), "u1")
    tifffile.imwrite(tif, values, photometric="rgb", **encoding)
    sw.convert(tif, out)
    image = valid(out)
    expected = np.moveaxis(tifffile.imread(tif), 1 if is_planar else -1, 0)
    assert_array_equal(image["0"][...].reshape(expected.shape), expected)
    colors = [channel["color"] for channel in image.attrs["ome"]["omero"]["channels"]]
    assert colors == ["FF0000", "00FF00", "0000FF"]


def test_imagej_keeps_axes_and_pixel_sizes(tif, out):
    values = counting((2, 3, 4, 10, 12))
    metadata = {"axes": "TZCYX", "spacing": 2.5, "unit": "um", "finterval": 30, "Info": "notes"}
    tifffile.imwrite(tif, values, imagej=True, resolution=(4, 2), metadata=metadata)
    sw.convert(tif, out)
    image = valid(out)
    assert_array_equal(image["0"][...], values.swapaxes(1, 2), strict=True)
    assert axes(image) == [("t", "second"), ("c", None), *((n, "micrometer") for n in "zyx")]
    assert transforms(image) == [("0", [30, 1, 2.5, 0.5, 0.25])]
    assert image.attrs["tiff"]["info"] == "notes"


def test_ome_tiff_keeps_axes_sizes_channels_and_levels(tif, out):
    values = counting((2, 3, 32, 48))
    metadata = {
        "axes": "ZCYX",
        "PhysicalSizeX": 100,
        "PhysicalSizeXUnit": "nm",
        "PhysicalSizeY": 0.25,
        "Channel": {"Name": ["DAPI", "GFP", "RFP"], "Color": [65535, 16711935, -16776961]},
    }
    with tifffile.TiffWriter(tif, ome=True) as writer:
        writer.write(values, subifds=1, metadata=metadata, **GREY)
        writer.write(values[..., ::2, ::2], subfiletype=1, **GREY)
    sw.convert(tif, out)
    image = valid(out)
    assert_array_equal(image["0"][...], values.swapaxes(0, 1))
    assert_array_equal(image["1"][...], values.swapaxes(0, 1)[..., ::2, ::2])
    assert axes(image) == [("c", None), ("z", None), ("y", "micrometer"), ("x", "nanometer")]
    assert transforms(image)[1] == ("1", [1, 1, 0.5, 200], [0, 0, 0.125, 50])
    channels = [(c["label"], c["color"]) for c in image.attrs["ome"]["omero"]["channels"]]
    assert channels == [("DAPI", "0000FF"), ("GFP", "00FF00"), ("RFP", "FF0000")]
    assert image.attrs["tiff"]["description"] == tifffile.tiffcomment(tif)


@pytest.mark.parametrize(
    ("resolution", "unit", "expected"),
    [((20_000, 10_000), "CENTIMETER", [1, 0.5]), ((72, 72), "INCH", [1, 1])],
)
def test_plain_resolution(tif, out, resolution, unit, expected):
    tifffile.imwrite(tif, counting((5, 6)), resolution=resolution, resolutionunit=unit)
    assert transforms(sw.convert(tif, out)) == [("0", expected)]


def test_each_series_becomes_an_image(tif, out):
    with tifffile.TiffWriter(tif, ome=True) as writer:
        writer.write(counting((8, 9)), metadata={"PhysicalSizeX": 2})
        writer.write(counting((2, 5, 6)), metadata={"axes": "TYX", "PhysicalSizeX": 3})
    sw.convert(tif, out)
    root = valid(out)
    BioFormats2Raw.from_zarr(root)
    assert [transforms(root[name]) for name in "01"] == [[("0", [1, 2])], [("0", [1, 1, 3])]]
    assert_array_equal(root["1/0"][...], counting((2, 5, 6)))


def test_planes_that_were_appended_one_by_one_are_one_stack(tif, out):
    values = counting((4, 5, 6))
    for plane in values:
        tifffile.imwrite(tif, plane, append=True)
    assert_array_equal(sw.convert(tif, out)["0"][...], values)


def test_too_many_axes_stay_a_plain_array(tif, out):
    values = counting((2, 2, 2, 2, 5, 6))
    tifffile.imwrite(tif, values)
    with pytest.warns(UserWarning, match="no room"):
        assert_array_equal(sw.convert(tif, out)["0"][...], values)


def write_ome_set(folder, values):
    names = [f"part {z}.ome.tif" for z in range(len(values))]
    planes = "".join(
        f'<TiffData FirstZ="{z}" IFD="0" PlaneCount="1"><UUID FileName="{name}">urn:uuid:{z}</UUID>'
        "</TiffData>"
        for z, name in enumerate(reversed(names))
    )
    folder.mkdir()
    for z, name in enumerate(reversed(names)):
        xml = (
            '<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" '
            f'UUID="urn:uuid:{z}"><Image ID="Image:0"><Pixels ID="Pixels:0" DimensionOrder="XYZCT" '
            f'Type="uint16" SizeX="6" SizeY="5" SizeZ="{len(values)}" SizeC="1" SizeT="1">'
            f"{planes}</Pixels></Image></OME>"
        )
        tifffile.imwrite(folder / name, values[z], description=xml, metadata=None)
    return [folder / name for name in names]


def test_an_ome_set_is_one_image_from_any_file_or_its_folder(tmp_path, out):
    values = counting((3, 5, 6))
    paths = write_ome_set(tmp_path / "set", values)
    for source in (paths[1], tmp_path / "set"):
        assert_array_equal(sw.convert(source, out, overwrite=True)["0"][...], values)
    paths[2].unlink()
    with pytest.raises(sw.CorruptDataError, match=f"{paths[2].name}, which is one of the 3 files"):
        sw.convert(paths[1], out, overwrite=True)


@pytest.mark.parametrize(
    "encoding",
    [{}, {"imagej": True}, {"ome": True}, {"compression": "zlib", "metadata": None}],
    ids=str,
)
@pytest.mark.parametrize("share", [0, 0.3, 0.8])
def test_a_file_that_is_cut_short_is_refused(tif, out, encoding, share):
    values = np.random.default_rng(0).integers(0, 60_000, (6, 40, 40), "u2")
    tifffile.imwrite(tif, values, **encoding)
    os.truncate(tif, int(share * tif.stat().st_size))
    with pytest.raises(sw.CorruptDataError, match=tif.name):
        sw.convert(tif, out)
    assert not (out / "zarr.json").exists()


@pytest.mark.parametrize("compression", ["zlib", "lzw", "packbits"])
@pytest.mark.parametrize("logs", ["WARNING", "CRITICAL"])
def test_a_damaged_strip_is_named_and_never_padded(tif, out, compression, logs, caplog):
    caplog.set_level(logs, "tifffile")
    tifffile.imwrite(tif, counting((40, 40), "u1"), compression=compression, rowsperstrip=20)
    with tifffile.TiffFile(tif, mode="r+") as file:
        page = file.pages.first
        offset, (first, second) = page.dataoffsets[1], page.databytecounts
        page.tags["StripByteCounts"].overwrite((first, second // 2))
    with pytest.raises(sw.CorruptDataError, match=f"{tif.name}.*at byte {offset}"):
        sw.convert(tif, out)


def test_tiles_that_a_sparse_file_leaves_out_are_zero(tif, out):
    tiles = iter([counting((16, 16)), None])
    tifffile.imwrite(tif, tiles, shape=(16, 32), dtype="u2", tile=(16, 16))
    assert_array_equal(
        sw.convert(tif, out)["0"][...], np.pad(counting((16, 16)), [(0, 0), (0, 16)])
    )


def test_a_palette_is_kept(tif, out):
    colors = counting((3, 256))
    tifffile.imwrite(tif, counting((4, 5), "u1"), colormap=colors)
    assert sw.convert(tif, out).attrs["tiff"]["colormap"] == colors.tolist()


def test_one_huge_uncompressed_plane_is_read_in_parts(tif, out):
    plane = tifffile.memmap(tif, shape=(16_000, 16_000), dtype="u2")  # 512 MB, and sparse on disk.
    plane[-1, -3:] = 1, 2, 3
    plane.flush()
    code = "import sys, shardwise; shardwise.convert(*sys.argv[1:], memory='32MB', fsync=False)"
    assert peak_memory(code, tif, out) < 200e6
    assert sw.open(out)["0"][-1, -4:].tolist() == [0, 1, 2, 3]


@pytest.fixture
def no_logging():
    logging.disable()
    yield
    logging.disable(logging.NOTSET)


@pytest.mark.parametrize(
    "encoding",
    [{"imagej": True}, {"ome": True}, {"metadata": None}, {"compression": "zlib"}],
    ids=str,
)
@pytest.mark.usefixtures("no_logging")
def test_no_cut_loses_planes_or_axes_even_with_logging_off(tif, encoding):
    def values():
        cells = open_dataset(tif).arrays["0"].cells
        return cells[whole_box(cells.shape)]

    tifffile.imwrite(tif, counting((2, 2, 4, 5), "u1"), **GREY, **encoding)
    whole = values()
    for size in reversed(range(0, tif.stat().st_size, 3)):
        os.truncate(tif, size)
        with suppress(sw.CorruptDataError):
            assert_array_equal(values(), whole, strict=True)


def test_a_private_tag_that_cannot_be_read_costs_nothing(tif, out):
    tifffile.imwrite(tif, counting((4, 5)), extratags=[(65_000, "s", 0, "a long note", True)])
    with tifffile.TiffFile(tif) as file:
        offset = file.pages.first.tags[65_000].offset
    with tif.open("r+b") as file:
        file.seek(offset + 8)
        file.write(b"\xff" * 4)
    assert_array_equal(sw.convert(tif, out)["0"][...], counting((4, 5)))


@pytest.mark.parametrize("shape", [(1200, 1100), (40, 200, 190)], ids=["tiles", "planes"])
def test_one_read_is_decoded_on_several_threads(tif, shape, monkeypatch):
    tifffile.imwrite(tif, counting(shape), compression="zlib", tile=(128, 128))
    cells = open_dataset(tif).arrays["0"].cells
    meeting, threads, read = threading.Barrier(2, timeout=60), set(), pages.read_into

    def read_in_company(*arguments):
        if threading.get_ident() not in threads:
            threads.add(threading.get_ident())
            meeting.wait()
        read(*arguments)

    monkeypatch.setattr(pages, "thread_count", lambda: 2)
    monkeypatch.setattr(pages, "read_into", read_in_company)
    assert_array_equal(cells[whole_box(shape)], counting(shape))
    assert len(threads) == 2


def test_planes_with_thumbnails_are_stacked(tmp_path, out):
    for z, plane in enumerate(counting((3, 80, 70))):
        with tifffile.TiffWriter(tmp_path / f"z{z}.tif") as file:
            file.write(plane, metadata=None)
            file.write(np.zeros((9, 9, 3), "u1"), subfiletype=1, metadata=None)
    with pytest.warns(UserWarning, match="Thumbnails"):
        assert_array_equal(sw.convert(tmp_path / "*.tif", out)["0"][...], counting((3, 80, 70)))


@pytest.mark.parametrize(
    "names", ["z0_c0 z0_c1 z1_c0 z1_c1", "dapi_1 dapi_2 gfp_1 gfp_2", "z0.25 z0.5 z1.0 z1.5"]
)
def test_names_that_are_no_plain_count_get_a_warning(tmp_path, names):
    for name in names.split():
        tifffile.imwrite(tmp_path / f"{name}.tif", counting((4, 5)))
    with pytest.warns(UserWarning, match="more than one number or word"):
        open_dataset(tmp_path)
