import json
import pickle
import shutil
from pathlib import Path

import distributed
import numpy as np
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from support.arrays import files_in, open_tensorstore, stored
from support.processes import peak_memory
from support.stats import EVERYTHING, STATISTICS, assert_matches, build, climate

import shardwise as sw
from shardwise.stats.build import task_size
from shardwise.stats.build.sum_shards import ShardSums

FIXTURES = Path(__file__).parent / "fixtures"
SETS = [("time",), ("lat", "lon")]


def test_auto_blocks_follow_chunks_and_take_about_a_twentieth(path):
    array, _ = climate(path, (2000, 60, 60), (10, 20, 20), (500, 60, 60))
    stats = build(array, over=SETS, weights={"lat": np.ones(60)})
    group = zarr.open_group(f"{path}_stats", mode="r")
    sets = group.attrs["shardwise_stats"]["sets"]
    sizes = [(a, b["size"]) for s in sets for a, b in zip(s["axes"], s["blocks"], strict=True)]
    share = sum(a.nbytes for _, a in group.arrays() if a.ndim == 4) / array.nbytes
    assert not any(size % array.chunks[axis] for axis, size in sizes)
    assert 0.04 < share <= 0.05
    assert f"(time={sizes[0][1]})" in repr(stats)
    assert f"{share:.1%} of the data" in repr(stats)


def test_the_nodes_are_plain_zarr_that_follows_the_documented_formulas(path, small_tiles):
    array, values = climate(path)
    weights = np.linspace(1, 2, 70)
    build(array, over="time", block={"time": 3}, keep=EVERYTHING, weights={"time": weights})
    nodes = open_tensorstore(f"{path}_stats/over_0_level_1").read().result()
    assert nodes.shape == (8, 6, 8, 12)
    count, total, spread, weight, weighted_sum, _, least, _ = nodes[:, 2, 0]
    cells = values[24:36, 0].astype(float)
    assert_array_equal([count, least], [[12] * 12, cells.min(0)])
    assert_allclose([total, spread], [cells.sum(0), 12 * cells.var(0)])
    assert_allclose([weight, weighted_sum], [[weights[24:36].sum()] * 12, weights[24:36] @ cells])


@pytest.mark.filterwarnings("ignore:.*onsolidated", "ignore:Object at sst_")
@pytest.mark.parametrize(
    ("zarr_format", "consolidated"), [(3, True), (3, False), (2, True), (2, False)]
)
def test_the_dataset_still_opens_in_xarray(path, ostia, zarr_format, consolidated):
    ostia.drop_encoding().to_zarr(path, zarr_format=zarr_format, consolidated=consolidated)
    before = files_in(path / "sst")
    over = ["time", ("latitude", "longitude")]
    build(path / "sst", over=over, weights={"latitude": np.ones(18)}, zep5=True)
    assert files_in(path / "sst") == before
    xr.testing.assert_equal(xr.open_zarr(path), ostia)
    xr.testing.assert_equal(xr.open_datatree(path, engine="zarr").to_dataset(), ostia)


def test_weights_in_every_form_agree(path):
    array, values = climate(path)
    by_lat, by_lon = np.linspace(1, 2, 8), np.linspace(3, 1, 12)
    area = np.outer(by_lat, by_lon)
    labelled = xr.DataArray(area.T, dims=("lon", "lat"))
    forms = [{"lat": list(by_lat), -1: by_lon}, {("lon", "lat"): area.T}, area[None], labelled]
    for weights in [*forms, {("lat", "lon"): labelled}]:
        stats = build(array, over=SETS, weights=weights, block=(8, 4, 6), overwrite=True)
        for axis in [(1, 2), (0, 1)]:
            assert stats.explain(axis=axis, weighted=True).data_bytes == 0
            assert_matches(stats.mean(axis=axis, weighted=True), "mean", values, axis, area)


