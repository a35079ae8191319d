import json
import os
import warnings
from fractions import Fraction

import numpy as np
import pytest
import scipy.stats
import xarray as xr
import zarr
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from numpy.testing import assert_allclose, assert_array_equal
from support.ome import axes, counting, multiscale, transforms, valid, write_image, write_label

import shardwise as sw
from shardwise.format.cf import with_mark
from shardwise.format.geometry import whole_box
from shardwise.ome import downsample
from shardwise.ome.downsample import Coarsened
from shardwise.sources.raw_array import RawArray

pytestmark = pytest.mark.filterwarnings("ignore:.*is now an image")

NOISE = np.random.default_rng(0).integers(0, 60_000, (2, 3, 23, 29), "u2")
LABELS = np.random.default_rng(1).choice(np.array([0, 7, 1000], "u4"), (3, 23, 29))


def mean(block):
    if block.dtype.kind == "f":
        return block.mean(dtype="f8")
    return round(Fraction(sum(block.ravel().tolist()), block.size))


def mode(block):
    return scipy.stats.mode(block, axis=None).mode


def by_blocks(values, factors, summary):
    out = np.empty([-(-n // f) for n, f in zip(values.shape, factors, strict=True)], values.dtype)
    for index in np.ndindex(out.shape):
        box = tuple(slice(n * f, (n + 1) * f) for n, f in zip(index, factors, strict=True))
        out[index] = summary(values[box])
    return out


def assert_pyramid(image, values, factors, summary, count):
    levels = [level[0] for level in transforms(image)]
    assert len(levels) == count
    for level in levels:
        assert_array_equal(image[level][...], values, strict=True)
        values = by_blocks(values, factors, summary)


def files_of(folder):
    return {file: file.stat().st_ino for file in folder.rglob("*") if file.is_file()}


@given(st.data(), st.sampled_from(["u1", "i2", "u2", "i4", "u8", "i8", "f4"]), st.booleans())
def test_a_level_matches_exact_arithmetic(tmp_path, monkeypatch, data, dtype, is_label):
    cells = {"min_value": -1e6, "max_value": 1e6} if dtype == "f4" else None
    values = data.draw(arrays(dtype, array_shapes(max_dims=3, max_side=9), elements=cells))
    factors = tuple(data.draw(st.integers(1, 5)) for _ in values.shape)
    monkeypatch.setattr(downsample, "_READ_BYTES", data.draw(st.sampled_from([16, 200, 9999])))
    monkeypatch.setattr(downsample, "_PIECE_BYTES", data.draw(st.sampled_from([1, 64, 9999])))
    values.tofile(tmp_path / "raw")
    parent = RawArray(str(tmp_path / "raw"), 0, values.shape, values.dtype)
    level = Coarsened(parent, factors, "mode" if is_label else "mean")
    box = tuple(slice(data.draw(st.integers(0, n - 1)), n) for n in level.shape)

    def exact_mode(block):
        found, counts = np.unique(block, return_counts=True)
        return found[counts.argmax()]

    expected = by_blocks(values, factors, exact_mode if is_label else mean)
    assert expected[whole_box(level.shape)].shape == level.shape
    if dtype == "f4":
        assert_allclose(level[box], expected[box], rtol=1e-6, atol=1e-6)
    else:
        assert_array_equal(level[box], expected[box], strict=True)


@pytest.mark.parametrize("dtype", ["u1", "u2"])
@pytest.mark.parametrize(
    "factors",
    [(1, 2), (2, 2), (2, 1, 2), (1, 2, 2, 2), (2, 1, 2, 2), (3, 3), (2, 4, 4), (6, 1), (2, 3, 21)],
    ids=str,
)
def test_a_cameras_pixels_are_averaged_exactly(dtype, factors):
    shape = (*(2 * n for n in factors[:-1]), 150 if max(factors) == 2 else 2100)
    values = np.iinfo(dtype).max - np.random.default_rng(0).integers(0, 200, shape, dtype)
    for fine in (values, values[..., ::-1, 1:-1], values[..., 1:, ::2], values[..., ::-1]):
        coarse = Coarsened(fine, factors, "mean").of(fine)
        assert_array_equal(coarse, by_blocks(fine, factors, mean), strict=True)


@pytest.mark.parametrize("coarsen", [3, (1, 1, 3, 3), {"y": 3, "x": 3}])
def test_convert_replaces_the_levels_of_an_image_and_its_label(path, out, coarsen):
    write_image(path, NOISE, "czyx", levels=4, chunks=(1, 1, 8, 8))
    write_label(path, "cells", LABELS, "zyx", levels=2)
    sw.convert(path, out, levels=3, coarsen=coarsen)
    image = valid(out)
    assert_pyramid(image, NOISE, (1, 1, 3, 3), mean, 3)
    assert_pyramid(image["labels/cells"], LABELS, (1, 3, 3), mode, 3)
    assert "3" not in image
    assert transforms(image) == [
        ("0", [1, 1, 0.5, 0.5]),
        ("1", [1, 1, 1.5, 1.5], [0, 0, 0.5, 0.5]),
        ("2", [1, 1, 4.5, 4.5], [0, 0, 2, 2]),
    ]


def test_a_ramp_keeps_its_place_at_every_level(path, out):
    """Each cell holds its own coordinate, so the means show where the coarse cells lie."""
    group = write_image(path, np.tile(10 + 0.5 * np.arange(27.0), (4, 9, 1)), "zyx")
    described = group.attrs["multiscales"]
    shift = {"type": "translation", "translation": [0, 0, 10]}
    described[0]["datasets"][0]["coordinateTransformations"].append(shift)
    group.attrs["multiscales"] = described
    sw.convert(path, out, levels=4, coarsen={"z": 2, "x": 3})
    for level, scale, translation in transforms(valid(out)):
        row = valid(out)[level][0, 0]
        assert_allclose(row, translation[2] + scale[2] * np.arange(len(row)))
    assert [scale[0] for _, scale, _ in transforms(valid(out))] == [1, 2, 4, 4]


def test_convert_makes_an_image_of_a_bare_array(tmp_path, out):
    np.save(tmp_path / "a.npy", counting((3, 1100)))
    sw.convert(tmp_path / "a.npy", out, levels="auto")
    assert_pyramid(valid(out), counting((3, 1100)), (2, 2), mean, 3)


def test_ome_zarr_06_stays_06(path, out):
    names = [{"name": name, "type": "space"} for name in "yx"]
    step = {"type": "scale", "scale": [2, 2], "input": {"path": "s0"}, "output": {"name": "here"}}
    described = {
        "coordinateSystems": [{"name": "here", "axes": names}],
        "datasets": [{"path": "s0", "coordinateTransformations": [step]}],
    }
    group = sw.create_group(
        path, attributes={"ome": {"version": "0.6", "multiscales": [described]}}
    )
    group.create_array("s0", data=NOISE[0, 0], dimension_names=["y", "x"])
    sw.convert(path, out, levels=2)
    (step,) = multiscale(sw.open(out))["datasets"][1]["coordinateTransformations"]
    assert (step["input"], step["output"]) == ({"path": "s1"}, {"name": "here"})
    assert [part[part["type"]] for part in step["transformations"]] == [[4, 4], [1, 1]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"levels": 0}, "levels is 0"),
        ({"levels": 10**9}, "from 1 to 64"),
        ({"levels": 2.5}, "levels is 2.5"),
        ({"levels": np.array([2, 2])}, "levels is array"),
        ({"coarsen": 1}, "at least 2"),
        ({"coarsen": 0}, "at least 1"),
        ({"coarsen": 1.5}, "whole numbers"),
        ({"coarsen": (2, 2)}, "2 lengths for 4 axes"),
        ({"coarsen": {"w": 2}}, "no axis 'w'"),
        ({"coarsen": {"c": 2}}, "counts channels"),
        ({"labels": True}, "labels are integers"),
    ],
)
def test_bad_arguments_change_nothing(path, arguments, message):
    sw.create_array(path, data=NOISE.astype("f4"))
    before = files_of(path)
    with pytest.raises(ValueError, match=message):
        sw.build_pyramid(path, **{"levels": 2} | arguments)
    assert files_of(path) == before


