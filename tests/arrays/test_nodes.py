"""Creating and opening arrays and groups."""

import json

import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal
from support.arrays import counting, files_in, stored

import shardwise as sw


def test_a_hierarchy_that_zarr_python_reads(path):
    root = sw.create_group(path, attributes={"plate": np.int16(3)})
    root.create_array("B/03/0", data=counting((4,)), attributes={"gain": np.float32("nan")})
    root.create_group("labels").attrs["names"] = ["cells"]
    (path / ".DS_Store").touch()
    assert list(sw.open(path)) == ["B", "labels"]
    assert "B/03" in root
    assert root.get("C") is None
    theirs = zarr.open_group(path, mode="r")
    assert_array_equal(theirs["B"]["03"]["0"][...], counting((4,)))
    assert (theirs.attrs["plate"], theirs["labels"].attrs["names"]) == (3, ["cells"])
    assert theirs["B/03/0"].attrs["gain"] == "NaN"


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_hierarchy_that_zarr_python_wrote(path, zarr_format):
    theirs = zarr.create_group(path, zarr_format=zarr_format, attributes={"a": 1})
    theirs.create_array("x/y", data=counting((4,)), attributes={"b": [2]})
    group = sw.open_group(f"{path}/")
    assert (dict(group.attrs), list(group), dict(group["x/y"].attrs)) == (
        {"a": 1},
        ["x"],
        {"b": [2]},
    )
    assert_array_equal(group["x"]["y"][...], counting((4,)))


def test_attributes_change_and_keep_those_of_others(path):
    one, other = stored(path, counting((4,)), attributes={"a": 1}), sw.open(path, "r+")
    one.attrs["b"] = 2
    other.attrs.update(c=3)
    del one.attrs["a"]
    assert zarr.open_array(path).attrs.asdict() == {"b": 2, "c": 3} == one.attrs
    with pytest.raises(ValueError, match="JSON cannot hold"):
        one.attrs["d"] = object()


@pytest.mark.parametrize("name", ["../out", "", "zarr.json", "__x", "array/inner"])
def test_bad_member_names(path, name):
    group = sw.create_group(path)
    group.create_array("array", shape=(1,), dtype="u1")
    before = files_in(path.parent)
    with pytest.raises(sw.ShardwiseError):
        group.create_group(name)
    assert files_in(path.parent) == before


def test_opening_never_creates(path):
    for mode in ("r", "r+"):
        with pytest.raises(FileNotFoundError, match=r"data\.zarr"):
            sw.open(path, mode)
    with pytest.raises(ValueError, match="create_array"):
        sw.open(path, "w")
    assert not path.exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"shape": [-1]}, "shape"),
        ({"data_type": "int3"}, "int3"),
        ({"fill_value": 1.5}, "fill value"),
        ({"codecs": []}, "codec"),
        ({"codecs": {"name": "bytes"}}, "not a list"),
        ({"codecs": [{"name": "bytes"}, {"name": "nonesuch"}]}, "nonesuch"),
        ({"chunk_grid": {"name": "rectilinear"}}, "rectilinear"),
        ({"node_type": "table"}, "node_type"),
        ({"surprise": 1}, "surprise"),
    ],
)
def test_unusable_metadata_names_the_path_and_the_cause(path, change, message):
    stored(path, counting((4,)))
    document = json.loads((path / "zarr.json").read_text())
    (path / "zarr.json").write_text(json.dumps(document | change))
    with pytest.raises(sw.ShardwiseError, match=rf"data\.zarr.*{message}"):
        sw.open(path)[...]


@pytest.mark.filterwarnings("ignore:Numcodecs codecs")
def test_a_codec_that_cannot_encode_names_the_path(path):
    codec = {"name": "numcodecs.bz2", "configuration": {"level": 99}}
    array = sw.create_array(path, shape=4, dtype="u1", compressors=codec)
    with pytest.raises(sw.ShardwiseError, match=r"data\.zarr.*cannot encode"):
        array[...] = 1
    assert list(files_in(path)) == ["zarr.json"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"chunks": (4, 4), "shards": (10, 8)}, r"Try shards \(8, 8\) or \(12, 8\)"),
        ({"chunks": (4,)}, "1 lengths for 2 axes"),
        ({"chunks": (0, 4)}, "at least 1"),
        ({"chunks": {"z": 4}}, "no axis 'z'"),
        ({"compressors": "zip"}, "not known"),
        ({"compressors": "zstd:99"}, "level"),
        ({"compressors": {"name": "nonesuch"}}, "nonesuch"),
        ({"fill_value": 300}, "fill_value"),
        ({"dimension_names": ["y"]}, "dimension_names"),
        ({"data": np.zeros(3)}, "data has shape"),
    ],
)
def test_bad_settings_leave_what_is_there(path, settings, message):
    stored(path, counting((4,)))
    before = files_in(path)
    with pytest.raises(ValueError, match=message):
        sw.create_array(path, shape=(20, 20), dtype="u1", overwrite=True, **settings)
    assert files_in(path) == before


def test_overwrite_leaves_nothing_of_the_old_node(path):
    stored(path, counting((8,)), chunks=(2,))
    with pytest.raises(FileExistsError, match="overwrite=True"):
        sw.create_array(path, shape=(8,), dtype="i4")
    sw.create_array(path, shape=(8,), dtype="i4", overwrite=True)
    assert list(files_in(path)) == ["zarr.json"]


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_folder_of_other_files_is_never_used(path, overwrite):
    (path / "thesis").mkdir(parents=True)
    (path / "thesis/draft.txt").write_text("years of work")
    with pytest.raises(FileExistsError, match="not a Zarr"):
        sw.create_array(path, shape=(8,), dtype="i4", overwrite=overwrite)
    with pytest.raises(FileExistsError, match="not a Zarr"):
        sw.create_group(path, overwrite=overwrite)
    assert files_in(path) == {"thesis/draft.txt": b"years of work"}


@pytest.mark.parametrize("opener", [sw.open, zarr.open])
def test_overwrite_spares_the_source_and_what_holds_it(path, opener):
    sw.create_group(path).create_array("a", data=counting((4,)))
    before = files_in(path)
    for target in (path, path / "a"):
        with pytest.raises(ValueError, match="source"):
            sw.create_array(target, data=opener(path / "a"), overwrite=True)
    assert files_in(path) == before


def test_exist_ok_opens_only_the_same_array(path):
    stored(path, counting((8,)), chunks=(2,))
    assert_array_equal(
        sw.create_array(path, shape=8, dtype="i4", exist_ok=True)[...], counting((8,))
    )
    with pytest.raises(FileExistsError, match=r"chunks \(2,\), not \(4,\)"):
        sw.create_array(path, shape=8, dtype="i4", chunks=4, exist_ok=True)
    with pytest.raises(FileExistsError, match="an array"):
        sw.create_group(path, exist_ok=True)
