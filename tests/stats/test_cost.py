"""What builds and queries fetch, counted by a server."""

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_array_equal
from support.arrays import files_in, stored
from support.stats import EVERYTHING, assert_matches, build, climate, dataset

import shardwise as sw
from shardwise.integrations.xarray.backend import Backend


def data_reads(server):
    return [r.path for r in server.requests if r.method == "GET" and "data.zarr/c/" in r.path]


def test_bytes_barely_grow_when_a_range_grows_tenfold(path, http_server):
    _, values = climate(path, (4200, 20, 30), (20, 20, 30), (400, 20, 30))
    url, fetched = http_server.url_of(path), []
    build(url, over="time", block=40, location=f"{path}_stats")
    for span in (np.s_[13:413], np.s_[13:4013]):
        stats = sw.open_stats(url)
        http_server.reset()
        assert_matches(stats.mean(span, "time"), "mean", values[span], 0)
        fetched.append(http_server.bytes_sent)
        assert stats.explain(span, "time").data_bytes == 3 * 20 * 20 * 30 * 4
    assert fetched[1] < 1.5 * fetched[0] < values[13:413].nbytes / 2


def test_a_build_fetches_each_shard_once(path, tmp_path, http_server):
    _, values = climate(path)
    url, location = http_server.url_of(path), tmp_path / "stats"
    stats = build(url, over=["time", ("lat", "lon")], block=(8, 4, 6), location=location)
    assert len(data_reads(http_server)) == len(files_in(path / "c")) == 10
    assert_matches(stats.mean(axis=0), "mean", values, 0)
    with pytest.raises(sw.ShardwiseError, match="at another location"):
        build(url, over="time")


@pytest.mark.parametrize(("shards", "day"), [((200, 2, 3), 50), ((20, 6, 6), 50)])
def test_an_update_fetches_a_changed_shard_once(
    path, tmp_path, http_server, small_tiles, shards, day
):
    rain, url = dataset(path, shards=shards), http_server.url_of(path / "rain")
    settings = {"over": ["time", ("lat", "lon")], "block": {"time": "MS", "lat": 2, "lon": 3}}
    stats = build(url, location=tmp_path / "stats", **settings)
    sw.open(path / "rain", "r+")[day] = rain[day] = 3
    http_server.reset()
    done = stats.update()
    fetched = [r.path for r in http_server.requests if r.method == "GET"]
    changed = [key for key in fetched if f"rain/c/{day // shards[0]}/" in key]
    assert len(changed) == len(set(changed)) == done.changed == 36 // (shards[1] * shards[2])
    # Of other shards, only January and February are read again: the steps 10 to 69.
    assert max(int(key.split("/")[4]) for key in fetched if "rain/c/" in key) == 69 // shards[0]
    assert_matches(stats.mean(axis=0), "mean", rain.values, 0)


def test_regions_fetch_the_chunks_that_they_touch_once(path, http_server):
    _, values = climate(path, shards=None, chunks=(70, 2, 3))
    stats = build(http_server.url_of(path), over=(1, 2), block=4, location=f"{path}_stats")
    corners = np.zeros((8, 12), bool)
    corners[[0, 7], [0, 11]] = True
    regions = {"corners": corners, "first": corners & (np.arange(12) == 0)}
    http_server.reset()
    assert_array_equal(stats.max(axis=(1, 2), regions=regions)[1], values[:, 0, 0])
    assert sorted(data_reads(http_server)) == ["/data.zarr/c/0/0/0", "/data.zarr/c/0/3/3"]
    assert stats.explain(regions=regions).bytes_read == 2 * 70 * 2 * 3 * 4


@pytest.mark.parametrize("by_label", [False, True])
def test_the_global_series_takes_few_requests(proxied_s3, s3, sized, by_label):
    rain = dataset(s3.url, sized(32, 4000), shards=(4, 6, 6), storage_options=s3.options)
    weights = np.cos(np.deg2rad(rain.lat))
    array = sw.open(f"{s3.url}/rain", "r+", storage_options=s3.options)
    sw.build_stats(array, over=("lat", "lon"), block=1, weights=weights)
    options, server = {"storage_options": proxied_s3.options}, proxied_s3.proxy
    opened = xr.open_dataset(s3.url, engine=Backend, **options)
    server.reset()
    stats = None if by_label else sw.open_stats(f"{s3.url}/rain", **options)

    def assert_right():
        series = (
            stats.mean(axis=(1, 2), weighted=True)
            if stats
            else opened.rain.shardwise.mean(("lat", "lon"), weighted=True)
        )
        assert_matches(np.asarray(series), "mean", rain.values, (1, 2), weights.values[:, None])

    for most in (20, 10):
        assert_right()
        assert len(server.requests) <= most
        server.reset()
    array[5] = rain[5] = 0
    with pytest.warns(UserWarning, match="1 of its shards"):
        assert_right()


def test_nonzero_skips_the_chunks_that_are_ruled_out(path, http_server):
    values = np.random.default_rng(0).random((64, 8))
    values[[5, 41], [1, 6]] = 2
    stored(path, values, chunks=(4, 4), shards=None)
    stats = build(
        http_server.url_of(path), over=0, block=4, keep=EVERYTHING, location=f"{path}_stats"
    )
    http_server.reset()
    assert_array_equal(stats.nonzero(gt=1), [[5, 41], [1, 6]])
    assert sorted(data_reads(http_server)) == ["/data.zarr/c/1/0", "/data.zarr/c/10/1"]


def test_explain_names_the_sets_or_the_scan(path):
    stats = build(climate(path)[0], over=["time", ("lat", "lon")], block=(8, 4, 6))
    assert stats.explain(axis="time").over == (("time",),)
    rims_too = stats.explain({"time": slice(4, 66), "lat": slice(2, 8)})
    assert set(rims_too.over) == {("time",), ("lat", "lon")}
    assert rims_too.data_bytes == 2 * 4 * 2 * 12 * 4
    for scan in (stats.explain(axis="lat"), stats.explain(axis="time", statistic="max")):
        assert str(scan) == "A scan of 27.65 KB: no stored set of axes helps."


def test_on_s3(s3):
    array, values = climate(f"{s3.url}/sst", shards=(8, 4, 12), storage_options=s3.options)
    sw.build_stats(f"{s3.url}/sst", over="time", block=8, zep5=True, storage_options=s3.options)
    stats = sw.open_stats(f"{s3.url}/sst", storage_options=s3.options)
    # Many shards are checked by a listing and few one by one, and both must agree with the build.
    assert [stats.explain(sel).stale_shards for sel in (..., np.s_[:8])] == [0, 0]
    array[9, 0] = values[9, 0] = 99
    with pytest.warns(UserWarning, match="1 of its shards"):
        assert_matches(stats.mean(axis=0), "mean", values, 0)
    array[:8] = values[:8]
    assert stats.update().changed == 1
    assert stats.explain(axis=0).data_bytes == 0
    assert_matches(stats.mean(axis=0), "mean", values, 0)