def test_a_bare_array_becomes_an_image_without_a_copy(path):
    array = sw.create_array(path, data=NOISE, chunks=(1, 1, 8, 8), attributes={"model": "n2v"})
    shards = set(files_of(path / "c").values())
    with pytest.warns(UserWarning, match="its array is at"):
        image = sw.build_pyramid(array, levels=3)
    assert_pyramid(valid(path), NOISE, (1, 1, 2, 2), mean, 3)
    assert set(files_of(path / "0/c").values()) == shards
    assert image["0"].attrs["model"] == "n2v"
    assert_array_equal(array[...], NOISE)
    assert os.listdir(path.parent) == [path.name]
    assert not list(path.rglob(".*"))


def test_a_move_that_was_cut_short_is_finished(path):
    sw.create_array(f"{path}.shardwise-moving/0", data=NOISE)
    sw.build_pyramid(path, levels=2)
    assert_pyramid(valid(path), NOISE, (1, 1, 2, 2), mean, 2)


@pytest.mark.parametrize(
    ("name", "has_group", "given"),
    [("0", False, ""), ("0", False, "0"), ("0", True, "0"), ("prediction", True, "")],
)
def test_an_array_in_a_folder_or_a_plain_group_stays_where_it_is(path, name, has_group, given):
    if has_group:
        sw.create_group(path, attributes={"by": "us"})
    sw.create_array(path / name, data=NOISE)
    assert ("by" in sw.build_pyramid(path / given, levels=2).attrs) == has_group
    assert transforms(valid(path))[0][0] == name
    assert_pyramid(valid(path), NOISE, (1, 1, 2, 2), mean, 2)


