"""Arguments that carry labels of their own, and those that people get slightly wrong."""

import numpy as np
import pytest
import xarray as xr
from support.commands import shardwise
from support.stats import build, dataset
from xarray.testing import assert_allclose

import shardwise as sw

pytestmark = pytest.mark.filterwarnings("ignore:.*has no statistics", "ignore:Even the coarsest")

SPACE = ("lat", "lon")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A dataset without statistics, whose latitudes fall. Tests only read it."""
    path = tmp_path_factory.mktemp("labels") / "data.zarr"
    dataset(path, steps=40)
    return path


@pytest.fixture
def rain(folder):
    return xr.open_dataset(folder, engine="shardwise").rain


@pytest.fixture
def exact(folder):
    return xr.load_dataset(folder, engine="zarr", consolidated=False).rain


def test_weights_go_to_the_cells_with_their_labels(folder, tmp_path, rain, exact):
    rising = (exact.lat + 90).sortby("lat")
    expected = exact.weighted(rising).mean(SPACE)
    assert_allclose(rain.shardwise(weights=rising).mean(SPACE, weighted=True), expected)

    build(folder / "rain", over=SPACE, weights={"lat": rising}, location=tmp_path / "stats")
    found = rain.shardwise(location=tmp_path / "stats").mean(SPACE, weighted=True)
    assert_allclose(found, expected)

    shifted = exact.lon.assign_coords(lon=exact.lon - 180)
    with pytest.warns(UserWarning, match="other labels on lon"):
        rain.shardwise(weights=shifted).mean(weighted=True)


def test_weights_that_go_unused_are_pointed_out(rain, exact):
    with pytest.warns(UserWarning, match="add weighted=True"):
        assert_allclose(rain.shardwise(weights=exact.lat + 90).mean(), exact.mean())


def test_in_a_group_a_variable_does_without_the_weights_of_axes_that_it_lacks(path):
    rain = dataset(path, steps=8)
    weights = {"time": np.arange(8.0), "lat": np.arange(6.0)}
    built = build(path, over=SPACE, weights=weights)
    expected = rain[1].weighted(xr.DataArray(weights["lat"], dims="lat")).mean().item()
    assert built["height"].mean(weighted=True) == pytest.approx(expected)
    with pytest.raises(sw.ShardwiseError, match="no axis 'depth'"):
        build(path, over=SPACE, weights={"depth": [1.0]}, overwrite=True)


def test_the_keys_of_groups_go_to_the_steps_with_their_labels(rain, exact):
    months = exact.time.dt.month
    expected = exact.groupby(months).mean("time")
    assert_allclose(rain.shardwise.mean("time", groupby=months[::-1]), expected)
    later = months.assign_coords(time=months.time + np.timedelta64(9, "D"))
    with pytest.raises(sw.ShardwiseError, match="groupby has other labels on time"):
        rain.shardwise.mean("time", groupby=later)


def test_longitudes_may_be_taken_from_the_coordinate(rain, exact):
    assert_allclose(rain.shardwise.mean("time", lon=exact.lon[:2]), exact[..., :2].mean("time"))


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ({"dim": 0}, "no dimension 0"),
        ({"bins": "MS"}, "bins must be a dict"),
        ({"bins": {"lat": [60, 0]}}, r"lat by \[60, 0\]: the edges must rise"),
        ({"weighted": np.ones(6)}, "weighted is True or False"),
        ({"time": slice("2000-01-01", "2000-01-32")}, "'2000-01-32' on time: it is no date"),
        ({"time": 2000}, "2000 on time: it is no date"),
        ({"time": "2005-01-01"}, "No step matches"),
        ({"lat": xr.DataArray([15, 45]), "lon": xr.DataArray([30, 90])}, "as points"),
    ],
)
def test_a_slip_is_named(rain, query, message):
    with pytest.raises(sw.ShardwiseError, match=message):
        rain.shardwise.mean(**query)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("query --sel lat=-20...50", "with two dots"),
        ("query --sel lat=0..50,lon=0..90", "Repeat --sel"),
        ("build --over time --overhead 12", "write 12%"),
    ],
)
def test_a_slip_in_the_command_is_named(folder, arguments, message):
    verb, *flags = arguments.split()
    outcome = shardwise("stats", verb, folder / "rain", *flags)
    assert outcome.code != 0
    assert message in outcome.err


def test_groups_by_date_are_saved_as_netcdf(folder, tmp_path, exact):
    file = tmp_path / "days.nc"
    shardwise("stats", "query", folder / "rain", "--groupby", "time.date", "-o", file)
    saved = xr.load_dataset(file).rain
    assert saved.sel(date="1999-12-23").item() == pytest.approx(exact[1].mean().item())
