import numpy as np
from support.arrays import counting, stored

INDEX_BYTES = 4 * 16 + 4


def test_it_counts_the_index_and_merged_chunks(path):
    array = stored(
        path, counting((16, 8), "u1"), chunks=(4, 4), shards=(8, 8), compressors="crc32c"
    )
    cost = array.explain(np.s_[:4])
    assert (cost.shards, cost.chunks, cost.requests) == (1, 2, 2)
    assert cost.bytes_read == INDEX_BYTES + 2 * (16 + 4)
    assert str(cost) == "2 chunks in 1 shard: 2 requests for 108 bytes"
    assert array.explain(np.s_[[0, 1, 15], 0]).chunks == 2


def test_of_a_raw_chunk_only_the_needed_bytes_count(path):
    array = stored(path, counting((8, 8), "u1"), chunks=(4, 4), shards=(8, 8), compressors=None)
    assert array.explain(np.s_[1, :4]).bytes_read == INDEX_BYTES + 4
