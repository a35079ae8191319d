"""The loader for segmentation: labels, foreground, padding, strides and splits."""

import itertools
import pickle
from collections import Counter
from unittest import mock

import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy.stats import chisquare
from support.arrays import scratch, stored
from support.tiles import write_plate

import shardwise as sw
from shardwise.crops import foreground

LAYOUT = {"chunks": 4, "shards": 8}


def numbered(*shape):
    return np.arange(np.prod(shape)).reshape(shape)


def origins_of(loader):
    return [tuple(row) for batch in loader for row in batch[-1].tolist()]


@pytest.mark.parametrize(
    ("pick", "settings", "released"),
    [
        (lambda a, b: a, {}, [[5, 23], [5, 4], [22, 2], [24, 24]]),
        (
            lambda a, b: a,
            {"seed": 7, "rank": 1, "world_size": 3},
            [[11, 23], [30, 21], [31, 21], [6, 16]],
        ),
        (lambda a, b: [a, b], {}, [[0, 5, 23], [0, 5, 4], [0, 22, 2], [0, 24, 24]]),
        (
            lambda a, b: [(a, a), (b, b)],
            {"reuse": 2, "seed": 1},
            [[0, 20, 24], [0, 20, 24], [1, 1, 23], [1, 2, 21]],
        ),
    ],
)
def test_the_batches_are_those_of_the_first_release(tmp_path, pick, settings, released):
    arrays = [stored(tmp_path / str(n), numbered(n, 30), chunks=4, shards=16) for n in (40, 17)]
    loader = sw.CropLoader(pick(*arrays), (5, 6), batch_size=2, batches=2, origins=True, **settings)
    loader.set_epoch(2)
    assert list(map(list, origins_of(loader))) == released
    crops = np.concatenate([batch[0] for batch in loader])
    assert crops[:, 0, 0].tolist() == [30 * y + x for *_, y, x in released]


def chances(masks, crop, shares, pad):
    """The stated distribution, by brute force."""
    shift = np.array(crop) // 2 * bool(pad)
    allowed = [
        (n, *(np.array(at) - shift).tolist())
        for n, mask in enumerate(masks)
        for at in np.ndindex(*(mask.shape if pad else np.subtract(mask.shape, crop) + 1))
    ]
    expected = dict.fromkeys(allowed, (1 - sum(shares.values())) / len(allowed))
    for value, share in shares.items():
        wanted = [mask != 0 if value is None else mask == value for mask in masks]
        cells = [(n, cell) for n, mask in enumerate(wanted) for cell in np.argwhere(mask)]
        for n, cell in cells:
            holding = [
                o for o in allowed if o[0] == n and all((o[1:] <= cell) & (cell - o[1:] < crop))
            ]
            for origin in holding:
                expected[origin] += share / len(cells) / len(holding)
    return expected


@pytest.mark.parametrize("pad", [None, "constant"])
@pytest.mark.parametrize("shares", [{None: 0.5}, {1: 0.2, 2: 0.3}, {0: 0.4, 2: 0.5}])
def test_foreground_has_the_stated_distribution(tmp_path, shares, pad):
    masks = [np.zeros(shape, "u1") for shape in [(10, 9), (5, 6), (4, 4)]]
    masks[0][0, 0], masks[0][3:6, 3:5], masks[0][9, 7], masks[1][2, 1:] = 1, 2, 1, (1, 1, 2, 3, 0)
    labels = [stored(tmp_path / str(n), mask, **LAYOUT) for n, mask in enumerate(masks)]
    settings = {"foreground": shares.get(None, shares), "pad": pad, "origins": True}
    loader = sw.CropLoader((labels, labels), (3, 4), batch_size=1500, batches=4, **settings)
    seen, expected = Counter(origins_of(loader)), chances(masks, (3, 4), shares, pad)
    assert seen.keys() <= expected.keys()
    observed = [seen[origin] for origin in expected]
    assert chisquare(observed, 6000 * np.array(list(expected.values()))).pvalue > 1e-3


def test_only_stored_chunks_are_counted_and_only_once(path):
    labels = sw.create_array(path, shape=(4000, 4000), dtype="u2", chunks=10, shards=1000)
    labels[1234, 15:25] = labels[3195:3205, 7] = 5
    with mock.patch.object(foreground, "read", wraps=foreground.read) as read:
        loader = sw.CropLoader((labels, labels), 8, batch_size=9, batches=2, foreground=1)
        copy, sides = pickle.loads(pickle.dumps(loader)), loader.split(0.1995, axis=0)
    assert [call.args[1].shape[0] for call in read.call_args_list] == [4, 1, 1]  # One is cut.
    assert len(pickle.dumps(loader)) < 5000
    assert_array_equal(list(copy), list(loader))
    assert all(masks.any(axis=(1, 2)).all() for side in sides for _, masks in side)


