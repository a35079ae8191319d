"""Objects across tiles, against scipy's labelling of the whole image."""

import csv
import io

import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage
from support.arrays import assert_everyone_reads, files_in, scratch, stored
from support.jobs import Stopped, before_writes
from support.ome import axes, transforms, valid
from support.processes import peak_memory
from support.tiles import tilings, write_plate

import shardwise as sw
from shardwise.tiles.segment import scratch as first_pass

MASK = np.random.default_rng(0).random((30, 41)) < 0.45
TILES = {"tile": 8, "overlap": 2, "match": 0, "fsync": False}


@pytest.fixture
def source(path):
    return stored(path, MASK, chunks=4, shards=16, dimension_names=["y", "x"])


@pytest.fixture
def small_packs(monkeypatch):
    monkeypatch.setattr(first_pass, "_PACK_TILES", 3)


class Components:
    """`ndimage.label` on each tile, which fails after so many."""

    def __init__(self, limit=np.inf, structure=None):
        self.tiles, self.limit, self.structure = 0, limit, structure

    def __call__(self, batch):
        self.tiles += len(batch)
        if self.tiles > self.limit:
            raise Stopped
        return [ndimage.label(tile, self.structure)[0] for tile in batch]


def assert_same_objects(found, expected):
    """The ids may differ, but must run from 1 without gaps."""
    assert_array_equal(found > 0, expected > 0, strict=True)
    pairs = np.unique(np.stack([found[found > 0], expected[found > 0]]), axis=1)
    assert pairs[0].tolist() == list(range(1, len(np.unique(expected[expected > 0])) + 1))
    assert len(set(pairs[1])) == pairs.shape[1]


def assert_lists(rows, ids):
    expected = [
        (
            n,
            (ids == n).sum(),
            *(s.start for s in box),
            *(s.stop for s in box),
            *np.argwhere(ids == n).mean(axis=0),
        )
        for n, box in enumerate(ndimage.find_objects(ids), 1)
    ]
    assert_allclose([list(map(float, row[1:])) for row in rows], expected)


def read_csv(path):
    return list(csv.reader(io.StringIO(path.read_text())))


@pytest.mark.usefixtures("small_packs")
@given(tilings(), st.floats(0.1, 0.7), st.integers(1, 3), st.booleans(), st.integers(0, 99))
def test_components_are_those_of_the_whole_image(case, density, reach, skip_empty, seed):
    mask = np.random.default_rng(seed).random(case.shape) < density
    structure = ndimage.generate_binary_structure(mask.ndim, reach)
    tile, overlap = np.maximum(2, case.tile), np.maximum(1, case.overlap)
    with scratch() as path:
        result = sw.segment(
            fn := Components(structure=structure),
            stored(path / "mask", mask, **case.storage),
            path / "ids",
            table=path / "objects.csv",
            **TILES | {"tile": tile, "overlap": overlap, "skip_empty": skip_empty, "batch_size": 2},
        )[...]
        assert_lists(read_csv(path / "objects.csv")[1:], result)
    assert_same_objects(result, ndimage.label(mask, structure)[0])
    assert skip_empty or fn.tiles == len(sw.Tiling(mask, tile, overlap))


@pytest.mark.parametrize("rank", [2, 3])
def test_touching_cells_stay_apart_though_their_borders_are_noisy(path, tmp_path, rank):
    truth = np.arange(1, 5**rank + 1).reshape((5,) * rank)
    for axis in range(rank):
        truth = truth.repeat(10, axis)

    def model(batch):
        """Each tile has its own ids, and moves the borders by a cell or not."""
        rng = np.random.default_rng(batch.flat[0])
        moved = ndimage.grey_dilation(batch, size=(1, 1, *[1] * (rank - 2), rng.integers(1, 3)))
        return rng.permutation(10**4)[moved] + 2**40

    source = stored(path, truth)
    apart, merged = (
        sw.segment(model, source, tmp_path / str(n), tile=26, overlap=14, match=n)[...]
        for n in (0.5, 0)
    )
    centres = (slice(5, None, 10),) * rank
    assert sorted(apart[centres].flat) == list(range(1, 5**rank + 1))
    assert apart.max() == 5**rank > merged.max()


@pytest.mark.parametrize(("match", "count"), [(0.49, 1), (0.5, 2)])
def test_the_intersection_over_union_must_be_above_match(path, tmp_path, match, count):
    tiles = {0: [1, 1, 1, 1, 1, 1, 1, 1], 4: [0, 0, 1, 1, 1, 1, 1, 1]}
    source = stored(path, np.arange(12))
    result = sw.segment(
        lambda x: [tiles[x[0, 0]]], source, tmp_path / "ids", tile=8, overlap=4, match=match
    )
    assert result[...].tolist() == [1] * 6 + [count] * 6


