"""Tilings to test with, and a plain NumPy blend to compare against."""

import functools
from collections import Counter
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import numpy as np
from hypothesis import strategies as st

from shardwise.stores.base import Store
from support.arrays import layouts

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


@contextmanager
def counted_commits():
    """How often each shard's key is replaced, in any store."""
    commits, update = Counter(), Store.update

    def counting_update(store, key, step):
        if key.startswith("c/"):
            commits[key] += 1
        return update(store, key, step)

    with mock.patch.object(Store, "update", counting_update):
        yield commits
