"""Whole datasets through the command, as a facility would convert them."""

import os
import shutil
import warnings
from pathlib import Path

import iris_sample_data
import numpy as np
import pytest
import xarray
import zarr
from numpy.testing import assert_array_equal
from ome_zarr_models import open_ome_zarr
from support.arrays import assert_everyone_reads, counting, files_in, stored
from support.commands import shardwise

import shardwise as sw

NETCDF = sorted(Path(iris_sample_data.path).rglob("*.nc"))


def convert(*arguments):
    outcome = shardwise("convert", *arguments)
    assert outcome.code == 0, outcome.err
    return outcome


def convert_and_verify(source, target, *flags):
    convert(source, target, *flags)
    outcome = shardwise("verify", target, "--against", source)
    assert outcome.code == 0, outcome.out + outcome.err


def arrays_in(path):
    members = zarr.open_group(path, mode="r").members(max_depth=None)
    return {name: node for name, node in members if isinstance(node, zarr.Array)}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name", ["6001240_labels_v0.5", "plate_ones", "plate_ones_mip", "tubhiswt4D_sub"]
)
def test_public_microscopy_converts_with_no_flags(test_data, path, name):
    source = test_data / "data" / "microscopy" / f"{name}.zarr"
    convert_and_verify(source, path)
    assert open_ome_zarr(zarr.open_group(path, mode="r")).ome_zarr_version == "0.5"
    ours = arrays_in(path)
    assert ours
    for key, array in ours.items():
        assert_array_equal(array[...], sw.open(source / key)[...])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("source", NETCDF, ids=lambda source: source.name)
def test_public_netcdf_converts_with_no_flags(path, source):
    convert_and_verify(source, path)
    with xarray.open_dataset(source) as expected:
        xarray.testing.assert_equal(
            xarray.open_zarr(path, consolidated=True, chunks=None), expected
        )


def write_plate(path, wells, plane):
    """OME-Zarr 0.4, whose level 0 has 5,000 chunks in each well."""
    root = zarr.create_group(path, zarr_format=2)
    root.attrs["plate"] = {
        "version": "0.4",
        "rows": [{"name": "A"}],
        "columns": [{"name": str(n)} for n in range(wells)],
        "wells": [{"path": f"A/{n}", "rowIndex": 0, "columnIndex": n} for n in range(wells)],
    }
    axes = [{"name": "c", "type": "channel"}, *({"name": n, "type": "space"} for n in "zyx")]
    level = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [1.0] * 4}]}
    for n in range(wells):
        well = root.require_group("A").create_group(str(n))
        well.attrs["well"] = {"version": "0.4", "images": [{"path": "0"}]}
        image = well.create_group("0")
        image.attrs["multiscales"] = [{"version": "0.4", "axes": axes, "datasets": [level]}]
        shape = (2, 25, *plane.shape)
        image.create_array("0", shape=shape, chunks=(1, 1, 8, 8), dtype="u2", compressors=None)
        for y, x in np.ndindex(10, 10):
            first = path / f"A/{n}/0/0/0.0.{y}.{x}"
            first.write_bytes((plane[8 * y : 8 * y + 8, 8 * x : 8 * x + 8] + n).tobytes())
            for c, z in list(np.ndindex(2, 25))[1:]:
                os.link(first, f"{first.parent}/{c}.{z}.{y}.{x}")


@pytest.mark.filterwarnings("ignore:.version. field")
def test_a_plate_of_20000_files_ends_with_100_times_fewer(tmp_path, path):
    plane = counting((80, 80), "u2")
    write_plate(source := tmp_path / "plate.zarr", 4, plane)
    convert(source, path)
    before = sum(len(names) for _, _, names in os.walk(source))
    assert before > 20_000
    assert 100 * len(files_in(path)) <= before
    assert type(open_ome_zarr(zarr.open_group(path, mode="r"))).__name__ == "HCS"
    for n in range(4):
        assert_everyone_reads(path / f"A/{n}/0/0", np.broadcast_to(plane + n, (2, 25, 80, 80)))


@pytest.fixture
def group(tmp_path):
    group = zarr.create_group(tmp_path / "My Source.ZARR", attributes={"who": "me"})
    group.create_array("a", data=counting((40, 60)), chunks=(5, 5), dimension_names=("y", "x"))
    group.create_array("b/c", data=counting((7,)), chunks=(2,))
    return tmp_path / "My Source.ZARR"


