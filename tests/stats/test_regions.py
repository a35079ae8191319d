"""Masks against NumPy, and polygons against exactextract on the whole grid."""

import numpy as np
import pytest
import shapely
import xarray as xr
from exactextract import exact_extract
from exactextract.raster import NumPyRasterSource
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from shapely.affinity import translate
from support.arrays import scratch, stored
from support.stats import STATISTICS, assert_matches, build, examples

import shardwise as sw
from shardwise.integrations.xarray.backend import Backend
from shardwise.stats.query import regions

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SPACE = ("lat", "lon")
VALUES = np.random.default_rng(0).normal(size=(3, 18, 36))  # From the north, and from -180.
VALUES[:, 4:7, 30:] = np.nan
GLOBE = xr.DataArray(
    VALUES,
    {"time": [0, 1, 2], "lat": np.arange(85.0, -90, -10), "lon": np.arange(-175.0, 180, 10)},
    name="v",
)


def store(path, array):
    sw.write_dataset(array.to_dataset(), path, chunks={"lat": 4, "lon": 5}, fsync=False)
    return xr.open_dataset(path, engine=Backend).v


@pytest.fixture(scope="module")
def globes(tmp_path_factory):
    """One field under each convention."""
    from_zero = GLOBE.assign_coords(lon=GLOBE.lon % 360)
    forms = [
        GLOBE,
        GLOBE.sortby("lat"),
        from_zero,
        from_zero.sortby("lon").transpose("lon", "time", "lat"),
    ]
    return [store(tmp_path_factory.mktemp("globe") / "a.zarr", form) for form in forms]


def by_exactextract(polygon, operation, weights=None):
    """The polygon is cut at the antimeridian, as GeoJSON asks."""
    parts = [translate(polygon, turn) & shapely.box(-180, -90, 180, 90) for turn in (-360, 0, 360)]
    whole = shapely.MultiPolygon([p for p in shapely.get_parts(parts) if p.area])
    rasters = [
        NumPyRasterSource(grid, -180, -90, 180, 90, name=f"t{n}") for n, grid in enumerate(VALUES)
    ]
    factors = (
        weights if weights is None else NumPyRasterSource(weights, -180, -90, 180, 90, name="w")
    )
    feature = {"type": "Feature", "geometry": whole.__geo_interface__}
    [result] = exact_extract(rasters, feature, operation, weights=factors)
    return np.array([value for _, value in sorted(result["properties"].items())], float)


def blob(rng):
    """Two parts, one with a hole, anywhere on the globe."""
    centre = rng.uniform([-200, -40], [330, 40])
    hull = shapely.MultiPoint(centre + rng.uniform(-40, 40, (8, 2))).convex_hull
    holed = hull - hull.centroid.buffer(np.sqrt(hull.area) / 5, quad_segs=2)
    return holed | shapely.Point(centre + np.array([70, 0])).buffer(rng.uniform(1, 20), quad_segs=2)


@examples(4)
@given(st.integers(0, 999))
def test_polygons_equal_exactextract(globes, seed):
    rng = np.random.default_rng(seed)
    polygons, weights = {name: blob(rng) for name in "abc"}, np.cos(np.deg2rad(GLOBE.lat))
    for statistic, operation in zip(
        STATISTICS, ["sum", "mean", "count", "stdev", "min", "max"], strict=True
    ):
        array = globes[rng.integers(len(globes))]
        found = getattr(array.shardwise, statistic)(SPACE, regions=polygons)
        assert (found.dims, found.dtype, found.region.values.tolist()) == (
            ("region", "time"),
            float,
            [*"abc"],
        )
        assert_allclose(
            found, [by_exactextract(p, operation) for p in polygons.values()], 1e-5, 1e-6
        )
    areas = np.broadcast_to(weights.values[:, None], (18, 36)).copy()
    for array in globes:
        found = array.shardwise(weights=weights).mean(SPACE, regions=polygons["a"], weighted=True)
        assert_allclose(found, by_exactextract(polygons["a"], "weighted_mean", areas), 1e-5, 1e-6)