def test_planes_are_not_joined_and_channels_may_be_dropped(path, tmp_path):
    source = stored(path, np.broadcast_to(MASK, (2, 3, *MASK.shape)), dimension_names=list("tcyx"))
    label = Components()
    tiles = TILES | {"tile": {"t": 1, "y": 8, "x": 8}, "dtype": "i2"}
    result = sw.segment(lambda x: label(x[:, :, 0]), source, tmp_path / "ids", **tiles)
    plane, count = ndimage.label(MASK)
    assert (result.dimension_names, result.dtype) == (("t", "y", "x"), "i2")
    assert_same_objects(result[...], np.stack([plane, plane + count * MASK]))


@pytest.mark.usefixtures("small_packs")
def test_ids_do_not_depend_on_layout_workers_or_interruptions(
    source, tmp_path, client, monkeypatch
):
    def run(name, fn, **more):
        sw.segment(fn, source, tmp_path / name, table=tmp_path / f"{name}.csv", **TILES, **more)
        return fn.tiles

    assert run("plain", Components()) == 35
    run("layout", Components(), chunks=3, shards=(6, 45), batch_size=4)
    run("cluster", Components(), scheduler=client, batch_size=4)
    with pytest.raises(Stopped):
        run("resumed", Components(30))

    def fail(number):
        if number == 3:
            raise Stopped

    with before_writes(monkeypatch, fail), pytest.raises(Stopped):
        run("resumed", Components(20), resume=True)
    assert run("resumed", Components(), resume=True) == 1  # It shows what fn returns.
    for name in ("layout", "cluster", "resumed"):
        assert_everyone_reads(tmp_path / name, zarr.open_array(tmp_path / "plain")[...])
        assert read_csv(tmp_path / f"{name}.csv") == read_csv(tmp_path / "plain.csv")
    assert not [name for name in files_in(tmp_path) if "shardwise" in name]


def test_an_opened_target_loses_its_old_values(path, tmp_path):
    mask = MASK & (np.arange(41) < 10)
    target = stored(tmp_path / "ids", np.full(MASK.shape, 9, "u2"), chunks=4, shards=8)
    sw.segment(fn := Components(), stored(path, mask, chunks=4), target, skip_empty=True, **TILES)
    assert fn.tiles == 10
    assert_same_objects(target[...], ndimage.label(mask)[0])


def bright(batch):
    return Components()(batch[:, 0] > 60)


def test_labels_and_a_table_for_a_plate(path, tmp_path):
    fields, tiles = write_plate(tmp_path / "old"), TILES | {"tile": {"y": 8, "x": 8}}
    sw.convert(tmp_path / "old", path, fsync=False)
    plate = sw.segment(bright, path, labels="nuclei", table=tmp_path / "objects.csv", **tiles)
    copy = sw.segment(bright, tmp_path / "old", tmp_path / "copy", **tiles)
    names, *rows = read_csv(tmp_path / "objects.csv")
    assert ",".join(names) == "image,id,size,y_start,x_start,y_stop,x_stop,y_centre,x_centre"
    root = valid(path)
    for field, (pixels, _) in fields.items():
        assert root[field]["labels"].attrs["ome"]["labels"] == ["cells", "nuclei"]
        label = root[field]["labels/nuclei"]
        assert axes(label) == axes(root[field])[1:]
        assert transforms(label) == [("0", [0.5, 0.5]), ("1", [1, 1], [0.25, 0.25])]
        assert_same_objects(ids := label["0"][...], ndimage.label(pixels[0] > 60)[0])
        blocks = ids.reshape(-1, 2, 10, 2).swapaxes(1, 2).reshape(-1, 4)
        assert label["1"][...].ravel().tolist() == [np.bincount(b).argmax() for b in blocks]
        assert_lists([row for row in rows if row[0] == field], ids)
        assert_array_equal(copy[field]["0"][...], ids)
    assert sw.verify(plate).ok
    with pytest.raises(FileExistsError, match="A/1/0/labels/nuclei already exists"):
        sw.segment(bright, plate, labels="nuclei", **tiles)


def test_a_label_as_a_source(path):
    sw.convert(sw.open_source(MASK.astype("u1"), axes="yx"), path, fsync=False)
    sw.segment(lambda x: x, path, labels="mask", **TILES)
    mask, before = path / "labels/mask", files_in(path)

    def of_mask(_, masks):
        return Components()(masks)

    with pytest.raises(sw.ShardwiseError, match=r"mask is a label.* Give \(image, label\)"):
        sw.segment(Components(), mask, labels="ids", **TILES)
    with pytest.raises(sw.ShardwiseError, match="inside the other"):
        sw.segment(of_mask, (path, mask), labels="mask", overwrite=True, **TILES)
    assert files_in(path) == before
    image = sw.segment(of_mask, (path, mask), labels="ids", **TILES)
    assert_same_objects(image["labels/ids/0"][...], ndimage.label(MASK)[0])


