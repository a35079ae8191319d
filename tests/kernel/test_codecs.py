"""`make test-system-codecs` also runs these, against the system's libraries."""

from dataclasses import replace

import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal
from support.arrays import assert_everyone_reads, files_in, stored
from support.commands import shardwise
from support.processes import run_python

import shardwise as sw
from shardwise.format.codecs import Pipeline
from shardwise.format.geometry import Geometry
from shardwise.kernel import Grid, crc32c

SIZE = 1 << 17
rng = np.random.default_rng(0)
NOISE = rng.integers(1 << 16, size=SIZE, dtype="u2")
CONTENTS = {
    "noise": NOISE,
    "camera": rng.poisson(200, SIZE).astype("u2"),
    "dark bytes": rng.poisson(4, SIZE).astype("u1"),
    "sparse": (rng.random(SIZE) < 0.01).astype("u2"),
    "labels": NOISE[: SIZE // 64].repeat(64).astype("u4"),
    "ramp": np.arange(SIZE, dtype="u4"),
    "repeated rows": np.resize(NOISE[:333], SIZE),
    "repeated planes": np.resize(NOISE[:8191], SIZE),
    "enlarged": NOISE[: SIZE // 2].reshape(-1, 64).repeat(2, axis=0).ravel(),
    "padded": np.where(np.arange(SIZE) % 128 < 100, NOISE, 0),
    "field": (280 + np.sin(np.arange(SIZE) / 500) + rng.random(SIZE) / 50).astype("f4"),
    "doubles": rng.normal(size=SIZE).round(2),
}


def blosc(**settings):
    return {"name": "blosc", "configuration": settings}


def stored_bytes(path):
    return sum(map(len, files_in(path / "c").values()))


@pytest.mark.parametrize("preset", ["auto", "fast"])
@pytest.mark.parametrize("name", CONTENTS)
def test_everyone_reads_the_presets(path, name, preset):
    stored(path, CONTENTS[name], chunks=(50_001,), shards=(150_003,), compressors=preset)
    assert_everyone_reads(path, CONTENTS[name])


@pytest.mark.parametrize("chunk", [4096, 1 << 15])
@pytest.mark.parametrize("name", CONTENTS)
def test_choosing_by_content_costs_little_space(tmp_path, name, chunk):
    values = CONTENTS[name]
    plain = blosc(clevel=1, blocksize=16384 * max(2, values.itemsize))
    for folder, codecs in {"chosen": "auto", "plain": [plain, "crc32c"]}.items():
        stored(tmp_path / folder, values, chunks=(chunk,), shards=(SIZE,), compressors=codecs)
    assert stored_bytes(tmp_path / "chosen") <= 1.02 * stored_bytes(tmp_path / "plain") + 200


@pytest.mark.parametrize("dtype", ["u2", "f4", "f8"])
@pytest.mark.parametrize("chunk", [(270, 320), (150, 150), (100, 500), (512, 512)])
def test_a_chunk_of_any_round_size_has_no_short_last_block(path, chunk, dtype):
    values = np.resize(CONTENTS["camera"], chunk).astype(dtype)
    stored(path, values, chunks=chunk, shards=None)
    nbytes, block = np.frombuffer((path / "c/0/0").read_bytes()[4:12], "<u4")
    assert nbytes % block == 0
    assert 8192 <= block / values.itemsize <= 24576
    assert_everyone_reads(path, values)


def test_bytes_without_matches_shrink_more_than_at_level_one(tmp_path):
    for folder, codecs in {"chosen": "auto", "plain": blosc(clevel=1, blocksize=32768)}.items():
        stored(tmp_path / folder, CONTENTS["dark bytes"], chunks=(SIZE,), compressors=codecs)
    assert stored_bytes(tmp_path / "chosen") < 0.98 * stored_bytes(tmp_path / "plain")


def test_the_same_values_give_the_same_bytes_on_any_threads_and_after_any_others(tmp_path):
    np.save(tmp_path / "values.npy", np.concatenate([v.view("u2") for v in CONTENTS.values()]))
    code = """
        import sys, numpy as np, shardwise as sw
        values, settings = np.load(sys.argv[1]), [(c, n) for c in ("auto", "fast", "zstd:9")
                                                  for n in (20_000, 1 << 21)]
        for codecs, chunk in settings[:: int(sys.argv[3])]:
            sw.create_array(f"{sys.argv[2]}/{codecs} {chunk}", data=values, chunks=(chunk,),
                            compressors=codecs, shards=(200 * chunk,), fsync=False)
    """
    for threads, order in {"1": 1, "5": -1}.items():
        folder = tmp_path / threads
        run_python(code, tmp_path / "values.npy", folder, order, SHARDWISE_THREADS=threads)
    assert files_in(tmp_path / "1") == files_in(tmp_path / "5")


@pytest.mark.parametrize("name", ["zstd", "lz4", "lz4hc", "zlib", "blosclz", "gzip"])
def test_each_library_reads_and_writes_as_zarr_python_does(path, name):
    values = CONTENTS["labels"].copy()
    codec = blosc(cname=name, clevel=3, shuffle="shuffle", typesize=4, blocksize=0)
    codec = zarr.codecs.GzipCodec() if name == "gzip" else codec
    zarr.create_array(path, data=values, chunks=(SIZE // 2,), compressors=codec)
    array = sw.open(path, "r+", fsync=False)
    assert_array_equal(array[...], values)
    array[5:9] = values[5:9] = 7
    assert_everyone_reads(path, values)


def test_fast_has_a_checksum_and_takes_any_type(tmp_path):
    np.save(tmp_path / "camera.npy", CONTENTS["camera"])
    path = tmp_path / "camera.zarr"
    assert shardwise("convert", tmp_path / "camera.npy", path, "--compressor", "Fast").code == 0
    assert "blosc-lz4:5, crc32c" in shardwise("info", path).out
    shard = bytearray((path / "c/0").read_bytes())
    shard[100] ^= 1
    (path / "c/0").write_bytes(shard)
    with pytest.raises(sw.CorruptDataError, match="checksum"):
        sw.open(path)[...]
    words = np.array(["a", "bc"], "T")
    assert_array_equal(stored(tmp_path / "words", words, compressors="fast")[...], words)
    with pytest.raises(sw.ShardwiseError, match="'fast' alone"):
        stored(tmp_path / "both", NOISE, compressors="fast,crc32c")


def test_the_checksum_follows_its_definition_at_every_length():
    data, crc = NOISE.tobytes()[1:5000], 0xFFFFFFFF
    for size, byte in enumerate(data):
        assert crc32c(data[:size]) == crc ^ 0xFFFFFFFF
        crc ^= byte
        for _ in range(8):
            crc = (crc >> 1) ^ (0x82F63B78 * (crc & 1))
    assert crc32c(b"123456789") == 0xE3069283


@pytest.mark.parametrize(
    "wrong",
    [
        *({"typesize": 0}, {"blocksize": -1}, {"level": 70}, {"level": -1}, {"swap_unit": 8}),
        *({"method": "raw"}, {"method": "lz4", "blosc": False}, {"chunk": 1 << 30}),
    ],
)
def test_the_kernel_refuses_a_codec_out_of_range(wrong):
    def grid(chunk=8, **settings):
        pipeline = replace(Pipeline((0,), method="zstd", level=1, blosc=True), **settings)
        return Grid(Geometry((chunk,), (chunk,), (chunk,)), pipeline, np.dtype("u2"), b"\0\0")

    grid()
    with pytest.raises(ValueError, match="cannot code"):
        grid(**wrong)
