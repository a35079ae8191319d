"""`reshard` refuses before its first change, and whatever stops it later can be put right."""

import json
import mmap
import shutil
import threading
import time

import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal
from support.arrays import assert_everyone_reads
from support.resharding import (
    SETTINGS,
    VALUES,
    assert_is_the_group,
    interrupt,
    one_task_a_wave,
    tree,
    write_group,
    write_old,
)

import shardwise as sw
from shardwise.copying.passes import Pass
from shardwise.tools.reshard import read_back, rewrite

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

JOURNAL = ".shardwise-job.json"


@pytest.fixture
def refused(tmp_path):
    def check(path, message, **arguments):
        before = tree(tmp_path)
        with pytest.raises(sw.ShardwiseError, match=message):
            sw.reshard(path, **arguments)
        assert tree(tmp_path) == before

    return check


def test_what_is_no_folder_of_zarr(refused, path, tmp_path):
    refused("http://127.0.0.1:9/a.zarr", "not at a URL.*convert")
    refused(path, "no folder")
    sw.pack(write_old(path, zarr_format=3), tmp_path / "a.zip")
    refused(tmp_path / "a.zip", "archive.*convert")
    refused(tmp_path, "no Zarr array or group")


@pytest.mark.parametrize("folder", ["", "a", "b/1"])
def test_a_read_only_folder(folder, refused, path):
    (write_group(path) / folder).chmod(0o555)
    refused(path, "read-only")


def test_a_path_inside_a_v2_group(refused, path):
    refused(write_group(path) / "a", "inside the Zarr v2 group")
    refused(write_old(path / "bare/c"), "inside the Zarr v2 group")


def test_an_array_that_cannot_be_read(refused, path):
    document = json.loads((write_group(path) / "b/.zarray").read_text())
    (path / "b/.zarray").write_text(json.dumps(document | {"compressor": {"id": "unheard-of"}}))
    refused(path, "unheard-of")


