import json
import os
import shutil
import zipfile

import numpy as np
import pytest
import tifffile
import xarray as xr
import zarr
from hypothesis import given
from hypothesis import strategies as st
from support.arrays import counting, layouts, scratch, stored
from support.commands import shardwise
from support.processes import peak_memory

import shardwise as sw
from shardwise.engine.list_shards import list_array

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

VALUES = counting((10, 12))
LAYOUT = {"chunks": (2, 3), "shards": (4, 6)}


def flip_chunk(file, slot):
    shard = bytearray(file.read_bytes())
    offset, length = np.frombuffer(shard[-4 * 16 - 4 : -4], "<u8").reshape(4, 2)[slot].tolist()
    shard[offset + length // 2] ^= 1
    file.write_bytes(shard)


def places(findings):
    return [(finding.path, finding.chunk) for finding in findings]


@pytest.fixture
def plate(path):
    group = sw.create_group(path, fsync=False)
    for name in ("A/0", "A/1", "B/0"):
        group.create_array(name, data=VALUES, **LAYOUT)
    return path


def test_whole_data(plate):
    assert shardwise("verify", plate) == (
        0,
        "Checked 60 chunks in 18 files of 3 arrays.\nFound no damage.\n",
        "",
    )


def test_each_damaged_shard_chunk_and_document_is_listed(plate):
    flip_chunk(plate / "A/0/c/1/1", 0)
    flip_chunk(plate / "A/0/c/1/1", 3)
    os.truncate(plate / "A/0/c/2/0", 80)
    os.truncate(plate / "A/1/zarr.json", 80)
    (plate / "B/0/c/0/0").write_bytes(b"")
    (plate / "B/0/c/0/1").unlink()
    (plate / "B/0/c/0/1").symlink_to("nowhere")
    assert places(sw.verify(plate).damaged) == [
        ("A/0/c/1/1", (2, 2)),
        ("A/0/c/1/1", (3, 3)),
        ("A/0/c/2/0", None),
        ("A/1", None),
        ("B/0/c/0/0", None),
        ("B/0/c/0/1", None),
    ]
    outcome = shardwise("verify", plate)
    assert outcome.code == 1
    assert "Damaged: A/0/c/1/1, chunk (3, 3): " in outcome.out


@pytest.mark.parametrize(
    "unknown", [{"codecs": [{"name": "bytes"}, {"name": "jpegxl"}]}, {"data_type": "bfloat16"}]
)
def test_an_unsupported_array_is_neither_damaged_nor_passed(plate, tmp_path, unknown):
    source, file = shutil.copytree(plate, tmp_path / "source"), plate / "A/1/zarr.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | unknown))
    report = sw.verify(plate, against=source)
    assert (report.damaged, report.different, report.compared) == ([], [], 2)
    assert places(report.unchecked) == [("A/1", None)]
    outcome = shardwise("verify", plate)
    assert (outcome.code, outcome.out.startswith("Not checked: A/1: ")) == (1, True)
    assert outcome.out.endswith("Found no damage, but could not check 1 path.\n")


def test_leftovers_are_listed_and_are_no_damage(plate):
    names = ["A/0/c/0/0.__lock", "B/0/c/0/1.a1b2.__tmp", "zarr.json.__lock"]
    for name in [*names, "A/.DS_Store", "notes.txt"]:
        (plate / name).touch()
    report = sw.verify(plate)
    assert (report.ok, report.leftovers) == (True, names)
    assert "temporary file: zarr.json.__lock" in shardwise("verify", plate).out


def test_lost_metadata_and_unfinished_jobs(plate):
    (plate / "A/1/zarr.json").unlink()
    (plate / "B/.shardwise-job.json").write_text("{}")
    assert places(sw.verify(plate).damaged) == [("A/1", None), ("B", None)]
    outcome = shardwise("verify", plate / "C")
    assert (outcome.code, "no Zarr array or group" in outcome.err) == (1, True)


@pytest.mark.parametrize("separator", [".", "/"])
@pytest.mark.parametrize(("name", "key"), [("v2", ".zarray"), ("default", "zarr.json")])
def test_lost_metadata_under_any_kind_of_chunk_key(path, name, key, separator):
    group = zarr.create_group(path, zarr_format=2 if name == "v2" else 3)
    encoding = {"name": name, "separator": separator}
    group.create_array("0", data=VALUES, chunks=(5, 6), chunk_key_encoding=encoding)
    (path / "0" / key).unlink()
    assert places(sw.verify(path).damaged) == [("0", None)]


def test_a_broken_group_does_not_make_consolidated_metadata_seem_stale(plate):
    zarr.consolidate_metadata(plate)
    (plate / "A/zarr.json").write_text("{")
    assert places(sw.verify(plate).damaged) == [("A", None)]


def test_arrays_below_a_folder_without_metadata_are_checked(plate):
    (plate / "B/zarr.json").unlink()
    flip_chunk(plate / "B/0/c/0/0", 0)
    assert places(sw.verify(plate).damaged) == [("B/0/c/0/0", (0, 0))]


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_stale_consolidated_metadata(path, zarr_format):
    group = zarr.create_group(path, zarr_format=zarr_format)
    array = group.create_array("g/a", data=VALUES, attributes={"gap": float("nan")})
    zarr.consolidate_metadata(path)
    assert sw.verify(path)
    array.append(VALUES)
    assert "out of date for 'g/a'" in str(sw.verify(path))


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_an_unsharded_array_of_another_tool(path, zarr_format):
    zarr.create_array(path, data=VALUES, chunks=(4, 5), zarr_format=zarr_format)
    assert "without checksums" in str(sw.verify(path))
    key = "2.1" if zarr_format == 2 else "c/2/1"
    os.truncate(path / key, 20)
    assert places(sw.verify(path).damaged) == [(key, (2, 1))]


@pytest.mark.filterwarnings("ignore:.*cannot be listed")
def test_archives_buckets_and_web_servers(plate, http_server, s3):
    zarr.consolidate_metadata(plate)
    flip_chunk(plate / "B/0/c/0/0", 1)
    archive = shutil.make_archive(plate, "zip", plate)
    for file in filter(os.path.isfile, plate.rglob("*")):
        s3.obstore().put(str(file.relative_to(plate)), file)
    for report in (
        sw.verify(archive),
        sw.verify(http_server.url_of(plate)),
        sw.verify(s3.url, storage_options=s3.options),
    ):
        assert (places(report.damaged), report.chunks) == ([("B/0/c/0/0", (0, 1))], 60)


@given(layouts(min_side=1), st.data())
def test_any_changed_value_is_found(layout, data):
    shape, chunks, shards = layout
    values = counting(shape)
    cell = tuple(data.draw(st.integers(0, length - 1)) for length in shape)
    with scratch() as path:
        source = zarr.create_array({}, data=values, chunks=tuple(-(-n // 2) for n in shape))
        array = stored(path, values, chunks=chunks, shards=shards)
        assert sw.verify(path, against=source)
        array[cell] = data.draw(st.sampled_from([0, -1]))
        [finding] = sw.verify(array, against=source).different
    assert finding.reason.startswith(
        f"1 of its {values.size:,} values differ; the first, at {cell}"
    )


@pytest.mark.filterwarnings("ignore:The data type")
@pytest.mark.parametrize(
    ("values", "other"),
    [
        (np.array([np.nan, 1], "f4"), 0),
        (np.array([complex(np.nan, 1), 1]), complex(np.nan, 2)),
        (np.array(["NaT", "2020"], "M8[s]"), np.datetime64("1999")),
        (np.array([(np.nan, 1), (2, 3)], "f4,i2"), (np.nan, 2)),
        (np.array(["a", "bc"], "T"), "b"),
        (np.array([2**62, 1]), 2**62 + 1),
    ],
)
def test_nan_equals_nan_and_nothing_else(tmp_path, values, other):
    source, copy = (stored(tmp_path / name, values) for name in "ab")
    assert sw.verify(copy, against=source)
    copy[0] = np.array(other, values.dtype)
    assert not sw.verify(copy, against=source)


def test_arrays_that_are_missing_or_of_another_form(plate, tmp_path):
    copy = sw.open(shutil.copytree(plate, tmp_path / "copy"), "r+")
    copy.create_array("extra", data=VALUES)
    assert sw.verify(copy, against=plate).compared == 3
    shutil.rmtree(tmp_path / "copy/A/0")
    copy["A/1"].resize((9, 12))
    copy.create_array("B/0", data=VALUES.astype("f4"), overwrite=True)
    outcome = shardwise("verify", tmp_path / "copy", "--against", plate)
    assert outcome.code == 1
    for text in (
        "A/0: the source has this",
        "A/1: its shape is (9, 12)",
        "B/0: its type is float32",
    ):
        assert f"Different: {text}" in outcome.out


@pytest.mark.parametrize("kind", ["tif", "npy", "nc", "zarr"])
def test_a_conversion_equals_its_source_until_that_changes(tmp_path, path, kind):
    source, values = tmp_path / f"source.{kind}", counting((40, 50), "u2")
    save = {
        "tif": lambda: tifffile.imwrite(source, values),
        "npy": lambda: np.save(source, values),
        "nc": lambda: xr.Dataset({"t": (("y", "x"), values)}).to_netcdf(source),
        "zarr": lambda: zarr.create_array(source, data=values, zarr_format=2, overwrite=True),
    }[kind]
    save()
    sw.convert(source, path, levels=None if kind == "nc" else 3)
    assert shardwise("verify", path, "--against", source).code == 0
    values[7, 8] = 0
    source.unlink() if source.is_file() else None
    save()
    assert "at (7, 8), is 359, and the source has 0" in str(sw.verify(path, against=source))


def test_a_sparse_petabyte_costs_only_what_it_stores(tmp_path):
    settings = {"shape": (100_000,) * 3, "dtype": "u1", "fsync": False}
    source = sw.create_array(tmp_path / "a", chunks=(50, 50, 50), shards=None, **settings)
    copy = sw.create_array(tmp_path / "b", chunks=(64,) * 3, shards=(2048,) * 3, **settings)
    source[99_999, 5, 70_000] = copy[99_999, 5, 70_000] = 1
    assert sw.verify(copy, against=source).chunks == 1
    source[50_000, 50_000, 3], copy[7, 7, 7] = 2, 3
    assert sw.verify(copy, against=source).different[0].reason.startswith("2 of its")


def test_memory_does_not_grow_with_the_shard(path):
    values = np.broadcast_to(np.uint8(1), (512, 1024, 1024))
    stored(path, values, chunks=(64, 64, 64), shards=values.shape)
    code = "import sys, shardwise as sw; assert sw.verify(sys.argv[1], against=sys.argv[1])"
    assert peak_memory(code, path) < 200e6


def test_levels_are_compared_unless_the_pyramid_was_rebuilt(tmp_path, path):
    source = tmp_path / "source"
    sw.convert(stored(tmp_path / "array", counting((40, 50))), source, levels=3)
    sw.convert(source, path)
    sw.open(path, "r+")["1"][0, 0] = -1
    assert places(sw.verify(path, against=source).different) == [("1", None)]
    sw.convert(source, path, levels=2, coarsen=3, overwrite=True)
    report = sw.verify(path, against=source)
    assert (report.ok, report.compared, report.skipped) == (True, 1, ["1", "2"])


def test_all_levels_of_a_plain_copy_of_an_old_image_are_compared(tmp_path, path):
    datasets = [
        {"path": str(n), "coordinateTransformations": [{"type": "scale", "scale": [2**n] * 2}]}
        for n in range(2)
    ]
    axes = [{"name": name, "type": "space"} for name in "yx"]
    attributes = {"multiscales": [{"version": "0.4", "axes": axes, "datasets": datasets}]}
    source = zarr.create_group(tmp_path / "source", zarr_format=2, attributes=attributes)
    for n in range(2):
        source.create_array(str(n), data=VALUES[:: 2**n, :: 2**n])
    zarr.open_group(shutil.copytree(tmp_path / "source", path))["1"][0, 0] = -1
    report = sw.verify(path, against=tmp_path / "source")
    assert (places(report.different), report.skipped) == ([("1", None)], [])


def test_an_old_nested_array_is_read_as_convert_reads_it(path):
    encoding = {"name": "v2", "separator": "/"}
    zarr.create_array(path, data=VALUES, chunks=(5, 6), zarr_format=2, chunk_key_encoding=encoding)
    document = json.loads((path / ".zarray").read_text())
    del document["dimension_separator"]
    (path / ".zarray").write_text(json.dumps(document))
    report = sw.verify(path)
    assert (report.ok, report.chunks, "another separator" in str(report)) == (True, 4, True)
    (path / "1/1").write_bytes(b"damaged")
    assert places(sw.verify(path).damaged) == [("1/1", (1, 1))]


@pytest.mark.parametrize(
    ("key", "obstacle"),
    [("A/0/c/0/0", "folder"), ("A/0/c/1", "file"), ("A/0/c", "file")]
    + [(key, "link") for key in ("A/0/c/1", "A/0/c", "A/0", "A")],
)
def test_what_cannot_be_reached_is_reported(plate, key, obstacle):
    place = plate / key
    shutil.rmtree(place) if place.is_dir() else place.unlink()
    make = {"folder": place.mkdir, "file": place.touch, "link": lambda: place.symlink_to("gone")}
    make[obstacle]()
    report = sw.verify(plate)
    assert (places(report.damaged), report.unchecked) == ([(key, None)], [])


def test_data_that_was_not_read_is_not_vouched_for(plate):
    (plate / "A/0/c/9").mkdir()
    (plate / "A/0/c/9/0").write_bytes(b"beyond the shape")
    report = sw.verify(plate)
    assert (report.ok, "such as 'c/9/0'" in str(report)) == (True, True)
    (plate / "A/1/c/0/0").rename(plate / "A/1/c.0.0")
    (plate / "B/0").rename(plate / "B/._0")
    assert places(sw.verify(plate).unchecked) == [("A/1", None), ("B/._0", None)]


@pytest.mark.parametrize("writer", ["pack", "zipfile"])
def test_a_flipped_bit_in_an_archive_is_found_or_harmless(path, tmp_path, writer):
    values, archive = counting((4,), "u1"), tmp_path / "a.zip"
    stored(path, values, chunks=2, shards=None, compressors=None)
    if writer == "pack":
        sw.pack(path, archive)
    else:
        with zipfile.ZipFile(archive, "w") as theirs:
            for key in ("zarr.json", "c/0", "c/1"):
                theirs.write(path / key, key)
    good, passed = archive.read_bytes(), 0
    assert sw.verify(archive)
    for at in [good.index(b"4", good.index(b'"shape"')), *range(good.index(b"c/0"), len(good))]:
        flipped = tmp_path / f"{at}.zip"
        flipped.write_bytes(good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :])
        try:
            is_ok = sw.verify(flipped).ok
        except sw.ShardwiseError:
            continue
        if is_ok:
            passed += 1
            assert sw.open(flipped)[...].tolist() == values.tolist(), at
    assert passed  # Such as for a changed date.


def test_a_part_of_an_archive_is_checked_by_itself(plate, tmp_path):
    sw.pack(plate, archive := tmp_path / "a.zip")
    data = bytearray(archive.read_bytes())
    data[data.rindex(b"A/0/c/1/1")] = ord("Z")
    archive.write_bytes(data)
    assert sw.verify(archive / "B")
    assert "A/0/c/1/1" in str(sw.verify(archive / "A").damaged)


def test_an_unfinished_replacement_is_no_file_to_delete(plate):
    """After a kill between two renames, it holds the only copy."""
    work = plate / "A/.0.shardwise-new"
    work.mkdir()
    (work / ".shardwise-job.json").write_text("{}")
    (plate / "A/0").rename(work / "old")
    report = sw.verify(plate)
    assert (places(report.damaged), report.leftovers) == ([("A/.0.shardwise-new", None)], [])


def test_data_that_moves_away_while_it_is_checked_does_not_pass(plate, tmp_path, monkeypatch):
    def list_then_move(*arguments):
        listing = list_array(*arguments)
        plate.rename(tmp_path / "moved")
        return listing

    monkeypatch.setattr("shardwise.tools.verify.check_chunks.list_array", list_then_move)
    assert not sw.verify(plate / "A/0")


@pytest.mark.parametrize(
    ("names", "shape", "dtype"),
    [
        ("yx", (5, 6), "bool"),
        ("yx", (520, 6), "float16"),
        ("yxc", (4, 4, 4), "uint8"),
        ("XYZ", (6, 520, 1), "uint16"),
    ],
)
def test_an_array_equals_its_ome_tiff_until_it_changes(tmp_path, path, names, shape, dtype):
    values, tiff = (counting(shape) % 7).astype(dtype), tmp_path / "a.ome.tif"
    array = sw.create_array(path, data=values, dimension_names=list(names))
    sw.export(path, tiff)
    order = "".join(axis for axis in "czyx" if axis in names.lower())
    assert (tifffile.imread(tiff) == np.einsum(f"{names.lower()}->{order}", values)).all()
    report = sw.verify(path, against=tiff)
    assert (report.ok, report.compared) == (True, 1)
    array[0, 1] = 0
    assert "values differ" in str(*sw.verify(path, against=tiff).different)


def test_booleans_do_not_pass_for_the_counts_in_a_tiff(tmp_path, path):
    tifffile.imwrite(tmp_path / "a.tif", values := counting((5, 6), "u1"), software="shardwise")
    sw.create_array(path, data=values > 0)
    assert "29 of its 30 values differ" in str(sw.verify(path, against=tmp_path / "a.tif"))
