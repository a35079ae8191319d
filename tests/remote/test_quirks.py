"""Servers as they really are: Ceph's conditions, Azure's blocks, caches, unsorted listings."""

import gzip
import io
import itertools
import zipfile

import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal
from support.arrays import counting, stored
from support.clouds import Azure, Blob, Google
from support.loopback import Reply, WebServer
from support.remote import QUICK, assert_stored, create, once, reopen

import shardwise as sw
from shardwise.errors import StoreError
from shardwise.stores import open_store
from shardwise.stores.base import Access, SizedParts
from shardwise.stores.remote import reading, web_bodies, writing

VALUES = counting((20, 16))
LAYOUT = {"chunks": (4, 4), "shards": (8, 8)}


class Ceph(Azure):
    """It compares If-Match with the ETag without its quotes."""

    def refusal(self, headers, blob):
        if wanted := headers["If-Match"]:
            return None if blob and wanted == blob.etag.strip('"') else Reply(412)
        return super().refusal(headers, blob)


def test_a_server_that_wants_bare_etags_still_keeps_writers_apart():
    with Ceph() as ceph:
        array = sw.create_array(ceph.location, data=VALUES, storage_options=ceph.options, **LAYOUT)
        rival = sw.open(ceph.location, "r+", storage_options=ceph.options | {"max_retries": 1})
        ceph.fault = once(lambda: rival.__setitem__((1, 1), -2), "PUT", "c/0/0")
        array[0, 0] = -1
        array.attrs["note"] = 1
        assert (array[0, 0], array[1, 1]) == (-1, -2)


@pytest.mark.parametrize("takes_any_bare", [False, True])
def test_a_server_that_cannot_tell_the_right_etag_is_refused(azure, takes_any_bare):
    def refusal(headers, blob):
        wanted = headers["If-Match"]
        is_refused = wanted and ('"' in wanted or not takes_any_bare)
        return Reply(412) if is_refused or (blob and headers["If-None-Match"]) else None

    azure.refusal = refusal
    with pytest.raises(StoreError, match="locking=False"):
        sw.create_group(azure.location, storage_options=azure.options)
    assert not azure.blobs


@pytest.mark.parametrize("fault", ["cut", "lost", 503])
def test_a_lone_writer_repeats_an_edge_shard_that_another_tool_uploaded(proxied_s3, s3, fault):
    create(s3, VALUES[:6, :8])
    s3.obstore().put("c/0/0", s3.obstore().get("c/0/0").bytes())
    proxied_s3.proxy.fault = once(fault, "PUT", "c/0/0")
    reopen(proxied_s3)[...] = -VALUES[:6, :8]
    assert_stored(s3, -VALUES[:6, :8])


def test_a_large_put_that_loses_its_blocks_on_azure_is_made_again(azure):
    values = np.random.default_rng(0).integers(0, 255, 17 << 20, "u1")
    layout = {"chunks": 1 << 20, "shards": 17 << 20, "compressors": None}
    array = sw.create_array(
        azure.location, shape=values.shape, dtype="u1", storage_options=azure.options, **layout
    )
    lists = itertools.count()

    def overtake(request):
        if request.query.get("comp") == "blocklist" and next(lists) == 0:
            azure.blocks.clear()

    azure.fault = overtake
    array[...] = values
    assert next(lists) == 2
    assert_array_equal(array[...], values)


def test_an_archive_never_has_too_many_parts(azure, path, monkeypatch):
    monkeypatch.setattr(writing, "PART_BYTES", 1 << 10)
    monkeypatch.setattr(writing, "_MAX_PARTS", 5)
    stored(path, counting((100, 100)), compressors=None, chunks=(10, 10), shards=(50, 50))
    sw.pack(path, "az://bucket/a.zip", storage_options=azure.options)
    assert 1 < sum(request.query.get("comp") == "block" for request in azure.requests) <= 5
    with zipfile.ZipFile(io.BytesIO(azure.blobs["a.zip"].data)) as archive:
        assert archive.read("c/1/1") == (path / "c/1/1").read_bytes()


