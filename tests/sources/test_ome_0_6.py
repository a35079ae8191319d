"""OME-Zarr 0.6, whose axes belong to named coordinate systems."""

import numpy as np
import pytest

import shardwise as sw
from shardwise.format import ome


def system(name, axes, unit="millimeter"):
    return {"name": name, "axes": [{"name": n, "type": "space", "unit": unit} for n in axes]}


OWN = system("own", "yx", "micrometer")


def image(path, systems=(OWN,), output="own"):
    step = {"type": "scale", "scale": [0.5, 0.5], "input": {"path": "0"}}
    level = {"path": "0", "coordinateTransformations": [step | {"output": {"name": output}}]}
    entry = {"coordinateSystems": list(systems), "datasets": [level]}
    group = sw.create_group(path, attributes={"ome": {"version": "0.6", "multiscales": [entry]}})
    group.create_array("0", data=np.ones((16, 16), "u2"), dimension_names=("y", "x"))


def keys_of(path):
    return sw.open(path).attrs["ome"]


def assert_label_of_0_6(path):
    assert keys_of(path / "labels") == {"version": "0.6", "labels": ["cells"]}
    [entry] = (keys := keys_of(path / "labels/cells"))["multiscales"]
    assert (keys["version"], entry["coordinateSystems"]) == ("0.6", [OWN])
    assert "axes" not in entry
    [step] = entry["datasets"][0]["coordinateTransformations"]
    ends = {"input": {"path": "0"}, "output": {"name": "own"}}
    assert step == {"type": "scale", "scale": [0.5, 0.5]} | ends


@pytest.mark.parametrize("other", [system("stage", "vu"), system("atlas", "zyx")])
def test_the_axes_are_those_of_the_system_that_the_levels_name(path, other):
    image(path, [other, OWN])
    sw.build_pyramid(path, levels=2)
    assert [level.shape for level in sw.open_levels(path)] == [(16, 16), (8, 8)]
    assert list(ome.read_image(sw.open(path).attrs, "").axes) == OWN["axes"]


def test_levels_that_name_no_listed_system_are_refused(path):
    image(path, [system("stage", "vu"), OWN], output="typo")
    with pytest.raises(sw.ShardwiseError, match="'typo' is none of the coordinate systems"):
        sw.open_levels(path)


def test_a_new_label_has_the_version_of_its_image(path):
    image(path, [system("atlas", "zyx"), OWN])
    sw.create_array(path / "labels/cells/0", data=np.ones((16, 16), "u1"))
    sw.build_pyramid(path / "labels/cells")
    assert_label_of_0_6(path)


def test_a_new_field_has_the_version_of_its_well(path):
    well = {"version": "0.6", "well": {"images": [{"path": "0"}]}}
    sw.create_group(path, attributes={"ome": well})
    sw.create_array(path / "0/0", data=np.ones((16, 16), "u1"), dimension_names=("y", "x"))
    sw.build_pyramid(path / "0", levels=2)
    assert keys_of(path / "0")["version"] == "0.6"
    assert len(sw.open_levels(path / "0")) == 2


def test_a_conversion_makes_the_versions_agree(tmp_path, path):
    image(source := tmp_path / "source")
    old = ome.dump_image(ome.Image(tuple(OWN["axes"]), (ome.Level("0", (0.5, 0.5), ()),)))
    sw.create_group(source / "labels", attributes={"labels": ["cells"]})
    label = sw.create_group(source / "labels/cells", attributes={"ome": old})
    label.create_array("0", data=np.ones((16, 16), "u1"))
    with pytest.warns(UserWarning, match="version is now that of the group above"):
        sw.convert(source, path)
    assert_label_of_0_6(path)


def test_what_is_converted_into_a_hierarchy_takes_its_version(path):
    image(path)
    mask = sw.open_source(np.ones((16, 16), "u1"), axes="yx", scale={"y": 0.5, "x": 0.5})
    sw.convert(mask, path / "labels/cells", levels=1)
    assert keys_of(path / "labels/cells")["version"] == "0.6"
    sw.build_pyramid(path / "labels/cells")
    assert_label_of_0_6(path)


def test_a_streamed_field_has_the_version_of_its_well(path):
    sw.create_group(path, attributes={"ome": {"version": "0.6", "well": {"images": []}}})
    shape = {"t": None, "y": 4, "x": 4}
    for resume in (False, True):
        with sw.ImageStream(path / "0", shape=shape, dtype="u1", levels=2, resume=resume) as stream:
            stream.append(np.ones((4, 4), "u1"))
    assert keys_of(path / "0")["version"] == "0.6"
    assert [level.shape for level in sw.open_levels(path / "0")] == [(2, 4, 4), (2, 2, 2)]


def test_a_later_version_within_an_earlier_one_is_warned_of(tmp_path, path):
    image(tmp_path / "later")
    sw.convert(np.ones((16, 16), "u2"), path, levels=1)
    with pytest.warns(UserWarning, match=r"stays OME-Zarr 0\.6, within a hierarchy of 0\.5"):
        sw.convert(tmp_path / "later", path / "labels/cells")
