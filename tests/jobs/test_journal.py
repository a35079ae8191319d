"""Claims where there are no locks, and the record of finished shards."""

import json
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardwise as sw
from shardwise.jobs import holder
from shardwise.jobs.journal import Journal
from shardwise.jobs.shard_log import ShardLog
from shardwise.jobs.source import Source
from shardwise.nodes.documents import JOURNAL_KEY
from shardwise.stores import open_store
from shardwise.stores.base import Access


@pytest.fixture
def bucket(s3):
    return open_store(s3.url, Access(write=True), s3.options)


def record_in(store):
    return json.loads(bytes(store.read(JOURNAL_KEY).data))


def claim_from_afar(store, age):
    who = {"run": "1", "host": "node7", "process": 42, "system": "", "time": time.time() - age}
    store.put(JOURNAL_KEY, [json.dumps({"version": 2, "holder": who}).encode()])


def copy_tiles(source, target, fn=np.copy, **arguments):
    return sw.map_tiles(fn, source, target, tile=1, **arguments)


@pytest.fixture
def source(tmp_path):
    return sw.create_array(tmp_path / "source", data=np.arange(6), chunks=1, shards=2)


@given(st.lists(st.tuples(st.integers(0, 19), st.integers(1, 5))))
def test_ranges_join_in_any_order(spans):
    log = ShardLog(ranges := {}, ranges, lambda: None)
    for start, length in spans:
        log.merge({"a": [start, start + length]})
    finished = {n for start, length in spans for n in range(start, start + length)}
    assert log.left("a", range(25)) == sorted(set(range(25)) - finished)
    assert len(log.done("a")) == sum(n - 1 not in finished for n in finished)


@pytest.mark.parametrize("version", [1, 3])
def test_a_journal_of_another_version_is_refused_with_advice(source, path, version):
    path.mkdir()
    record = {"version": version, "settings": {"a": "6b86b273ff34fce1"}, "done": {"s": [[0, 2]]}}
    (path / JOURNAL_KEY).write_text(json.dumps(record))
    with pytest.raises(ValueError, match=r"another version of shardwise .* with overwrite"):
        copy_tiles(source, path, resume=True)
    assert json.loads((path / JOURNAL_KEY).read_text()) == record
    assert copy_tiles(source, path, overwrite=True)[5] == 5


@pytest.mark.parametrize("text", ["", "[1]", '{"holder": 3}', '{"version": 2, "settings": {'])
def test_a_damaged_journal_can_be_overwritten(source, path, text):
    path.mkdir()
    (path / JOURNAL_KEY).write_text(text)
    with pytest.raises(FileExistsError, match=r"unfinished job\. Start again with overwrite"):
        copy_tiles(source, path, resume=True)
    assert copy_tiles(source, path, overwrite=True)[5] == 5


def test_a_claim_from_another_machine_holds_for_a_minute(source, bucket):
    claim_from_afar(bucket, age=50)
    with pytest.raises(FileExistsError, match=r"process 42 on node7\. .* lapses in 60 s"):
        copy_tiles(source, bucket, overwrite=True)
    claim_from_afar(bucket, age=70)
    assert copy_tiles(source, bucket, overwrite=True)[5] == 5


def test_without_locking_nothing_is_claimed(source, bucket, s3):
    claim_from_afar(bucket, age=0)
    settings = {"overwrite": True, "locking": False, "storage_options": s3.options}
    assert copy_tiles(source, s3.url, **settings)[5] == 5


def test_a_claim_is_renewed_while_nothing_finishes(bucket, monkeypatch):
    monkeypatch.setattr(holder, "RENEW_SECONDS", 0.01)
    with Journal(bucket) as journal:
        journal.start()
        times, deadline = set(), time.monotonic() + 20
        while len(times) < 3 and time.monotonic() < deadline:
            times.add(record_in(bucket)["holder"]["time"])
    assert len(times) == 3


def test_a_job_that_lost_its_claim_does_not_publish(source, bucket):
    def lose(batch):
        if batch.min() == 5:
            claim_from_afar(bucket, age=0)
        return batch

    with pytest.raises(FileExistsError, match="taken over or deleted by process 42 on 'node7'"):
        copy_tiles(source, bucket, lose)
    assert bucket.stat("zarr.json") is None
    assert record_in(bucket)["holder"]["host"] == "node7"


def test_resume_says_when_a_source_has_no_fingerprint(tmp_path, source, path, http_server):
    url = http_server.url_of(tmp_path / "source")
    with pytest.raises(ZeroDivisionError):
        copy_tiles(url, path, lambda batch: batch * (1 // int(batch.max() < 4)))
    with pytest.warns(UserWarning, match="Nothing tells whether .*source has changed"):
        assert copy_tiles(url, path, resume=True)[...].tolist() == list(range(6))


def test_shards_do_not_count_as_finished_once_their_source_is_gone(path):
    log = ShardLog(ranges := {}, ranges, lambda: None)
    with pytest.raises(OSError, match="is gone"):
        list(log.pending("a", [0, 1], Source(open_store(path, Access(write=True)), "c/0")))
    assert log.left("a", [0, 1]) == [0, 1]


def test_jobs_share_an_opened_array(source, path):
    target = sw.create_array(path, shape=6, dtype=int, chunks=1, shards=2)

    def nested(batch):
        if batch.min() == 0:
            copy_tiles(source, target)
        return batch

    assert copy_tiles(source, target, nested)[...].tolist() == list(range(6))
    assert not (path / JOURNAL_KEY).exists()