def test_an_interrupted_build_is_refused_and_resumes(path, monkeypatch, small_tiles):
    array, values = climate(path)
    settings, done = {"over": SETS, "block": (12, 2, 3)}, []

    def sum_tile(sums, visits, tile, threads):
        if len(done) >= 3 and failing:
            raise KeyboardInterrupt
        original(sums, visits, tile, threads)
        done.append(tile)

    original = ShardSums.sum_tile
    monkeypatch.setattr(ShardSums, "sum_tile", sum_tile)
    failing = True
    with pytest.raises(KeyboardInterrupt):
        build(array, **settings)
    with pytest.raises(FileNotFoundError, match="has not finished"):
        sw.open_stats(path)
    with pytest.raises(FileExistsError, match="unfinished"):
        build(array, **settings)
    with pytest.raises(ValueError, match="different keep"):
        build(array, **settings, keep="std", resume=True)

    failing = False
    monkeypatch.setattr(task_size, "_TILE_DATA_BYTES", (4000, 4000))  # As on another machine.
    stats = build(array, **settings, resume=True, memory="500MB")
    assert not list(path.parent.glob("*_stats/.*"))
    assert len(done) == len(set(done)) > 5
    assert_matches(stats.mean(axis=0), "mean", values, 0)
    for shard in path.glob("c/*/*/*"):
        shard.touch()
    assert stats.update().changed == 0  # Every shard's hash was recorded.


def test_on_a_cluster(path, small_tiles):
    array, values = climate(path)
    local = {"processes": False, "n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with distributed.Client(host="127.0.0.1", protocol="tcp", **local) as client:
        stats = build(array, over=SETS, block=(8, 4, 6), scheduler=client)
        array[3] = values[3] = 9
        stats.update(scheduler=client)
    assert stats.explain().data_bytes == 0
    assert_matches(pickle.loads(pickle.dumps(stats)).mean(axis=0), "mean", values, 0)


def test_a_build_and_a_scan_hold_little_of_a_large_array(path, sized):
    code = """
        import sys, shardwise as sw
        shape = (int(sys.argv[2]), 256, 256)
        layout = {"chunks": (16, 64, 64), "shards": shape}
        array = sw.create_array(sys.argv[1], shape=shape, dtype="f4", fill_value=1, **layout)
        stats = sw.build_stats(array, over=0, memory="100MB", fsync=False)
        assert (stats.mean(axis=(1, 2)) == 1).all()
    """
    small, large = (peak_memory(code, f"{path}{steps}", steps) for steps in (16, sized(1200, 4000)))
    assert large - small < 100e6  # The data has 300 MB or more.


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"over": "depth"}, "over: there is no axis 'depth'"),
        ({"over": [("lat", 1)]}, "names one axis twice"),
        ({"over": []}, "lacks axes"),
        ({"weights": {"lat": np.ones(7)}}, r"'lat' have shape \(7,\), but the array has \(8,\)"),
        ({"weights": {"lat": np.full(8, np.nan)}}, "hold NaN"),
        ({"weights": {"lat": np.ma.masked_all(8)}}, "hold NaN"),
        ({"weights": {"lat": "cos"}}, "not an array of real numbers"),
        ({"weights": np.ones(8)}, "does not say which"),
        ({"keep": ["median"]}, "keep: 'median'"),
        ({"block": {"time": 0}}, "block"),
        ({"block": 10**30}, "past the limit"),
        ({"block": {"time": "MS"}}, "'time' .* no dates"),
        ({"block": {"time": "monthly"}}, "'monthly' is not a number of cells"),
        ({"block": [{"time": 4}, {"lat": 2}]}, "2 entries for 1 sets"),
        ({"block": [{"lat": 2}]}, "an axis that its set in over lacks"),
        ({"overhead": 0}, "overhead: 0 is not"),
        ({"overhead": "5%"}, "overhead: '5%' is not"),
        ({"memory": "1kB"}, "need .* of memory"),
    ],
)
def test_bad_arguments_write_nothing(path, tmp_path, settings, message):
    array, _ = climate(path)
    before = files_in(tmp_path)
    with pytest.raises(ValueError, match=message):
        build(array, **{"over": "time"} | settings)
    assert files_in(tmp_path) == before


