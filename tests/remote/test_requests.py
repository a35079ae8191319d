"""What reads and writes cost on S3, in requests and bytes."""

import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.arrays import counting
from support.processes import peak_memory
from support.remote import assert_stored, create, once, reopen

from shardwise.errors import StoreError
from shardwise.stores.remote.store import RemoteStore

VALUES = counting((16, 16))


@pytest.fixture
def array(proxied_s3):
    create(proxied_s3, VALUES, compressors=None)
    array = reopen(proxied_s3)
    proxied_s3.proxy.reset()
    return array


def test_opening_is_one_request(proxied_s3, array):
    reopen(proxied_s3)
    assert proxied_s3.proxy.methods() == ["GET"]


def test_a_cold_chunk_costs_two_requests_and_a_warm_one_costs_one(proxied_s3, array):
    assert_array_equal(array[:4, :4], VALUES[:4, :4])
    assert proxied_s3.proxy.methods() == ["GET", "GET"]
    assert_array_equal(array[4:8, :4], VALUES[4:8, :4])
    assert proxied_s3.proxy.methods() == ["GET"]
    assert proxied_s3.proxy.bytes_sent == (4 * 16 + 4) + 2 * (4 * 4 * 4)


def test_a_whole_shard_is_one_request(proxied_s3, array):
    assert_array_equal(array[...], VALUES)
    assert proxied_s3.proxy.methods() == ["GET"] * 4


def test_half_of_a_small_shard_skips_the_index_once(proxied_s3, array):
    for nbytes in (4 * (64 + 16) + 4, 2 * 64):
        proxied_s3.proxy.reset()
        assert_array_equal(array[:4, :8], VALUES[:4, :8])
        assert (proxied_s3.proxy.methods(), proxied_s3.proxy.bytes_sent) == (["GET"], nbytes)


@pytest.mark.parametrize("index", [np.s_[...], np.s_[2, 3], np.s_[3:13, 5], np.s_[:4, :9]])
def test_explain_predicts_a_cold_read(proxied_s3, array, index):
    assert_array_equal(array[index], VALUES[index])
    cost = len(proxied_s3.proxy.requests), proxied_s3.proxy.bytes_sent
    predicted = array.explain(index)
    assert (predicted.requests, predicted.bytes_read) == cost


def test_near_ranges_merge_and_far_ones_are_in_flight_together(proxied_s3):
    values = counting((16, 1 << 15))
    array = create(proxied_s3, values, (1, 1 << 15), values.shape, compressors=None)
    array[0]
    proxied_s3.proxy.reset()
    meeting = threading.Barrier(3, timeout=20)

    def meet(request):
        meeting.wait()

    proxied_s3.proxy.fault = meet
    rows = [0, 1, 3, 8, 14, 15]
    assert_array_equal(array[rows], values[rows])
    assert len(proxied_s3.proxy.requests) == 3


@pytest.mark.parametrize("cell", [(0, 0), (5, 5), (15, 15)], ids=["stored", "no chunk", "no shard"])
def test_a_cached_index_never_hides_a_write(s3, cell):
    writer = create(s3, shape=(16, 16), dtype="i4")
    writer[0, 1] = 1
    reader = reopen(s3, "r")
    for value in (0, 5, 0, 6):
        writer[cell] = value
        assert reader[cell] == value


def test_writing_whole_shards_reads_nothing(proxied_s3, array):
    array[...] = -VALUES
    assert proxied_s3.proxy.methods() == ["PUT"] * 4
    assert_stored(proxied_s3, -VALUES)


def test_part_of_a_shard_is_one_read_and_one_conditional_put(proxied_s3, array):
    array[1, 1] = 0
    assert "If-Match" in proxied_s3.proxy.requests[-1].headers
    assert proxied_s3.proxy.methods() == ["GET", "PUT"]


