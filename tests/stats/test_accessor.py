import numpy as np
import pytest
import xarray as xr
from support.processes import run_python
from support.stats import STATISTICS, build
from xarray.testing import assert_allclose

import shardwise as sw
from shardwise.integrations.xarray.backend import Backend

pytestmark = pytest.mark.filterwarnings("error:This DataArray", "error:.*has changed since")

SPAN, SPACE = slice("2007-03", "2009-08"), ("latitude", "longitude")
DASK_CHUNKS = {"time": 18, "latitude": -1, "longitude": -1}
OPENERS = {
    "zarr": {"engine": "zarr", "consolidated": False},
    "zarr-dask": {"engine": "zarr", "consolidated": False, "chunks": DASK_CHUNKS},
    "ours": {"engine": Backend},
    "ours-dask": {"engine": Backend, "chunks": DASK_CHUNKS},
}


@pytest.fixture(params=OPENERS)
def opened(request, ocean):
    return xr.open_dataset(ocean, **OPENERS[request.param]).sst


@pytest.fixture
def sst(ocean):
    return xr.open_zarr(ocean, chunks=DASK_CHUNKS, consolidated=False).sst


@pytest.fixture
def exact(ostia):
    return ostia.sst.astype(float)


def assert_same(found, expected):
    assert_allclose(found, expected, rtol=1e-12, atol=1e-11)


def test_the_real_map_and_weighted_series_equal_xarrays(opened, exact):
    found = opened.shardwise.mean("time", time=SPAN)
    assert_same(found, exact.sel(time=SPAN).mean("time"))
    assert (found.name, found.units, int(found.isnull().sum())) == ("sst", "K", 2055)
    assert opened.shardwise.explain("time", time=SPAN).over == (("time",),)

    box = {"latitude": slice(-4, 5), "longitude": slice(190, 280)}
    weights = np.cos(np.deg2rad(exact.latitude.astype(float)))
    expected = exact.sel(box).weighted(weights).mean(SPACE)
    assert_same(opened.shardwise.mean(SPACE, weighted=True, **box), expected)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("statistic", STATISTICS)
def test_each_statistic(sst, exact, statistic):
    expected = getattr(exact.sel(time=SPAN, longitude=180), statistic)("time")
    assert_same(getattr(sst.shardwise, statistic)("time", time=SPAN, longitude=180), expected)


def test_seasons_bins_and_longitudes_around_the_globe(sst, exact):
    winters = [slice(f"{year}-12", f"{year + 1}-02") for year in range(2006, 2010)]
    expected = exact.sel(time=exact.time.dt.season == "DJF").mean("time")
    assert_same(sst.shardwise.mean("time", time=winters), expected)

    yearly = exact.sel(time=SPAN).resample(time="YS").mean(["time", *SPACE])
    assert_same(sst.shardwise.mean(time=SPAN, bins={"time": "YS"}), yearly)
    assert_same(
        sst.shardwise.mean(time=SPAN, bins={"time": ["2007", "2008", "2009", "2010"]}), yearly
    )

    atlantic = exact.sel(longitude=(exact.longitude >= 330) | (exact.longitude <= 10)).mean(SPACE)
    for span in (slice(330, 10), slice(-30, 10)):
        assert_same(sst.shardwise.mean(SPACE, longitude=span), atlantic)


@pytest.mark.parametrize(
    "span", [slice(330, 10), slice(-30, 10), [slice(0, 10), slice(330, 359.9)]]
)
def test_a_map_across_the_seam_runs_from_west_to_east(sst, exact, span):
    halves = [exact.sel(longitude=slice(330, 360)), exact.sel(longitude=slice(0, 10))]
    assert_same(
        sst.shardwise.mean("time", longitude=span), xr.concat(halves, "longitude").mean("time")
    )


def test_without_statistics_it_scans_and_advises_once(path):
    values = np.random.default_rng(0).random((4000, 4))
    rain = xr.DataArray(values, {"lat": [0.0, 20, 40, 60]}, ("time", "lat"), "rain")
    rain.to_zarr(path, encoding={"rain": {"chunks": (200, 4)}}, consolidated=False)
    opened = xr.open_dataset(path, engine=Backend).rain
    with pytest.warns(UserWarning, match="--over time`, would store .* down to about") as said:
        means = [opened.shardwise.mean("time") for _ in range(2)]
    assert [warning.filename for warning in said] == [__file__]
    assert_same(means[1], rain.mean("time"))
    assert opened.shardwise.explain("time").over == ()

    weights = np.cos(np.deg2rad(rain.lat))
    assert_same(
        opened.shardwise(weights=weights).mean(weighted=True), rain.weighted(weights).mean()
    )
    with pytest.raises(ValueError, match="no statistics, and so no weights"):
        opened.shardwise.mean(weighted=True)
    with pytest.raises(FileNotFoundError, match="no statistics at"):
        opened.shardwise(location=path / "nowhere").mean()
    assert not (path / "rain_stats").exists()

    build(path / "rain", over="time", weights=weights)
    assert opened.shardwise(weights=weights).explain(weighted=True).data_bytes == 0
    with pytest.raises(ValueError, match="built with other weights"):
        opened.shardwise(weights=weights + 1).mean(weighted=True)


@pytest.mark.filterwarnings("ignore:.*has no statistics")
def test_a_server_that_forbids_absent_keys_is_scanned(path, http_server):
    xr.Dataset({"v": ("t", np.arange(8.0))}).to_zarr(path, zarr_format=2)
    opened = xr.open_dataset(http_server.url_of(path), engine=Backend).v
    http_server.fault = lambda request: 403 if "v_stats" in request.path else None
    assert opened.shardwise.mean() == 3.5