def test_labels_whose_fill_value_is_foreground(path):
    labels = sw.create_array(path, shape=(9, 9), dtype="u1", fill_value=3, **LAYOUT)
    labels[:8] = 0
    [(_, masks)] = sw.CropLoader((labels, labels), 2, batch_size=20, batches=1, foreground=1)
    assert (masks[:, 1] == 3).all()


def test_a_plate_with_labels(path):
    fields = write_plate(path)
    settings = {"labels": "cells", "foreground": 1, "origins": True}
    loader = sw.CropLoader(path, {"y": 5, "x": 6}, batch_size=40, batches=1, **settings)
    [(pixels, masks, origins)] = loader
    for crop, mask, (n, _, y, x) in zip(pixels, masks, origins, strict=True):
        image, cells = list(fields.values())[n]
        assert_array_equal(crop, image[:, y : y + 5, x : x + 6])
        assert_array_equal(mask, cells[y : y + 5, x : x + 6])
        assert mask.any()
    assert [{o[0] for o in origins_of(side)} for side in loader.split(0.3)] == [{0, 1}, {2}]
    lone = sw.CropLoader(path / "A/1/0", (1, 5, 6), batch_size=4, **settings)
    assert [part.shape for part in next(iter(lone))] == [(4, 1, 5, 6), (4, 5, 6), (4, 3)]
    with pytest.raises(sw.ShardwiseError, match=r"A/1/0 has no labels 'nuclei'; it has \['cells'"):
        sw.CropLoader(path, (1, 5, 6), batch_size=4, labels="nuclei")


def test_the_level_of_a_label_that_fits_its_image(test_data):
    image = test_data / "data/microscopy/6001240_labels_v0.5.zarr"
    loader = sw.CropLoader(image, (2, 1, 68, 67), batch_size=1, labels="0", origins=True)
    _, masks, [[_, z, _, _]] = next(iter(loader))
    assert_array_equal(masks[0, :, 0], zarr.open_array(image / "labels/0/2")[:, z])


@pytest.mark.parametrize("reuse", [1, 3])
@pytest.mark.parametrize("pad", ["constant", "edge", "reflect"])
def test_pad_reaches_the_edges_of_an_image_smaller_than_a_crop(path, tmp_path, pad, reuse):
    values = numbered(2, 3, 6)
    image = stored(path, values, dimension_names=list("cyx"), **LAYOUT)
    labels = stored(tmp_path / "labels", values[0], **LAYOUT)
    settings = {"pad": pad, "reuse": reuse, "origins": True, "batches": 1}
    [batch] = sw.CropLoader((image, labels), (2, 5, 4), batch_size=300, **settings)
    assert set(origins_of([batch])) == set(itertools.product([0], range(-2, 1), range(-2, 4)))
    padded = np.pad(values, [(0, 0), (5, 5), (5, 5)], pad)
    expected = np.stack([padded[:, y + 5 : y + 10, x + 5 : x + 9] for _, y, x in batch[2]])
    assert_array_equal(batch[0], expected)
    assert_array_equal(batch[1], expected[:, 0])


