"""Means over two years of hourly grids, against xarray on Dask with zarrs as its codec pipeline."""

import functools
import warnings
from contextlib import contextmanager

import numpy as np
import xarray as xr
import zarr

import shardwise as sw
from bench.data import Layout
from bench.harness import OURS, Contender, Trial, workload

GRIDS = Layout((17520, 90, 180), (24, 15, 30), (2208, 90, 180), "blosc-lz4", "float32")
NAMES = ("time", "lat", "lon")
SETS = [("time",), ("lat", "lon")]
WEIGHTS = np.cos(np.deg2rad(np.linspace(-89, 89, 90)))
STEPS, LATITUDES = slice(1001, 16003), slice(15, 75)


def temperatures(steps, seed=0):
    """Seasons and noise on a warm equator, with three tenths of the cells land."""
    y, x = np.ogrid[:90, :180]
    land = np.sin(y / 7) * np.cos(x / 11) + 0.5 * np.sin(x / 29 + y / 17) > 0.35
    values = np.random.default_rng(seed).standard_normal((steps, 90, 180), "float32")
    values += np.where(land, np.nan, 273 + 28 * WEIGHTS[:, None]).astype("float32")
    values += 3 * np.sin(2 * np.pi * np.arange(steps, dtype="float32") / 8760)[:, None, None]
    return values


def store_grids(folder, values):
    return sw.create_group(folder, fsync=False, exist_ok=True).create_array(
        "sst",
        data=values,
        chunks=GRIDS.chunks,
        shards=GRIDS.shards,
        compressors=GRIDS.compressors,
        dimension_names=NAMES,
    )


def build(array):
    return sw.build_stats(array, over=SETS, weights={"lat": WEIGHTS}, overwrite=True, fsync=False)


@contextmanager
def peers(folder, reduce):
    """Dask's blocks are whole shards, or quarters of them, whichever is faster."""
    warnings.filterwarnings("ignore", "The specified chunks separate")
    with zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"}):
        opened = {
            f"xarray, Dask and zarrs ({steps} steps)": xr.open_zarr(
                folder, chunks={"time": steps, "lat": -1, "lon": -1}, consolidated=False
            ).sst
            for steps in (2208, 552)
        }
        yield {
            name: Contender(functools.partial(lambda sst: reduce(sst).values, sst))
            for name, sst in opened.items()
        }


def checker(expected):
    """The peer adds in float32."""

    def check(name, result):
        np.testing.assert_allclose(result, expected, rtol=1e-12 if name == OURS else 1e-3)

    return check


def mean_map(values):
    return values.mean(axis=0, dtype=float)  # Land is NaN at every step.


@workload("stats-map", first=25, goal=200)
def stats_map(folder):
    values = temperatures(GRIDS.shape[0])
    stats = build(store_grids(folder, values))
    with peers(folder, lambda sst: sst[STEPS].mean("time")) as others:
        ours = Contender(lambda: stats.mean(STEPS, "time"))
        yield Trial({OURS: ours, **others}, checker(mean_map(values[STEPS])))


@workload("stats-series", first=25, goal=300)
def stats_series(folder):
    values = temperatures(GRIDS.shape[0])
    stats = build(store_grids(folder, values))
    sea = ~np.isnan(values[0, LATITUDES])
    areas = np.broadcast_to(WEIGHTS[LATITUDES, None], sea.shape)[sea]
    expected = [np.average(grid[sea], weights=areas) for grid in values[:, LATITUDES]]
    weights = xr.DataArray(WEIGHTS[LATITUDES], dims="lat")
    with peers(folder, lambda sst: sst[:, LATITUDES].weighted(weights).mean(NAMES[1:])) as others:
        ours = Contender(lambda: stats.mean({"lat": LATITUDES}, NAMES[1:], weighted=True))
        yield Trial({OURS: ours, **others}, checker(expected))


