"""Blocks on calendars and degrees, what "auto" chooses, and what queries then read."""

import warnings

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from support.arrays import files_in, scratch
from support.stats import EVERYTHING, STATISTICS, assert_matches, build, dataset, examples

import shardwise as sw
from shardwise.array import stored_of
from shardwise.integrations.xarray.backend import Backend
from shardwise.stats.build.design import design
from shardwise.stats.query.snapshot import TreeSnapshot
from shardwise.stats.query.stats import Stats
from shardwise.stats.reductions import parse_weights

SPACE, NAMES = ("lat", "lon"), ("time", "lat", "lon")


def opened(path):
    return xr.open_dataset(path, engine=Backend).rain


@pytest.mark.parametrize(
    ("calendar", "step", "rule"),
    [
        ("standard", "D", "MS"),
        ("360_day", "D", "MS"),
        ("noleap", "5D", "QS-DEC"),
        ("all_leap", "7D", "YS"),
        ("julian", "5h", "D"),
        ("standard", "25min", "h"),
    ],
)
def test_calendar_periods_have_no_rims(path, small_tiles, calendar, step, rule):
    rain = dataset(path, step=step, calendar=calendar)
    build(path / "rain", over="time", block={"time": rule})
    accessor = opened(path).shardwise
    assert accessor.explain("time", bins={"time": rule}).data_bytes == 0
    xr.testing.assert_allclose(
        accessor.mean("time", bins={"time": rule}), rain.resample(time=rule).mean()
    )


def test_each_set_has_its_own_blocks_and_those_of_one_axis_serve_rims(path):
    rain = dataset(path)
    block = [{"lat": "60deg", "lon": "120°"}, {"lat": 3}, {"lon": 1}]
    stats = build(path / "rain", over=[SPACE, "lat", "lon"], block=block)
    assert "(lat=60deg, lon=120°) and (lat=3) and (lon=1)" in repr(stats)
    round_box = opened(path).shardwise.explain(SPACE, lat=slice(-60, 60), lon=slice(240, 120))
    assert round_box.data_bytes == 0
    plan = stats.explain(np.s_[:, 2:5], SPACE)
    assert plan.data_bytes == 0
    assert_matches(stats.mean(np.s_[:, 2:5, 1:], SPACE), "mean", rain.values[:, 2:5, 1:], (1, 2))


@pytest.mark.parametrize("part", ["month", "season", "dayofyear", "hour"])
@pytest.mark.parametrize("calendar", ["standard", "360_day"])
def test_climatologies_equal_xarrays(path, part, calendar):
    rain = dataset(path, 150, "102h", calendar, shards=(152, 6, 6))
    build(path / "rain", over="time", block="MS", keep="std")
    array, groupby = opened(path), f"time.{part}"
    within = {"time": slice("2000-03-10", "2001-06"), "lat": slice(50, -20)}
    groups = rain.sel(within).groupby(groupby)
    with xr.set_options(use_flox=False):
        xr.testing.assert_allclose(
            array.shardwise.mean("time", groupby=groupby, **within), groups.mean()
        )
        xr.testing.assert_allclose(array.shardwise.std(groupby=groupby, **within), groups.std(...))
        if part == "season":
            assert array.shardwise.explain("time", groupby=groupby).data_bytes == 0
            with pytest.warns(UserWarning, match="xarray computes"):
                found = array.load().shardwise.max("time", groupby=groupby, **within)
            xr.testing.assert_allclose(found, groups.max())


