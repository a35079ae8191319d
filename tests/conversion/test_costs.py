"""What a conversion decodes, reads and holds, and what it does with damage."""

import numcodecs
import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal
from support.arrays import assert_everyone_reads, counting, files_in, stored
from support.processes import peak_memory

import shardwise as sw
from shardwise.copying import block_size
from shardwise.copying import plan as fills
from shardwise.engine.coders import Coder
from shardwise.engine.stored_array import StoredArray

V2_COMPRESSORS = {
    "blosc": numcodecs.Blosc("lz4", 5),
    "blosclz": numcodecs.Blosc("blosclz", 5),
    "zstd": numcodecs.Zstd(3),
    "zstd with checksum": numcodecs.Zstd(1, checksum=True),
    "gzip": numcodecs.GZip(1),
    "raw": None,
}
REPACK = {"chunks": "keep", "compressors": "keep", "fsync": False}


def v2_array(path, values, chunks, compressor):
    zarr.create_array(path, data=values, chunks=chunks, compressors=compressor, zarr_format=2)
    return path


@pytest.fixture
def decoded(monkeypatch):
    """The number of chunks in each call to decode."""
    counts, decode, read_files = [], Coder.decode, StoredArray.read_files

    def counted(self, plan, first, last):
        counts.append(last - first)
        decode(self, plan, first, last)

    def counted_files(self, plan, **settings):
        if plan.array is not None:
            counts.append(sum(last - first for _, first, last in plan.shards))
        read_files(self, plan, **settings)

    monkeypatch.setattr(Coder, "decode", counted)
    monkeypatch.setattr(StoredArray, "read_files", counted_files)
    return counts


@pytest.mark.parametrize("name", V2_COMPRESSORS)
def test_equal_chunks_are_copied_without_decoding(tmp_path, path, decoded, name):
    values = counting((500, 700), "u4")  # A chunk has several of zstd's blocks.
    source = v2_array(tmp_path / "source", values, (300, 300), V2_COMPRESSORS[name])
    sw.convert(source, path, shards=(600, 900), **REPACK)
    assert not decoded
    shard = (path / "c/0/0").read_bytes()
    assert all(file.read_bytes() in shard for file in source.glob("?.?"))
    assert_everyone_reads(path, values)


@pytest.mark.parametrize("shards", [None, (4, 6), (20, 30)])
def test_shards_are_regrouped_without_decoding(tmp_path, path, decoded, shards):
    values = counting((19, 29))
    source = stored(tmp_path / "source", values, chunks=(2, 3), shards=(6, 9))
    source.delete_chunks([(1, 1)])
    values[2:4, 3:6] = 0
    sw.convert(source, path, chunks=(2, 3), shards=shards, fsync=False)
    assert not decoded
    assert_everyone_reads(path, values)


@pytest.mark.parametrize(
    "settings",
    [
        {"order": "F"},
        {"dtype": ">i4"},
        {"compressors": numcodecs.Zlib(1)},
        {"filters": numcodecs.Delta("i4")},
    ],
    ids=str,
)
def test_chunks_that_only_look_equal_are_encoded_again(tmp_path, path, settings):
    values, settings = counting((6, 6)), {"dtype": "i4"} | settings
    source = tmp_path / "source"
    zarr.create_array(source, shape=(6, 6), chunks=(3, 3), zarr_format=2, **settings)[:] = values
    sw.convert(source, path, **REPACK)
    assert_everyone_reads(path, values)


@pytest.mark.parametrize("name", V2_COMPRESSORS)
@pytest.mark.parametrize("chunks", ["keep", (5, 5)], ids=str)
@pytest.mark.parametrize("kept", [0, 0.5], ids=["empty", "halved"])
def test_a_damaged_chunk_is_named_and_never_copied(tmp_path, path, name, chunks, kept):
    source = v2_array(tmp_path / "source", counting((20, 20)), (10, 10), V2_COMPRESSORS[name])
    data = (source / "1.0").read_bytes()
    (source / "1.0").write_bytes(data[: int(kept * len(data))])
    with pytest.raises(sw.CorruptDataError, match=r"'1\.0' is damaged"):
        sw.convert(source, path, **REPACK | {"chunks": chunks})
    assert not (path / "zarr.json").exists()