@workload("climatology", first=200, goal=200)
def climatology(folder):
    values, dates = temperatures(GRIDS.shape[0]), xr.date_range("2021", periods=17520, freq="h")
    array, months = store_grids(folder, values), dates.month.values
    sw.open(folder, "r+", fsync=False).create_array(
        "time",
        data=np.arange(len(dates)),
        dimension_names=["time"],
        attributes={"units": "hours since 2021-01-01"},
    )
    stats = sw.build_stats(array, over="time", block={"time": "MS"}, fsync=False)
    expected = [mean_map(values[months == month]) for month in range(1, 13)]
    with peers(folder, lambda sst: sst.groupby("time.month").mean()) as others:
        ours = Contender(lambda: stats.mean(axis="time", groupby={"time": months}))
        others = {name.replace("Dask", "flox, Dask"): peer for name, peer in others.items()}
        yield Trial({OURS: ours, **others}, checker(expected))


def countries(count):
    """Ragged outlines of 64 corners, from 8° to 40° across."""
    import shapely

    rng, angles = np.random.default_rng(0), np.linspace(0, 2 * np.pi, 64, endpoint=False)
    circle = np.column_stack([np.cos(angles), np.sin(angles)])
    centres = rng.uniform([-150, -60], [150, 60], (count, 1, 2))
    radii = rng.uniform(4, 20, (count, 1, 1)) * rng.uniform(0.7, 1, (count, 64, 1))
    return shapely.polygons(centres + radii * circle)


@workload("regions", first=50, goal=50)
def regions(folder):
    import geopandas
    import xvec  # noqa: F401
    from exactextract import exact_extract
    from exactextract.raster import NumPyRasterSource

    values, polygons = temperatures(2920), countries(50)
    store_grids(folder, values)
    group = sw.open(folder, "r+", fsync=False)
    for name, labels in [("lat", np.arange(89.0, -90, -2)), ("lon", np.arange(-179.0, 180, 2))]:
        group.create_array(name, data=labels, dimension_names=[name])
    grid = NumPyRasterSource(np.zeros((90, 180)), -180, -90, 180, 90)
    features = [{"type": "Feature", "geometry": p.__geo_interface__} for p in polygons]
    expected = []
    for found in exact_extract(grid, features, ["cell_id", "coverage"]):
        cells = values.reshape(len(values), -1)[:, found["properties"]["cell_id"]].astype(float)
        shares = np.where(np.isnan(cells), 0, found["properties"]["coverage"].astype(float))
        with np.errstate(invalid="ignore"):
            expected.append(np.nansum(cells * shares, axis=1) / shares.sum(axis=1))

    def check(name, result):
        np.testing.assert_allclose(result.transpose(..., "time"), expected, rtol=1e-6)

    def by_xvec():
        sst = xr.open_zarr(folder, chunks=None, consolidated=False).sst.load()
        best = {"method": "exactextract", "strategy": "raster-sequential"}
        return sst.rename(lon="x", lat="y").xvec.zonal_stats(series, "x", "y", "mean", **best)

    def by_shardwise():
        sst = xr.open_dataset(folder, engine="shardwise").sst
        return sst.shardwise.mean(NAMES[1:], regions=dict(enumerate(polygons)))

    series = geopandas.GeoSeries(polygons, crs=4326)
    with zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"}):
        contenders = {OURS: Contender(by_shardwise), "xvec and exactextract": Contender(by_xvec)}
        yield Trial(contenders, check)


@workload("stats-build", first=0.5, goal=1.5)
def stats_build(folder):
    values = temperatures(GRIDS.shape[0])
    array, check_map = store_grids(folder, values), checker(mean_map(values))

    def check(name, result):
        check_map(name, result.mean(axis="time") if name == OURS else result)

    with peers(folder, lambda sst: sst.mean("time")) as others:
        yield Trial({OURS: Contender(lambda: build(array)), **others}, check)
