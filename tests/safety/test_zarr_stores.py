import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import obstore.store
import pytest
import zarr
from numpy.testing import assert_array_equal
from support.arrays import counting, stored
from zarr import storage

import shardwise as sw
from shardwise.group import store_of
from shardwise.stores.local.store import LocalStore

VALUES = counting((12, 12))
LAYOUT = {"chunks": (2, 2), "shards": (6, 6)}

FOLDERS = {
    "local": storage.LocalStore,
    "obstore": lambda path: storage.ObjectStore(obstore.store.LocalStore(path, mkdir=True)),
    "fsspec": lambda path: storage.FsspecStore.from_url(
        f"file://{path}", storage_options={"auto_mkdir": True}
    ),
}
IN_MEMORY = {
    "memory": storage.MemoryStore,
    "wrapped": lambda: storage.WrapperStore(storage.MemoryStore()),
    "obstore": lambda: storage.ObjectStore(obstore.store.MemoryStore()),
}


@pytest.mark.parametrize("kind", FOLDERS)
def test_a_store_that_is_a_folder_gets_our_locks(path, kind):
    group = zarr.create_group(FOLDERS[kind](path))
    theirs = group.create_array("a/b", data=VALUES, **LAYOUT)
    for ours in (sw.open(theirs, "r+"), sw.open(group, "r+")["a/b"], sw.open(group.store)["a/b"]):
        assert isinstance(store_of(ours), LocalStore)
        assert_array_equal(ours[...], VALUES)
    sw.open(theirs, "r+")[3] = -1
    assert_array_equal(theirs[3], -1)


@pytest.mark.parametrize("kind", IN_MEMORY)
def test_threads_lose_nothing_in_memory(kind):
    store = IN_MEMORY[kind]()
    sw.create_group(store).create_array("a", shape=(12, 12), dtype="i4", **LAYOUT)

    def write(row):
        sw.open(store, "r+")["a"][row] = VALUES[row]

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(12)))
    assert_array_equal(zarr.open(store)["a"][...], VALUES)
    assert list(sw.open(store)) == ["a"]


@pytest.mark.parametrize("kind", IN_MEMORY)
def test_a_cached_index_is_not_used_with_newer_bytes(kind):
    theirs = zarr.create_array(IN_MEMORY[kind](), data=VALUES, compressors=None, **LAYOUT)
    ours = sw.open(theirs)
    assert ours[2, 2] == VALUES[2, 2]
    theirs[:2, :2] = 0  # Moves every other chunk of the shard.
    assert ours[2, 2] == VALUES[2, 2]
    assert ours[0, 0] == 0


def test_overwrite_spares_a_sibling_with_a_longer_name():
    group = sw.create_group(storage.MemoryStore())
    for name in ("a", "ab"):
        group.create_array(name, data=VALUES, **LAYOUT)
    group.create_array("a", shape=(12, 12), dtype="i4", overwrite=True, **LAYOUT)
    assert_array_equal(group["a"][...], 0)
    assert_array_equal(group["ab"][...], VALUES)


def test_a_store_without_locks_is_written_only_on_request(path):
    stored(path, VALUES, **LAYOUT)
    wrapped = storage.WrapperStore(storage.LocalStore(path))
    assert_array_equal(sw.open(wrapped)[1:5, 7], VALUES[1:5, 7])
    with pytest.raises(ValueError, match="locking=False"):
        sw.open(wrapped, "r+")
    sw.open(wrapped, "r+", locking=False)[0] = -1
    assert_array_equal(sw.open(path)[:2], [[-1] * 12, VALUES[1]])


def test_a_write_to_a_pickled_copy_of_memory_is_refused():
    copy = pickle.loads(pickle.dumps(sw.create_array(storage.MemoryStore(), data=VALUES)))
    assert_array_equal(copy[...], VALUES)
    with pytest.raises(PermissionError, match="would be lost"):
        copy[0] = 1


def test_read_only_stays_read_only(path):
    stored(path, VALUES)
    with pytest.raises(PermissionError, match="read-only"):
        sw.open(zarr.open(path, mode="r"), "r+")


def test_credentials_in_another_stores_name_and_errors_are_not_repeated():
    url = "https://me:SECRET@127.0.0.1/data?signature=SECRET"

    class Failing(storage.MemoryStore):
        def __str__(self):
            return url

        async def getsize(self, key):
            raise RuntimeError(f"Cannot get {url}")

    with pytest.raises(OSError, match=r"127\.0\.0\.1/data") as caught:
        sw.open(Failing())
    assert "SECRET" not in str(caught.value)


def test_file_urls(tmp_path):
    path = tmp_path / "my data #1.zarr"
    stored(path, VALUES)
    for url in (path.as_uri(), f"file://localhost{path}", f"file:{path}"):
        assert_array_equal(sw.open(url)[...], VALUES)


@pytest.mark.parametrize("location", ["", None, 3, VALUES, "s3:/bucket/a.zarr"])
def test_what_names_no_place(location):
    with pytest.raises(ValueError, match="URL"):
        sw.create_group(location)


def test_a_store_that_is_a_bucket_gets_conditional_writes(s3):
    theirs = zarr.create_array(storage.ObjectStore(s3.obstore()), name="a", data=VALUES, **LAYOUT)
    ours = sw.open(theirs, "r+")
    assert str(store_of(ours)) == f"{s3.url}/a"
    ours[3] = -1
    assert_array_equal(theirs[2:4], [VALUES[2], [-1] * 12])


def test_the_only_member_of_a_zip_store(path):
    zarr.create_array(path / "a", data=counting((3,)))
    with storage.ZipStore(shutil.make_archive(path, "zip", path), mode="r") as store:
        assert sw.open(zarr.open_array(store, path="a", mode="r"))[...].tolist() == [1, 2, 3]


def test_a_local_store_whose_path_leads_through_a_link(tmp_path):
    (tmp_path / "disk/folder").mkdir(parents=True)
    (tmp_path / "link").symlink_to("disk/folder")
    array = zarr.create_array(storage.LocalStore(tmp_path / "link/../a"), data=counting((3,)))
    assert sw.open(array)[...].tolist() == [1, 2, 3]
