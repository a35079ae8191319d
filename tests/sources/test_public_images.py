import sys
from types import SimpleNamespace

import pytest
from support.public_images import (
    channels_of,
    check_public_files,
    check_spoilt_copies,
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