@pytest.mark.parametrize("dtype", ["complex64", "datetime64[s]", "U3"])
def test_only_real_numbers_have_statistics(path, dtype):
    with pytest.raises(ValueError, match="need real numbers"):
        build(stored(path, np.zeros(4, dtype)), over=0)


def test_too_many_shards_are_refused_at_once(path):
    array = sw.create_array(path, shape=(10**9, 10**9), dtype="u1", chunks=(128, 128), shards=None)
    with pytest.raises(ValueError, match="up to 20,000,000"):
        build(array, over=[0, (0, 1)])


def test_no_location_costs_data(path, tmp_path):
    array, _ = climate(path / "sst")
    climate(tmp_path / "other")
    build(array, over="time")
    before = files_in(tmp_path)
    for location in (path, path / "sst", path / "sst/inside", tmp_path / "other"):
        with pytest.raises(sw.ShardwiseError, match=r"same place|something other"):
            build(array, over="time", location=location, overwrite=True)
    with pytest.raises(FileExistsError, match="overwrite"):
        build(array, over="time")
    assert files_in(tmp_path) == before


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ({"axis": "depth"}, "no axis 'depth'"),
        ({"sel": {"depth": 0}}, "no axis 'depth'"),
        ({"sel": 70}, "out of range"),
        ({"sel": np.s_[[1, 2], [1, 2]]}, "pair up"),
        ({"sel": [[1, 2], [3]]}, "not a regular array"),
        ({"sel": np.ones((70, 8), bool)}, "Cannot index axis 0"),
        ({"sel": [1, 1]}, "listed twice"),
        ({"bins": {"time": [9, 3]}}, "must rise"),
        ({"bins": {"time": [0.5, 3]}}, "two or more indices"),
        ({"groupby": "time.month"}, "needs labels"),
        ({"groupby": {"time": [1, 2]}}, "for each of 70 steps"),
        ({"groupby": {0: np.zeros(70, int)}, "bins": {0: [0, 9]}}, "both bins and groupby"),
        ({"regions": np.ones((12, 8), bool)}, r"shape \(12, 8\) does not fit"),
        ({"regions": np.ones((8, 12), int)}, "mask == n for n in"),
        ({"regions": {"sea": np.full((8, 12), 1.5)}}, r"regions\['sea'\].* not 1.5"),
        ({"regions": np.full((8, 12), np.nan)}, "from 0 to 1, not nan"),
        ({"regions": {}}, "no region"),
        ({"regions": np.ones((8, 12), bool), "bins": {"lat": [0, 4]}}, "lies under regions"),
        ({"weighted": True}, "have no weights"),
    ],
)
def test_bad_queries(path, query, message):
    with pytest.raises(sw.ShardwiseError, match=message):
        build(climate(path)[0], over="time").mean(**query)


def test_statistics_of_another_array_are_refused(path, tmp_path):
    array, values = climate(path)
    build(array, over="time", location=tmp_path / "stats")
    with pytest.raises(FileNotFoundError, match="no statistics at"):
        sw.open_stats(path)
    rechunked, _ = climate(tmp_path / "rechunked", chunks=(8, 2, 3))
    twin, _ = climate(tmp_path / "twin")
    twin[...] = values + 1
    for other in (rechunked, twin):
        with pytest.raises(ValueError, match="to another array"):
            sw.open_stats(other, location=tmp_path / "stats", check=False)
    shutil.copytree(path, tmp_path / "copy")
    assert sw.open_stats(tmp_path / "copy", location=tmp_path / "stats").update().changed == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "format version 3"),
        ({"tile": [0, 1, 1]}, "damaged"),
        ({"sets": [[7]]}, "damaged"),
        ({"sets": [{"axes": [0], "blocks": [{"size": 0, "listed": []}]}]}, "damaged"),
    ],
)
def test_a_newer_or_damaged_description_is_refused(path, change, message):
    build(climate(path)[0], over="time")
    file = Path(f"{path}_stats/zarr.json")
    document = json.loads(file.read_text())
    document["attributes"]["shardwise_stats"] |= change
    file.write_text(json.dumps(document))
    with pytest.raises(ValueError, match=message):
        sw.open_stats(path)


