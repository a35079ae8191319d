import itertools
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.stats import chisquare
from support.arrays import counting, stored
from support.processes import run_python

import shardwise as sw
from shardwise.engine.crops import read_crops

IMAGE = counting((2, 40, 33))
REUSE = pytest.mark.parametrize("reuse", [1, 4])


@pytest.fixture
def image(path):
    layout = {"chunks": (1, 4, 4), "shards": (2, 16, 16)}
    return stored(path, IMAGE, dimension_names=["c", "y", "x"], **layout)


def crops_at(values, origins, shape):
    return np.stack([values[*map(slice, corner, corner + shape)] for corner in origins])


def stream(*arguments, **settings):
    return np.stack(list(sw.CropLoader(*arguments, **{"batch_size": 4, "batches": 6} | settings)))


@REUSE
def test_crops_are_what_numpy_cuts_at_their_origins(image, reuse):
    loader = sw.CropLoader(image, {"y": 7, "x": 5}, batch_size=3, origins=True, reuse=reuse)
    for crops, origins in itertools.islice(loader, 100):
        assert origins.shape == (3, 3)
        assert_array_equal(crops, crops_at(IMAGE, origins, (2, 7, 5)), strict=True)


@REUSE
def test_every_origin_of_every_array_is_equally_likely(tmp_path, reuse):
    images = [counting((9, 4)), -counting((3, 3)), 100 + counting((5, 8))]
    arrays = [stored(tmp_path / str(n), values, chunks=2) for n, values in enumerate(images)]
    loader = sw.CropLoader(arrays, 3, batch_size=500, batches=20, origins=True, reuse=reuse)
    crops, origins = map(np.concatenate, zip(*loader, strict=True))
    assert_array_equal(crops[:, 0, 0], [images[n][y, x] for n, y, x in origins])
    counts = np.unique(origins, axis=0, return_counts=True)[1]
    assert len(counts) == 7 * 2 + 1 + 3 * 6
    # Crops of one region are not independent, which widens the spread by at most `reuse`.
    assert chisquare(counts / reuse).pvalue > 0.001


@REUSE
def test_labels_are_cropped_alike(image, tmp_path, reuse):
    planes = stored(tmp_path / "planes", -IMAGE[0].astype("i2"), chunks=8)
    turned = stored(tmp_path / "turned", IMAGE.T[..., :1], dimension_names=["x", "y", "c"])
    for arrays in [(image, planes, turned), [(image, planes, turned)] * 2]:
        loader = sw.CropLoader(arrays, (None, 6, 5), batch_size=4, batches=5, reuse=reuse)
        assert len(loader) == len(list(loader)) == 5
        for pixels, labels, others in loader:
            assert_array_equal(labels, -pixels[:, 0].astype("i2"), strict=True)
            assert_array_equal(others, pixels[:, :1].transpose(0, 3, 2, 1))


@REUSE
@pytest.mark.parametrize("channels", range(4))
def test_either_array_may_lack_the_channel_axis_wherever_it_is(tmp_path, channels, reuse):
    cube = counting((9, 9, 9))
    plain = stored(tmp_path / "plain", cube, chunks=4)
    coloured = stored(tmp_path / "coloured", np.stack([cube, -cube], channels), chunks=4)
    crop = (2, 3, 4)
    with_channels = (*crop[:channels], None, *crop[channels:])
    for step, shape in [(1, crop), (-1, with_channels)]:
        loader = sw.CropLoader((plain, coloured)[::step], shape, batch_size=9, reuse=reuse)
        grey, colours = next(iter(loader))[::step]
        assert grey.shape == (9, *crop)
        assert_array_equal(colours, np.stack([grey, -grey], 1 + channels), strict=True)


