"""Other libraries read what we write, and we read what they write."""

import hashlib
import json
from pathlib import Path

import numcodecs
import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from support.arrays import (
    assert_everyone_reads,
    counting,
    layouts,
    open_tensorstore,
    scratch,
    stored,
)

import shardwise as sw

DTYPES = ["bool", "i1", "u2", "i4", "u8", "f2", "f4", "f8", "c8", "c16"]
COMPRESSORS = [
    *("auto", None, "zstd", "gzip", "crc32c", "zstd:-3,crc32c", "crc32c,gzip:1"),
    *("blosc-lz4", "blosc-lz4hc", "blosc-zstd:5", "blosc-zlib", "blosc-blosclz", "blosc-lz4:0"),
    {"name": "zstd", "configuration": {"checksum": True}},
    zarr.codecs.BloscCodec(cname="lz4", shuffle="bitshuffle"),
    zarr.codecs.BloscCodec(cname="zstd", shuffle="noshuffle", blocksize=512),
]
CRC = {"name": "crc32c"}


def endian(order):
    return {"name": "bytes", "configuration": {"endian": order}}


@given(layouts(min_rank=1), st.sampled_from(DTYPES), st.sampled_from(COMPRESSORS))
def test_others_read_what_we_write(layout, dtype, compressors):
    shape, chunks, shards = layout
    with scratch() as path:
        stored(path, counting(shape, dtype), chunks=chunks, shards=shards, compressors=compressors)
        assert_everyone_reads(path, counting(shape, dtype))


@pytest.mark.parametrize("dtype", ["u1", "u2", "f4", "c16"])
@pytest.mark.parametrize("compressors", COMPRESSORS, ids=str)
def test_large_chunks_in_whole_and_in_part(path, compressors, dtype):
    expected = np.random.default_rng(0).poisson(40, (5, 333, 419)).astype(dtype)
    expected[1] = np.random.default_rng(1).integers(0, 1 << 16, (333, 419)).astype(dtype)
    array = stored(path, expected, chunks=(3, 301, 257), compressors=compressors)
    assert_everyone_reads(path, expected)
    for index in np.s_[2, 100:110, 5:300], np.s_[:, 7, 9], np.s_[0, ::50], np.s_[4, 332, 418]:
        assert_array_equal(array[index], expected[index])


@st.composite
def foreign_metadata(draw):
    shape, chunks, shards = draw(layouts(1, 3, min_side=1))
    transpose = st.permutations(range(len(shape))).map(
        lambda order: [{"name": "transpose", "configuration": {"order": list(order)}}]
    )
    blosc = st.fixed_dictionaries(
        {
            "cname": st.sampled_from(["lz4", "zstd", "blosclz", "zlib"]),
            "shuffle": st.sampled_from(["noshuffle", "shuffle", "bitshuffle"]),
        }
    ).map(lambda settings: [{"name": "blosc", "configuration": settings}])
    orders, maybe_crc = st.sampled_from(["little", "big"]), st.sampled_from([[], [CRC]])
    codecs = [
        *draw(st.just([]) | transpose),
        endian(draw(orders)),
        *draw(st.sampled_from([[], [{"name": "gzip"}], [{"name": "zstd"}]]) | blosc),
        *draw(maybe_crc),
    ]
    outer = draw(st.just([]) | transpose)
    for _ in range(draw(st.sampled_from([1, 1, 2])) if shards else 0):
        order = outer[0]["configuration"]["order"] if outer else range(len(shape))
        sharding = {
            "chunk_shape": [chunks[axis] for axis in order],
            "codecs": codecs,
            "index_codecs": [endian(draw(orders)), *draw(maybe_crc)],
            "index_location": draw(st.sampled_from(["start", "end"])),
        }
        codecs = [{"name": "sharding_indexed", "configuration": sharding}]
    return {
        "shape": shape,
        "data_type": np.dtype(draw(st.sampled_from(DTYPES[1:]))).name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": shards or chunks}},
        "chunk_key_encoding": {"name": draw(st.sampled_from(["default", "v2"]))},
        "codecs": outer + codecs if shards else codecs,
    }


@given(foreign_metadata(), st.data())
def test_we_read_and_change_what_tensorstore_writes(metadata, data):
    expected = counting(metadata["shape"], metadata["data_type"])
    box = tuple(data.draw(st.slices(n)) for n in expected.shape)
    with scratch() as path:
        open_tensorstore(path, metadata=metadata, create=True).write(expected).result()
        array = sw.open(path, "r+", fsync=False)
        assert_array_equal(array[box], expected[box], strict=True)
        array[box] = expected[box] = data.draw(st.sampled_from([0, 99]))
        assert_array_equal(open_tensorstore(path).read().result(), expected)


