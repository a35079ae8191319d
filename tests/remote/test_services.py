"""Where Google Cloud Storage, Azure and web servers differ from S3."""

import os

import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal
from support.arrays import counting, stored
from support.clouds import Blob
from support.remote import assert_stored, create, once

import shardwise as sw
from shardwise.array import stored_of
from shardwise.engine.list_shards import list_array
from shardwise.errors import StoreError

VALUES = counting((20, 16))
LAYOUT = {"chunks": (4, 4), "shards": (8, 8)}


def in_cloud(cloud, values=VALUES, **settings):
    return sw.create_array(
        cloud.location, data=values, storage_options=cloud.options, **LAYOUT, **settings
    )


def test_arrays_work_in_each_cloud(cloud):
    array, expected = in_cloud(cloud), np.vstack([VALUES, VALUES[:3]])
    array.append(VALUES[:3])
    array[3:9, 5] = expected[3:9, 5] = -1
    array[:8, 8:] = expected[:8, 8:] = 0
    array[:8, 8:] = 0
    assert "data.zarr/c/0/1" not in cloud.blobs
    assert_array_equal(array[2:, 3:9], expected[2:, 3:9])
    copy = {key: zarr.core.buffer.cpu.Buffer.from_bytes(b.data) for key, b in cloud.blobs.items()}
    assert_array_equal(zarr.open_array(copy, path="data.zarr", mode="r")[...], expected)


def test_conditions_and_lost_replies_work_in_each_cloud(cloud):
    array = in_cloud(cloud)
    rival = sw.open(cloud.location, "r+", storage_options=cloud.options | {"user_agent": "rival"})
    cloud.fault = once(lambda: rival.__setitem__((0, 0), -1), "PUT", "c/0/0")
    array[0, 1] = -2
    cloud.fault = once("lost", "PUT", "zarr.json")
    array.append(VALUES[:1])
    assert array[0, :3].tolist() == [-1, -2, 3]
    assert array.shape == (21, 16)


def test_listings_are_read_to_the_last_page(cloud):
    in_cloud(cloud)
    group = sw.create_group(cloud.location, overwrite=True, storage_options=cloud.options)
    assert list(cloud.blobs) == ["data.zarr/zarr.json"]
    for name in "abcdefg":
        group.create_group(name)
    assert list(group) == list("abcdefg")


def test_s3_listings_are_paged_and_stop_at_the_folder(s3, proxied_s3):
    client, array = s3.obstore(), create(proxied_s3, shape=(8 * 1001, 8), dtype="u1")
    sw.create_group(f"{s3.url}-neighbour", storage_options=s3.options)
    for n in range(1001):
        client.put(f"c/{n}/0", b"?")
    proxied_s3.proxy.fault = once("short", "GET", "bucket", skip=1)
    assert len(list_array(stored_of(array)).shards) == 1001
    assert "continuation-token" in proxied_s3.proxy.requests[-1].query
    create(s3, VALUES, overwrite=True)
    assert len(s3.keys()) == 7
    assert_stored(s3, VALUES)
    sw.open_group(f"{s3.url}-neighbour", storage_options=s3.options)


@pytest.mark.filterwarnings("error:These files")
def test_markers_of_folders_are_not_values_but_empty_files_are(google, tmp_path):
    in_cloud(google)
    for name in ("", "c/", "c/0/", "c/9/", "empty/"):
        google.blobs[f"data.zarr/{name}"] = Blob(b"", 1, {})
    array = sw.open(google.location, storage_options=google.options)
    assert_array_equal(sw.convert(array, tmp_path / "copy")[...], VALUES)
    google.blobs["data.zarr/c/1/1"] = Blob(b"", 1, {})
    listed = [entry.key for entry in stored_of(array).store.entries()]
    assert listed == [*(f"c/{y}/{x}" for y in range(3) for x in range(2)), "zarr.json"]


def test_azure_needs_the_size_before_the_index(azure):
    array = in_cloud(azure)
    azure.reset()
    assert array[0, 0] == 1
    assert azure.methods() == ["HEAD", "GET", "GET"]
    assert array[0, 5] == 6
    assert azure.methods() == ["GET"]


@pytest.mark.parametrize("name", ["with space", "50%20+a&b=c", "größe #1?"])
def test_names_stay_as_they_are(s3, http_server, path, name):
    for place, options in ((s3.url, s3.options), (path, None)):
        sw.create_group(place, storage_options=options).create_array(name, data=VALUES)
    assert f"{name}/zarr.json" in set(s3.keys())
    assert list(sw.open(s3.url, storage_options=s3.options)) == [name]
    assert_array_equal(sw.open(f"{s3.url}/{name}/", storage_options=s3.options)[...], VALUES)
    assert_array_equal(sw.open(http_server.url_of(path))[name][...], VALUES)


