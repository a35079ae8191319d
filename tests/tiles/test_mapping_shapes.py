"""map_tiles for any network: several sources and targets, other shapes, empty tiles, plates."""

import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from support.arrays import assert_everyone_reads, counting, files_in, scratch, stored
from support.ome import transforms, valid, write_image
from support.tiles import BLENDS, Counted, blended, counted_commits, tilings, write_plate

import shardwise as sw

IMAGE = counting((3, 20, 28), "u2") % 97
PLANE = {"tile": {"y": 8, "x": 12}, "overlap": 4, "fsync": False}


@pytest.fixture
def source(path):
    return stored(path, IMAGE, dimension_names=list("cyx"), chunks=(1, 4, 4), shards=(3, 8, 8))


def enlarged(values, factors):
    for axis, factor in enumerate(factors, -len(factors)):
        values = values.repeat(factor, axis)
    return values


@settings(max_examples=25)
@given(tilings(), st.sampled_from(BLENDS), st.data())
def test_zoom_up_and_down(case, blend, data):
    factors = [data.draw(st.integers(1, 3)) for _ in case.shape]
    small = counting(case.shape)
    with scratch() as path:
        common = {"blend": blend, "batch_size": 2, "fsync": False, **case.storage}
        up = sw.map_tiles(
            lambda x: enlarged(x, factors),
            stored(path / "small", small),
            path / "up",
            zoom=factors,
            **case.tiles,
            **common,
        )
        assert_array_equal(up[...], enlarged(small, factors))
        down = sw.map_tiles(
            lambda x: x[:, *(slice(None, None, n) for n in factors)],
            up,
            path / "down",
            zoom=[1 / n for n in factors],
            **{name: np.multiply(lengths, factors) for name, lengths in case.tiles.items()},
            **common,
        )
        assert_array_equal(down[...], small)


def heads(batch, masks):
    return {"class": batch.argmax(axis=1) * masks, "shares": batch / np.float32(97)}


@pytest.mark.parametrize("blend", ["crop", "gaussian"])
@pytest.mark.parametrize("on_cluster", [False, True])
def test_several_sources_and_targets(source, tmp_path, blend, on_cluster, request):
    mask = stored(tmp_path / "mask", IMAGE[0] % 3 > 0, chunks=5)
    opened = sw.create_array(tmp_path / "b", shape=(3, 40, 56), dtype="f4", chunks=5, shards=15)
    scheduler = request.getfixturevalue("client") if on_cluster else None
    results = sw.map_tiles(
        lambda *batches: {k: enlarged(v, (2, 2)) for k, v in heads(*batches).items()},
        (source, mask),
        {"class": tmp_path / "a", "shares": opened},
        **PLANE | {"blend": blend, "zoom": 2, "batch_size": 3, "scheduler": scheduler},
    )
    assert list(results) == ["class", "shares"]
    assert results["class"].dimension_names == ("y", "x")
    for name, expected in heads(IMAGE[None], mask[...]).items():
        assert_array_equal(results[name][...], enlarged(expected[0], (2, 2)), strict=True)
    assert not [name for name in files_in(tmp_path) if "shardwise" in name]


@pytest.mark.parametrize("deleted", [None, "a", "b"])
def test_several_targets_resume_even_if_one_was_deleted(source, tmp_path, deleted):
    def run(model, **more):
        targets = {name: tmp_path / name for name in "ab"}
        fn = lambda x: {"a": model(x), "b": x.max(axis=1)}  # noqa: E731
        sw.map_tiles(fn, source, targets, **PLANE, **more)
        return model.tiles

    with pytest.raises(ZeroDivisionError):
        run(Counted(9))
    if deleted:
        shutil.rmtree(tmp_path / deleted)
    assert (run(Counted(), resume=True) < 12) == (deleted is None)
    assert_everyone_reads(tmp_path / "a", IMAGE + 1)
    assert_everyone_reads(tmp_path / "b", IMAGE.max(axis=0))


def classes(batch):
    return np.stack([batch < 50, batch >= 50], axis=1).astype("f4")