def test_ragged_shards_are_never_fetched_to_be_replaced(proxied_s3):
    values, proxy = counting((11, 11)), proxied_s3.proxy
    array = create(proxied_s3, shape=values.shape, dtype=values.dtype)
    proxy.reset()
    array[...] = values
    assert proxy.methods() == ["PUT"] * 4
    array[...] = -values
    assert all(r.path.endswith("zarr.json") for r in proxy.requests if r.method == "GET")
    assert_stored(proxied_s3, -values)
    array[...] = 0
    assert_stored(proxied_s3, 0 * values)


@pytest.mark.parametrize("value", [7, 0])
@pytest.mark.parametrize("locking", [True, False])
def test_a_stale_handle_keeps_what_was_appended_to_its_ragged_shard(s3, value, locking):
    stale = create(s3, shape=(3, 8), dtype="i4", locking=locking)
    reopen(s3).append(VALUES[:2, :8])
    stale[...] = value
    assert_stored(s3, np.vstack([np.full((3, 8), value, "i4"), VALUES[:2, :8]]))


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, "u1")


def test_a_large_shard_streams_in_parts_and_survives_a_lost_completion(proxied_s3):
    values, proxy = noise(20, 1 << 20), proxied_s3.proxy
    array = create(proxied_s3, None, (1, 1 << 20), values.shape, shape=values.shape, dtype="u1")
    proxy.reset()
    proxy.fault = once("lost", "POST", "c/0/0", skip=1)
    array[...] = values
    assert sorted(r.query["partNumber"] for r in proxy.requests if r.method == "PUT") == ["1", "2"]
    assert_stored(proxied_s3, values)


def test_a_source_that_fails_aborts_the_upload(proxied_s3):
    def parts():
        yield from [bytes(10 << 20)] * 2
        raise ZeroDivisionError

    store = create(proxied_s3, VALUES)._stored.store
    with pytest.raises(ZeroDivisionError):
        store.put("c/0/0", parts())
    assert "DELETE" in proxied_s3.proxy.methods()
    assert_stored(proxied_s3, VALUES)


def test_memory_does_not_follow_the_size_of_a_shard(s3_env):
    code = """
        import sys, numpy as np, shardwise as sw
        shape = (400, 1 << 20)
        layout = {"chunks": (1, 1 << 20), "shards": shape, "compressors": None}
        array = sw.create_array(sys.argv[1], shape=shape, dtype="u1", **layout)
        array[...] = 7
        assert array[399, -1] == 7
    """
    assert peak_memory(code, s3_env.url) < 300e6


class TestShardsTooLargeForAConditionalPut:
    @pytest.fixture(autouse=True)
    def _small_limit(self, monkeypatch):
        monkeypatch.setattr(RemoteStore, "max_conditional_bytes", 4000)

    def create(self, s3, rows):
        return create(s3, counting((rows, 100)), (2, 100), (20, 100), compressors=None)

    def test_a_partial_write_is_refused_before_the_shard_is_fetched(self, proxied_s3):
        array = self.create(proxied_s3, 20)
        proxied_s3.proxy.reset()
        with pytest.raises(StoreError, match=r"c/0/0.*whole shards"):
            array[0, 0] = 5
        assert proxied_s3.proxy.methods() == ["HEAD"]

    def test_a_shard_cannot_grow_past_the_limit_in_part(self, s3):
        array = create(s3, None, (2, 100), (20, 100), shape=(20, 100), dtype="i4", compressors=None)
        with pytest.raises(StoreError, match="whole shards"):
            array[1:] = 5
        assert s3.keys() == ["zarr.json"]

    def test_a_ragged_one_is_written_unless_the_array_has_grown(self, s3):
        stale = self.create(s3, 15)
        assert_stored(s3, counting((15, 100)))
        reopen(s3).resize((18, 100))
        with pytest.raises(StoreError, match="whole shards"):
            stale[...] = 5

    def test_growth_during_the_last_request_is_reported(self, proxied_s3, s3):
        array = self.create(proxied_s3, 15)
        proxied_s3.proxy.fault = once(lambda: reopen(s3).resize((18, 100)), "PUT", "c/0/0")
        with pytest.raises(StoreError, match="may be lost"):
            array[...] = 5
