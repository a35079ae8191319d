import csv
import json

import matplotlib.image
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from shapely import box
from support.arrays import files_in, stored
from support.commands import shardwise
from support.stats import dataset

import shardwise as sw


def query(*arguments):
    outcome = shardwise("stats", "query", *arguments)
    assert (outcome.code, outcome.err) == (0, "")
    return outcome.out


def test_build_query_and_update(path, tmp_path, ostia):
    ostia.to_zarr(path, encoding={"sst": {"chunks": (6, 9, 108)}}, consolidated=False)
    sets = ["--over", "time", "--over", "latitude, longitude"]
    built = shardwise("stats", "build", path / "sst", *sets, "--weights", "cos(latitude)")
    assert built.code == 0
    assert "% of the data" in built.out
    assert "a calendar year" in built.out

    box = ["--sel", "latitude=-3:5", "--sel", "longitude=170..-120"]
    query(path / "sst", *sets[2:], *box, "--weighted", "-o", tmp_path / "series.csv")
    series = pd.read_csv(tmp_path / "series.csv", parse_dates=["time"])
    chosen = ostia.sst.astype(float).sel(latitude=slice(-3, 5), longitude=slice(170, 240))
    weights = np.cos(np.deg2rad(ostia.latitude.astype(float)))
    expected = chosen.weighted(weights).mean(["latitude", "longitude"])
    assert_allclose(series["weighted mean of sst"], expected, rtol=1e-12)
    assert (series["time"] == expected.time.values).all()

    sw.open(path / "sst", "r+")[0, 0, 0] = 1000
    assert "Warning: " in shardwise("stats", "query", path / "sst").err
    assert "summed again: 1." in shardwise("stats", "update", path / "sst").out
    assert query(path / "sst", "max") == "1000.0\n"


@pytest.mark.parametrize(
    "span",
    [
        "time=2007-03..2009-08",
        "time=2007-03:2009-08",
        " time = 2007-03-01T00:00:2009-08-31 23:59:59",
        "time=2007-03-01T00:00:00Z..2009-08-31T23:59:59.5Z",
        "time=2007-03-16T17:30+05:30:2009-08-16T04:00-0800",
        "0=2007-03..2008,2009-01..2009-08",
    ],
)
def test_a_map_as_netcdf(ocean, ostia, tmp_path, span):
    query(ocean / "sst", "--over", "time", "--sel", span, "-o", tmp_path / "map.NC")
    expected = ostia.sst.astype(float).sel(time=slice("2007-03", "2009-08")).mean("time")
    with xr.open_dataarray(tmp_path / "map.NC") as found:
        xr.testing.assert_allclose(found, expected.reset_coords(drop=True), rtol=1e-12)
        assert found.units == "K"
        assert (found.time_coverage_start[:7], found.time_coverage_end[:7]) == (
            "2007-03",
            "2009-08",
        )


def test_a_table_of_bins_at_the_nearest_point(ocean, ostia):
    point = ["--sel", "latitude=0", "--sel", "longitude=180.1"]
    header, *rows = query(ocean / "sst", "max", *point, "--bins", "time=YS").splitlines()
    expected = ostia.sst[:, 9, 216].resample(time="YS").max()
    assert header.split() == ["time", "max", "of", "sst", "(K)"]
    assert rows[0].split()[0] == "2006-01-01"
    assert [row.split()[1] for row in rows] == [f"{n:.6g}" for n in expected.values]


def test_a_map_across_the_seam_is_saved_and_drawn_in_one_piece(ocean, tmp_path, monkeypatch):
    atlantic = [ocean / "sst", "--over", "time", "--sel", "longitude=-30..5"]
    query(*atlantic, "-o", tmp_path / "map.nc")
    with xr.open_dataset(tmp_path / "map.nc") as saved:
        assert saved.longitude[[0, -1]].values.tolist() == [330, 5]
        assert (saved.geospatial_lon_min, saved.geospatial_lon_max) == (330, 5)
        assert "longitude=330.0..359.16666,0.0..5.0" in saved.selection
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    query(*atlantic, "-o", tmp_path / "map.png")
    axes = figures[0].axes[0]
    assert_allclose(axes.get_xlim(), [330, 365], atol=0.5)
    assert axes.xaxis.get_major_formatter()(365, 0) == "5"
    assert query(ocean / "sst", "--sel", "longitude=-120") == query(
        ocean / "sst", "--sel", "longitude=240"
    )


def test_climatologies_of_regions_whose_names_stay_text(ocean, ostia, tmp_path):
    names, boxes = ["=Niño 3", "007", None], [(-150, -90), (160, 210), (50, 70)]
    features = [
        {
            "type": "Feature",
            "properties": {"name": name},
            "geometry": box(w, -9, e, 9).__geo_interface__,
        }
        for name, (w, e) in zip(names, boxes, strict=True)
    ]
    collection = json.dumps({"type": "FeatureCollection", "features": features}, ensure_ascii=False)
    (tmp_path / "seas.json").write_text(collection, encoding="utf-8-sig")
    asked = [ocean / "sst", "max", "--regions", tmp_path / "seas.json", "--groupby", "time.season"]
    for name in ("seas.csv", "seas.png", "seas.nc"):
        query(*asked, "-o", tmp_path / name)
    table = pd.read_csv(tmp_path / "seas.csv", dtype={"region": str})
    assert table.region.unique().tolist() == ["'=Niño 3", "007", "2"]
    expected = ostia.sst.sel(longitude=slice(49.9, 70.1)).groupby("time.season").max(...)
    assert table.season[8:].tolist() == expected.season.values.tolist()
    assert_allclose(table["max of sst"][8:], expected)