def test_an_object_that_no_upload_can_hold_is_refused_at_once(azure):
    store = open_store(azure.location, Access(True), azure.options)
    with pytest.raises(StoreError, match="an upload can have"):
        store.put("huge", SizedParts([b"x"], 10**14))
    assert not azure.requests


class Unsorted(Google):
    """Its first pages are in order, and the least key comes last."""

    def page(self, query, after):
        names = [*sorted(self.blobs)[1:], min(self.blobs)]
        names = [name for name in names if name > query.get("start-after", "")]
        end = int(after or 0) + 1000
        return [], {n: self.blobs[n] for n in names[end - 1000 : end]}, names[end:] and end


@pytest.mark.parametrize("fault", ["short", "cut", 503])
def test_a_listing_that_breaks_off_gives_each_key_once(fault):
    keys = [f"{n:04}" for n in range(2500)]
    with Unsorted() as server:
        server.blobs = {f"data.zarr/{key}": Blob(b"x", 1, {}) for key in keys}
        server.fault = once(fault, "GET", "", skip=2)
        store = open_store(server.location, Access(), server.options | QUICK)
        assert sorted(entry.key for entry in store.entries()) == keys
        assert len(server.requests) == (6 if fault == "short" else 4)


def send_as(server, ending, *, encoding=None, chunked=False, pack=gzip.compress):
    """Files with that ending come whole and without a version, as a web application sends them."""

    def fault(request):
        file = server.folder / request.path.lstrip("/")
        if not (request.path.endswith(ending) and file.is_file()):
            return None
        headers = {"Transfer-Encoding": "chunked"} if chunked else {}
        if encoding:
            return Reply(200, headers | {"Content-Encoding": encoding}, pack(file.read_bytes()))
        return Reply(200, headers, file.read_bytes())

    server.fault = fault


MANNERS = [{"encoding": "gzip"}, {"chunked": True}, {"encoding": "gzip", "chunked": True}]
MANNERS += [{"encoding": "GZip, aws-chunked"}]


@pytest.mark.parametrize("manner", MANNERS, ids=str)
def test_metadata_may_come_as_gzip_or_in_chunks(http_server, path, tmp_path, manner):
    stored(path, VALUES, **LAYOUT)
    send_as(http_server, "zarr.json", **manner)
    url = http_server.url_of(path).replace("://", "://me:secret@") + "?token=1"
    assert sw.open(url)[9, 9] == VALUES[9, 9]
    assert all(r.headers["Authorization"] and r.query["token"] for r in http_server.requests)
    assert all(r.headers["Range"] for r in http_server.requests if "/c/" in r.path)
    assert_array_equal(sw.convert(url, tmp_path / "copy")[...], VALUES)


@pytest.mark.filterwarnings("ignore:.*ignores range requests")
@pytest.mark.parametrize("manner", MANNERS, ids=str)
def test_shards_may_come_as_gzip_or_in_chunks(http_server, path, manner):
    stored(path, VALUES, **LAYOUT)
    send_as(http_server, "", **manner)
    for index in (np.s_[9, 9], np.s_[...]):
        assert_array_equal(sw.open(http_server.url_of(path))[index], VALUES[index])


@pytest.mark.parametrize("manner", MANNERS, ids=str)
def test_certificates_are_not_loaded_for_each_such_reply(http_server, path, manner, monkeypatch):
    stored(path, VALUES, **LAYOUT)
    send_as(http_server, "", **manner)
    array, loads = sw.open(http_server.url_of(path)), []
    monkeypatch.setattr("ssl.SSLContext.load_default_certs", lambda *_: loads.append(1))
    assert_array_equal(array[...], VALUES)
    assert not loads


def test_a_range_of_the_gzip_stream_is_not_taken_for_one_of_the_shard(http_server, path):
    stored(path, VALUES, compressors=None, **LAYOUT)
    (path / "c/0/0").write_bytes(gzip.compress((path / "c/0/0").read_bytes()))
    array, plain = sw.open(http_server.url_of(path)), http_server.respond
    http_server.respond = lambda request: (reply := plain(request))._replace(
        headers=reply.headers | {"Content-Encoding": "gzip"}
    )
    with pytest.warns(UserWarning, match="ignores range requests"):
        assert array[5, 5] == VALUES[5, 5]