def test_too_little_room_or_memory(refused, path, monkeypatch):
    write_old(path, np.ones((4000, 4000), "u1"), (2000, 2000))
    refused(path, "memory", chunks=(40_000, 40_000), shards=None, memory="1MB")
    usage = shutil.disk_usage(path)._replace(free=5_000_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    refused(path, r"needs about \d\d\.\d+ MB .* 5 MB.*convert", compressors=None)
    assert sw.reshard(path)[-1, -1] == 1


def test_links_that_would_lose_or_change_data(refused, path, tmp_path):
    write_group(path)
    for key in ("a", "b/0"):
        (path / key).symlink_to((path / key).rename(tmp_path / "elsewhere"))
        refused(path, "link to a folder")
        (path / key).unlink()
        (tmp_path / "elsewhere").rename(path / key)
    (path / "a/0.0").symlink_to((path / "a/0.0").rename(tmp_path / "outside"))
    (path / "a/3.1").unlink()
    (path / "a/3.1").symlink_to("0.0")
    refused(path, "a/0.0, which would be deleted")


def test_a_file_in_the_place_of_a_new_shard(refused, path):
    (write_old(path) / "c/0").mkdir(parents=True)
    (path / "c/0/0").write_text("mine")
    refused(path, "c/0/0 is no chunk")


def test_other_settings_and_other_jobs(refused, path):
    interrupt(write_group(path))
    refused(path, r"different settings: shards=\[4, 6\]", chunks=(2, 2))
    refused(path / "a", "being resharded")
    before = tree(path)
    for call in [
        lambda: sw.open(path),
        lambda: sw.convert(VALUES, path),
        lambda: sw.convert(VALUES, path, overwrite=True),
        lambda: sw.create_group(path, overwrite=True),
        lambda: sw.build_pyramid(path, overwrite=True),
    ]:
        with pytest.raises(sw.ShardwiseError, match="run the same `shardwise reshard` again"):
            call()
    assert tree(path) == before


def test_a_group_with_an_unfinished_member(refused, path):
    interrupt(write_group(path, 3) / "a")
    refused(path, "a is being resharded")


def test_a_journal_that_is_damaged_or_newer(refused, path):
    text = (interrupt(write_old(path)) / JOURNAL).read_text()
    for changed, message in [
        (text[:100], "damaged"),
        (text.replace('"copying"', '"other"'), "damaged"),
        (text.replace('{"version": 1', '{"version": 2'), "newer shardwise"),
    ]:
        (path / JOURNAL).write_text(changed)
        refused(path, message, **SETTINGS)


@pytest.mark.parametrize("restores", [True, False])
@pytest.mark.parametrize("layout", [SETTINGS, {"chunks": "keep", "compressors": "keep"}], ids=str)
def test_a_damaged_chunk_stops_it_until_it_is_restored_or_given_up(layout, restores, path):
    sound = (file := write_old(path) / "3.0").read_bytes()
    file.write_bytes(sound[:-3])
    message = r"'3\.0' is damaged.*sound copy.*\.lost.*run the same"
    with one_task_a_wave(), pytest.raises(sw.CorruptDataError, match=message):
        sw.reshard(path, **layout)
    expected = VALUES.copy()
    if restores:
        file.write_bytes(sound)
    else:
        file.rename(path / "3.0.lost")
        expected[9:, :3] = 0
    sw.reshard(path, **layout)
    assert_everyone_reads(path, expected)
    assert (path / "3.0.lost").exists() != restores


def test_old_files_that_vanish_or_appear_between_runs(refused, path, tmp_path):
    values = VALUES.copy()
    values[9:, 3:] = 0
    interrupt(write_old(path, values))
    (path / "2.0").rename(tmp_path / "away")
    refused(path, "2.0 is missing", **SETTINGS)
    (tmp_path / "away").rename(path / "2.0")
    shutil.copy(path / "2.0", path / "3.1")
    refused(path, "3.1 was written after", **SETTINGS)
    (path / "3.1").unlink()
    assert_array_equal(sw.reshard(path, **SETTINGS)[...], values)


@pytest.mark.parametrize("fault", ["does not read back", "was changed or deleted"])
def test_nothing_is_deleted_for_a_shard_that_may_be_wrong(fault, path, monkeypatch):
    chunks = {key: data for key, data in tree(write_old(path)).items() if key[0] != "."}
    write_shards = Pass.write_shards

    def write_badly(*arguments):
        write_shards(*arguments)
        if fault == "does not read back":
            (path / "c/0/0").unlink(missing_ok=True)
        else:
            copy = path.with_name(f"copy of {threading.get_ident()}")  # Tasks run side by side.
            shutil.move(shutil.copy(path / "0.0", copy), path / "0.0")

    with monkeypatch.context() as patch, one_task_a_wave():
        patch.setattr(Pass, "write_shards", write_badly)
        with pytest.raises(sw.ShardwiseError, match=fault):
            sw.reshard(path, **SETTINGS)
    assert chunks.items() <= tree(path).items()
    assert_array_equal(sw.reshard(path, **SETTINGS)[...], VALUES)


@pytest.mark.parametrize("fault", ["chunk", "index", "order"])
def test_nothing_is_deleted_for_moved_chunks_that_are_wrong_on_the_disk(fault, path, monkeypatch):
    """Without checksums, any bytes decode."""
    chunks = {k: v for k, v in tree(write_old(path, compressors=None)).items() if k[0] != "."}
    layout, repack = {"chunks": "keep", "compressors": "keep"}, rewrite.repack_shard

    def write_badly(*arguments):
        repack(*arguments)
        data = bytearray((path / "c/0/0").read_bytes())
        if fault == "order":
            data[:36] = data[18:36] + data[:18]
        else:
            data[0 if fault == "chunk" else -5] ^= 1
        (path / "c/0/0").write_bytes(data)

    with monkeypatch.context() as patch:
        patch.setattr(rewrite, "repack_shard", write_badly)
        with pytest.raises(sw.ShardwiseError, match="does not read back"):
            sw.reshard(path, **layout)
    assert chunks.items() <= tree(path).items()
    assert_array_equal(sw.reshard(path, **layout)[...], VALUES)


def test_an_index_that_is_right_only_in_memory_does_not_pass(path, monkeypatch):
    """A bad disk changes no file's times. Nor does a write to a mapped page that is dirty."""
    chunks = {k: v for k, v in tree(write_old(path)).items() if k[0] != "."}
    repack, digest, mapped = rewrite.repack_shard, read_back._digest_past_cache, []

    def write_and_map(*arguments):
        repack(*arguments)
        with open(path / "c/0/0", "r+b") as file:
            mapped.append(mmap.mmap(file.fileno(), 0))
        mapped[0][-5] ^= 0
        time.sleep(0.05)  # The index of a newer file is not remembered.

    def read_the_disk(file):
        with mapped[0] as shard:
            shard[-5] ^= 1
        return digest(file)

    monkeypatch.setattr(rewrite, "repack_shard", write_and_map)
    monkeypatch.setattr(read_back, "_digest_past_cache", read_the_disk)
    with pytest.raises(sw.ShardwiseError, match="does not read back"):
        sw.reshard(path, chunks="keep", compressors="keep")
    assert chunks.items() <= tree(path).items()


def test_damage_within_a_chunk_that_looks_whole_stops_it(path):
    values = np.tile(VALUES, (10, 10))
    write_old(path, values, (50, 60), compressors={"id": "blosc", "cname": "lz4"})
    data = (path / "1.0").read_bytes()
    (path / "1.0").write_bytes(data[:16] + b"\xff" * (len(data) - 16))
    with pytest.raises(sw.CorruptDataError, match=r"'1\.0' is damaged"):
        sw.reshard(path, chunks="keep", compressors="keep")
    assert (path / "0.0").exists()


def test_empty_groups_that_a_reader_makes_meanwhile_do_no_harm(path):
    interrupt(write_group(path))
    zarr.open(path)
    zarr.open(path / "b", zarr_format=2)
    sw.reshard(path, **SETTINGS)
    assert_is_the_group(path)
    assert not list(path.rglob(".z*"))