@examples(4)
@given(
    st.lists(st.sampled_from(["write", "grow", "shrink", "update"]), min_size=3, max_size=6),
    st.integers(0, 999),
)
def test_groups_and_masks_match_numpy_among_edits_and_appends(history, seed):
    rng = np.random.default_rng(seed)
    days, values = np.cumsum(rng.integers(0, 9, 400)), rng.normal(size=(rng.integers(1, 60), 5, 4))
    with scratch() as path, warnings.catch_warnings(action="ignore"):
        group = sw.create_group(path, fsync=False)
        time = group.create_array(
            "time",
            data=days[: len(values)],
            chunks=(400,),
            attributes={"units": "days since 2000-01-01"},
        )
        array = group.create_array(
            "v",
            data=values,
            chunks=(3, 2, 2),
            shards=(12, 4, 4),
            dimension_names=NAMES,
            fill_value=3,
        )
        block = [{"time": "MS"}, {"lat": 2, "lon": 1}, {"time": "10D", "lat": 3}]
        stats = build(array, over=["time", SPACE, ("time", "lat")], block=block, keep=EVERYTHING)
        for step in history:
            if step == "write":
                box = tuple(slice(*np.sort(rng.integers(0, n + 1, 2))) for n in values.shape)
                array[box] = values[box] = rng.choice([np.nan, 1, 40], values[box].shape)
            elif step == "update":
                stats.update()
                months = (np.datetime64("2000-01-01") + days[: len(values)]).astype("M8[M]")
                plan = stats.explain(axis=0, groupby={0: months.astype(int) % 12})
                assert plan.stale_shards == plan.data_bytes == 0
            else:
                length = (
                    len(values) + rng.integers(40)
                    if step == "grow"
                    else rng.integers(len(values)) + 1
                )
                array.resize((length, 5, 4))
                values = np.concatenate([values, np.full((40, 5, 4), 3)])[:length]
                time.resize((length,))
                time[:] = days[:length]
            numbers = (days[: len(values)] // rng.choice([3, 70])) % 4 - 1
            span, mask = slice(rng.integers(len(values)), None), rng.choice([0, 0.25, 1], (5, 4))
            statistic, axis = rng.choice(STATISTICS), [(0,), (0, 1), (0, 1, 2)][rng.integers(3)]
            query = getattr(stats, statistic)
            assert_matches(query(axis=SPACE), statistic, values, (1, 2))
            found, masked = (
                query(span, axis, groupby={0: numbers}),
                query(span, groupby={0: numbers}, regions=mask),
            )
            for at, number in enumerate(np.unique(numbers[numbers >= 0])):
                chosen = values[span][numbers[span] == number]
                assert_matches(found[at], statistic, chosen, axis)
                assert_matches(
                    masked[at], statistic, np.where(mask > 0, chosen, np.nan), None, mask
                )


def test_auto_takes_months_and_outlives_an_append_without_dates(path):
    rain = dataset(path, 1500, "h", shards=(1500, 6, 6))
    stats = build(path / "rain", over="time")
    assert "(time=MS)" in repr(stats)
    assert "a calendar month" in str(stats)
    sw.open(path / "rain", "r+").append(rain.values)
    stats.update()
    assert stats.explain(axis=0).data_bytes == 0
    assert_matches(stats.sum(np.s_[900:], 0), "sum", np.tile(rain.values, (2, 1, 1))[900:], 0)


def test_blocks_for_a_short_axis_suit_it_once_it_has_grown(path):
    array = sw.create_array(path, data=np.ones((4, 8), "f4"), chunks=(2, 8), shards=(1000, 8))
    with pytest.warns(UserWarning, match="coarsest .* 100.0% .* overhead of 5%"):
        stats = build(array, over=0)
    array.append(np.ones((20_000, 8), "f4"))
    stats.update()
    assert "4.9% of the data" in repr(stats)


def test_unsorted_times_and_labels_without_dates_are_refused(path):
    dataset(path)
    stats = build(path / "rain", over="time", block="MS")
    sw.open(path / "rain", "r+").append(np.zeros((1, 6, 6)))
    sw.open(path / "time", "r+").append([5])
    before = files_in(path)
    with pytest.raises(ValueError, match=r"sorted times.*'time'.* step 200"):
        stats.update()
    for over, block, message in [
        ("time", "D", "sorted times"),
        ("lat", "MS", "needs dates, and the axis 'lat'"),
        ("time", "1deg", "'time' .* not in degrees"),
    ]:
        with pytest.raises(ValueError, match=message):
            build(path / "rain", over=over, block=block, overwrite=True)
    assert files_in(path) == before


def test_a_group_builds_every_variable_with_those_axes(path, tmp_path):
    rain = dataset(path)
    settings = {"over": ["time", SPACE], "block": 4}
    built = build(path, **settings)
    assert list(built) == ["rain", "snow"]
    assert_matches(built["snow"].mean(axis=0), "mean", rain.values + 1, 0)
    before = files_in(path)
    assert list(build(path, **settings, resume=True)) == ["rain", "snow"]
    for others in ({}, {"resume": True, "keep": "max"}):
        with pytest.raises(FileExistsError):
            build(path, **settings, **others)
    assert files_in(path) == before
    assert list(build(path, over=SPACE, block=3, location=tmp_path / "all")) == [
        "height",
        "rain",
        "snow",
    ]
    assert (
        sw.open_stats(path / "snow", location=tmp_path / "all/snow_stats").count() == rain.count()
    )
    with pytest.raises(ValueError, match=r"no variable .* \['depth'\]"):
        build(path, over="depth")


def planned(array, over, weights=None, **settings):
    """Statistics that can explain queries, though nothing has been summed."""
    data = stored_of(array)
    factors = parse_weights(weights, array.shape, NAMES)
    manifest, overhead = design(data, over, factors, **settings)
    snapshot = TreeSnapshot(data, data.store.parent().child("stats"), manifest.document())
    snapshot.group.weights = factors
    return Stats(snapshot, check=False), overhead


def saving(plan):
    return plan.scan_bytes / plan.bytes_read


def test_a_short_time_axis_does_not_coarsen_space(path):
    array = sw.create_array(path, shape=(60, 3600, 7200), dtype="f4", dimension_names=NAMES)
    stats, overhead = planned(array, ["time", SPACE])
    assert 4 / 60 < overhead < 0.071
    assert saving(stats.explain({"lat": slice(500, 3000)}, SPACE)) > 5


def test_twenty_years_of_half_hourly_grids(path, sized):
    steps, group, over = 20 * 17532, sw.create_group(path, fsync=False), ["time", SPACE]
    group.create_array(
        "time", data=np.arange(steps) * 30, attributes={"units": "minutes since 2001-01-01"}
    )
    group.create_array("lat", data=np.linspace(-89.95, 89.95, 1800, dtype="f4"))
    group.create_array("lon", data=np.linspace(-179.95, 179.95, 3600, dtype="f4"))
    array = {"shape": (steps, 1800, 3600), "dtype": "f4", "dimension_names": NAMES}
    layout = sw.plan_layout(**array, reads=[("maps", 1), ("series", 1)])
    array = group.create_array("rain", **array, chunks=layout.chunks, shards=layout.shards)
    weights, rng = {"lat": np.ones(1800)}, np.random.default_rng(0)

    def box_savings(stats, step):
        corners = step * rng.integers(0, [1000 // step + 1, 3600 // step], (sized(30, 3000), 2))
        for south, west in [(160, 770), (410, 140), *corners]:  # Two lie on edges of one set.
            lon = [slice(west, west + 1300), slice(0, max(0, west - 2300))]
            if step == 1 or west <= 2300:
                yield saving(
                    stats.explain(
                        {"lat": slice(south, south + 800), "lon": lon}, SPACE, weighted=True
                    )
                )

    stats, overhead = planned(array, over, weights)
    edges = 48 * (
        np.arange("2001-01", "2021-01", dtype="M8[M]") - np.datetime64("2001-01-01")
    ).astype(int)
    months = map(slice, edges[: sized(14, 239)], edges[1:])
    assert overhead <= 0.05
    assert min(saving(stats.explain(month, "time")) for month in months) >= 300
    stats, overhead = planned(array, over, weights, overhead=0.12)
    assert overhead <= 0.12
    assert min(box_savings(stats, 1)) >= 60
    stats, _ = planned(array, over, weights, block={"lat": "1deg", "lon": "1deg"})
    assert min(box_savings(stats, 10)) >= 1800


def test_a_dataset_of_short_variables_gets_one_warning(path):
    group = sw.create_group(path)
    for name in "abc":
        group.create_array(name, data=np.ones((4, 8), "f4"), dimension_names=("time", "x"))
    with pytest.warns(UserWarning, match="coarsest .* and 2 more") as caught:
        sw.build_stats(group, over="time")
    assert len(caught) == 1