def test_a_dataset_is_scanned_then_built_and_updated_whole(path):
    dataset(path)
    scanned = shardwise("stats", "query", path / "rain", "--weights", "cos(lat)")
    assert "has no statistics" in scanned.err
    sets = [
        "--over",
        "time",
        "--block",
        "time=MS",
        "--over",
        "lat,lon",
        "--block",
        "lat=60deg, lon=3",
    ]
    built = shardwise("stats", "build", path, *sets, "--weights", "cos(lat)")
    assert built.out.count("(time=MS) and (lat=60deg, lon=3)") == 2
    assert_allclose(float(query(path / "rain", "--weighted")), float(scanned.out), rtol=1e-12)
    sw.open(path / "snow", "r+")[0, 0, 0] = 5
    lines = shardwise("stats", "update", path).out.splitlines()
    assert [(line[:4], line[-2]) for line in lines] == [("rain", "0"), ("snow", "1")]


def test_explain(ocean):
    assert "statistics over (time)" in query(ocean / "sst", "--over", "time", "--explain")


@pytest.mark.parametrize("over", ["time", "latitude,longitude"])
def test_pictures(ocean, tmp_path, over):
    query(ocean / "sst", "--over", over, "-o", tmp_path / "plot.png")
    pixels = matplotlib.image.imread(tmp_path / "plot.png")
    assert (np.ptp(pixels[..., :3], axis=-1) > 0.2).sum() > 1000  # Only the data has colour.


def test_other_calendars(path, tmp_path):
    time = xr.date_range("2000-01-01", periods=90, calendar="360_day", use_cftime=True)
    xr.DataArray(np.arange(90.0), {"time": time}, name="v").to_zarr(path, consolidated=False)
    shardwise("stats", "build", path / "v", "--over", "time")
    assert query(path / "v", "--sel", "time=2000-02-29..2000-02-30") == "58.5\n"
    query(path / "v", "--bins", "time=MS", "-o", tmp_path / "monthly.png")
    assert (tmp_path / "monthly.png").read_bytes().startswith(b"\x89PNG")


def test_an_array_without_labels_takes_indices(path):
    stored(path, np.arange(12).reshape(6, 2))
    shardwise("stats", "build", path, "--over", "0", "--block", "2")
    assert query(path, "sum", "--sel", "0=..2", "--sel", "1=1") == "9\n"


@pytest.mark.filterwarnings("ignore:.*does not have a Zarr V3 specification")
def test_text_in_a_csv_file_stays_text(path, tmp_path):
    stations = np.array(["=1+1", 'a,"b"', "Ølberg"], object)
    values = xr.DataArray([[-1.0, 2, np.nan]], {"@at": stations}, ("t", "@at"), "v")
    values.to_zarr(path, consolidated=False)
    shardwise("stats", "build", path / "v", "--over", "t")
    query(path / "v", "--over", "t", "-o", tmp_path / "v.csv")
    with open(tmp_path / "v.csv", encoding="utf-8", newline="") as file:
        rows = list(csv.reader(file))
    assert rows == [["'@at", "mean of v"], ["'=1+1", "-1.0"], ['a,"b"', "2.0"], ["Ølberg", ""]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["query", "--sel", "time=2020..2021"], "which runs from 2006-04-16"),
        (["query", "--sel", "latitude=60"], "Cannot select 60 on latitude"),
        (["query", "--sel", "latitude=north"], "numbers for labels"),
        (["query", "--sel", "time=01.03.2007..01.05.2007"], "'01.03.2007' is ambiguous"),
        (["query", "--sel", "time=3/1/07"], "is ambiguous"),
        (["query", "--sel", "time=2007-03-02"], "No step matches"),
        (["query", "--sel", "time=2007-03,2007-04-02"], "No step matches"),
        (["query", "--sel", "latitude=-10,10"], "latitude=-10..10"),
        (["query", "--regions", "old.csv"], "is not GeoJSON"),
        (["query", "--regions", "absent.json"], "cannot read absent.json"),
        (["build", "--over", "time", "--overhead", "0%", "--overwrite"], "overhead: 0.0"),
        (["query", "--sel", "time"], "AXIS=VALUE"),
        (["query", "--over", "depth"], "no axis 'depth'"),
        (["query", "median"], "none of sum"),
        (["query", "-o", "out.xlsx"], "does not end in"),
        (["query", "-o", "out.png"], "a series or a map"),
        (["query", "-o", "old.csv"], "--overwrite"),
        (["build", "--over", "time"], "already exists"),
        (["build", "--over", "time", "--weights", "cos(lat)", "--overwrite"], "no array 'lat'"),
    ],
)
def test_bad_input_gets_one_message_and_changes_nothing(
    ocean, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "old.csv").write_text("mine")
    before = files_in(ocean), files_in(tmp_path)
    outcome = shardwise("stats", arguments[0], ocean / "sst", *arguments[1:])
    assert outcome.code in (1, 2)
    assert message in outcome.err
    assert (files_in(ocean), files_in(tmp_path)) == before


def test_times_that_name_no_dates_are_selected_by_number(path):
    months = xr.Variable("time", np.arange(8) + 0.5, {"units": "months since 1960-01-01"})
    xr.Dataset({"rain": ("time", np.arange(8.0))}, {"time": months}).to_zarr(
        path, consolidated=False
    )
    sw.build_stats(path / "rain", over="time")
    assert query(path / "rain", "sum", "--sel", "time=2..5") == "9.0\n"