@pytest.mark.parametrize(
    ("names", "types"),
    [
        (("time", "lat", "lon"), "time space space"),
        (("class", "y", "x"), "channel space space"),
        (("S", "C", "Y", "X"), "time channel space space"),
        (("c", "depth", "row", "column"), "channel space space space"),
        (("t", None, None, None), "time space space space"),
        (("t", "z", "y", "x"), "time space space space"),
    ],
)
def test_dimension_names_become_axes(path, names, types):
    sw.create_array(path, data=counting((4,) * len(names)), dimension_names=names)
    sw.build_pyramid(path, levels=2)
    assert [axis["type"] for axis in multiscale(valid(path))["axes"]] == types.split()


def test_what_cannot_become_an_image_says_why(tmp_path):
    sw.create_array(tmp_path / "last", data=NOISE[0], dimension_names=["y", "x", "c"])
    sw.create_array(tmp_path / "line", data=NOISE[0, 0, 0])
    write_image(tmp_path / "old", NOISE, "czyx")
    dataset = xr.Dataset({"a": (("y", "x"), NOISE[0, 0])}, {"y": range(23)})
    with warnings.catch_warnings(action="ignore"):
        dataset.to_zarr(tmp_path / "dataset")
    before = files_of(tmp_path)
    for name, message in [
        ("last", "in the order"),
        ("line", "has 1 axes"),
        ("old", "Zarr v2"),
        ("dataset", "Name one of its arrays: a, y"),
        ("dataset/a", "variable of the dataset"),
        ("absent", "no Zarr array or group"),
    ]:
        with pytest.raises(sw.ShardwiseError, match=message):
            sw.build_pyramid(tmp_path / name)
    assert files_of(tmp_path) == before


def test_a_prediction_of_labels_takes_the_mode(path):
    sw.create_array(path, data=LABELS)
    sw.build_pyramid(path, levels=2, labels=True)
    assert_pyramid(valid(path), LABELS, (1, 2, 2), mode, 2)


def test_an_array_under_labels_follows_its_image(path, out):
    write_image(path, NOISE, "czyx")
    sw.convert(path, out, levels=3, coarsen=3)
    sw.create_array(out / "labels/cells", data=LABELS)
    sw.build_pyramid(out / "labels/cells")
    image = valid(out)
    assert image["labels"].attrs["ome"]["labels"] == ["cells"]
    assert axes(image["labels/cells"]) == axes(image)[1:]
    assert transforms(image["labels/cells"])[1] == ("1", [1, 1.5, 1.5], [0, 0.5, 0.5])
    assert_pyramid(image["labels/cells"], LABELS, (1, 3, 3), mode, 3)


def test_levels_are_replaced_only_with_overwrite(path):
    sw.create_array(path / "0", data=NOISE)
    sw.build_pyramid(path, levels=4)
    with pytest.raises(FileExistsError, match="overwrite"):
        sw.build_pyramid(path, levels=2)
    sw.open(path / "0", "r+")[...] = 0
    sw.build_pyramid(path, levels=2, coarsen=3, overwrite=True)
    assert_pyramid(valid(path), 0 * NOISE, (1, 1, 3, 3), mean, 2)
    assert sorted(os.listdir(path)) == ["0", "1", "zarr.json"]


@pytest.mark.parametrize("kind", ["array", "notes"])
def test_what_is_no_level_is_never_replaced(path, kind):
    sw.create_group(path).create_array("0", data=NOISE)
    if kind == "array":
        sw.create_array(path / "1", data=LABELS)
    else:
        (path / "1").mkdir()
        (path / "1/notes.txt").write_text("mine")
    before = files_of(path)
    with pytest.raises(FileExistsError, match="1"):
        sw.build_pyramid(path, levels=2, overwrite=True)
    assert files_of(path) == before


def test_an_interrupted_job_leaves_a_valid_image_and_resumes(path, monkeypatch):
    sw.create_array(path / "0", data=NOISE)
    read, shapes = Coarsened.__getitem__, []

    def fail_once_at_level_two(level, box):
        shapes.append(level.shape)
        if len(shapes) == 2:
            raise KeyboardInterrupt
        return read(level, box)

    monkeypatch.setattr(Coarsened, "__getitem__", fail_once_at_level_two)
    with pytest.raises(KeyboardInterrupt):
        sw.build_pyramid(path, levels=3)
    assert len(multiscale(sw.open(path))["datasets"]) == 1
    with pytest.raises(FileExistsError, match="unfinished"):
        sw.build_pyramid(path, levels=3)
    with pytest.raises(ValueError, match="different levels"):
        sw.build_pyramid(path, levels=3, labels=True, resume=True)
    sw.build_pyramid(path, levels=3, resume=True)
    assert shapes == [(2, 3, 12, 15), (2, 3, 6, 8), (2, 3, 6, 8)]
    assert_pyramid(valid(path), NOISE, (1, 1, 2, 2), mean, 3)