@given(st.integers(1, 9), st.integers(1, 6), st.integers(1, 7), st.integers(1, 4))
def test_a_stride_gives_each_origin_once_over_all_ranks(length, stride, batch_size, world_size):
    def starts(n):
        return {*range(0, n - 3, stride), max(0, n - 3)}

    shapes = [(length, 7), (4, 3)]
    expected = {(n, y, x) for n, (h, w) in enumerate(shapes) for y in starts(h) for x in starts(w)}
    with scratch() as path:
        empty = {"dtype": "u1", "fsync": False, **LAYOUT}
        arrays = [sw.create_array(path / str(n), shape=s, **empty) for n, s in enumerate(shapes)]
        settings = {"stride": stride, "pad": "edge", "origins": True, "world_size": world_size}
        loaders = [
            sw.CropLoader(arrays, 3, batch_size=batch_size, rank=rank, **settings)
            for rank in range(world_size)
        ]
        epochs = list(map(list, loaders))
    count = -(-len(expected) // (batch_size * world_size))
    assert {*map(len, epochs), *map(len, loaders)} == {count}
    assert all(1 <= len(crops) <= batch_size for epoch in epochs for crops, _ in epoch)
    seen = origins_of(itertools.chain(*epochs))
    assert set(seen) == expected
    assert len(seen) == max(len(expected), count * world_size)


@pytest.mark.parametrize(
    ("crop", "stride", "planes"),
    [((1, 4), 4, range(6)), ((1, 4), (4, 4), [0, 4, 5]), (1, 4, [0, 4, 5])],
)
def test_one_stride_for_all_axes_skips_no_plane(path, crop, stride, planes):
    image = stored(path, numbered(6, 9))
    loader = sw.CropLoader(image, crop, batch_size=5, stride=stride, origins=True)
    columns = [0, 4, 8 if crop == 1 else 5]
    assert sorted(origins_of(loader)) == list(itertools.product(planes, columns))


def test_each_epoch_of_a_stride_is_shuffled_anew(path):
    loader = sw.CropLoader(stored(path, numbered(5)), 1, batch_size=5, stride=1)
    places = np.zeros((5, 5))
    for epoch in range(200):
        loader.set_epoch(epoch)
        places[range(5), next(iter(loader))[:, 0]] += 1
    assert chisquare(places.ravel()).pvalue > 1e-3


def test_a_stride_needs_no_memory_for_its_origins(path):
    image = sw.create_array(path, shape=(10**7, 10**7), dtype="u1", chunks=64, shards=4096)
    loader = sw.CropLoader(image, 1, batch_size=4, stride=1, origins=True)
    assert len(loader) == 10**14 // 4
    assert next(iter(loader))[1].max() > 10**6


@pytest.mark.parametrize(
    "settings",
    [{}, {"pad": "reflect"}, {"reuse": 2}, {"foreground": 0.5, "pad": "edge"}, {"stride": 3}],
)
def test_the_sides_of_a_split_share_no_cell(path, settings):
    image = stored(path, values := numbered(5, 15), dimension_names=["y", "x"], **LAYOUT)
    loader = sw.CropLoader((image, image), (3, 3), batch_size=400, **settings)
    seen = [set(next(iter(side))[0].flat) for side in loader.split(0.2, "x")]
    assert seen == [set(values[:, :12].flat), set(values[:, 12:].flat)]


def test_an_image_that_is_listed_twice_stays_on_one_side(tmp_path):
    a, b = (stored(tmp_path / name, numbered(4)) for name in "ab")
    loader = sw.CropLoader([a, b, a, a], 2, batch_size=50, batches=1, origins=True)
    assert [{o[0] for o in origins_of(side)} for side in loader.split(0.5)] == [{0, 2, 3}, {1}]


def test_a_split_by_image_shares_no_partner(tmp_path):
    a, b, c = (stored(tmp_path / name, numbered(4)) for name in "abc")
    for pairs in ([(a, b), (b, a)], [(b, a), (c, a)]):
        with pytest.raises(sw.ShardwiseError, match="a is paired with images on both sides"):
            sw.CropLoader(pairs, 2, batch_size=1).split(0.5)


def test_bad_input(tmp_path):
    mask = np.zeros((8, 8), "u1")
    empty, floats = stored(tmp_path / "empty", mask), stored(tmp_path / "floats", mask + 0.5)
    mask[0, 0] = 1
    pair = (stored(tmp_path / "image", numbered(2, 8, 8)), stored(tmp_path / "mask", mask))

    def loader(arrays=pair, **settings):
        return sw.CropLoader(arrays, (1, 3, 3), batch_size=2, **settings)

    for call, message in [
        (lambda: loader((pair[0], empty), foreground=0.5), "empty hold no foreground"),
        (lambda: loader((pair[0], floats), foreground=0.5), "floats holds float64"),
        (lambda: loader(foreground={1: 0.1, 300: 0.1}), "mask hold no value 300"),
        (lambda: loader(foreground={1: 0.6, 2: 0.6}), "add up to at most 1"),
        (lambda: loader(foreground={"1": 0.6}), "keys must be whole numbers"),
        (lambda: loader(foreground=1.5), "share from 0 to 1"),
        (lambda: loader(foreground=np.nan), "share from 0 to 1"),
        (lambda: loader(pair[0], foreground=0.5), "needs labels"),
        (lambda: loader(pair[0], labels="cells"), "image is an array"),
        (lambda: loader(pair[0], labels=pair[1]), r"pass \(image, labels\)"),
        (lambda: loader(foreground=0.5, reuse=2), "foreground and reuse exclude"),
        (lambda: loader(foreground=0.5, stride=2), "stride and foreground exclude"),
        (lambda: loader(stride=2, batches=3), "leave batches out"),
        (lambda: loader(stride=0), "stride: 0"),
        (lambda: loader(pad="wrap"), "pad is 'wrap'"),
        (lambda: loader().split(1), "between 0 and 1"),
        (lambda: loader().split(0.2), "image, leaves a side without a crop"),
        (lambda: loader().split(0.2, 1), "image with 6:8 of axis 1"),
        (lambda: loader().split(0.5, 0), "mask lacks the axis 0"),
        (lambda: loader(foreground=1).split(0.5, 1), r"mask\[4:8, 0:8\] hold no foreground"),
    ]:
        with pytest.raises(sw.ShardwiseError, match=message):
            call()
    counted = loader(foreground=1)
    pair[1][0, 0] = 0
    with pytest.raises(sw.ShardwiseError, match="mask have changed"):
        next(iter(counted))
