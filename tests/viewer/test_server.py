import http.client
import shutil
import signal
import subprocess
import sys
from contextlib import closing
from urllib.parse import urlsplit

import numpy as np
import pytest
import tensorstore as ts
import zarr
from numpy.testing import assert_array_equal
from support.ome import counting

import shardwise as sw

VALUES = counting((5, 7))


def ask(url, method="GET", **headers):
    """The path is sent as it is written."""
    _, place, path, *_ = urlsplit(url)
    with closing(http.client.HTTPConnection(place)) as connection:
        connection.request(
            method, path, headers={k.replace("_", "-"): v for k, v in headers.items()}
        )
        reply = connection.getresponse()
        reply.body = reply.read()
        return reply


def create(place, **options):
    group = sw.create_group(place, **options)
    return group, group.create_array("a", data=VALUES, chunks=(2, 3), shards=(4, 6))


@pytest.fixture
def server(path):
    create(path, fsync=False)
    with sw.serve(path, token="secret") as server:
        yield server


@pytest.mark.parametrize("place", ["folder", "zip", "s3"])
def test_other_readers_stream_both_forms(place, path, request):
    source, options = path, {}
    if place == "s3":
        s3 = request.getfixturevalue("s3")
        source, options = f"{s3.url}/data", {"storage_options": s3.options}
    create(source, **options)
    if place == "zip":
        sw.pack(path, source := f"{path}.zip")
    with sw.serve(source, **options) as server:
        assert server.url.startswith("http://127.0.0.1:")
        for driver, url in {"zarr3": server.url, "zarr": server.v2_url}.items():
            array = ts.open({"driver": driver, "kvstore": f"{url}/a/"}).result()
            assert_array_equal(array.read().result(), VALUES)
            assert_array_equal(sw.open(f"{url}/a")[1:4, 2:], VALUES[1:4, 2:])
        assert ask(f"{server.url}/a/c/0/0", range="bytes=9999-").status == 416
        assert int(ask(f"{server.url}/a/c/0/0", "HEAD").getheader("content-length")) > 0
        assert ask(f"{server.url}/a").status == 404
    with pytest.raises(ConnectionRefusedError):
        ask(server.url)


def test_ranges(server, path):
    data = np.random.default_rng(0).bytes(9 << 20)
    (path / "large").write_bytes(data)
    url, size = f"{server.url}/large", len(data)
    good = {"0-0": (0, 1), "5-": (5, size), "-7": (size - 7, size), "3-99999999": (3, size)}
    for text, (start, stop) in (good | {"-99999999": (0, size)}).items():
        reply = ask(url, range=f"bytes={text}")
        assert (reply.status, reply.body == data[start:stop]) == (206, True)
        assert reply.getheader("content-range") == f"bytes {start}-{stop - 1}/{size}"
    for text in [f"{size}-", "5-2", "-0", "-", "x", "1-2,x", "9" * 5000 + "-"]:
        reply = ask(url, range=f"bytes={text}")
        assert (reply.status, reply.getheader("content-range")) == (416, f"bytes */{size}")
    for headers in [{}, {"range": "bytes=0-1,4-5"}, {"range": "bytes=4-5", "if_range": '"old"'}]:
        reply = ask(url, **headers)
        assert (reply.status, reply.body == data) == (200, True)


def test_a_reader_can_tell_that_a_shard_has_changed(server, path):
    tag = ask(url := f"{server.url}/a/c/0/0").getheader("etag")
    assert [ask(url, if_none_match=tag).status, ask(url, if_match=tag).status] == [304, 200]
    sw.open(path / "a", "r+")[0, 0] = 99
    assert [ask(url, if_none_match=tag).status, ask(url, if_match=tag).status] == [200, 412]


def test_pages_of_other_origins_may_read_and_nobody_may_write(server, path):
    url, before = f"{server.url}/a/zarr.json", (path / "a/zarr.json").read_bytes()
    assert "Range" in ask(url, "OPTIONS").getheader("access-control-allow-headers")
    for reply in (ask(url), ask(f"{url}.absent")):
        assert reply.getheader("access-control-allow-origin") == "*"
    assert {ask(url, method).status for method in ("PUT", "POST", "DELETE", "PATCH")} == {405}
    assert ask(url).body == before
    (path / "page.html").write_text("<script></script>")
    assert ask(f"{server.url}/page.html").getheader("content-type") == "application/octet-stream"


def test_only_the_dataset_is_served_and_only_below_the_token(server, path, tmp_path):
    (tmp_path / "other").write_text("private")
    keys = ["../other", "%2e%2e/other", "a/..%2f..%2fother", f"{tmp_path}/other", "%00", "x" * 999]
    keys += ["", "zarr.json/x", "a/9/9", "a/0", "a/00/0", "a/-1/0", "%ff"]
    tops = (server.url, server.v2_url, server.viewer_url + "x")
    urls = [f"{top}/{key}" for top in tops for key in keys]
    urls += [f"{server.url}/zarr.json".replace("secret", t) for t in ("secre", "", "%C3%A9")]
    assert [url for url in urls if ask(url).status != 404] == []


