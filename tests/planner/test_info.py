import json
import os
import re
import shlex

import numpy as np
import pytest
import zarr
from support.arrays import counting, files_in, stored
from support.commands import shardwise
from support.plates import grid, write_plate

import shardwise as sw


def info(*arguments):
    outcome = shardwise("info", *arguments, "--json")
    assert outcome.code == 0, outcome.err
    return json.loads(outcome.out)


def on_disk(path):
    files = files_in(path)
    return len(files), len(list(os.walk(path))), sum(map(len, files.values()))


def footprint(facts):
    return facts["files"], facts["folders"], facts["stored_bytes"]


def test_an_array(path):
    stored(path, counting((90, 100)), chunks=(30, 25), shards=(60, 50), dimension_names=["y", "x"])
    facts = info(path)
    assert footprint(facts) == on_disk(path)
    assert (facts["chunks"], facts["shards"], facts["nbytes"]) == ([30, 25], [60, 50], 36_000)
    assert facts["compression_ratio"] == pytest.approx(36_000 / on_disk(path / "c")[2])
    assert (facts["problems"], facts["mend"]) == ([], None)
    out = shardwise("info", f"{path}/").out
    for part in ["(90, 100), axes y, x", "int32", "4 of 4 stored", "5 files", "blosc-zstd"]:
        assert part in out


@pytest.mark.parametrize("shards", [None, (200, 200)])
def test_absent_chunks_do_not_count_as_compression(path, shards):
    array = sw.create_array(
        path, shape=(10**6, 10**6), dtype="int32", chunks=(50, 50), shards=shards, compressors=None
    )
    array[:50, :100] = 1
    assert info(path)["compression_ratio"] == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("shape", [(), (0, 3), (5,)])
def test_small_empty_and_unwritten_arrays(path, shape):
    array = sw.create_array(path, shape=shape, dtype="float32", fill_value=np.nan)
    assert info(path)["compression_ratio"] is None
    array[...] = 1
    assert footprint(info(path)) == on_disk(path)
    assert shardwise("info", path).code == 0


def test_each_node_of_a_group_counts_all_that_is_below_it(path):
    group = zarr.open_group(path, mode="w", zarr_format=2)
    for name in ["well 10/0", "well 2/0", "well 2/1"]:
        group.create_array(name, data=counting((40, 40)), chunks=(20, 40))
    (path / "notes").mkdir()
    (path / "notes" / "run.txt").write_text("not Zarr")
    nodes = [info(path)]
    for facts in nodes:
        assert footprint(facts) == on_disk(path / facts["path"])
        nodes += facts.get("members", [])
    assert len(nodes) == 6
    out = shardwise("info", path).out
    assert out.index("well 2") < out.index("well 10")
    assert out.count("(40, 40) int32, chunks (20, 40), no shards") == 3


@pytest.mark.parametrize("folder", [".", "my plate's.zarr"])
def test_the_command_that_info_prints_mends_the_layout(tmp_path, monkeypatch, folder):
    group = sw.create_group(plate := tmp_path / "my plate's.zarr", fsync=False)
    monkeypatch.chdir(tmp_path / folder)
    for name in "ab":
        group.create_array(name, data=counting((90, 90)), chunks=(10, 10), shards=None)
    out = shardwise("info", plate).out
    assert "Too many files in 2 arrays" in out
    assert "Chunks too small" in out
    assert "at most 5 files" in out
    _, *arguments = shlex.split(out.splitlines()[-1])
    assert shardwise(*arguments).code == 0
    mended = info(arguments[-1])
    assert (mended["problems"], mended["files"]) == ([], 5)


@pytest.mark.parametrize(
    ("chunks", "shards", "kind"),
    [((4000, 4000), None, "chunks too large"), ((64, 64), (1 << 17,) * 2, "index too large")],
)
def test_poor_layouts_are_named(path, chunks, shards, kind):
    sw.create_array(path, shape=(1 << 17,) * 2, dtype="uint8", chunks=chunks, shards=shards)
    assert [problem["kind"] for problem in info(path)["problems"]] == [kind]


def test_damage_is_reported_after_the_rest(path):
    group = sw.create_group(path)
    for name in ("cut", "odd", "sound"):
        group.create_array(name, data=counting((8,)))
    (path / "cut/c/0").write_bytes(b"short")
    document = json.loads((path / "odd/zarr.json").read_text())
    (path / "odd/zarr.json").write_text(json.dumps(document | {"chunk_grid": {"name": "spiral"}}))
    code, out, err = shardwise("info", path)
    assert code == 1
    assert "sound" in out
    assert "shard 'c/0' is damaged" in err
    assert "spiral" in err


def test_names_stay_text(path):
    sw.create_group(path).create_array("[bold]\x1b[2J\x9b", shape=(1,), dtype="uint8")
    assert "[bold]\\x1b[2J\\x9b" in shardwise("info", path).out
    assert info(path)["members"][0]["path"] == "[bold]\x1b[2J\x9b"


def test_a_missing_path_is_named(path):
    outcome = shardwise("info", path)
    assert outcome.code == 1
    assert str(path) in outcome.err


def test_a_bucket_is_described_like_a_folder(path, s3_env):
    for place in (path, s3_env.url):
        sw.create_group(place).create_array("a", data=counting((40, 40)), shards=(20, 40))
    assert info(s3_env.url) == info(path)


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_a_web_server_shows_the_layout_although_it_cannot_list(path, http_server):
    sw.create_group(path).create_array("a/b", data=counting((40, 40)), chunks=(20, 40))
    url = http_server.url_of(path)
    facts = info(f"{url}/a/b")
    assert (facts["chunks"], facts["files"]) == ([20, 40], None)
    assert "cannot be listed" in shardwise("info", f"{url}/a/b").out
    zarr.consolidate_metadata(path)
    assert info(url)["members"][0]["members"][0]["chunks"] == [20, 40]


def test_an_ome_zarr_image_on_a_web_server_shows_its_levels(path, tmp_path, http_server):
    np.save(tmp_path / "image.npy", counting((64, 80)))
    sw.convert(tmp_path / "image.npy", path, levels=2)
    members = info(http_server.url_of(path))["members"]
    assert [member["shape"] for member in members] == [[64, 80], [32, 40]]


def test_an_untidy_plate_is_seen_as_convert_sees_it(path):
    zarr.open_group(path, mode="w", zarr_format=2).create_array(
        "B/3/0",
        data=counting((90, 90)),
        chunks=(10, 10),
        chunk_key_encoding={"name": "v2", "separator": "/"},
    )
    (path / "B/.zgroup").unlink()
    document = json.loads((path / "B/3/0/.zarray").read_text())
    del document["dimension_separator"]
    (path / "B/3/0/.zarray").write_text(json.dumps(document))
    facts = info(path)
    assert footprint(facts) == on_disk(path)
    problem = facts["problems"][0]
    assert (problem["kind"], problem["arrays"]) == ("too many files", ["B/3/0"])
    assert problem["message"].startswith("81 files")


def test_the_advice_for_a_plate_counts_a_shard_for_each_field(tmp_path, path):
    write_plate(tmp_path / "raw", ["B03"], grid(4, 4, (40, 40)), (40, 40), 1, 10)
    old = tmp_path / "old.zarr"
    sw.convert(tmp_path / "raw", old, chunks=(1, 1, 40, 40), shards=None, fsync=False)
    advice = shardwise("info", old).out
    sw.convert(old, path, fsync=False)
    assert "16 shards would do" in advice
    assert len(files_in(path)) == int(re.search(r"at most (\d+) files", advice)[1])
    assert info(path)["problems"] == []
