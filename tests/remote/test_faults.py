"""Failed requests, lost replies and servers that break the rules."""

import errno
import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.arrays import counting
from support.remote import assert_stored, both, create, once, reopen

import shardwise as sw
from shardwise.errors import StoreError
from shardwise.stores import base

VALUES = counting((8, 16))
ROW = -VALUES[:1]


def work(s3, **options):
    """A little of everything that makes requests."""
    array = create(s3, VALUES, options=options, overwrite=True)
    array[2, 7:9] = 0
    array.append(ROW)
    array.attrs["done"] = True
    return array[2:, 8]


@pytest.mark.parametrize("fault", [500, 503, "cut", "lost", "lost 500", "short"])
def test_a_fault_at_every_step_changes_nothing(proxied_s3, fault):
    """Every other request for each key fails, so that each step fails once."""
    turns = {}

    def every_other(request):
        cycle = turns.setdefault((request.method, request.target), itertools.cycle([fault, None]))
        return next(cycle)

    expected = np.vstack([VALUES, ROW])
    expected[2, 7:9] = 0
    proxied_s3.proxy.fault = every_other
    for _ in range(2):  # The second round deletes the first.
        assert_array_equal(work(proxied_s3), expected[2:, 8])
    proxied_s3.proxy.reset()
    assert_stored(proxied_s3, expected)
    assert proxied_s3.keys() == ["c/0/0", "c/0/1", "c/1/0", "c/1/1", "zarr.json"]


@pytest.mark.parametrize("fault", [500, "lost"])
def test_an_outage_from_any_step_on_leaves_each_shard_old_or_new(proxied_s3, s3, fault):
    array, proxy = create(proxied_s3, VALUES, options={"max_retries": 0}), proxied_s3.proxy
    before = VALUES
    for steps in range(4):
        after, counter = before.copy(), itertools.count(-steps)
        after[1:7] += 1000
        proxy.fault = lambda request, counter=counter: fault if next(counter) >= 0 else None
        with pytest.raises(StoreError, match=r"s3://bucket/\w+/c/0/[01]"):
            array[1:7] = after[1:7]
        found = reopen(s3)[...]
        for shard in (np.s_[:, :8], np.s_[:, 8:]):
            assert any(np.array_equal(found[shard], v[shard]) for v in (before, after))
        before = found
    proxy.reset()
    array[1:7] = VALUES[1:7]
    assert_stored(s3, VALUES)


class TestALostReply:
    """The append's put reaches the server or not, and a rival writes before we can look."""

    def append(self, proxied_s3, fault, rival):
        array = create(proxied_s3, VALUES)
        proxied_s3.proxy.fault = both(
            once(fault, "PUT", "zarr.json"), once(rival, "HEAD", "zarr.json")
        )
        array.append(ROW)

    def test_is_not_applied_twice(self, proxied_s3, s3):
        self.append(proxied_s3, "lost", lambda: reopen(s3).append(2 * ROW))
        assert_stored(s3, np.vstack([VALUES, ROW, 2 * ROW]))

    def test_is_repeated_if_the_rival_came_first(self, proxied_s3, s3):
        self.append(proxied_s3, "cut", lambda: reopen(s3).append(2 * ROW))
        assert_stored(s3, np.vstack([VALUES, 2 * ROW, ROW]))

    def test_is_reported_if_another_tool_hides_the_outcome(self, proxied_s3, s3):
        def rewrite():
            s3.obstore().put("zarr.json", bytes(s3.obstore().get("zarr.json").bytes()) + b" ")

        with pytest.raises(StoreError, match="may or may not have happened"):
            self.append(proxied_s3, "lost", rewrite)
        assert reopen(s3).shape == (9, 16)

    def test_does_not_make_a_new_array_seem_to_exist(self, proxied_s3):
        proxied_s3.proxy.fault = once("lost", "PUT", "zarr.json")
        create(proxied_s3, VALUES)
        assert_stored(proxied_s3, VALUES)

    def test_is_settled_by_a_lineage_stored_in_format_1(self, s3):
        array = create(s3, VALUES)
        document = s3.obstore().get("zarr.json").bytes()
        s3.obstore().put("zarr.json", document, attributes={"shardwise": "1.second.first.new"})
        array.attrs["a"] = 1
        form, _, *rest = s3.obstore().get("zarr.json").attributes["shardwise"].split(".")
        assert (form, rest) == ("1", ["second", "first", "new"])