def test_links_are_followed_only_within_the_dataset(path, tmp_path):
    create(path), create(tmp_path / "other")
    (path / "inner").symlink_to(path / "a")
    (path / "outer").symlink_to(tmp_path / "other/a")
    (path / "a/notes").symlink_to(tmp_path / "other/zarr.json")
    (path / "a/c/0/0").unlink()
    (path / "a/c/0/0").symlink_to(tmp_path / "other/a/c/0/0")
    with sw.serve(path) as server, pytest.warns(UserWarning, match="outside the dataset"):  # noqa: PT031
        forms = [(server.url, "zarr.json", "c/0/0"), (server.v2_url, ".zarray", "0/0")]
        for top, document, chunk in forms:
            wanted = [f"inner/{document}", f"outer/{document}", f"outer/{chunk}", f"a/{chunk}"]
            assert [ask(f"{top}/{key}").status for key in wanted] == [200, 404, 404, 500]
        assert ask(f"{server.url}/a/notes").status == 404


@pytest.mark.filterwarnings("ignore:.*outside the dataset")
def test_attributes_behind_a_link_do_not_pass_for_absent(path, tmp_path):
    zarr.create_array(path, data=VALUES, zarr_format=2, attributes={"scale_factor": 2})
    (path / ".zattrs").symlink_to((path / ".zattrs").rename(tmp_path / "moved"))
    with sw.serve(path) as server:
        assert [ask(f"{top}/.zattrs").status for top in (server.url, server.v2_url)] == [500, 500]


@pytest.mark.filterwarnings("ignore:.*(Cannot|outside the dataset)")
@pytest.mark.parametrize("key", ["c/0", "c/0/0"])
@pytest.mark.parametrize("obstacle", ["link out", "broken link", "other kind"])
def test_a_shard_out_of_reach_is_never_fill_values(key, obstacle, path, tmp_path):
    sw.create_array(path, data=VALUES, chunks=(2, 3), shards=(4, 6), fsync=False)
    moved = (path / key).rename(tmp_path / "moved")
    if obstacle == "other kind":
        (path / key).touch() if moved.is_dir() else (path / key).mkdir()
    else:
        (path / key).symlink_to(moved if obstacle == "link out" else path / "absent")
    with sw.serve(path) as server:
        assert [ask(f"{server.v2_url}/{chunk}").status for chunk in ("0/0", "2/0")] == [500, 200]
        assert [ask(f"{server.url}/{shard}").status for shard in ("c/0/0", "c/1/0")] == [500, 200]


@pytest.mark.filterwarnings("ignore:.*is (damaged|gone)")
@pytest.mark.parametrize("compressors", ["auto", "zstd", "crc32c,zstd"])
def test_damage_is_an_error_and_never_an_absent_chunk(compressors, path):
    sw.create_array(path, data=VALUES, chunks=(2, 3), shards=(4, 6), compressors=compressors)
    (path / "c/0/0").write_bytes(b"\xff" + (path / "c/0/0").read_bytes()[1:])
    (path / "c/1/0").write_bytes((path / "c/1/0").read_bytes()[:-1])
    with sw.serve(path) as server:
        replies = [ask(f"{server.v2_url}/{key}") for key in ("0/0", "2/0", "0/1")]
        assert [reply.status for reply in replies] == [500, 500, 200]
        assert b"chunk (0, 0)" in replies[0].body
        shutil.rmtree(path)
        assert {ask(f"{server.v2_url}/0/2").status, ask(f"{server.url}/c/0/1").status} == {500}


@pytest.mark.filterwarnings("ignore:There is nothing to draw")
def test_the_page_says_when_there_is_nothing_to_draw(path):
    with sw.serve(sw.create_array(path, data=np.arange(3))) as server:
        assert b"nothing to draw" in ask(server.viewer_url).body


def test_bad_arguments(server, path):
    taken = urlsplit(server.url).port
    bad = [("token", ""), ("token", "a/b"), ("token", ".."), ("port", 1 << 16), ("host", "")]
    for name, value in [*bad, ("port", taken)]:
        with pytest.raises(sw.ShardwiseError, match=name):
            sw.serve(path, **{name: value})
    with pytest.raises(FileNotFoundError, match="no Zarr array or group"):
        sw.serve(path / "absent")


def test_the_command_serves_until_ctrl_c(path):
    create(path)
    command = [sys.executable, "-m", "shardwise", "view", path, "--no-browser", "--token", "t"]

    def heed_ctrl_c():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with subprocess.Popen(command, stdout=-1, text=True, preexec_fn=heed_ctrl_c) as process:
        try:
            viewer, stored, v2 = (process.stdout.readline().split()[-1] for _ in range(3))
            urls = [viewer, f"{stored}/zarr.json", f"{v2}/.zgroup"]
            assert [ask(url).status for url in urls] == [200] * 3
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0