def test_other_files_are_carried_or_reported_and_strays_ignored(group, path):
    large = np.random.default_rng(0).bytes(9 << 20)
    carried = {"README.txt": b"hello", "OME/METADATA.ome.xml": large, "a/empty": b""}
    strays = dict.fromkeys([".DS_Store", "a/c/Thumbs.db", "a/c/0/._0"], b"x")
    for key, data in (carried | strays | {"a/c/0/notes": b"x", "a/c/0/99": b"x"}).items():
        (group / key).parent.mkdir(exist_ok=True)
        (group / key).write_bytes(data)
    before = files_in(group)
    with warnings.catch_warnings(action="default"):
        outcome = convert(f"{group}/", f"{path}/")
    assert outcome.err.endswith(f"left out: {group}/a/c/0/99, {group}/a/c/0/notes.\n")
    assert carried.items() <= files_in(path).items()
    assert not strays.keys() & files_in(path).keys()
    assert zarr.open_group(path, mode="r").attrs["who"] == "me"
    assert files_in(group) == before


def test_statistics_are_left_out_and_can_be_built_again(group, path):
    sw.build_stats(group / "a", over=[("y", "x")])
    zarr.open_group(group).create_array("a_stats_of_mine", data=counting((3,)))
    with warnings.catch_warnings(action="always"):
        assert "a_stats. Build them" in convert(group, path).err
        assert shardwise("verify", path, "--against", group).code == 0
    assert sorted(arrays_in(path)) == ["a", "a_stats_of_mine", "b/c"]
    assert sw.build_stats(path / "a", over=[("y", "x")]).max() == counting((40, 60)).max()


def test_a_link_that_leads_nowhere_is_not_taken_for_absent_chunks(tmp_path, group, path):
    shutil.rmtree(group / "a/c/3")
    (group / "a/c/3").symlink_to(tmp_path / "unmounted")
    outcome = shardwise("convert", group, path)
    assert outcome.code == 1
    assert "a/c/3" in outcome.err


def test_a_dry_run_prints_the_plan_and_writes_nothing(tmp_path, group, path):
    out = convert(group, path, "--chunks", "keep", "--compressor", "keep", "--dry-run").out
    assert "(5, 5)" in out
    assert "2 arrays: zstd:0; copied without decoding." in out
    assert os.listdir(tmp_path) == [group.name]


@pytest.mark.parametrize(
    ("flags", "chunks", "shards"),
    [
        (["--chunks", "10x20", "--shards", "(20, 60)"], (10, 20), (20, 60)),
        (["--chunks", "y=4,x=6", "--shards", "None"], (4, 6), None),
        (["--chunks", "KEEP", "--writes", "y=10,x=30"], (5, 5), (10, 30)),
        (["--chunks", "1,60", "--reads", "y=1,x=60", "--max-files", "6"], (1, 60), (40, 60)),
    ],
)
def test_flags_reach_the_arrays_that_they_fit(group, path, flags, chunks, shards):
    convert_and_verify(group, path, *flags, "--compressor", "gzip:1", "--memory", "0.5 GiB")
    theirs = zarr.open_array(path / "a", mode="r")
    assert (theirs.chunks, theirs.shards, theirs.compressors[0].level) == (chunks, shards, 1)
    assert_everyone_reads(path / "b/c", counting((7,)))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--levels", "many"], "--levels"),
        (["--chunks", "big"], "--chunks"),
        (["--max-files", "2"], "files"),
        (["--target-option", "region=here"], "local"),
        (["--scheduler", "tcp://127.0.0.1:notaport"], "scheduler"),
    ],
)
def test_wrong_usage_is_one_message(group, path, flags, message):
    code, _, err = shardwise("convert", group, path, *flags)
    assert (code, len(err.splitlines())) == (2, 1)
    assert message in err
    assert not path.exists()


def test_an_image_with_levels_becomes_one_ozx_file(tmp_path):
    values = counting((90, 120), "u2")
    stored(tmp_path / "image", values, dimension_names=("y", "x"))
    convert(tmp_path / "image", tmp_path / "image.ozx", "--levels", "3", "--coarsen", "3")
    image = zarr.open_group(zarr.storage.ZipStore(tmp_path / "image.ozx", mode="r"), mode="r")
    assert open_ome_zarr(image).ome_zarr_version == "0.5"
    assert_array_equal(image["0"][...], values)
    assert np.abs(image["1"][...] - values.reshape(30, 3, 40, 3).mean(axis=(1, 3))).max() <= 0.5
    assert image["2"].shape == (10, 14)


def test_levels_of_a_sparse_image_cost_only_its_chunks(tmp_path, path):
    source = sw.create_array(tmp_path / "vast", shape=(2**24, 2**24), dtype="u1", chunks=(64, 64))
    source[9_000_000:9_000_016, 32:48] = 8
    image = sw.convert(source, path, levels=4, coarsen=2, fsync=False)
    assert_array_equal(image["3"][1_125_000:1_125_003, 4:6], [[8, 8], [8, 8], [0, 0]])


def test_storage_options_reach_each_side(group, path, s3):
    options = [f"{name}={value}" for name, value in s3.options.items()]
    convert(group, s3.url, *(f"--target-option={option}" for option in options))
    convert(s3.url, path, *(f"--source-option={option}" for option in options))
    assert_everyone_reads(path / "a", counting((40, 60)))