def test_axis_names_match_in_any_case_and_another_name_is_refused(image, tmp_path):
    upper = stored(tmp_path / "upper", IMAGE, dimension_names=["C", "Y", "x"])
    assert_array_equal(*next(iter(sw.CropLoader((image, upper), (1, 6, 5), batch_size=4))))
    renamed = stored(tmp_path / "renamed", IMAGE, dimension_names=["c", "row", "x"])
    with pytest.raises(sw.ShardwiseError, match=r"'row'.* cannot be cropped like"):
        sw.CropLoader((image, renamed), (1, 6, 5), batch_size=4)


def test_a_list_of_images_pairs_with_a_list_of_labels(image, path):
    pixels, labels = next(iter(sw.CropLoader(([image, path], [path, image]), 2, batch_size=3)))
    assert_array_equal(pixels, labels)


@REUSE
def test_streams_differ_by_seed_rank_and_epoch_alone(image, reuse):
    def batches(epoch=0, **settings):
        loader = sw.CropLoader(image, 2, batch_size=8, batches=6, reuse=reuse, **settings)
        loader.set_epoch(epoch)
        once, again = (list(map(bytes, it)) for it in (loader, pickle.loads(pickle.dumps(loader))))
        assert once == again == list(map(bytes, loader))
        return once

    streams = [batches(rank=rank, world_size=3) for rank in range(3)]
    streams += [batches(seed=1), batches(epoch=1), batches(seed=1, epoch=1)]
    assert len(set(itertools.chain(*streams))) == 36


def test_batches_do_not_depend_on_the_threads_and_need_no_pytorch(image, path):
    code = """
        import sys, shardwise as sw
        for reuse in (1, 4):
            print([b.tolist() for b in sw.CropLoader(sys.argv[1], 2, batch_size=4, batches=6,
                                                     reuse=reuse)])
        assert "torch" not in sys.modules
    """
    expected = "".join(f"{stream(image, 2, reuse=reuse).tolist()}\n" for reuse in (1, 4))
    for threads in ("1", "7"):
        assert run_python(code, path, SHARDWISE_THREADS=threads) == expected


def test_reuse_reads_a_region_for_several_crops_and_mixes_them(path, monkeypatch):
    array = sw.create_array(path, shape=(4000, 4000), dtype="u1", chunks=8)
    reads = []

    def counted(stored, origins, shape, *more):
        reads.extend([shape] * len(origins))
        return read_crops(stored, origins, shape, *more)

    monkeypatch.setattr("shardwise.crops.image.read_crops", counted)
    loader = sw.CropLoader(array, 16, batch_size=8, batches=256, origins=True, reuse=16)
    regions = [len(np.unique(origins // 8, axis=0)) for _, origins in loader]
    assert reads == [(23, 23)] * (256 * 8 // 16)
    assert np.mean(regions) > 7


def test_damage_is_raised_in_the_loop(image, path):
    (path / "c/0/0/0").write_bytes(b"cut")
    with pytest.raises(sw.CorruptDataError, match="c/0/0/0"):
        stream(image, (2, 30, 30))


def test_bad_input(image, tmp_path):
    floats = stored(tmp_path / "floats", IMAGE.astype("f4"))
    short = stored(tmp_path / "short", IMAGE[:, :30])
    for arrays, shape, settings, message in [
        (image, (2, 41, 5), {}, r"crop of shape \(2, 41, 5\) does not fit .*data.zarr"),
        ([image, short], (2, 35, 5), {}, "does not fit .*short"),
        (image, (5, 5), {}, "2 lengths for 3 axes"),
        ([image, floats], 2, {}, r"entry 1 are \(2, 2, 2\) float32"),
        ((image, short), 2, {}, "cannot be cropped like"),
        (([image], [image, image]), 2, {}, r"lengths \[1, 2\]"),
        ([], 2, {}, "at least one array"),
        (image, 2, {"rank": 1}, "less than world_size"),
        (image, 2, {"reuse": 0}, "reuse is 0"),
        (image, 2, {"batches": 1.5}, "batches is 1.5"),
    ]:
        with pytest.raises(sw.ShardwiseError, match=message):
            stream(arrays, shape, **settings)
    with pytest.raises(TypeError, match="endless"):
        len(sw.CropLoader(image, 2, batch_size=1))
