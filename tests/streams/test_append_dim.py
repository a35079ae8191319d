"""An archive that is kept current equals what xarray joins, at every moment."""

import os
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from support.commands import shardwise

import shardwise as sw
from shardwise.stores.local.files import part_length, write_part
from shardwise.stores.local.store import LocalStore

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

PACKED = {"dtype": "i2", "scale_factor": 0.01, "add_offset": 10.0, "_FillValue": -32768}


def days(*numbers, grid=(12, 30), shift=0.0):
    """Each day has its own values."""
    values = [np.random.default_rng(int(4 * n)).random(grid, "f4") + shift for n in numbers]
    coords = {
        "time": pd.Timestamp("2020-01-01") + pd.to_timedelta(numbers, "D"),
        "lat": np.linspace(-80, 80, grid[0]),
    }
    return xr.Dataset({"sst": (("time", "lat", "lon"), np.stack(values), {"units": "K"})}, coords)


def append(ds, target, **arguments):
    return sw.write_dataset(ds, target, append_dim="time", fsync=False, **arguments)


def opened(target):
    return xr.open_zarr(target, chunks=None).load()


def files(folder):
    return {p: p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@settings(max_examples=5)
@given(st.data())
def test_any_appends_and_revisions_equal_xarray(tmp_path_factory, data):
    path, steps = tmp_path_factory.mktemp("archive") / "a.zarr", {0: days(0, grid=(3, 4))}
    order = data.draw(st.permutations(["time", "lat", "lon"]))
    chunks = {name: data.draw(st.integers(1, 3)) for name in order}
    shards = {name: chunk * data.draw(st.integers(1, 3)) for name, chunk in chunks.items()}
    append(steps[0].transpose(*order), path, chunks=chunks, shards=shards)
    for shift in (1, 2):
        known = data.draw(st.sets(st.sampled_from(list(steps))))
        new = range(len(steps), len(steps) + data.draw(st.integers(not known, 6)))
        numbers = data.draw(st.permutations([*known, *new]))
        with warnings.catch_warnings(action="ignore"):
            append(days(*numbers, grid=(3, 4), shift=shift), path)
        steps |= {n: days(n, grid=(3, 4), shift=shift) for n in sorted(numbers)}
        xr.testing.assert_identical(
            opened(path), xr.concat(steps.values(), "time").transpose(*order)
        )


def test_the_command_creates_adds_and_repeats(tmp_path, path):
    def run(*flags):
        code, out, err = shardwise("convert", tmp_path / "*.nc", path, *flags)
        assert not code, err
        return " ".join(f"{out} {err}".split())

    for number in range(3):
        days(number).to_netcdf(tmp_path / f"{number}.nc")
        if number == 2:
            assert "Would add 1 step" in run("--append-dim", "time", "--dry-run")
        said = run("--append-dim", "time")
    assert "Added 1 step" in said
    before = files(path)
    assert "already had 3 steps" in run("--append-dim=time")
    assert files(path) == before
    xr.testing.assert_identical(opened(path), days(0, 1, 2))


def test_values_take_the_targets_packing_and_times(path):
    def month(start, shift):
        time = xr.date_range(start, periods=2, calendar="noleap", use_cftime=True)
        ds = days(0, 1, shift=shift).assign_coords(time=time)
        ds["spans"] = (("time", "ends"), np.stack([time, time.shift(1, "D")], axis=1))
        ds["wait"] = ("time", np.array([24, 24 + 24 * shift], "m8[h]").astype("m8[ns]"))
        ds["name"] = ("time", np.array(["a", "bc" * shift], object))
        ds.time.attrs["bounds"] = "spans"
        ds.time.encoding["units"] = f"hours since {start}"
        ds.sst[0, 0, 0] = np.nan
        return ds

    first, second = month("2020-02-27", 1), month("2020-03-01", 5)
    first.sst.encoding = PACKED
    append(first, path)
    assert append(second, path)["sst"].dtype == "i2"
    found, expected = opened(path), xr.concat([first, second], "time")
    assert_allclose(found.sst, expected.sst, atol=0.0051)
    xr.testing.assert_equal(found.drop_vars("sst"), expected.drop_vars("sst"))


def test_moments_without_an_axis_and_hours_after_a_day(path):
    for number in (0, 0.25):
        append(days(number).isel(time=0), path)
    xr.testing.assert_equal(opened(path), days(0, 0.25))


def test_hourly_files_that_xarray_wrote_are_added_one_by_one(tmp_path, path):
    hours = days(0, 0.25, 0.5)
    hours["span"] = ("time", "end"), np.add.outer(hours.time.values, np.array([0, 1], "m8[D]"))
    hours.time.attrs["bounds"] = "span"
    for step in range(3):
        with warnings.catch_warnings(action="ignore"):
            hours.isel(time=[step]).to_netcdf(tmp_path / f"{step}.nc")
        sw.convert(tmp_path / f"{step}.nc", path, append_dim="time", fsync=False)
    xr.testing.assert_identical(opened(path), hours)


def test_the_first_step_does_not_limit_later_texts_and_times(path):
    whole = days(0, 1).assign(
        status=("time", ["final", "preliminary"]),
        seen=("time", np.array(["NaT", "2020-01-02T03:04:05"], "M8[ns]")),
        age=("time", pd.to_timedelta([24, 5], "h")),
    )
    append(whole.isel(time=[0]).assign(status=("time", ["final"])), path)
    append(whole.isel(time=[1]), path)
    xr.testing.assert_equal(opened(path), whole)


def test_files_with_a_single_value_of_another_coordinate(tmp_path, path):
    years = days(0, 1, 2).rename(time="year").assign_coords(year=[2001, 2002, 2003])
    for step in range(3):
        years.isel(year=step).to_netcdf(tmp_path / f"{step}.nc")
    with pytest.warns(UserWarning, match="differ in year"):
        sw.convert(sw.open_source(tmp_path / "[01].nc"), path, append_dim="year", fsync=False)
    sw.convert(tmp_path / "2.nc", path, append_dim="year", fsync=False)
    xr.testing.assert_equal(opened(path), years)


@pytest.mark.parametrize(
    ("stored", "later"),
    [
        ({"units": "days since 2020-01-01", "dtype": "f8"}, {"dtype": "f4"}),
        ({"units": "days since 2020-01-01", "dtype": "f8"}, {"units": "days since 1850-01-01"}),
    ],
)
def test_a_step_that_the_source_has_rounded_is_known(tmp_path, stored, later):
    first = days(*range(6)).assign_coords(time=pd.date_range("2020-01-01", periods=6, freq="h"))
    revised = first.copy(data={"sst": first.sst.values + 1}, deep=True)
    first.time.encoding, revised.time.encoding = stored, stored | later
    append(first, tmp_path / "six")
    times = opened(tmp_path / "six").time
    with pytest.warns(UserWarning, match="already had 6 steps"):
        append(revised, tmp_path / "six")
    xr.testing.assert_equal(opened(tmp_path / "six"), revised.assign_coords(time=times))
    append(first.isel(time=[1]), tmp_path / "one")
    with pytest.raises(sw.ShardwiseError, match="rounded, or a new one"):
        append(revised.isel(time=[1]), tmp_path / "one")


def test_attributes_that_give_the_values_another_meaning(path):
    def day(number, meridian, meanings="sea ice"):
        ds = days(number).assign(crs=((), 0, {"longitude_of_central_meridian": meridian}))
        ds.crs.attrs["crs_wkt"] = f"as written on day {number}"
        ds.sst.attrs |= {"grid_mapping": "crs", "flag_meanings": meanings}
        return ds

    append(day(0, 9.1), path)
    with pytest.raises(sw.ShardwiseError, match=r"another projection.* 9\.1, and in the source 15"):
        append(day(1, 15), path)
    with pytest.warns(UserWarning, match="'sst' has other flag_meanings"):
        append(day(1, np.float32(9.1), "ice sea"), path)
    xr.testing.assert_equal(opened(path).sst, days(0, 1).sst)


def test_a_rounded_grid_is_the_same_grid(path):
    append(days(0), path)
    with pytest.warns(UserWarning, match="lat differs .* float32's precision"):
        append(days(1).assign_coords(lat=days(1).lat.astype("f4")), path)
    xr.testing.assert_identical(opened(path), days(0, 1))


@pytest.mark.parametrize(
    ("source", "arguments", "message"),
    [
        (days(3).drop_vars("time"), {}, "no coordinate 'time'"),
        (days(3), {"overwrite": True}, "overwrite"),
        (days(1, 3), {}, "2020-01-02 00:00:00 falls between stored ones"),
        (days(3).assign_coords(time=[np.datetime64("2019-01-01")]), {}, "falls before"),
        (days(3).assign_coords(time=pd.to_datetime(["2021"], utc=True)), {}, "time zone"),
        (days(3, 3), {}, "more than once"),
        (days(3).assign_coords(time=[np.datetime64("NaT", "s")]), {}, "missing value"),
        (days(3, grid=(12, 31)), {}, "another grid: 30 along 'lon'"),
        (days(3).assign_coords(lat=np.arange(12.0)), {}, "'lat' has other values"),
        (days(3).rename(lon="x"), {}, "has the axes"),
        (days(3).convert_calendar("noleap"), {}, "calendar"),
        (days(3).assign_coords(time=[3]), {}, "units of 'time'"),
        (days(3).assign(sst=days(3).sst.assign_attrs(units="degC")), {}, "'degC', not in 'K'"),
        (days(3).assign(ice=days(3).sst), {}, "only the source has the variable 'ice'"),
        (days(3).drop_vars("sst"), {}, "only the target has the variable 'sst'"),
    ],
)
def test_bad_input_is_refused_before_the_first_write(path, source, arguments, message, monkeypatch):
    append(days(0, 2), path)
    before = files(path)
    monkeypatch.setattr(LocalStore, "transaction", None)
    with pytest.raises(sw.ShardwiseError, match=message):
        append(source, path, **arguments)
    assert files(path) == before


@pytest.mark.parametrize("bad_step", [1, 19])
def test_a_value_that_does_not_fit_changes_nothing(path, bad_step):
    first, later = days(0, 1), days(*range(20), shift=1)
    first.sst.encoding = PACKED
    append(first, path)
    before = files(path)
    later.sst[bad_step, 5, 5] = 1000
    with pytest.raises(ValueError, match=r"'sst'.* 1000.* does not fit"):
        append(later, path)
    assert files(path) == before


def test_counts_and_times_are_never_rounded(path):
    first, close = days(0).assign(ships=("time", [3])), days(20 / 86400).assign(ships=("time", [4]))
    first.time.encoding = {"units": "seconds since 1970-01-01", "dtype": "f4"}
    append(first, path)
    for source in (close, days(1).assign(ships=("time", [2.5]))):
        with pytest.raises(ValueError, match="would be stored as"):
            append(source, path)
    append(days(1).assign(ships=("time", [2.0])), path)
    assert opened(path).ships.values.tolist() == [3, 2]


def test_a_value_does_not_become_missing(path):
    whole = days(0, 1)
    whole.sst[1, 0, :2] = [0, np.nan]
    first, later = whole.isel(time=[0]).copy(), whole.isel(time=[1])
    first.sst.encoding = {"_FillValue": 0}
    append(first, path)
    with pytest.raises(ValueError, match=r"0\.0 does not fit, since it marks missing"):
        append(later, path)
    append(later.where(later != 0), path)
    xr.testing.assert_equal(opened(path), whole.where(whole != 0))


def test_a_number_of_the_day_is_no_grid(path):
    append(days(0).assign(julian_day=2458849.5), path)
    with pytest.raises(ValueError, match="'julian_day' has other values"):
        append(days(0.125).assign(julian_day=2458849.625), path)


def test_a_dataset_that_began_out_of_order_still_grows(path):
    append(days(2, 0, 1), path)
    append(days(3), path)
    xr.testing.assert_identical(opened(path), days(2, 0, 1, 3))


def test_readers_see_all_steps_or_none_wherever_it_stops(tmp_path, monkeypatch):
    transaction, keys = LocalStore.transaction, []

    def failing(store, key, **how):
        keys.append(os.path.relpath(f"{store}/{key}", path))
        if len([key for key in keys if "job" not in key]) > stop:  # As after a kill, none succeeds.
            raise OSError
        return transaction(store, key, **how)

    for stop in range(7):
        append(days(0), path := tmp_path / str(stop), shards={"time": 2, "lat": 12})
        keys.clear()
        with monkeypatch.context() as patch:
            patch.setattr(LocalStore, "transaction", failing)
            patch.setattr("shardwise.streams.append_steps.thread_count", lambda: 1)
            try:
                append(days(1, 2), path)
                break
            except OSError:
                pass
        xr.testing.assert_identical(opened(path), days(0))
        for change in (lambda a: a.resize({"time": 9}), lambda a: a.append(a[:1])):
            with pytest.raises(FileExistsError, match="has not finished"):
                change(sw.open(path / "sst", "r+"))
        with pytest.warns(UserWarning, match="already had 1 step"):
            append(days(0), path)
        expected = days(0) if stop < 3 else days(0, 1, 2)
        xr.testing.assert_identical(opened(path), expected)
        (sst := sw.open(path / "sst", "r+")).resize({"time": 4})
        assert np.isnan(sst[len(expected.time) :]).all()
    written = [key for key in keys if "job" not in key]
    assert [key.endswith("zarr.json") for key in written] == [False] * 3 + [True] * 3
    assert written[-1] == "zarr.json"


def test_statistics_follow(path):
    append(days(0, 1, 2), path)
    sw.build_stats(path / "sst", over="time", block=2, fsync=False)
    with pytest.warns(UserWarning, match="1 step of the source, which was revised"):
        append(days(2, 3, 4, shift=1), path)
    stats = sw.open_stats(path / "sst")
    assert stats.explain(axis="time").stale_shards == 0
    assert_allclose(stats.mean(axis="time"), opened(path).sst.mean("time"), rtol=1e-6)


def test_a_year_of_days_is_cheap_to_write_and_to_read(path, monkeypatch, sized):
    def counting(fd, part):
        written.append(part_length(part))
        write_part(fd, part)

    monkeypatch.setattr("shardwise.stores.local.commit.write_part", counting)
    written, count = [], sized(16, 365)
    for number in range(count):
        append(days(number, grid=(360, 720)), path)
    stored = sum(p.stat().st_size for p in path.rglob("*") if p.is_file())
    print(f"{sum(written) / stored:.2f} times the stored bytes")
    assert stored <= sum(written) <= 10 * stored
    for name in ("sst", "time"):
        (array := sw.open(path / name, "r+")).resize({"time": 365})
        assert 1 + np.prod(np.ceil(np.divide(array.shape, array.shards or array.chunks))) <= 30
    sst = sw.open(path / "sst")
    for box in (np.s_[3], np.s_[:, 100, 100]):
        print(f"{(decoded := sst.explain(box).chunks * np.prod(sst.chunks) * 4):,} bytes decoded")
        assert decoded <= 10e6


def test_xarray_opens_and_reads_during_appends(path, sized):
    def read():
        for _ in range(sized(15, 500)):
            with xr.open_zarr(path, chunks=None) as ds:
                last = len(ds.time) - 1
                xr.testing.assert_equal(ds.isel(time=[last]), days(last))
                seen.add(last)

    append(days(0), path)
    seen, number = set(), 0
    with ThreadPoolExecutor(1) as pool:
        reader = pool.submit(read)
        while not reader.done():
            append(days(number := number + 1), path)
    reader.result()
    print(f"{number} appends, {len(seen)} lengths seen")
    assert len(seen) > 1


def test_from_a_bucket_to_a_bucket(s3, tmp_path):
    options = {"storage_options": s3.options}
    for number, name in enumerate(["a/0.nc", "b/1.nc", "b/2.cdf"]):
        form = "NETCDF4" if number else "NETCDF3_CLASSIC"
        days(number).to_netcdf(file := tmp_path / str(number), format=form)
        s3.obstore().put(f"new/{name}", file.read_bytes())
    target, new = f"{s3.url}/sst.zarr", f"{s3.url}/new"
    for source in (f"{new}/a/0.nc", f"{new}/*/*.nc", f"{new}/b", [f"{new}/b/2.cdf"]):
        with warnings.catch_warnings(action="ignore"):
            sw.convert(sw.open_source(source, **options), target, append_dim="time", **options)
    found = xr.open_dataset(target, engine="shardwise", **options)
    xr.testing.assert_equal(found, days(0, 1, 2))
    with pytest.raises(FileNotFoundError, match="No file matches"):
        sw.open_source(f"{new}/*.nc", **options)
    s3.obstore().put("new/bad.nc", b"CDF\1 and no more")
    with pytest.raises(sw.CorruptDataError, match=f"{new}/bad.nc"):
        sw.open_source(f"{new}/bad.nc", **options)


@pytest.mark.filterwarnings("ignore")
def test_real_days_one_by_one_and_together(test_data, tmp_path):
    """They differ in format, time units, calendar, and in which variables run along time."""
    sources = sorted((test_data / "data/sources/netcdf").glob("sgpmetE13*"))
    sw.convert(sources, tmp_path / "joined", fsync=False)
    for source in sources:
        sw.convert(source, tmp_path / "grown", append_dim="time", fsync=False)
    expected = xr.concat([xr.load_dataset(s) for s in sources], "time", data_vars="all")
    for target in ("joined", "grown"):
        found = opened(tmp_path / target)
        for variable, values in expected.variables.items():
            assert_array_equal(found[variable].variable.set_dims(values.sizes), values, variable)


@pytest.mark.parametrize("north", [4e5, 2.9e6, 9e6])
@pytest.mark.parametrize("rank", [1, 2])
def test_a_fine_grid_that_is_shifted_by_a_cell_is_another(rank, north, path):
    rows = north + 0.3 * np.arange(12)
    grid = xr.Variable(("lat", "lon"), np.add.outer(rows, 1e-4 * np.arange(30)))
    grid = grid if rank == 2 else grid[:, 0]
    append(days(0).assign_coords(north=grid), path)
    for shift in (0.3, 0.15):
        with pytest.raises(sw.ShardwiseError, match="'north' has other values"):
            append(days(1).assign_coords(north=grid + shift), path)
    with pytest.warns(UserWarning, match="north differs .* float32's precision"):
        append(days(1).assign_coords(north=grid.astype("f4")), path)
    xr.testing.assert_identical(opened(path), days(0, 1).assign_coords(north=grid))


def ensemble(members):
    whole = xr.concat([days(0, 1, shift=n) for n in range(len(members))], "member")
    spans = np.add.outer(whole.time.values, np.array([0, 1], "m8[D]"))
    whole = whole.assign_coords(member=members).assign(spans=(("time", "ends"), spans))
    whole.time.attrs["bounds"], whole.time.encoding["units"] = "spans", "days since 2020-01-01"
    return whole


@pytest.mark.parametrize(
    ("members", "picks"),
    [
        ([1, 2, 3, 4], [1, 0, 3, 2]),
        ([1, 2, 3, 4], [[1], [0], [3], [2]]),
        ([1000, 850, 700, 500, 300, 200], [[2, 3], [0, 1], [5], [4]]),
        (["a", "bb", "c", "ddd"], [0, 1, 2, 3]),
    ],
    ids=["single values", "an axis", "falling", "names"],
)
def test_files_are_joined_along_the_dimension_that_is_named(members, picks, tmp_path, path):
    whole = ensemble(members)
    for name, pick in zip(["a1", "a2", "b1", "b2"], picks, strict=True):
        whole.isel(member=pick).to_netcdf(tmp_path / f"{name}.nc")
    sw.convert(tmp_path / "a*.nc", path, append_dim="member", fsync=False)
    assert shardwise("convert", tmp_path / "b*.nc", path, "--append-dim", "member").code == 0
    xr.testing.assert_equal(opened(path), whole)


def test_the_files_of_one_member_are_joined_along_time(tmp_path, path):
    whole = ensemble([1, 2])
    for member in range(2):
        for day in range(2):
            whole.isel(member=[member], time=[day]).to_netcdf(tmp_path / f"{member}-{day}.nc")
        sw.convert(tmp_path / f"{member}-*.nc", path, append_dim="member", fsync=False)
    xr.testing.assert_equal(opened(path), whole)
    with warnings.catch_warnings(action="ignore"), pytest.raises(ValueError, match="step 1 more"):
        sw.convert(tmp_path / "*.nc", path, append_dim="member")


def test_members_share_a_time_axis_of_one_step(path):
    whole = ensemble([1, 2]).isel(time=[0])
    for member in range(2):
        sw.write_dataset(whole.isel(member=[member]), path, append_dim="member", fsync=False)
    xr.testing.assert_equal(opened(path), whole)
