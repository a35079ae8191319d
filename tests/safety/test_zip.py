import gc
import multiprocessing
import operator
import os
import pickle
import shutil
import zipfile

import numpy as np
import psutil
import pytest
import zarr
from numpy.testing import assert_array_equal
from support.arrays import counting, files_in

import shardwise as sw
from shardwise.group import store_of

VALUES = counting((20, 30))


@pytest.fixture
def files(path):
    plate = sw.create_group(path, attributes={"name": "plate"}, fsync=False)
    plate.create_array("B/03/0", data=VALUES, chunks=(4, 5), shards=(8, 10))
    plate.create_array("µ", data=VALUES, chunks=(7, 7), shards=None, compressors=None)
    return files_in(path)


def zipped(archive, files, name="{}".format, method=zipfile.ZIP_STORED, zip64=False):
    with zipfile.ZipFile(archive, "w", method) as packed:
        for key, data in files.items():
            with packed.open(name(key), "w", force_zip64=zip64) as entry:
                entry.write(data)
    return archive


def assert_holds_the_plate(location, **options):
    plate = sw.open(location, **options)
    assert list(plate) == ["B", "µ"]
    assert plate.attrs == {"name": "plate"}
    for array in (plate["B/03/0"], plate["µ"], sw.open(f"{location}/B/03/0", **options)):
        assert_array_equal(array[5:7, 11:], VALUES[5:7, 11:], strict=True)
        assert_array_equal(array[...], VALUES, strict=True)


@pytest.mark.parametrize(
    "method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA]
)
def test_every_method_of_compression(tmp_path, files, method):
    assert_holds_the_plate(zipped(tmp_path / "plate.ozx", files, method=method))


@pytest.mark.parametrize(
    "name",
    [
        "plate.zarr/{}".format,
        "data/run 1/plate.zarr/{}".format,
        "./{}".format,
        "/{}".format,
        "../plate.zarr/{}".format,
        lambda key: key.replace("/", "\\"),
    ],
)
def test_names_as_other_tools_write_them(tmp_path, files, name):
    archive = zipped(tmp_path / "plate.ZIP", files, name)
    with zipfile.ZipFile(archive, "a") as packed:
        packed.writestr("__MACOSX/plate.zarr/._zarr.json", b"\0")
        packed.writestr(".DS_Store", b"\0")
    assert_holds_the_plate(archive)


def test_the_top_folder_may_be_named_and_the_suffix_left_off(tmp_path, path, files):
    archive = shutil.make_archive(tmp_path / "download", "zip", tmp_path, path.name)
    os.rename(archive, tmp_path / "download")
    assert_holds_the_plate(tmp_path / "download")
    assert_holds_the_plate(tmp_path / "download" / path.name)


def test_zip64_with_entries_beyond_4_gib(tmp_path, files):
    with open(tmp_path / "plate.zip", "wb") as sparse:
        sparse.seek(5 << 30)
        zipped(sparse, files, zip64=True)
    assert_holds_the_plate(tmp_path / "plate.zip")


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_the_last_of_equal_names_counts_as_in_zarr_python(tmp_path):
    with zarr.storage.ZipStore(tmp_path / "a.zip", mode="w") as store:
        array = zarr.create_array(store, data=VALUES, chunks=(10, 10))
        array[...] = -VALUES
        assert_array_equal(sw.open(array)[...], -VALUES)
    assert_array_equal(sw.open(tmp_path / "a.zip")[...], -VALUES)
    theirs = zarr.open(zarr.storage.ZipStore(tmp_path / "a.zip"), mode="r")
    assert store_of(sw.open(theirs)).has_files


def test_stored_entries_share_one_descriptor_on_the_kernels_path(tmp_path, files):
    archive = zipped(tmp_path / "plate.zip", files)

    def descriptors():
        return sum(file.path == str(archive) for file in psutil.Process().open_files())

    arrays = [sw.open(archive / "B/03/0"), sw.open(archive)["µ"]]
    arrays.append(pickle.loads(pickle.dumps(arrays[0])))
    assert all(store_of(a).has_files and np.array_equal(a[...], VALUES) for a in arrays)
    assert descriptors() == 1
    del arrays
    gc.collect()
    assert descriptors() == 0


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_forked_workers(tmp_path, files, method):
    array = sw.open(zipped(tmp_path / "plate.zip", files, method=method) / "B/03/0")
    array[0, 0]
    with multiprocessing.get_context("fork").Pool(2) as pool:
        rows = pool.starmap(operator.getitem, [(array, row) for row in range(20)])
    assert_array_equal(rows, VALUES)


def test_an_archive_is_never_written(tmp_path, files):
    archive = zipped(tmp_path / "plate.zip", files)
    before = archive.read_bytes()
    for write in (
        lambda: sw.open(archive, "r+"),
        lambda: sw.create_group(archive / "C", overwrite=True),
        lambda: sw.create_group(tmp_path / "new.ozx"),
        lambda: operator.setitem(sw.open(archive)["µ"], 0, 1),
    ):
        with pytest.raises(PermissionError, match="shardwise pack"):
            write()
    assert archive.read_bytes() == before


def test_an_archive_that_is_rewritten_in_place_is_not_misread(tmp_path, files):
    array = sw.open(zipped(tmp_path / "plate.zip", files))["µ"]
    array[...]
    zipped(tmp_path / "plate.zip", {"padding": b"x"} | files)
    with pytest.raises(OSError, match="changed since it was opened"):
        array[...]
    assert_holds_the_plate(tmp_path / "plate.zip")


def test_a_cut_download_and_a_missing_member(tmp_path, files):
    archive = zipped(tmp_path / "plate.zip", files)
    with pytest.raises(FileNotFoundError, match=r"plate\.zip/B/04"):
        sw.open(archive / "B/04")
    os.truncate(archive, archive.stat().st_size // 2)
    with pytest.raises(sw.CorruptDataError, match=r"plate\.zip is damaged, cut short"):
        sw.open(archive)


def test_an_encrypted_entry_is_refused(tmp_path, files):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as packed:
        packed.writestr("zarr.json", files["zarr.json"])
        packed.getinfo("zarr.json").flag_bits |= 1
    with pytest.raises(OSError, match="encrypted"):
        sw.open(tmp_path / "a.zip")


def test_no_name_leaves_the_archive(tmp_path, files):
    archive = zipped(
        tmp_path / "plate.zip", files | {"../../up": b"", "/etc/x": b"", "B/../y": b""}
    )
    keys = {entry.key for entry in store_of(sw.open(archive)).entries()}
    assert keys == {*files, "up", "etc/x", "B/y"}


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_an_archive_in_a_bucket_or_on_a_web_server(tmp_path, files, s3, http_server, method):
    archive = zipped(tmp_path / "plate.ozx", files, "plate.zarr/{}".format, method)
    s3.obstore().put("plate.ozx", archive)
    assert_holds_the_plate(f"{s3.url}/plate.ozx", storage_options=s3.options)
    assert_holds_the_plate(http_server.url_of(archive))

    array = sw.open(f"{s3.url}/plate.ozx/µ", storage_options=s3.options)
    s3.obstore().put("plate.ozx", zipped(archive, {"padding": b"x"} | files))
    with pytest.raises(OSError, match="changed since it was opened"):
        array[...]