def test_falling_latitudes_and_a_360_day_calendar(path):
    time = xr.date_range("2000-01-01", periods=400, calendar="360_day", use_cftime=True)
    coords = {"time": time, "lat": np.arange(80.0, -81, -20)}
    rain = xr.DataArray(np.random.default_rng(0).random((400, 9)), coords, name="rain")
    rain.to_zarr(path, encoding={"rain": {"chunks": (10, 9)}}, consolidated=False)
    build(path / "rain", over="time", block=20)
    stats, span = (
        xr.open_zarr(path, consolidated=False).rain.shardwise,
        slice("2000-02-30", "2001-01"),
    )
    expected = rain.sel(time=span, lat=slice(45, -5)).mean("time")
    for latitudes in (slice(45, -5), slice(-5, 45)):
        assert_same(stats.mean("time", time=span, lat=latitudes), expected)
    assert_same(stats.mean("time", bins={"time": "MS"}), rain.resample(time="MS").mean())
    bands = stats.mean(bins={"lat": [-20, 20, 80]})
    assert_same(bands, xr.DataArray([rain[:, 4:6].mean(), rain[:, 1:4].mean()], {"lat": [-20, 20]}))


def assigned(array):
    array[0] = 0
    return array


CHANGES = {
    "sliced": lambda a: a.isel(time=slice(5, None)),
    "reversed": lambda a: a.isel(latitude=slice(None, None, -1)),
    "rolled": lambda a: a.roll(longitude=100),
    "transposed": lambda a: a.transpose(),
    "shifted": lambda a: a - 273,
    "replaced": lambda a: a.copy(data=np.ones(a.shape)),
    "assigned": assigned,
    "loaded and assigned": lambda a: assigned(a.load()),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_changed_array_gets_its_own_answer(opened, ostia, change):
    changed, expected = change(opened), change(ostia.sst.copy()).astype(float)
    with pytest.warns(UserWarning, match="xarray computes the answer"):
        assert_same(changed.shardwise.mean("time"), expected.mean("time"))
    with pytest.raises(ValueError, match="nor do their weights"):
        changed.shardwise.mean(weighted=True)


def test_bins_of_a_changed_array(sst, exact):
    with pytest.warns(UserWarning, match="xarray computes the answer"):
        found = (sst * 2).shardwise.max("longitude", time=SPAN, bins={"time": "YS"})
    assert_same(found, 2 * exact.sel(time=SPAN).resample(time="YS").max(["time", "longitude"]))


def test_an_undecoded_array_is_not_answered_with_decoded_sums(ocean):
    raw = xr.open_dataset(ocean, engine=Backend, mask_and_scale=False).sst.drop_attrs()
    with pytest.warns(UserWarning, match="xarray computes the answer"):
        assert raw.shardwise.max() == np.float32(1e20)


def test_an_array_that_grew_after_opening_is_answered_as_it_was_opened(path, tmp_path):
    xr.Dataset({"v": ("t", np.arange(8.0))}).to_zarr(path, consolidated=False)
    opened = xr.open_zarr(path, consolidated=False).v
    sw.open(path / "v", "r+").append([100.0])
    build(path / "v", over="t", location=tmp_path / "stats")
    assert opened.shardwise(location=tmp_path / "stats").mean() == 3.5


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ({"time": slice("2020", "2021")}, "2020 to 2021 on time, which runs from 2006-04-16"),
        ({"time": "1999-01-01"}, "1999-01-01 on time"),
        ({"time": slice("2009", "2007")}, "2009 to 2007 on time"),
        ({"time": slice("2007-02-30", None)}, "'2007-02-30' on time: it is no date"),
        ({"latitude": slice(40, 50)}, "40 to 50 on latitude"),
        ({"time": "2007-03-02"}, "No step matches"),
        ({"time": slice("01.03.2007", None)}, "'01.03.2007' is ambiguous"),
        ({"bins": {"time": ["1/3/2007", "1/5/2007"]}}, "is ambiguous"),
        ({"groupby": "time.moon"}, "groupby: 'time.moon'"),
        ({"groupby": "latitude.month"}, "groupby: 'latitude.month'"),
        ({"dim": "depth"}, "no dimension 'depth'"),
        ({"bins": {"time": "often"}}, "cannot cut time by 'often'"),
    ],
)
def test_bad_labels(sst, query, message):
    with pytest.raises(sw.ShardwiseError, match=message):
        sst.shardwise.mean(**query)


@pytest.mark.parametrize(
    "imports",
    [
        "import sys, shardwise; assert 'xarray' not in sys.modules; import xarray",
        "import xarray, shardwise",
    ],
)
def test_it_is_there_after_either_order_of_imports(imports):
    assert (
        run_python(f"{imports}; print(type(xarray.DataArray().shardwise).__name__)") == "Accessor\n"
    )


def test_the_ends_of_a_range_may_come_from_a_coordinate(sst, exact):
    box = {dim: slice(sst[dim][3], sst[dim][9]) for dim in sst.dims}
    assert_same(sst.shardwise.mean("time", **box), exact[3:10, 3:10, 3:10].mean("time"))


def test_big_endian_data_is_still_the_stored_array(path):
    dataset = xr.Dataset({"depth": ("x", np.arange(8.0))})
    encoding = {"depth": {"dtype": ">f4", "chunks": (2,)}}
    dataset.to_zarr(path, zarr_format=2, encoding=encoding, consolidated=False)
    build(path / "depth", over="x", block=2)
    assert xr.open_zarr(path, consolidated=False).depth.shardwise.mean(x=slice(1, 7)) == 3.5
