"""NumPy files, and folders, globs and lists of planes."""

import os

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from support.ome import axes, counting, valid

import shardwise as sw
from shardwise.sources import open_dataset

PLANES = counting((12, 5, 6))


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "run [1] a"
    folder.mkdir()
    for z, plane in enumerate(PLANES):
        name = f"Plane {z}.TIF" if z % 2 else f"plane {z}.tiff"
        tifffile.imwrite(folder / name, plane, compression="zlib" if z % 3 else None)
    for stray in (".DS_Store", "Thumbs.db", "._plane 0.tiff"):
        (folder / stray).write_text("stray")
    return folder


@pytest.mark.parametrize("form", ["{}", "{}/", "{}/*", "{}/*lane *.*"])
def test_planes_are_stacked_in_natural_order(folder, out, form):
    sw.convert(form.format(folder), out)
    assert axes(valid(out)) == [("z", None), ("y", None), ("x", None)]
    assert_array_equal(valid(out)["0"][...], PLANES, strict=True)


def test_a_list_is_put_in_natural_order_with_a_warning(folder, out):
    with pytest.warns(UserWarning, match="natural order"):
        assert_array_equal(sw.convert(sorted(folder.iterdir()), out)["0"][...], PLANES)


def test_a_glob_matches_extensions_in_either_case(folder, out):
    assert_array_equal(sw.convert(f"{folder}/*.tif*", out)["0"][...], PLANES)


def test_links_to_planes_go_by_their_own_names(folder, tmp_path, out):
    (tmp_path / "links").mkdir()
    for name, plane in [("a.tif", "plane 8.tiff"), ("b.tif", "plane 2.tiff")]:
        (tmp_path / "links" / name).symlink_to(folder / plane)
    assert_array_equal(sw.convert(tmp_path / "links", out)["0"][...], PLANES[[8, 2]])


def test_notes_are_carried_and_subfolders_reported(folder, out):
    (folder / "notes.txt").write_text("40x")
    (folder / "thumbnails").mkdir()
    with pytest.warns(UserWarning, match="Not converted or copied: .*thumbnails"):
        sw.convert(folder, out)
    assert (out / "notes.txt").read_text() == "40x"


def test_stacks_in_a_folder_follow_each_other_in_time(tmp_path, out):
    for t, stack in enumerate(np.split(PLANES, 2)):
        tifffile.imwrite(tmp_path / f"{t}.tif", stack)
    sw.convert(tmp_path / "*.tif", out)
    assert [name for name, _ in axes(valid(out))] == list("tzyx")
    assert_array_equal(valid(out)["0"][...], PLANES.reshape(2, 6, 5, 6))


@pytest.mark.parametrize("odd", [counting((5, 7)), counting((5, 6), "u1")])
def test_unequal_planes_are_named(folder, out, odd):
    tifffile.imwrite(folder / "plane 4.tiff", odd)
    with pytest.raises(ValueError, match=r"plane 4.tiff, which is \(5, .*plane 0.tiff"):
        sw.convert(folder, out)
    assert not out.exists()


def test_an_empty_plane_is_not_passed_over(folder, out):
    (folder / "plane 4.tiff").write_bytes(b"")
    with pytest.raises(sw.CorruptDataError, match=r"plane 4\.tiff"):
        sw.convert(folder, out)


def test_a_gap_in_the_numbers_is_reported(folder, out):
    (folder / "plane 4.tiff").unlink()
    with pytest.warns(UserWarning, match="missing between Plane 3.TIF and Plane 5.TIF"):
        sw.convert(folder, out)


def test_sources_that_cannot_work_say_why(folder, tmp_path, out):
    (tmp_path / "scan.oir").write_text("vendor")
    np.save(folder / "mask.npy", PLANES)
    for source, message in [
        (tmp_path / "scan.oir", "reads Zarr, TIFF"),
        (tmp_path / "*.png", "No file matches"),
        (tmp_path / "*.oir", "matches no TIFF"),
        (tmp_path / "absent.tif", r"absent\.tif"),
        ([tmp_path / "absent.tif"], "no file"),
        ([], "one or more"),
        (folder, "mixes"),
    ]:
        with pytest.raises(sw.ShardwiseError, match=message):
            sw.convert(source, out)


def test_a_tiff_on_a_server_asks_for_a_download(folder, out, http_server):
    with pytest.raises(ValueError, match="Download"):
        sw.convert(http_server.url_of(folder / "plane 0.tiff"), out)


def test_a_target_within_the_folder_is_refused(folder):
    with pytest.raises(ValueError, match="inside"):
        sw.convert(folder, folder / "out.zarr")


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("shape", [(), (0, 3), (7,), (3, 4, 5), (3, 300, 5000), (2, 700_000)])
def test_any_box_of_a_numpy_file(tmp_path, shape, order):
    values = np.asarray(np.random.default_rng(0).integers(0, 1 << 30, shape), ">i4", order=order)
    np.save(tmp_path / "a.npy", values)
    cells = open_dataset(tmp_path / "a.npy").arrays[""].cells

    @given(st.tuples(*(st.lists(st.integers(0, n), min_size=2, max_size=2) for n in shape)))
    def check(ends):
        box = tuple(slice(*sorted(pair)) for pair in ends)
        assert cells[box].dtype == "i4"
        assert np.array_equal(cells[box], values[box])

    check()


def test_numpy_files_are_stacked(tmp_path, out):
    for z, plane in enumerate(PLANES):
        np.save(tmp_path / f"{z}.npy", plane)
    assert_array_equal(sw.convert(tmp_path / "*.npy", out)[...], PLANES, strict=True)


def test_short_and_pickled_numpy_files_are_refused(tmp_path, out):
    np.save(tmp_path / "short.npy", PLANES)
    os.truncate(tmp_path / "short.npy", 300)
    np.save(tmp_path / "objects.npy", np.array([{}]))
    for name in ("short.npy", "objects.npy"):
        with pytest.raises(sw.ShardwiseError, match=name):
            sw.convert(tmp_path / name, out)
