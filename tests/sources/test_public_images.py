import itertools
import struct
import sys
from types import SimpleNamespace

import nd2
import pytest
from numpy.testing import assert_array_equal
from support.public_images import (
    channels_of,
    check_public_files,
    check_spoilt_copies,
    converted,
    position_of,
    steps_of,
)

import shardwise as sw
import shardwise.sources
from shardwise.errors import MissingExtraError
from shardwise.sources import formats


def test_tiff(test_data, tmp_path):
    with pytest.warns(UserWarning, match="far larger|both in micrometer and in inch") as said:
        converted = check_public_files(test_data, "tiff", tmp_path)
    assert len({str(warning.message) for warning in said}) == 2
    assert steps_of(converted["multi_f.tiff"][0])["t"] == 10
    assert [steps_of(image) for image in converted["CMU-1-Small-Region.svs"][1:]] == [{}] * 3


@pytest.mark.filterwarnings("error::UserWarning")
def test_nd2(test_data, tmp_path):
    (movie,) = check_public_files(test_data, "nd2", tmp_path)["example-timelapse.nd2"]
    assert steps_of(movie)["t"] == pytest.approx(0.50016, rel=1e-4)
    assert position_of(movie) == {"x": 9744, "y": 18491.4}
    assert channels_of(movie, "color") == ["07FF00"]


def lite_variant(name, value):
    """An item of ND2's metadata."""
    kind = {int: 3, float: 6, str: 8, dict: 11}[type(value)]
    head = bytes([kind, len(name) + 1]) + f"{name}\0".encode("utf-16-le")
    if isinstance(value, dict):
        items = b"".join(itertools.starmap(lite_variant, value.items()))
        sizes = struct.pack("<IQ", len(value), len(head) + 12 + len(items))
        return head + sizes + items + bytes(8 * len(value))
    if isinstance(value, str):
        return head + f"{value}\0".encode("utf-16-le")
    return head + struct.pack("<I" if kind == 3 else "<d", value)


@pytest.mark.filterwarnings("error::UserWarning")
def test_each_position_of_an_nd2_is_an_image(test_data, tmp_path, out):
    """The 30 frames of a public file are given other loops: 10 times of 3 positions."""
    points = {
        f"i{n:010}": {"dPosX": 100.0 + n, "dPosY": -50.0, "dPosZ": 0.0, "dPosName": f"well {n}"}
        for n in range(3)
    }
    places = {"eType": 2, "uLoopPars": {"uiCount": 3, "bUseZ": 0, "Points": points}}
    times = {"uiCount": 10, "dStart": 0.0, "dPeriod": 0.0, "dDuration": 0.0}
    loops = {"eType": 1, "uLoopPars": times, "ppNextLevelEx": {"i0000000000": places}}
    data = bytearray((test_data / "data/sources/nd2/cluster.nd2").read_bytes())
    name, body = data.index(b"ImageMetadataLV!"), lite_variant("SLxExperiment", loops)
    start = name + struct.unpack_from("<I", data, name - 12)[0]
    data[name - 8 : name], data[start : start + len(body)] = struct.pack("<Q", len(body)), body
    (source := tmp_path / "wells.nd2").write_bytes(data)

    values, images = nd2.imread(source), converted(source, out)
    assert (values.shape[:2], len(images)) == ((10, 3), 3)
    for n, image in enumerate(images):
        assert_array_equal(image["0"][...], values[:, n])
        assert image.attrs["ome"]["multiscales"][0]["name"] == f"well {n}"
        assert position_of(image) == {"x": 100 + n, "y": -50}


@pytest.mark.filterwarnings("error::UserWarning")
def test_mrc(test_data, tmp_path):
    check_public_files(test_data, "mrc", tmp_path)


@pytest.mark.filterwarnings("error::UserWarning")
def test_imaris(test_data, tmp_path):
    (head,) = check_public_files(test_data, "imaris", tmp_path)["mri-stack-16bit-header.ims"]
    assert head["1"].shape == (13, 113, 93)


@pytest.mark.parametrize("name", ["nd2/cluster.nd2", "mrc/EMD-3197.map", "imaris/image-header.ims"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_cut_or_encrypted_file_is_refused(test_data, tmp_path, name):
    source = tmp_path / name.replace("/", "-").replace(".map", ".mrc")
    source.write_bytes((test_data / "data/sources" / name).read_bytes())
    check_spoilt_copies(source, tmp_path)


def test_a_missing_library_names_the_extra(test_data, out, monkeypatch):
    monkeypatch.delitem(sys.modules, "shardwise.sources.nd2", raising=False)
    monkeypatch.delattr(shardwise.sources, "nd2", raising=False)
    monkeypatch.setitem(sys.modules, "nd2", None)
    with pytest.raises(MissingExtraError, match=r"'nd2'.*\[microscopy\]"):
        sw.convert(test_data / "data/sources/nd2/cluster.nd2", out)


@pytest.mark.parametrize("folder", ["czi", "lif"])
def test_a_python_that_is_too_old_is_named(test_data, out, folder, monkeypatch):
    monkeypatch.setattr(formats, "sys", SimpleNamespace(version_info=(3, 11, 7)))
    with pytest.raises(MissingExtraError, match=r"Python 3\.12 or later.*\[microscopy\]"):
        sw.convert(next((test_data / "data/sources" / folder).iterdir()), out)