def test_nested_shards_behind_a_transpose(path):
    expected, codecs = counting((5, 7, 9)), [endian("little")]
    for chunks in ([3, 5, 1], [3, 5, 2]):
        sharding = {"chunk_shape": chunks, "codecs": codecs}
        codecs = [{"name": "sharding_indexed", "configuration": sharding}]
    metadata = {
        "shape": expected.shape,
        "data_type": "int32",
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [4, 6, 5]}},
        "codecs": [{"name": "transpose", "configuration": {"order": [1, 2, 0]}}, *codecs],
    }
    open_tensorstore(path, metadata=metadata, create=True).write(expected).result()
    array = sw.open(path, "r+")
    assert_array_equal(array[...], expected)
    array[1:, 2, ::2] = expected[1:, 2, ::2] = -1
    assert_array_equal(open_tensorstore(path).read().result(), expected)


@given(layouts(min_rank=1), st.sampled_from(DTYPES))
def test_we_read_what_zarr_python_writes(layout, dtype):
    shape, chunks, shards = layout
    expected = counting(shape, dtype)
    with scratch() as path:
        zarr.create_array(path, shape=shape, dtype=dtype, chunks=chunks, shards=shards)[...] = (
            expected
        )
        assert_array_equal(sw.open(path)[...], expected, strict=True)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("separator", "./")
@pytest.mark.parametrize("filters", [None, [numcodecs.Delta(">u2")]])
@pytest.mark.parametrize("compressor", [None, "zlib", "blosc", "zstd", "bz2", "lz4"])
def test_zarr_v2_is_read_only(path, order, separator, filters, compressor):
    expected = counting((5, 7), ">u2")
    zarr.create_array(
        path,
        data=expected,
        chunks=(2, 3),
        zarr_format=2,
        order=order,
        filters=filters,
        compressors=compressor and {"id": compressor},
        chunk_key_encoding={"name": "v2", "separator": separator},
    )
    array = sw.open(path, "r+")
    assert_array_equal(array[1:, 1:], expected[1:, 1:].astype("u2"), strict=True)
    with pytest.raises(PermissionError, match="Zarr v2"):
        array[0] = 1


@pytest.mark.filterwarnings("ignore:The data type")
@pytest.mark.parametrize("dtype", ["T", "U5", "S4", "M8[s]", "m8[ns]", "u2,f4"])
def test_text_times_and_records(path, dtype):
    expected = counting((5, 7)).astype(dtype)
    shards = None if expected.dtype.names else (4, 6)  # zarr-python 3.1 cannot shard records.
    array = sw.create_array(path, data=expected, chunks=(2, 3), shards=shards)
    array[1:4, ::2] = expected[1:4, ::2] = expected[0, 0]
    assert_array_equal(array[::-1, [0, 5]], expected[::-1, [0, 5]], strict=True)
    assert array[4, 6] == expected[4, 6]
    assert_array_equal(zarr.open_array(path)[...], expected)


@pytest.mark.filterwarnings("ignore:Numcodecs codecs")
def test_a_codec_that_only_zarr_python_has(path):
    expected = counting((5, 7))
    array = stored(path, expected, chunks=(2, 3), compressors={"name": "numcodecs.bz2"})
    array[1, ::2] = expected[1, ::2] = -1
    assert_array_equal(zarr.open_array(path)[...], expected)


@pytest.mark.parametrize("shards", [None, "auto"])
def test_an_array_without_axes(path, shards):
    array = sw.create_array(path, shape=(), dtype="f4", shards=shards)
    array[()] = 2.5
    assert_everyone_reads(path, np.array(2.5, "f4"))


def test_the_default_is_the_plainest_form(path):
    sw.create_array(path, shape=(8, 8), dtype="u2", chunks=(2, 2), shards=(4, 4))
    [sharding] = json.loads((path / "zarr.json").read_text())["codecs"]
    settings = sharding["configuration"]
    assert [codec["name"] for codec in settings["codecs"]] == ["bytes", "blosc", "crc32c"]
    assert settings["index_codecs"] == [endian("little"), CRC]
    assert settings["index_location"] == "end"


def test_every_array_of_the_corpus_reads_to_its_hash(test_data):
    manifest = json.loads((test_data / "corpus/manifest.json").read_text())
    assert manifest
    for entry in manifest:
        path = test_data / "corpus" / entry["path"]
        if "snappy" in json.dumps(entry):
            with pytest.raises(ValueError, match="snappy"):
                sw.open(path)
            continue
        values = sw.open(path)[...]
        text = values.dtype.kind in "OT"
        data = (
            json.dumps(values.tolist(), ensure_ascii=False).encode() if text else values.tobytes()
        )
        assert hashlib.sha256(data).hexdigest() == entry["sha256"], entry["path"]


def test_padding_after_noise_in_one_chunk_still_shrinks(path):
    expected = np.random.default_rng(0).integers(0, 1 << 16, (4, 1 << 14), "u2")
    expected[1, 1 << 13 :] = expected[3] = 0
    stored(path, expected, chunks=expected.shape, shards=None, compressors="blosc-lz4")
    assert (path / "c/0/0").stat().st_size < 0.64 * expected.nbytes
    assert_everyone_reads(path, expected)


def test_an_array_from_the_first_release_still_opens():
    path = Path(__file__).parent / "fixtures/array-0.1.zarr"
    assert_everyone_reads(path, counting((20, 30), "u2"))
    assert sw.open(path).attrs == {"unit": "counts"}
