"""A shard that cannot be reached is an error, and never the fill value."""

import gc
import os
import pickle
import shutil
import sys

import pytest
import zarr
from support.arrays import counting, stored
from support.processes import run_python

import shardwise as sw
from shardwise.group import store_of
from shardwise.stores.local.trees import remove_tree
from shardwise.stores.strays import is_stray

VALUES = counting((4, 4))
USES = {
    "read": lambda a: a[0, 0],
    "list": lambda a: a.oindex[[0, 3], 1],
    "crops": lambda a: a.read_crops([[0, 0]], (2, 2)),
    "loader": lambda a: list(sw.CropLoader(a, (4, 4), batch_size=2, batches=1)),
    "worker": lambda a: pickle.loads(pickle.dumps(a))[0, 0],
    "write a part": lambda a: a.__setitem__((0, 0), 5),
    "write all": lambda a: a.__setitem__(..., 5),
    "erase": lambda a: a.__setitem__(..., 0),
}


def moved(path):
    path.rename(path.with_name("archived"))
    return "is gone"


def dangling_link(path):
    shutil.rmtree(path / "c")
    (path / "c").symlink_to(path.with_name("not mounted"))
    return "c/./"


def file_for_folder(path):
    shutil.rmtree(path / "c/0")
    (path / "c/0").touch()
    return "c/0/"


@pytest.mark.parametrize("harm", [moved, dangling_link, file_for_folder])
@pytest.mark.parametrize("use", USES)
def test_unreachable_shards_are_an_error(path, harm, use):
    array = stored(path, VALUES, chunks=(1, 2), shards=(2, 2))
    array[...]
    message = harm(path)
    with pytest.raises(sw.ShardwiseError, match=message):
        USES[use](array)
    assert path.exists() == (harm is not moved)


@pytest.mark.parametrize("was_replaced", [False, True])
@pytest.mark.parametrize("job", [False, True])
def test_the_folder_of_an_array_that_is_gone_is_not_made_again(path, was_replaced, job):
    source, array = stored(path.with_name("source"), VALUES), stored(path, VALUES)
    if was_replaced:
        array = sw.create_array(path, data=VALUES, overwrite=True)
    moved(path)
    with pytest.raises(sw.ShardwiseError, match="is gone"):  # noqa: PT012
        if job:
            sw.segment(lambda batch: batch.astype("u1"), source, array, tile=4, overlap=1)
        array[...] = 5
    assert not path.exists()


def test_writes_into_a_group_that_is_gone(path):
    group = sw.create_group(path)
    group.create_array("a", data=VALUES)
    member = group["a"]
    moved(path)
    with pytest.raises(sw.ShardwiseError, match="is gone"):
        member[...] = 5
    with pytest.raises(sw.ShardwiseError, match="is gone"):
        group.create_array("b", data=VALUES)
    with pytest.raises(sw.ShardwiseError, match="is gone"):
        group.create_group("c/d")
    assert not path.exists()


def test_a_member_that_only_consolidated_metadata_remembers(path):
    sw.create_group(path).create_array("a", data=VALUES)
    with pytest.warns(UserWarning, match="Consolidated"):
        zarr.consolidate_metadata(path)
    shutil.rmtree(path / "a")
    with pytest.raises(sw.ShardwiseError, match="is gone"):
        sw.open(path)["a"][...]


def test_no_python_runs_when_an_array_or_a_closed_writer_is_freed(path):
    """Python ignores what a finaliser raises, so Ctrl-C would be lost there."""
    array, calls = stored(path, VALUES), []
    with sw.TileWriter(array) as writer:
        writer[:2] = 1
    file = store_of(array).open("zarr.json")
    array[...]
    gc.collect()
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
    del array, writer, file
    gc.collect()
    sys.setprofile(None)
    assert [code for code in calls if "shardwise" in code.co_filename] == []
    assert [code for code in calls if code.co_qualname == "finalize.__call__"] == []


def test_too_few_descriptors_are_named(path):
    stored(path, VALUES)
    code = """
        import contextlib, os, resource, sys, shardwise as sw
        array = sw.open(sys.argv[1], "r+")
        sw.open(sys.argv[1], "r+")[0] = 1
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        with contextlib.suppress(OSError):
            while True:
                os.dup(1)
        for use in (array.read, lambda: array.__setitem__(0, 1), lambda: sw.open(sys.argv[1])):
            try:
                use()
            except sw.ShardwiseError as error:
                print(error)
    """
    assert run_python(code, path).count("all of its 64 file descriptors") == 3


def test_files_that_a_server_keeps_for_their_last_user_block_no_delete(path):
    store = store_of(stored(path, VALUES, chunks=(2, 2), shards=None))
    (path / "c/0/.nfs00000000012a3b4c00000001").touch()
    (path / "link").symlink_to(kept := path.with_name("kept"))
    kept.mkdir()
    (kept / "notes").touch()
    remove_tree(store)
    assert [is_stray(entry.key) for entry in store.entries()] == [True]
    assert os.listdir(kept) == ["notes"]