@pytest.mark.parametrize(
    "settings",
    [
        {"shards": None},
        {"zarr_format": 2},
        {"shards": {"shape": (8, 8), "index_location": "start"}},
        {"shards": (8, 8), "compressors": None},
        {"shards": (8, 8), "serializer": {"name": "bytes", "configuration": {"endian": "big"}}},
    ],
    ids=str,
)
def test_a_web_server_serves_what_zarr_python_wrote(http_server, path, settings):
    values = np.where(VALUES > 160, 0, VALUES)
    zarr.create_array(path, data=values, chunks=(4, 4), **settings)
    array = sw.open(http_server.url_of(path))
    for index in (np.s_[...], np.s_[3:18, 5], np.s_[[19, 1], ::3]):
        assert_array_equal(array[index], values[index], strict=True)


def test_text_and_an_index_at_the_start_can_be_updated_on_s3(s3):
    values = VALUES.astype(np.dtypes.StringDType())
    shards = {"shape": (8, 8), "index_location": "start"}
    store = zarr.storage.ObjectStore(s3.obstore())
    zarr.create_array(store, shape=values.shape, dtype=str, chunks=(4, 4), shards=shards)[:] = (
        values
    )
    array = sw.open(s3.url, "r+", storage_options=s3.options)
    array[3:9, 5] = values[3:9, 5] = "new"
    assert_array_equal(array[2:10, 4:7], values[2:10, 4:7])
    assert_stored(s3, values)


def test_a_server_that_ignores_ranges_sends_each_shard_once(http_server, path):
    stored(path, VALUES, **LAYOUT)
    http_server.ranges = False
    array = sw.open(http_server.url_of(path))
    with pytest.warns(UserWarning, match="ignores range requests"):
        assert_array_equal(array[1, :3], VALUES[1, :3])
    http_server.reset()
    assert_array_equal(array[3:12, 9], VALUES[3:12, 9])
    assert http_server.methods() == ["GET", "GET"]


def test_a_server_that_takes_no_suffix_is_asked_for_the_size(http_server, path):
    stored(path, VALUES, **LAYOUT)
    http_server.ranges = "no suffix"
    array = sw.open(http_server.url_of(path))
    assert array[0, 0] == VALUES[0, 0]
    http_server.reset()
    assert array[9, 9] == VALUES[9, 9]
    assert http_server.methods() == ["HEAD", "GET", "GET"]


@pytest.mark.parametrize("validators", [("ETag",), ("Last-Modified",), ()])
def test_an_old_index_is_never_used_with_new_bytes(http_server, path, validators):
    """The new shard has the same size, with its chunks in another order."""
    local = stored(path, VALUES, compressors=None, **LAYOUT)
    os.utime(path / "c/0/0", (1e9, 1e9))
    http_server.validators = validators
    array = sw.open(http_server.url_of(path))
    assert array[0, 0] == 1
    local[7, 7] = -1
    assert array[0, 0] == 1
    assert array[7, 7] == -1


def test_a_web_server_cannot_list_or_be_written(http_server, path):
    sw.create_group(path).create_array("a/b", data=VALUES, **LAYOUT)
    url = http_server.url_of(path)
    array = sw.open(url)["a/b"]
    assert list_array(stored_of(array)).shards.tolist() == list(range(6))
    with pytest.raises(StoreError, match="offers no listing"):
        list(sw.open(url))
    with pytest.raises(PermissionError, match="can only be read"):
        sw.open(url, "r+")
    with pytest.raises(FileNotFoundError, match="typo"):
        sw.open(f"{url}/typo")


@pytest.mark.parametrize("status", [403, 405, 409, 410, 412])
def test_only_404_means_absent(http_server, path, status):
    stored(path, VALUES, **LAYOUT)
    array = sw.open(http_server.url_of(path))
    http_server.fault = lambda request: status
    for index in (np.s_[0, 0], np.s_[...]):
        with pytest.raises(StoreError, match=str(status)):
            array[index]


def test_a_link_that_allows_only_get_is_enough(http_server, path):
    stored(path, VALUES, **LAYOUT)
    http_server.fault = lambda request: 403 if request.method == "HEAD" else None
    assert len(list_array(stored_of(sw.open(http_server.url_of(path)))).shards) == 6