@pytest.mark.parametrize("lost", ["over_0_level_0", "weights_1"])
def test_lost_files_are_an_error_and_not_zeros(path, lost):
    build(climate(path)[0], over="time", block=8, weights={"lat": np.ones(8)})
    shutil.rmtree(f"{path}_stats/{lost}/c")
    with pytest.raises(sw.CorruptDataError, match=f"{lost} has lost"):
        sw.open_stats(path).mean(weighted=True)


def test_format_version_1_keeps_opening(path):
    shutil.copytree(FIXTURES / "version-1.zarr", path)
    values = zarr.open_array(path / "rain", mode="r")[...].astype(float)
    values[values == -1] = np.nan
    stats = sw.open_stats(path / "rain", check=False)
    assert stats.explain(np.s_[2:], 0).data_bytes == 0
    for statistic in STATISTICS:
        assert_matches(getattr(stats, statistic)(np.s_[2:], 0), statistic, values[2:], 0)
    assert_matches(stats.std(weighted=True), "std", values, None, np.arange(1, 20)[:, None])
    assert stats.update().changed == 0

    array = sw.open(path / "rain", "r+")
    array[3, 0] = values[3, 0] = 9
    array.resize((17, 3))
    file = path / "rain_stats/zarr.json"
    assert stats.update().changed
    assert stats.explain(axis=0).data_bytes == 0
    assert_matches(stats.std(axis=0), "std", values[:17], 0)
    before = json.loads((FIXTURES / "version-1.zarr/rain_stats/zarr.json").read_text())
    old, new = (d["attributes"]["shardwise_stats"] for d in (before, json.loads(file.read_text())))
    assert {key for key in old | new if old[key] != new[key]} == {"shape", "origin", "revision"}


def test_format_version_2_keeps_opening(path):
    shutil.copytree(FIXTURES / "version-2.zarr", path)
    values = zarr.open_array(path / "rain", mode="r")[...].astype(float)
    stats = sw.open_stats(path / "rain", check=False)
    for sel, axis in [(np.s_[10:40], 0), (..., (1, 2)), (np.s_[:, 1:], (1, 2))]:
        assert stats.explain(sel, axis).data_bytes == 0
        assert_matches(stats.mean(sel, axis), "mean", values[sel], axis)
    assert stats.update().changed == 0


def test_an_archive_is_queried_in_place_and_never_written(path, tmp_path):
    sw.create_group(path)
    array, values = climate(path / "sst")
    build(array, over="time", block=8)
    sw.pack(path, tmp_path / "packed.zip")
    packed = tmp_path / "packed.zip/sst"
    stats = sw.open_stats(packed, check=False)
    assert stats.explain(axis=0).data_bytes == 0
    assert_matches(stats.mean(axis=0), "mean", values, 0)
    with pytest.raises(PermissionError, match="another location"):
        build(packed, over="lat")
    assert build(packed, over="time", location=tmp_path / "stats").explain().data_bytes == 0


def test_a_block_may_be_far_longer_than_its_axis(path):
    array, values = climate(path)
    assert_matches(build(array, over="time", block=10**12).mean(axis=0), "mean", values, 0)


def test_a_store_without_versions_is_trusted_only_on_request():
    array = zarr.create_group(zarr.storage.MemoryStore()).create_array(
        "v", data=np.arange(20.0), chunks=(2,)
    )
    stats = build(array, over=0, block=2)
    assert sw.open_stats(array, check=False).explain().data_bytes == 0
    array[0] = 20
    with pytest.warns(UserWarning, match="read raw"):
        assert stats.sum() == 210
