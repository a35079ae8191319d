from pathlib import Path

import iris_sample_data
import numpy as np
import pytest
import xarray as xr
from support.stats import EVERYTHING, build

from shardwise.stats.build import task_size


@pytest.fixture
def small_tiles(monkeypatch):
    """Many tasks, whose edges cut through blocks."""
    monkeypatch.setattr(task_size, "_TILE_DATA_BYTES", (1, 1000))


@pytest.fixture(scope="session")
def ostia():
    """Real monthly sea-surface temperatures, with land missing."""
    with xr.open_dataset(Path(iris_sample_data.path) / "ostia_monthly.nc") as dataset:
        return dataset[["surface_temperature"]].rename(surface_temperature="sst").load()


@pytest.fixture(scope="session")
def ocean(ostia, tmp_path_factory):
    """The path of those temperatures as a dataset with statistics. Tests only read it."""
    path = tmp_path_factory.mktemp("ocean") / "ostia.zarr"
    layout = {"chunks": (6, 6, 72), "shards": (18, 18, 432), "_FillValue": 1e20}
    ostia.to_zarr(path, encoding={"sst": layout}, consolidated=False)
    build(
        path / "sst",
        over=["time", ("latitude", "longitude")],
        weights=np.cos(np.deg2rad(ostia.latitude.astype(float))),
        block=(6, 6, 24),
        keep=EVERYTHING,
    )
    return path