def test_a_copy_of_bytes_checks_their_checksum(tmp_path, path):
    source = stored(tmp_path / "source", counting((8, 8)), chunks=(4, 4), shards=(8, 8))
    data = bytearray((tmp_path / "source/c/0/0").read_bytes())
    data[30] ^= 1
    (tmp_path / "source/c/0/0").write_bytes(data)
    with pytest.raises(sw.CorruptDataError, match=r"chunk \(0, 0\) in shard 'c/0/0'"):
        sw.convert(source, path, **REPACK)


@pytest.mark.parametrize("source_shards", [None, (4096,) * 3], ids=str)
@pytest.mark.parametrize(
    "layout",
    [{}, {"chunks": "keep"}, {"chunks": (128,) * 3, "shards": (8192,) * 3}],
    ids=["auto", "bytes", "vast shards"],
)
def test_a_sparse_petabyte_costs_only_its_chunks(tmp_path, path, decoded, source_shards, layout):
    source = sw.create_array(
        tmp_path / "source",
        shape=(100_000,) * 3,
        dtype="u1",
        chunks=(64,) * 3,
        shards=source_shards,
    )
    corners = [0, 54_321, 99_990]
    for at in corners:
        source[at : at + 10, 7, at] = 5
    target = sw.convert(source, path, fsync=False, **layout)
    assert sum(decoded) < 5000
    assert len(files_in(path)) <= 1 + 10 * len(corners)
    theirs = zarr.open_array(path, mode="r")
    for at in corners:
        assert_array_equal(theirs[at : at + 10, 7, at], np.full(10, 5))
        assert target[at : at + 10, :20, at].sum() == 50


@pytest.mark.parametrize("share", [2, 4, 8])
def test_a_budget_below_the_size_of_the_data_leaves_nothing_out(tmp_path, path, share):
    values = counting((1, 1, 37, 70, 90), "u1")
    source = stored(tmp_path / "source", values, chunks=(1, 1, 1, 70, 90), shards=None)
    layout = {"chunks": (1, 1, 16, 16, 16), "shards": (1, 1, 32, 32, 32)}
    sw.convert(source, path, memory=values.nbytes // share, fsync=False, **layout)
    assert_everyone_reads(path, values)


def conversion_peak(source, target, **settings):
    """Beyond what the process holds before it starts."""
    imports = "import sys, shardwise as sw; sw.convert"
    call = f"(sys.argv[1], sys.argv[2], fsync=False, compressors='blosc-lz4', **{settings})"
    return peak_memory(imports + call, source, target) - peak_memory(imports)


@pytest.mark.parametrize("depth", [128, 512])
def test_memory_follows_neither_the_data_nor_the_shard(tmp_path, depth):
    plane = np.random.default_rng(0).integers(1, 255, (1024, 1024), "u1")
    values = np.broadcast_to(plane, (depth, 1024, 1024))
    stored(tmp_path / "source", values, chunks=(1, 1024, 1024), shards=None, compressors=None)
    for shards in [(64, 512, 512), values.shape]:
        layout = {"chunks": (64, 64, 64), "shards": shards, "overwrite": True}
        assert (
            conversion_peak(tmp_path / "source", tmp_path / "out", memory="128MB", **layout) < 165e6
        )
        assert_array_equal(sw.open(tmp_path / "out")[63::64], values[63::64])


def test_planes_become_series_within_the_budget(tmp_path, path):
    values = counting((2000, 90, 180), "f4")
    stored(
        tmp_path / "source", values, chunks=(1, 90, 180), shards=(100, 90, 180), compressors="lz4"
    )
    layout = {"chunks": (2000, 5, 5), "shards": (2000, 30, 30)}
    assert conversion_peak(tmp_path / "source", path, memory="32MB", **layout) < 32e6 + 50e6
    assert_array_equal(sw.open(path)[...], values)


def test_many_cores_do_not_each_hold_a_large_source_chunk(tmp_path, path, monkeypatch, decoded):
    monkeypatch.setattr(fills, "thread_count", lambda: 256)
    values = counting((8, 1024, 2048), "u1")
    source = stored(
        tmp_path / "source", values, chunks=(1, 1024, 2048), shards=None, compressors=None
    )
    layout = {"chunks": (8, 256, 256), "shards": values.shape, "compressors": None}
    monkeypatch.setattr(block_size, "SLACK_BYTES", 0)
    sw.convert(source, path, memory="8MB", fsync=False, **layout)
    assert decoded[:8] == [1] * 8
    assert_array_equal(sw.open(path)[...], values)
