"""Arrays with statistics, and NumPy's answers to queries."""

import warnings

import numpy as np
import xarray as xr
from hypothesis import settings
from numpy.testing import assert_array_equal

import shardwise as sw
from support.arrays import stored

EVERYTHING = ("mean", "std", "min", "max")
STATISTICS = ("sum", "mean", "count", "std", "min", "max")


def examples(count):
    """So many in the usual run, and ten times as many in the long one."""
    return settings(
        max_examples=count * (10 if settings.get_current_profile_name() == "long" else 1)
    )


def build(array, **settings):
    return sw.build_stats(array, fsync=False, **settings)


def climate(path, shape=(70, 8, 12), chunks=(4, 2, 3), shards=(16, 4, 12), **settings):
    """An array of (time, lat, lon) with a few cells of land, and its values."""
    values = np.random.default_rng(0).normal(15, 8, shape).astype("float32")
    values[:, 1:3, 2:6] = np.nan
    names = ("time", "lat", "lon")
    layout = {"chunks": chunks, "shards": shards, "dimension_names": names}
    return stored(path, values, **layout, **settings), values


def dataset(path, steps=200, step="D", calendar="standard", shards=(32, 4, 6), **options):
    """Store `rain` and `snow` by date on a coarse globe, and return the rain."""
    time = xr.date_range("1999-12-22", periods=steps, freq=step, calendar=calendar)
    coords = {"time": time, "lat": np.arange(75.0, -90, -30), "lon": np.arange(30.0, 360, 60)}
    values = np.random.default_rng(0).normal(15, 8, (steps, 6, 6))
    values[::7, 1] = np.nan
    rain = xr.DataArray(values, coords, name="rain")
    variables = xr.Dataset({"rain": rain, "snow": rain + 1, "height": rain[1].drop_vars("time")})
    layout = {
        "chunks": {"time": 4, "lat": 2, "lon": 3},
        "shards": dict(zip(rain.dims, shards, strict=True)),
    }
    sw.write_dataset(variables, path, fsync=False, **layout, **options)
    return rain


def reference(statistic, values, axis, weights=None):
    values = np.asarray(values, float)
    valid = ~np.isnan(values)
    weights = np.where(valid, 1.0 if weights is None else weights, 0)
    with warnings.catch_warnings(action="ignore"):
        if statistic in ("min", "max"):
            return (np.fmin if statistic == "min" else np.fmax).reduce(values, axis, initial=np.nan)
        mass = weights.sum(axis, keepdims=True)
        total = np.where(valid, weights * values, 0).sum(axis, keepdims=True)
        spread = np.where(valid, weights * (values - total / mass) ** 2, 0).sum(axis, keepdims=True)
        results = {"count": mass, "sum": total, "mean": total / mass}
        return results.get(statistic, np.sqrt(spread / mass)).squeeze(axis)


def assert_matches(found, statistic, values, axis=None, weights=None):
    """To 1e-12 of the magnitudes of the selected values alone."""
    expected = reference(statistic, values, axis, weights)
    assert np.shape(found) == np.shape(expected)
    finite = np.isfinite(expected)
    assert_array_equal(np.where(finite, 0, found), np.where(finite, 0, expected))
    measure = "mean" if statistic == "std" else statistic
    scale = reference(measure, np.abs(values), axis, weights)
    tolerance = 0 if statistic in ("min", "max") else 1e-12 * np.asarray(scale)[finite]
    error = np.abs(np.asarray(found)[finite] - np.asarray(expected)[finite])
    assert (error <= tolerance).all(), (found, expected)
