import os
import warnings

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.arrays import counting, open_tensorstore, stored
from support.processes import peak_memory

import shardwise as sw


def test_scattered_regions_of_8_gib_shards_take_under_300_mb(path):
    code = """
        import sys, numpy as np, shardwise as sw
        shape = (25000, 18000, 6000)
        a = sw.create_array(
            sys.argv[1], shape=shape, dtype="u1", chunks=(64,) * 3, shards=(2048,) * 3, fsync=False
        )
        random = np.random.default_rng(0)
        values = random.integers(1, 4, (100, 100, 100), "u1")
        corners = [(2000, 2000, 2000), *random.integers(0, np.array(shape) - 100, (150, 3))]
        boxes = [tuple(slice(at, at + 100) for at in corner) for corner in corners]
        for box in boxes:
            a[box] = values
        assert all(np.array_equal(a[box], values) for box in boxes)
    """
    assert peak_memory(code, path) < 300e6
    expected = np.random.default_rng(0).integers(1, 4, (100, 100, 100), "u1")
    theirs = open_tensorstore(path)[2000:2100, 2000:2100, 2000:2100].read().result()
    assert_array_equal(theirs, expected)


def test_changing_one_chunk_decodes_no_other(path):
    values = counting((8, 8))
    array = stored(path, values, chunks=(2, 2), shards=(8, 8))
    shard = bytearray((path / "c/0/0").read_bytes())
    index = np.frombuffer(shard[-16 * 16 - 4 : -4], "<u8").reshape(16, 2)
    undecodable = np.delete(index[:, 0], 5)
    np.frombuffer(shard, "u1")[undecodable] ^= 0xFF
    (path / "c/0/0").write_bytes(shard)

    array[2, 2] = values[2, 2] = -1
    assert_array_equal(array[2:4, 2:4], values[2:4, 2:4])
    for offset, length in np.delete(index, 5, axis=0):
        assert shard[offset : offset + length] in (path / "c/0/0").read_bytes()


def test_untouched_chunks_do_not_pass_through_memory(path, monkeypatch):
    array = stored(
        path, counting((64, 1024)), chunks=(1, 1024), shards=(64, 1024), compressors=None
    )
    written, write = [], os.write
    monkeypatch.setattr(os, "write", lambda fd, data: written.append(len(data)) or write(fd, data))
    array[30] = 1
    kept = 0 if hasattr(os, "copy_file_range") else 63 * 4096
    assert sum(written) == 4096 + (64 * 16 + 4) + kept


@pytest.mark.parametrize(("depth", "count"), [(64, 1), (1, 0)])
def test_slice_by_slice_assignment_warns_once_if_it_rewrites_a_shard(path, depth, count):
    array = sw.create_array(
        path, shape=(64, 8), dtype="u1", chunks=(1, 4), shards=(depth, 8), fsync=False
    )
    with warnings.catch_warnings(record=True, action="always") as caught:
        for z in range(64):
            array[z] = 1
    assert [("TileWriter" in str(w.message), w.filename) for w in caught] == [
        (True, __file__)
    ] * count