@examples(8)
@given(st.integers(0, 999))
def test_masks_over_any_axes_match_numpy(monkeypatch, seed):
    monkeypatch.setattr(regions, "piece_cells", lambda _: 60)
    rng = np.random.default_rng(seed)
    values = np.where(rng.random((9, 8, 7)) < 0.2, np.nan, rng.normal(size=(9, 8, 7)))
    axes = [(1, 2), (0, 2), (0,), (0, 1, 2)][rng.integers(4)]
    shape, weights = (
        [n if a in axes else 1 for a, n in enumerate(values.shape)],
        rng.random((9, 8, 1)),
    )
    masks = {
        0: rng.random(shape) < 0.05,
        1: rng.choice([0, 0.3, 1], shape),
        2: np.zeros(shape, bool),
    }
    sel = tuple(slice(rng.integers(3), None, rng.integers(1, 3)) for _ in range(3))
    with scratch() as path:
        array = stored(path, values, chunks=(2, 3, 2), shards=(10, 9, 8))
        stats = build(array, over=0, block=9, weights=weights)
        for statistic in STATISTICS:
            axis = tuple(sorted({*axes, int(rng.integers(3))}))
            found = getattr(stats, statistic)(sel, axis, regions=masks, weighted=True)
            for result, mask in zip(found, masks.values(), strict=True):
                factors = np.broadcast_to(mask * weights, values.shape)[sel]
                assert_matches(
                    result, statistic, np.where(mask > 0, values, np.nan)[sel], axis, factors
                )


def test_the_antimeridian_may_be_written_in_each_usual_way(globes):
    halves = shapely.box(163, -20, 180, 12) | shapely.box(-180, -20, -171, 12)
    forms = [
        halves,
        shapely.box(163, -20, 189, 12),
        shapely.box(163, -20, -171, 12).__geo_interface__,
    ]
    for array in globes:
        found = array.shardwise.mean(SPACE, regions=dict(enumerate(forms)))
        assert_allclose(found, [by_exactextract(halves, "mean")] * 3, 1e-6)
    wide = shapely.box(-171, -20, 163, 12)
    with pytest.warns(UserWarning, match="taken to span the globe"):
        assert_allclose(
            array.shardwise.sum(SPACE, regions=wide), by_exactextract(wide, "sum"), 1e-5
        )


def test_an_extreme_takes_no_cell_that_only_borders_the_polygon(path):
    labels = np.arange(0.05, 3, 0.1).astype("f4")
    array = store(
        path,
        xr.DataArray(np.arange(900.0).reshape(30, 30), {"lat": labels, "lon": labels}, name="v"),
    )
    square = shapely.box(0.3, 0.7, 1.2, 2.1)
    assert (array.shardwise.min(regions=square), array.shardwise.max(regions=square)) == (213, 611)


def test_cells_of_an_uneven_grid_end_halfway_between_labels(path):
    coords = {"lat": [0.0, 2, 8], "lon": [10.0, 20]}
    array = store(path, xr.DataArray([[1.0, 0], [10, 0], [100, 0]], coords, name="v"))
    assert_allclose(array.shardwise.sum(regions=shapely.box(5, 0, 10, 8)), (0.5 + 10 + 50) / 2)


def test_a_labelled_mask_is_aligned_and_a_changed_array_gets_the_same_answers(globes):
    mask = (GLOBE[0] > 0).drop_vars("time")
    asked = {"regions": {"warm": mask, "box": shapely.box(3, 3, 44, 44)}, "lon": slice(-90, 90)}
    expected = GLOBE.where(mask).sel(lon=asked["lon"]).mean(SPACE)
    assert_allclose(globes[1].shardwise.mean(SPACE, **asked).sel(region="warm"), expected)
    for statistic in STATISTICS:
        with pytest.warns(UserWarning, match="xarray computes"):
            found = getattr(GLOBE.shardwise, statistic)(SPACE, **asked)
        xr.testing.assert_allclose(found, getattr(globes[1].shardwise, statistic)(SPACE, **asked))
    with pytest.raises(ValueError, match="other labels on lon"):
        globes[2].shardwise.mean(regions=mask)


@pytest.mark.parametrize(
    ("region", "message"),
    [
        (shapely.Polygon([(0, 0), (9, 9), (9, 0), (0, 9)]), "invalid polygon: Self-intersection"),
        ({"type": "Polygon", "coordinates": [[[0, 0], [1, 1]]]}, "not a valid polygon"),
        (shapely.Polygon(), "an empty polygon"),
        (shapely.Point(1, 1), "holds a Point"),
        (shapely.box(4e5, 5e6, 5e5, 6e6), "not in degrees"),
        (shapely.box(30, 100, 40, 120), "not in degrees"),
        (shapely.box(100, 0, 120, 20), "outside the grid"),
        (np.ones((18, 36), bool), "does not fit"),
        ("Europe", "a polygon needs|neither a mask"),
    ],
)
def test_a_bad_region_is_named(path, region, message):
    array = store(path, GLOBE.sel(lon=slice(-20, 40)))
    with pytest.raises(sw.ShardwiseError, match=rf"regions\['bad'\].*({message})"):
        array.shardwise.mean(regions={"good": shapely.box(0, 0, 9, 9), "bad": region})
