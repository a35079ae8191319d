"""CZI files. czifile reads those that are written here too, which shows that they are sound."""

import struct

import czifile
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

XML = """<ImageDocument><Metadata><Information><Image><Dimensions><Channels>
    <Channel Id="0" Name="DAPI"><Color>#FF0000FF</Color></Channel>
    <Channel Id="1" Name="GFP"><Color>#FF00FF00</Color></Channel><Channel Id="2" Name="unused"/>
    </Channels></Dimensions></Image></Information><Scaling><Items>
    <Distance Id="X"><Value>5e-7</Value></Distance><Distance Id="Y"><Value>5e-7</Value></Distance>
    </Items></Scaling></Metadata></ImageDocument>"""


def write_czi(path, planes, xml=XML, stamps=None):
    """`planes` are pairs of where each starts, by axis, and its pixels. Times are 30 s apart."""
    data, entries = bytearray(112), []

    def segment(name, content):
        data.extend(struct.pack("<16sqq", name, len(content), len(content)) + content)
        return len(data) - len(content) - 32

    for start, values in planes:
        sizes = {"X": values.shape[1], "Y": values.shape[0]}
        sizes |= {letter: 1 for letter in start if letter not in sizes}
        kind = 4 if values.ndim == 3 else 1  # Blue, green and red, or grey; of 16 bits.
        entry = struct.pack("<2siqii6xi", b"DV", kind, len(data), 0, 0, len(sizes)) + b"".join(
            struct.pack("<4siifi", letter.encode(), start.get(letter, 0), n, 0, n)
            for letter, n in sizes.items()
        )
        time = np.datetime64("2024-01-01T10:00:00") + np.timedelta64(30 * start.get("T", 0), "s")
        tags = f"<METADATA><Tags><AcquisitionTime>{time}Z</AcquisitionTime></Tags></METADATA>"
        head = struct.pack("<iiq", len(tags), 0, values.nbytes) + entry.ljust(240, b"\0")
        segment(b"ZISRAWSUBBLOCK", head + tags.encode() + values.tobytes())
        entries.append(entry)
    directory = segment(b"ZISRAWDIRECTORY", struct.pack("<i124x", len(entries)) + b"".join(entries))
    metadata = segment(b"ZISRAWMETADATA", struct.pack("<i252x", len(xml)) + xml.encode())
    attached = 0
    if stamps:
        content = struct.pack(f"<ii{len(stamps)}d", 8 + 8 * len(stamps), len(stamps), *stamps)
        entry = struct.pack("<2s10xqi16x8s80s", b"A1", len(data), 0, b"CZTIMS", b"TimeStamps")
        segment(b"ZISRAWATTACH", struct.pack("<i12x128s112x", len(content), entry) + content)
        attached = segment(b"ZISRAWATTDIR", struct.pack("<i252x", 1) + entry)
    places = (directory, metadata, 0, attached)
    data[:112] = struct.pack("<16sqqii44xqqiq", b"ZISRAWFILE", 80, 80, 1, 0, *places)
    path.write_bytes(data)
    return path


def planes_of(values, letters):
    indices = np.ndindex(values.shape[: len(letters)])
    return [(dict(reversed(list(zip(letters, at, strict=True)))), values[at]) for at in indices]


@pytest.fixture
def czi(tmp_path):
    return tmp_path / "scan.czi"


def test_the_public_files(test_data, tmp_path):
    found = check_public_files(test_data, "czi", tmp_path)
    assert all(position_of(scene) for scene in found["xyz__multiple_images.czi"])
    for name in found:
        # Their last bytes are padding and a thumbnail.
        check_spoilt_copies(test_data / "data/sources/czi" / name, tmp_path, most=0.995)


def test_channels_that_the_image_lacks_are_not_listed(czi, out):
    values = counting((2, 3, 5, 6))
    assert_array_equal(czifile.imread(write_czi(czi, planes_of(values, "CZ"))), values)
    (image,) = converted(czi, out)
    assert_array_equal(image["0"][...], values, strict=True)
    assert channels_of(image) == ["DAPI", "GFP"]
    assert channels_of(image, "color") == ["0000FF", "00FF00"]
    assert steps_of(image) == pytest.approx({"y": 0.5, "x": 0.5})


@pytest.mark.parametrize(
    ("stamps", "step"),
    [([7, 36, 65], 29), ([45_292 + n * 30 / 86_400 for n in range(3)], 30), (None, 30)],
    ids=["seconds", "dates", "none"],
)
def test_the_time_step_is_in_seconds_whatever_the_stamps_count(czi, out, stamps, step):
    (image,) = converted(write_czi(czi, planes_of(counting((3, 5, 6)), "T"), stamps=stamps), out)
    assert steps_of(image)["t"] == pytest.approx(step)


def test_a_colour_camera_has_red_first(czi, out):
    values = counting((5, 6, 3))
    (image,) = converted(write_czi(czi, [({"C": 0}, values)]), out)
    assert_array_equal(image["0"][...], np.moveaxis(values[..., ::-1], -1, 0), strict=True)
    assert channels_of(image) == ["red", "green", "blue"]


@pytest.mark.parametrize("numbers", [[{"M": 0}, {"M": 1}], [{}, {}]])
def test_the_tiles_of_a_mosaic_are_images_in_their_places(czi, out, numbers):
    values = counting((2, 5, 6))
    write_czi(czi, [({"X": 4 * n, "C": 0} | numbers[n], values[n]) for n in range(2)])
    with pytest.warns(UserWarning, match=r"scan\.czi is a mosaic"):
        tiles = converted(czi, out)
    assert_array_equal([tile["0"][...] for tile in tiles], values)
    assert [position_of(tile) for tile in tiles] == [{}, {"x": pytest.approx(2)}]


def test_a_sixth_axis_is_kept(czi, out):
    values = counting((2, 3, 2, 4, 5, 6))
    with pytest.warns(UserWarning, match=r"scan\.czi.*no room for the axes phase"):
        stored = sw.convert(write_czi(czi, planes_of(values, "HTCZ")), out)
    assert_array_equal(stored["0"][...], values)


def test_a_missing_plane_is_not_silently_zeros(czi, out):
    planes = planes_of(values := counting((3, 5, 6)), "Z")
    with pytest.warns(UserWarning, match=r"scan\.czi: 1 of the image's 3 planes are missing"):
        (image,) = converted(write_czi(czi, planes[::2]), out)
    assert_array_equal(image["0"][...], [values[0], 0 * values[1], values[2]])


def test_entities_are_not_expanded(czi):
    write_czi(czi, planes_of(counting((2, 5, 6)), "Z"), '<!DOCTYPE a [<!ENTITY b "c">]>' + XML)
    with pytest.raises(sw.ShardwiseError, match=r"scan\.czi.*entities"):
        sw.open_source(czi)