def test_a_conflict_of_requests_in_flight_is_retried(proxied_s3):
    array = create(proxied_s3, VALUES)
    proxied_s3.proxy.fault = once(409, "PUT", "zarr.json")
    array.append(ROW)
    assert_stored(proxied_s3, np.vstack([VALUES, ROW]))


def test_a_writer_that_always_loses_gives_up(proxied_s3, s3, monkeypatch):
    monkeypatch.setattr(base, "_MAX_ATTEMPTS", 2)
    array, rival, values = create(proxied_s3, VALUES), reopen(s3), itertools.count(1000)

    def overtake(request):
        if request.method == "PUT":
            rival[0, 0] = next(values)

    proxied_s3.proxy.fault = overtake
    with pytest.raises(StoreError, match="other writers changed 'c/0/0'"):
        array[1, 1] = 0
    assert rival[1, 1] == VALUES[1, 1]


@pytest.mark.parametrize("header", ["If-Match", "If-None-Match"])
@pytest.mark.parametrize("manner", ["ignores", "rejects"])
def test_a_server_without_conditions_is_refused(azure, header, manner):
    """The stand-in serves here, since MinIO would notice that a signed header has gone."""

    def drop(request):
        if header in request.headers and manner == "rejects":
            return 501
        del request.headers[header]
        return None

    azure.fault = drop
    with pytest.raises(StoreError, match="locking=False"):
        sw.create_array(azure.location, data=VALUES, storage_options=azure.options)
    assert not azure.blobs

    alone = sw.create_array(
        azure.location, data=VALUES, storage_options=azure.options, locking=False
    )
    alone.append(ROW)
    with pytest.raises(StoreError, match="locking=False"):
        sw.open(azure.location, "r+", storage_options=azure.options)[0, 0] = 5
    assert_array_equal(alone[...], np.vstack([VALUES, ROW]))


@pytest.mark.parametrize("status", [401, 403])
def test_forbidden_is_not_absent(proxied_s3, status):
    array = create(proxied_s3, VALUES)
    proxied_s3.proxy.fault = lambda request: status
    for attempt in (lambda: array[0, 0], lambda: array[...], lambda: reopen(proxied_s3)):
        with pytest.raises(StoreError, match=str(status)) as raised:
            attempt()
        assert raised.value.errno == errno.EACCES


def test_arrays_and_named_members_open_without_the_right_to_list(proxied_s3):
    group = sw.create_group(proxied_s3.url, storage_options=proxied_s3.options)
    group.create_array("a/b", data=VALUES)
    proxied_s3.proxy.fault = lambda request: 403 if "list-type" in request.query else None
    member = reopen(proxied_s3)["a/b"]
    member[0] = 0
    assert_array_equal(member[1:], VALUES[1:])
    with pytest.raises(StoreError, match="Cannot list"):
        list(group)


def test_a_missing_bucket_is_named(s3):
    for attempt in (sw.open, sw.create_group):
        with pytest.raises(FileNotFoundError, match=r"s3://nothing/.*bucket does not exist"):
            attempt("s3://nothing/here", storage_options=s3.options)


@pytest.mark.parametrize("kept", [0, 10, 150])
@pytest.mark.parametrize("shape", [(8, 8), (7, 8)])
def test_a_torn_shard_is_named_and_can_be_overwritten(s3, kept, shape):
    array = create(s3, counting(shape))
    s3.obstore().put("c/0/0", bytes(s3.obstore().get("c/0/0").bytes())[:kept])
    for index in (np.s_[0, 0], np.s_[...]):
        with pytest.raises(sw.CorruptDataError, match="c/0/0"):
            array[index]
    array[...] = counting(shape)
    assert_stored(s3, counting(shape))