@pytest.mark.parametrize(
    ("names", "expected"), [("yx", ("c", "y", "x")), (None, ("c", None, None))]
)
def test_classes_from_a_grey_image(path, tmp_path, names, expected):
    grey = stored(path, IMAGE[0], dimension_names=names and list(names))
    result = sw.map_tiles(classes, grey, tmp_path / "out", tile=8, overlap=3, blend="linear")
    assert result.dimension_names == expected
    assert_array_equal(result[...], classes(IMAGE[:1])[0], strict=True)


@settings(max_examples=30)
@given(tilings(padded=False), st.sampled_from(BLENDS), st.booleans(), st.data())
def test_skip_empty_calls_fn_only_where_a_chunk_is_stored(case, blend, is_opened, data):
    image = np.zeros(case.shape)
    in_stored_chunk = np.zeros(case.shape, bool)
    for cell in data.draw(
        st.lists(st.tuples(*(st.integers(0, n - 1) for n in case.shape)), max_size=2)
    ):
        image[cell] = 5
        chunk = (
            slice(at // n * n, at // n * n + n) for at, n in zip(cell, case.chunks, strict=True)
        )
        in_stored_chunk[*chunk] = True
    live = {t: in_stored_chunk[t.source].any() for t in sw.Tiling(image, **case.tiles)}
    results = {
        t: image[t.source] + 1 if live[t] else np.full(case.tile, 7.0 * is_opened) for t in live
    }
    with scratch() as path:
        source, target = stored(path / "in", image, **case.storage), path / "out"
        target = stored(target, image + 3, fill_value=7, **case.storage) if is_opened else target
        more = {"blend": blend, "skip_empty": True, "batch_size": 2, "fsync": False}
        result = sw.map_tiles(fn := Counted(), source, target, **case.tiles, **more)
        assert_allclose(result[...], blended(case.shape, case.overlap, blend, results))
    assert fn.tiles == sum(live.values())


def test_skip_empty_visits_only_the_shards_that_hold_something(path, tmp_path):
    source = sw.create_array(path, shape=(20_000, 20_000), dtype="u1", chunks=50, shards=500)
    source[7000:7050, 100:150] = 1
    with counted_commits() as commits:
        result = sw.map_tiles(fn := Counted(), source, tmp_path / "out", tile=50, skip_empty=True)
    assert (fn.tiles, list(commits)) == (1, ["c/14/0"])
    assert result[6900:7100, :200].sum() == 2 * 50 * 50


def keys_of(group):
    return group.attrs["ome"]


@pytest.mark.parametrize("on_cluster", [False, True])
def test_a_plate_gives_a_plate(path, tmp_path, on_cluster, request):
    fields, targets = write_plate(path), {name: tmp_path / name for name in ("class", "shares")}
    results = sw.map_tiles(
        lambda x: {k: enlarged(v, (2, 2)) for k, v in heads(x, 1).items()},
        path,
        targets,
        zoom=2,
        chunks={"c": 1, "y": 8, "x": 8},
        scheduler=request.getfixturevalue("client") if on_cluster else None,
        **PLANE,
    )
    for name, target in targets.items():
        valid(target)
        for field, (pixels, _) in fields.items():
            expected = enlarged(heads(pixels[None], 1)[name][0], (2, 2))
            assert_array_equal(results[name][field]["0"][...], expected, strict=True)
    assert transforms(results["class"]["A/2/0"]) == [("0", [0.25, 0.25], [-0.125, -0.125])]
    assert transforms(results["shares"]["A/2/0"]) == [("0", [1, 0.25, 0.25], [0, -0.125, -0.125])]
    assert "omero" not in keys_of(results["class"]["A/2/0"])
    channels = keys_of(results["shares"]["A/2/0"])["omero"]["channels"]
    assert [(each["label"], each["window"]["end"] < 2) for each in channels] == [
        ("a", True),
        ("b", True),
    ]


def test_a_plate_resumes_in_the_field_where_it_stopped(path, tmp_path):
    fields = write_plate(path)
    with pytest.raises(ZeroDivisionError):
        sw.map_tiles(Counted(6 + 8 + 1), path, tmp_path / "out", **PLANE)
    result = sw.map_tiles(fn := Counted(), path, tmp_path / "out", resume=True, **PLANE)
    assert fn.tiles == 1 + 10
    for field, (pixels, _) in fields.items():
        assert_array_equal(result[field]["0"][...], pixels + 1)
        assert keys_of(result[field])["omero"]["channels"][1]["window"]["end"] == 99


def test_in_an_ome_image_classes_come_after_time(path, tmp_path):
    write_image(path, IMAGE, "tyx", levels=2)
    result = sw.map_tiles(classes, path, tmp_path / "out", tile=(1, 8, 8), overlap=2, blend="mean")
    valid(tmp_path / "out")
    assert result["0"].dimension_names == tuple("tcyx")
    assert_array_equal(result["0"][...], classes(IMAGE))


def test_bad_input(source, tmp_path):
    out, write = tmp_path / "out", {"a": tmp_path / "a", "b": tmp_path / "b"}
    short, grey = stored(tmp_path / "short", IMAGE[0, 1:]), stored(tmp_path / "grey", IMAGE[0])
    square = stored(tmp_path / "square", IMAGE[0, :, :20], dimension_names=["y", "x"])
    turned = stored(tmp_path / "turned", IMAGE[0, :, :20], dimension_names=["x", "y"])
    capitals = stored(tmp_path / "capitals", IMAGE[0, :, :20], dimension_names=["X", "Y"])
    write_plate(tmp_path / "plate")
    before = files_in(tmp_path)
    for fn, given_source, target, more, message in [
        (np.add, (source, short), out, {}, r"short of shape \(19, 28\) .* cannot be tiled like"),
        (np.add, (square, turned), out, {}, "turned .* cannot be tiled like"),
        (np.add, (tmp_path / "plate", source), out, {}, "cannot be paired"),
        (np.copy, square, turned, {}, r"turned has the axes \('x', 'y'\)"),
        (np.add, (square, capitals), out, {}, "capitals .* cannot be tiled like"),
        (np.add, [source, source], out, {}, "pass a tuple"),
        (np.copy, source, (out, tmp_path / "b"), {}, "must be a dict"),
        (np.copy, source, out, {"zoom": None}, "positive factors"),
        (np.copy, (), out, {}, "empty tuple"),
        (np.copy, source, {}, {}, "empty dict"),
        (np.copy, source, write, {}, r"no dict .* tile \(0, 0, 0\) .* targets are \['a', 'b'\]"),
        (lambda x: {"a": x, "c": x}, source, write, {}, r"the keys \['a', 'c'\]"),
        (lambda x: {"a": x}, source, out, {}, "Expected one array"),
        (lambda x: (x, 3), source, out, {}, "returned a tuple"),
        (np.copy, source, {"a": out, "b": out / "b"}, {}, "overlap"),
        (np.copy, source, out, {"zoom": 2}, r"\(3, 16, 24\) was expected"),
        (np.copy, source, out, {"zoom": np.array(2)}, r"\(3, 16, 24\) was expected"),
        (np.copy, source, out, {"zoom": 1 / 8}, "zoom of 1/8 cuts a pixel of .* length is 20"),
        (np.copy, source, out, {"zoom": 0.5, "overlap": 3}, "the overlap is 3"),
        (np.copy, source, out, {"zoom": 0}, "positive factors"),
        (np.copy, source, out, {"zoom": (2, 2)}, "2 factors for 3 axes"),
        (np.copy, source, out, {"zoom": {"z": 2}}, "no axis 'z'"),
        (lambda x: x[..., 0], source, out, {}, r"shape \(3, 8\) for tile"),
        (lambda x: x[:, None, None], grey, out, {"tile": 8}, "One leading axis"),
        (classes, source, out, {}, "adds an axis 'c'"),
        (
            lambda x: x.max(axis=2),
            tmp_path / "plate",
            out,
            {"tile": {"c": 1, "x": 8}},
            "cannot describe",
        ),
        (np.copy, tmp_path / "plate", grey, {}, "holds 3 images"),
    ]:
        with pytest.raises(sw.ShardwiseError, match=message):
            sw.map_tiles(fn, given_source, target, **PLANE | more)
    assert files_in(tmp_path) == before