def test_a_name_in_the_table_stays_text(path, tmp_path):
    source = stored(path, MASK, dimension_names=["=1+1", "x"])
    sw.segment(Components(), source, tmp_path / "ids", table=tmp_path / "a.csv", **TILES)
    assert read_csv(tmp_path / "a.csv")[0][3] == "'=1+1_start"


def test_a_damaged_scratch_is_noticed(source, tmp_path, monkeypatch):
    def fail(_):
        raise Stopped

    with before_writes(monkeypatch, fail), pytest.raises(Stopped):
        sw.segment(Components(), source, tmp_path / "ids", **TILES)
    pack = tmp_path / "ids" / first_pass.FOLDER / "pack-0"
    pack.write_bytes(pack.read_bytes()[:-12] + b"\7" * 12)
    with pytest.raises(sw.CorruptDataError, match="missing or damaged"):
        sw.segment(Components(), source, tmp_path / "ids", resume=True, **TILES)


def test_as_many_objects_as_the_type_holds_and_no_more(path, tmp_path):
    source, tiles = stored(path, np.arange(510) % 2), TILES | {"tile": 100, "dtype": "u1"}
    assert sw.segment(Components(), source, tmp_path / "fits", **tiles)[-1] == 255
    source.append([0, 1])
    with pytest.raises(
        sw.ShardwiseError, match=r"data.zarr has 256 objects, which is more than uint8"
    ):
        sw.segment(Components(), source, tmp_path / "wraps", **tiles)


def test_bad_input(source, path, tmp_path):
    write_plate(tmp_path / "plate")
    (tmp_path / "taken.csv").write_text("mine")
    before = files_in(tmp_path)
    for arguments, message in [
        ({"fn": lambda x: x * 1.0}, r"float64 for tile \(0, 0\) at \[0:8, 0:8\] of .*data.zarr"),
        ({"fn": lambda x: x}, "returned bool"),
        ({"fn": lambda x: x[:, 1:] * 1}, r"shape \(7, 8\) for tile"),
        ({"fn": lambda x: x[:, None] * 1}, "Labels have the tile's shape"),
        ({"fn": lambda x: {"ids": x}}, "Expected one array"),
        ({"fn": ndimage.label}, "returned a tuple .* take the array from its result"),
        ({"overlap": 0}, "data.zarr have no overlap along axis 0"),
        ({"overlap": {"y": 2}}, "no overlap along axis 1"),
        ({"match": 1.5}, "match is 1.5"),
        ({"dtype": "f4"}, "expected an integer type"),
        ({"target": None}, "either a target or labels"),
        ({"labels": "a"}, "either a target or labels"),
        ({"target": source}, "the same place"),
        ({"target": None, "labels": "a"}, "data.zarr is an array"),
        ({"target": None, "labels": "../a"}, "plain name"),
        ({"target": None, "labels": "a", "source": tmp_path / "plate"}, "is Zarr v2"),
        ({"table": tmp_path / "objects.parquet"}, "ends in .csv"),
        ({"table": tmp_path / "taken.csv"}, "taken.csv already exists"),
        ({"table": path / "objects.csv"}, "inside the other"),
    ]:
        usual = {"fn": Components(), "source": source, "target": tmp_path / "ids", **TILES}
        with pytest.raises(sw.ShardwiseError, match=message):
            sw.segment(**usual | arguments)
    assert files_in(tmp_path) == before


@pytest.mark.parametrize(
    ("later", "message"),
    [(np.negative, "the id -1"), (np.float32, "float32"), (lambda x: x[:, 1:], r"shape \(7, 8\)")],
)
def test_a_later_tile_is_checked_too(source, tmp_path, later, message):
    steps = iter([np.copy])
    with pytest.raises(sw.ShardwiseError, match=rf"{message} for tile \(0, 1\)"):
        sw.segment(lambda x: next(steps, later)(x * 1), source, tmp_path / "ids", **TILES)


def test_a_million_objects_fit_in_memory(path, tmp_path, sized):
    code = """
        import sys, numpy as np, shardwise as sw
        from scipy import ndimage
        side = int(sys.argv[3])
        source = sw.create_array(sys.argv[1], shape=(side, side), dtype="u1", chunks=256,
                                 shards=2048, fsync=False)
        line = (np.arange(side) + 10) % 32 < 20
        for at in range(0, side, 2048):
            source[at : at + 2048] = np.outer(line[:2048], line)
        sw.segment(lambda x: ndimage.label(x[0])[0][None], source, sys.argv[2], tile=1024,
                   overlap=2, match=0, memory="100MB", table=sys.argv[2] + ".csv", fsync=False)
    """
    side = sized(2048, 32768)
    assert peak_memory(code, path, tmp_path / "ids", side) < 100e6 + 300e6
    count = (side // 32 + 1) ** 2
    assert sw.open(tmp_path / "ids")[-1, -1] == count
    assert (tmp_path / "ids.csv").read_bytes().count(b"\n") == 1 + count
