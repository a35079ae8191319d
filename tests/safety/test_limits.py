"""Stored bytes are untrusted."""

import json
import os
import zipfile
from pathlib import Path

import pytest
from support.arrays import counting, files_in, stored
from support.processes import peak_memory, run_python

import shardwise as sw

REFUSED = """
    import sys, pytest, shardwise as sw
    with pytest.raises(sw.ShardwiseError, match=sys.argv[2]):
        sw.open(sys.argv[1])[0]
"""


def test_metadata_past_the_limit_is_not_loaded(path):
    stored(path, counting((4,)))
    os.truncate(path / "zarr.json", 10 << 30)
    assert peak_memory(REFUSED, path, "the limit is 268,435,456") < 150e6


def test_large_metadata_within_the_limit(path):
    sw.create_group(path, attributes={"text": "x" * (17 << 20)}, fsync=False)
    assert len(sw.open(path).attrs["text"]) == 17 << 20


@pytest.mark.parametrize("depth", [101, 100_000])
def test_nesting(path, depth):
    path.mkdir()
    (path / "zarr.json").write_text('{"a":' * depth + "1" + "}" * depth)
    with pytest.raises(sw.ShardwiseError, match="nested more than 100 levels"):
        sw.open(path)


@pytest.mark.parametrize(
    ("chunk", "shard", "message"),
    [(1 << 31, 1 << 31, "bytes in a chunk"), (1, (1 << 24) + 1, "chunks in a shard")],
)
def test_chunks_and_shards(path, chunk, shard, message):
    stored(path, counting((4,), "u1"), chunks=(2,), shards=(4,))
    document = json.loads((path / "zarr.json").read_text())
    document["chunk_grid"]["configuration"]["chunk_shape"] = [shard]
    document["codecs"][0]["configuration"]["chunk_shape"] = [chunk]
    (path / "zarr.json").write_text(json.dumps(document))
    with pytest.raises(sw.ShardwiseError, match=f"{message}; the limit is"):
        sw.open(path)


@pytest.mark.parametrize(
    ("key", "message"), [("zarr.json", "the limit is 268,435,456"), ("c/0", "would unpack to")]
)
def test_an_entry_that_claims_to_unpack_to_a_terabyte(tmp_path, path, key, message):
    stored(path, counting((4,)), shards=None)
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name in ("zarr.json", "c/0"):
            archive.writestr(name, bytes(20 << 20) if name == key else (path / name).read_bytes())
        archive.getinfo(key).file_size = 1 << 40
    with pytest.raises(sw.ShardwiseError, match=message):
        sw.open(tmp_path / "a.zip")[0]


def test_a_key_separator_cannot_lead_outside(path):
    stored(path, counting((4,)))
    document = json.loads((path / "zarr.json").read_text())
    document["chunk_key_encoding"]["configuration"]["separator"] = "/../../"
    (path / "zarr.json").write_text(json.dumps(document))
    with pytest.raises(sw.ShardwiseError, match="separator"):
        sw.open(path, "r+")


def test_an_image_cannot_name_a_level_outside_itself(tmp_path, path):
    stored(tmp_path / "private", counting((4, 4)))
    multiscale = {"axes": [{"name": "y"}, {"name": "x"}], "datasets": [{"path": "../private"}]}
    sw.create_group(path, attributes={"ome": {"version": "0.5", "multiscales": [multiscale]}})
    with pytest.raises(sw.ShardwiseError, match=r"\.\./private"):
        sw.open_levels(path)
    with pytest.warns(UserWarning, match="levels that have no array|not valid"):
        sw.convert(path, tmp_path / "out/copy")
    assert list(files_in(tmp_path / "out")) == ["copy/zarr.json"]


def test_the_fuzzers_cases_without_the_sanitizer(tmp_path):
    code = """
        import pathlib, sys
        sys.path.insert(0, sys.argv[1])
        import cases
        print(len(cases.fuzz(pathlib.Path(sys.argv[2]), 0, range(1000))))
    """
    # Five kinds of damaged input are each both accepted and refused; two valid kinds are accepted.
    assert int(run_python(code, Path(__file__).parents[2] / "fuzz", tmp_path)) == 12
