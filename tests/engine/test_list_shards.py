import os
import shutil

import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from support.arrays import counting, files_in, layouts, scratch, stored
from support.waits import Overlap

import shardwise as sw
from shardwise.array import stored_of
from shardwise.engine.list_shards import list_array


@given(layouts(), st.sampled_from(["default", "v2"]), st.sampled_from("./"))
def test_a_folder_and_an_archive_list_the_files_that_zarr_python_wrote(layout, name, separator):
    shape, chunks, _ = layout
    with scratch() as path:
        encoding = {"name": name, "separator": separator}
        chunks = tuple(max(chunk, n // 2) for chunk, n in zip(chunks, shape, strict=True))
        theirs = zarr.create_array(
            path, shape=shape, dtype="i4", chunks=chunks, chunk_key_encoding=encoding
        )
        theirs[...] = counting(shape)
        sizes = {key: len(data) for key, data in files_in(path).items() if key != "zarr.json"}
        for place in (path, shutil.make_archive(path, "zip", path)):
            array = stored_of(sw.open(place))
            listing = list_array(array)
            keys = map(array.metadata.shard_key, listing.shards.tolist())
            assert dict(zip(keys, listing.sizes.tolist(), strict=True)) == sizes
            assert listing.shards.tolist() == sorted(listing.shards)
            assert listing.others == ["zarr.json"]


def test_the_fingerprint_follows_the_shards_alone(path):
    array = stored(path, counting((4, 4)), chunks=2, shards=2)
    before = list_array(stored_of(array)).fingerprint
    array.attrs["note"] = 1
    assert list_array(stored_of(array)).fingerprint == before
    array[3, 3] = 0
    assert list_array(stored_of(array)).fingerprint != before


def test_folders_are_listed_side_by_side(path, monkeypatch):
    stored(path, counting((16, 4)), chunks=1, shards=1)
    folders = Overlap(monkeypatch, os, "listdir")
    assert list_array(stored_of(sw.open(path))).shards.tolist() == list(range(64))
    assert folders.most >= 4


def test_a_file_in_the_place_of_a_folder_is_not_taken_for_absent_shards(path):
    array = stored(path, counting((4, 4)), chunks=2, shards=2)
    shutil.rmtree(path / "c/1")
    (path / "c/1").touch()
    with pytest.raises(sw.ShardwiseError, match="c/1: a file lies in the place"):
        list_array(stored_of(array))