@pytest.mark.parametrize(
    ("manner", "message"),
    [
        ({"encoding": "br"}, "Content-Encoding: br"),
        ({"encoding": "gzip", "pack": bytes}, "no whole gzip stream"),
        ({"encoding": "gzip", "pack": lambda data: gzip.compress(data)[:-9]}, "no whole gzip"),
        ({"encoding": "gzip", "pack": lambda data: gzip.compress(data * 99)}, "over 9,999 bytes"),
    ],
)
def test_a_body_that_cannot_be_decoded_is_named(http_server, path, monkeypatch, manner, message):
    monkeypatch.setattr(web_bodies, "_MAX_BYTES", 9999)
    stored(path, VALUES, **LAYOUT)
    send_as(http_server, "zarr.json", **manner)
    with pytest.raises(StoreError, match=f"zarr.json.*{message}"):
        sw.open(http_server.url_of(path))


@pytest.mark.parametrize("status", [404, 403])
@pytest.mark.parametrize(
    ("headers", "page"),
    [({"Content-Encoding": "gzip"}, gzip.compress(b"No such page")), ({}, b"Non trouv\xe9")],
    ids=["gzip", "latin-1"],
)
def test_an_error_page_need_not_be_utf8(http_server, path, headers, page, status):
    old = zarr.create_array(path, shape=(8,), chunks=(4,), dtype="u1", zarr_format=2)
    old[:4] = 1
    sw.create_array(path / "new", data=old[:], chunks=2, shards=4)
    plain, missing = http_server.respond, Reply(status, headers, page)
    http_server.respond = lambda request: missing if (r := plain(request)).status == 404 else r
    for array in map(sw.open, map(http_server.url_of, [path, path / "new"])):
        assert array[0] == 1
        if status == 404:
            assert array[5] == 0
        else:
            with pytest.raises(StoreError, match="403"):
                array[5]


def test_a_login_follows_a_redirect_only_to_the_same_server(http_server, path):
    stored(path, VALUES, **LAYOUT)
    with WebServer(http_server.folder) as other:
        for server in (http_server, other):
            send_as(server, "zarr.json", chunked=True)
        chunked, places = http_server.fault, {"here": http_server.url, "there": other.url}

        def moved(request):
            _, first, rest = request.path.split("/", 2)
            if first in places:
                return Reply(302, {"Location": f"{places[first]}/{rest}"})
            return chunked(request) if request.headers["Authorization"] else 401

        http_server.fault = moved
        for place in places:
            url = http_server.url_of(path).replace(http_server.url, f"{http_server.url}/{place}")
            assert sw.open(url.replace("://", "://me:secret@"))[9, 9] == VALUES[9, 9]
    assert other.requests
    assert not any(request.headers["Authorization"] for request in other.requests)


@pytest.mark.parametrize("misses", [1, 2])
def test_a_cold_cache_does_not_turn_ranges_off(http_server, path, misses):
    stored(path, VALUES, **LAYOUT)
    array, counter = sw.open(http_server.url_of(path)), itertools.count()

    def cold(request):
        if "Range" in request.headers and next(counter) < misses:
            del request.headers["Range"]

    http_server.fault = cold
    assert array[0, 0] == VALUES[0, 0]
    http_server.reset()
    assert array[9, 9] == VALUES[9, 9]
    assert all(r.headers["Range"] for r in http_server.requests if r.method == "GET")


def test_ranges_get_another_try_later_and_in_other_arrays(http_server, path, monkeypatch):
    stored(path, VALUES, **LAYOUT)
    array, http_server.ranges = sw.open(http_server.url_of(path)), False
    with pytest.warns(UserWarning, match="ignores range requests"):
        array[0, 0]
    http_server.ranges = True
    sw.open(http_server.url_of(path))[9, 9]
    assert http_server.requests[-1].headers["Range"]
    array[9, 9]
    assert not http_server.requests[-1].headers["Range"]
    monkeypatch.setattr(reading, "time", type("Later", (), {"time": lambda: float("inf")}))
    array[17, 9]
    assert http_server.requests[-1].headers["Range"]
