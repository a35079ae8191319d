"""Tilings to test with, and a plain NumPy blend to compare against."""

import functools
from collections import Counter
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import numpy as np
import zarr
from hypothesis import strategies as st

from shardwise.stores.base import Store
from support.arrays import layouts
from support.ome import write_image, write_label

BLENDS = ["crop", "mean", "linear", "gaussian", "max"]


class Case(NamedTuple):
    shape: tuple
    chunks: tuple
    shards: tuple | None
    tile: tuple
    overlap: tuple

    @property
    def layout(self):
        return self.shape, self.chunks, self.shards

    @property
    def storage(self):
        return {"chunks": self.chunks, "shards": self.shards}

    @property
    def tiles(self):
        return {"tile": self.tile, "overlap": self.overlap}


@st.composite
def tilings(draw, min_side=1, padded=True):
    rank = draw(st.integers(1, 3))
    shape, chunks, shards = draw(layouts(rank, rank, min_side, (30, 12, 6)[rank - 1]))
    tile = tuple(draw(st.integers(1, n + 2 if padded else n)) for n in shape)
    overlap = tuple(draw(st.integers(0, n - 1)) for n in tile)
    return Case(shape, chunks, shards, tile, overlap)


def blended(shape, overlap, blend, results):
    """What the documented blends make of `{tile: values}`, in float64."""
    total, weights = np.zeros(shape), np.zeros(shape)
    chosen = np.full(shape, -np.inf)
    for tile, values in results.items():
        inside = tuple(map(slice, total[tile.source].shape))
        windows = map(functools.partial(_window, blend), values.shape, overlap)
        weight = functools.reduce(np.multiply.outer, windows)[inside]
        total[tile.source] += weight * values[inside]
        weights[tile.source] += weight
        if blend == "crop":
            chosen[tile.target] = values[tile.keep]
        else:
            chosen[tile.source] = np.maximum(chosen[tile.source], values[inside])
    return chosen if blend in ("crop", "max") else total / weights


def _window(blend, size, overlap):
    cells = np.arange(size)
    if blend == "linear":
        return np.clip((np.minimum(cells, size - 1 - cells) + 0.5) / max(1, overlap), 0, 1)
    if blend == "gaussian":
        return np.exp(-((cells - (size - 1) / 2) ** 2) / (2 * (size / 8) ** 2))
    return np.ones(size)


class Counted:
    """`x + 1`, which fails after so many tiles."""

    def __init__(self, limit=np.inf):
        self.tiles, self.limit = 0, limit

    def __call__(self, batch):
        self.tiles += len(batch)
        if self.tiles > self.limit:
            raise ZeroDivisionError("the model's")
        return batch + 1


@contextmanager
def counted_commits():
    """How often each shard's key is replaced, in any store."""
    commits, update = Counter(), Store.update

    def counting_update(store, key, step, **how):
        if key.startswith("c/"):
            commits[key] += 1
        return update(store, key, step, **how)

    with mock.patch.object(Store, "update", counting_update):
        yield commits


def write_plate(path):
    """OME-Zarr 0.4 with three cyx fields of unlike sizes. Returns their pixels and "cells"."""
    wells, rng, fields = {"A/1": ["0", "1"], "A/2": ["0"]}, np.random.default_rng(0), {}
    zarr.open_group(path, mode="w", zarr_format=2).attrs["plate"] = {
        "version": "0.4",
        "rows": [{"name": "A"}],
        "columns": [{"name": "1"}, {"name": "2"}],
        "wells": [{"path": w, "rowIndex": 0, "columnIndex": n} for n, w in enumerate(wells)],
    }
    window = {"min": 0, "max": 99, "start": 0, "end": 99}
    omero = {"channels": [{"label": n, "color": "00FF00", "window": window} for n in "ab"]}
    for well, names in wells.items():
        keys = {"well": {"version": "0.4", "images": [{"path": name} for name in names]}}
        zarr.open_group(path, mode="a").create_group(well, attributes=keys)
        for field in (f"{well}/{name}" for name in names):
            pixels = rng.integers(0, 100, (2, 16 + 4 * len(fields), 20), "u2")
            fields[field] = pixels, (cells := (pixels[0] > 95).astype("u1"))
            write_image(path / field, pixels, "cyx", levels=2, omero=omero)
            write_label(path / field, "cells", cells, "yx", levels=2)
    return fields