def test_a_sparse_image_costs_only_what_it_holds(path):
    array = sw.create_array(path / "0", shape=(10**6, 10**6), dtype="u2", chunks=(256, 256))
    array[500_000:500_008, :8] = 8
    image = sw.build_pyramid(path, levels=4)
    assert image["3"][62_499:62_502, 0].tolist() == [0, 8, 0]


def test_consolidated_metadata_above_learns_of_the_levels(path):
    root = sw.create_group(path)
    root.create_array("a", data=NOISE)
    with warnings.catch_warnings(action="ignore"):
        zarr.consolidate_metadata(path)
    sw.build_pyramid(path / "a", levels=2)
    catalog = json.loads((path / "zarr.json").read_text())["consolidated_metadata"]["metadata"]
    assert list(catalog) == ["a", "a/0", "a/1"]
    assert_pyramid(valid(path)["a"], NOISE, (1, 1, 2, 2), mean, 2)


def test_in_an_object_store(s3):
    sw.create_array(f"{s3.url}/0", data=NOISE, storage_options=s3.options)
    image = sw.build_pyramid(s3.url, levels=2, storage_options=s3.options)
    assert_pyramid(image, NOISE, (1, 1, 2, 2), mean, 2)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_real_plate_in_place(test_data, out):
    sw.convert(test_data / "data/microscopy/plate_ones_mip.zarr", out, fsync=False)
    sw.build_pyramid(out, levels=2, coarsen=4, overwrite=True, fsync=False)
    image = valid(out)["B/03/0"]
    assert image["1"].shape == (2, 1, 270, 320)
    label = image["labels/organoids"]
    blocks = label["0"][0].reshape(270, 4, 320, 4)
    assert_array_equal(label["1"][0], scipy.stats.mode(blocks, axis=(1, 3)).mode)


@pytest.mark.parametrize("dtype", ["u8", "i8"])
def test_means_of_64_bit_integers_are_exact(path, dtype):
    limits = np.iinfo(dtype)
    values = np.random.default_rng(0).integers(limits.min, limits.max, (100, 6), dtype)
    values[:2] = [[limits.min], [limits.max]]
    sw.create_array(path / "0", data=values)
    means = sw.build_pyramid(path, levels=2, coarsen=(1, 6))["1"][:, 0]
    assert means.tolist() == [round(Fraction(sum(row), 6)) for row in values.tolist()]


def test_levels_keep_the_packing_of_the_full_resolution(path, out):
    packing = {"scale_factor": 0.5, "add_offset": 273, "units": "K"}
    sw.create_array(path / "0", data=counting((8, 8)), attributes=packing | {"note": "large"})
    assert dict(sw.convert(path / "0", out, levels=3)["2"].attrs) == packing
    assert dict(sw.build_pyramid(path, levels=3)["2"].attrs) == packing


@pytest.mark.parametrize(
    ("dtype", "mark"),
    [("i2", -9999), ("u1", 255), ("i8", -1), ("u8", 0), ("f4", -9999), ("f4", np.nan)],
)
def test_means_leave_out_missing_cells(path, out, dtype, mark):
    rng = np.random.default_rng(0)
    values = np.ma.array(rng.integers(1, 200, (20, 22)), mask=rng.random((20, 22)) < 0.6)
    cells, attributes = (
        values.astype(dtype).filled(mark),
        with_mark({}, np.array(mark, dtype)),
    )
    sw.create_array(path, data=cells, attributes=attributes)
    means = values.reshape(10, 2, 11, 2).mean(axis=(1, 3))
    assert means.mask.any()
    expected = (means if dtype == "f4" else means.round()).astype(dtype).filled(mark)
    assert_array_equal(sw.convert(path, out, levels=2)["1"][...], expected, strict=True)
    assert_array_equal(sw.build_pyramid(path, levels=2)["1"][...], expected, strict=True)


@pytest.mark.parametrize(("dtype", "expected"), [("i2", 1), ("f4", np.float32(1e-45))])
def test_a_mean_never_becomes_the_mark_of_a_missing_cell(path, dtype, expected):
    sw.create_array(path, data=np.array([[-3, 3], [0, 0]], dtype), attributes={"missing_value": 0})
    assert sw.build_pyramid(path, levels=2)["1"][0, 0] == expected
