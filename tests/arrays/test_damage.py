"""Damage is an error that names its place. It never crashes, and never reads as fill."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.arrays import counting, stored

import shardwise as sw


def test_every_flipped_bit_is_noticed_under_the_default_codecs(path):
    stored(path, counting((4, 40), "u2"), chunks=(2, 40), shards=(4, 40))
    shard = path / "c/0/0"
    good = shard.read_bytes()
    for bit in range(8 * len(good)):
        bad = bytearray(good)
        bad[bit // 8] ^= 1 << bit % 8
        shard.write_bytes(bad)
        with pytest.raises(sw.CorruptDataError, match="'c/0/0'"):
            sw.open(path)[:, 0]


@pytest.mark.parametrize("shards", [None, (4, 400)])
@pytest.mark.parametrize(
    "compressors", ["auto", None, "zstd", "gzip", "blosc-lz4", "blosc-blosclz"]
)
def test_a_truncated_file_is_an_error_until_it_is_written_again(path, compressors, shards):
    expected = counting((3, 400), "u2")
    stored(path, expected, chunks=(2, 400), shards=shards, compressors=compressors)
    shard = path / "c/0/0"
    good = shard.read_bytes()
    for length in (0, 1, 17, len(good) // 2, len(good) - 1):
        shard.write_bytes(good[:length])
        array = sw.open(path, "r+")
        with pytest.raises(sw.CorruptDataError, match="'c/0/0'"):
            array[0, 0]
        with pytest.raises(sw.CorruptDataError, match="'c/0/0'"):
            array[0, 0] = 1
    array[...] = expected
    assert_array_equal(array[...], expected)


def test_the_error_names_the_chunk_and_other_chunks_still_read(path):
    expected = counting((4, 4))
    array = stored(path, expected, chunks=(2, 2), shards=(4, 4), compressors="crc32c")
    with open(path / "c/0/0", "r+b") as shard:
        shard.seek(2 * 20 + 1)
        shard.write(b"\xff")
    with pytest.raises(sw.CorruptDataError, match=r"chunk \(1, 0\) in shard 'c/0/0'.*checksum"):
        array[...]
    assert_array_equal(array[:2], expected[:2])


def test_damage_under_a_codec_of_zarr_python(path):
    array = stored(path, np.array(["a", "b"], "T"), chunks=(2,), shards=None)
    (path / "c/0").write_bytes(b"nonsense")
    with pytest.raises(sw.CorruptDataError, match=r"chunk \(0,\)"):
        array[0]
