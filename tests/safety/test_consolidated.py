import errno
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import zarr
from numpy.testing import assert_array_equal
from support.arrays import counting, stored

import shardwise as sw
from shardwise.format.documents import group_document
from shardwise.nodes.changes import publish_node
from shardwise.stores import open_store
from shardwise.stores.base import Access

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

VALUES = counting((4, 6))


def consolidated(path, zarr_format=3):
    root = zarr.create_group(path, zarr_format=zarr_format)
    root.create_group("g", attributes={"level": 1})
    for name in ("a", "g/b", "g/h/c"):
        root.create_array(name, data=VALUES, chunks=(2, 3), attributes={"name": name})
    zarr.consolidate_metadata(path, "g")
    zarr.consolidate_metadata(path)
    return path


def assert_fresh(path):
    def seen(use_consolidated):
        def walk(group, prefix):
            for name, node in group.members(use_consolidated_for_children=use_consolidated):
                yield prefix + name, (dict(node.attrs), getattr(node, "shape", None))
                if isinstance(node, zarr.Group):
                    yield from walk(node, f"{prefix}{name}/")

        return dict(walk(zarr.open_group(path, mode="r", use_consolidated=use_consolidated), ""))

    assert seen(True) == seen(False)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_members_come_from_it(path, zarr_format):
    consolidated(path, zarr_format)
    for document in [*path.glob("*/**/zarr.json"), *path.glob("*/**/.z*")]:
        document.unlink()
    root = sw.open(path)
    assert (list(root), list(root["g"]), list(root["g"]["h"])) == (["a", "g"], ["b", "h"], ["c"])
    assert root["g"]["h/c"].attrs == {"name": "g/h/c"}
    assert_array_equal(root["g/h/c"][...], VALUES)


def test_a_writer_never_trusts_it(path):
    zarr.open_array(consolidated(path) / "a").resize((9, 6))
    assert sw.open(path, "r+")["a"].shape == (9, 6)


def finish_a_job(root, path):
    stored(path / "g/job/x/0", VALUES)
    for name in ("g/job/x", "g/job"):
        publish_node(open_store(path / name, Access(write=True)), group_document())


@pytest.mark.parametrize(
    "change",
    [
        lambda root, path: root.attrs.update(x=1),
        lambda root, path: root["g"].attrs.update(x=1),
        lambda root, path: root["g/h/c"].attrs.pop("name"),
        lambda root, path: sw.open(path / "g/h/c", "r+").append(VALUES),
        lambda root, path: root["g/b"].resize((1, 1)),
        lambda root, path: root.create_array("g/new/deep", data=VALUES),
        lambda root, path: sw.create_array(path / "g/h", data=VALUES[0], overwrite=True),
        lambda root, path: root.create_group("g/b", overwrite=True),
        finish_a_job,
    ],
)
def test_our_writes_renew_it_in_every_group_above(path, change):
    change(sw.open(consolidated(path), "r+"), path)
    assert_fresh(path)
    assert_fresh(path / "g")


def test_a_change_below_a_group_that_it_lacks(path):
    zarr.create_array(consolidated(path), name="late/d", data=VALUES)
    sw.open(path / "late/d", "r+").attrs["x"] = 1
    assert_fresh(path)


def test_racing_writers_leave_it_fresh(path):
    root = sw.open(consolidated(path), "r+", fsync=False)

    def change(n):
        root["g/b"].append(VALUES)
        root.create_group(f"g/h/{n}", attributes={"n": n})
        root["g"].attrs[str(n)] = n

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(change, range(18)))
    assert sw.open(path)["g/b"].shape == (4 * 19, 6)
    assert_fresh(path)
    assert_fresh(path / "g")


def test_a_replaced_v2_node_leaves_it(path):
    stored(consolidated(path, 2) / "g/h", -VALUES, overwrite=True)
    for group in (path, path / "g"):
        assert not any(
            "h/" in key for key in json.loads((group / ".zmetadata").read_text())["metadata"]
        )
    assert_array_equal(sw.open(path)["g/h"][...], -VALUES)


def test_none_is_made_unasked(path):
    sw.create_group(path).create_array("a", data=VALUES)
    assert "consolidated" not in (path / "zarr.json").read_text()


@pytest.mark.parametrize("name", ["../outside", "/outside", "g/../../outside", ""])
def test_no_name_in_it_leaves_the_group(path, name):
    shutil.copytree(consolidated(path) / "a", path.parent / "outside")
    document = json.loads((path / "zarr.json").read_text())
    catalog = document["consolidated_metadata"]["metadata"]
    catalog[name] = catalog["a"]
    (path / "zarr.json").write_text(json.dumps(document))
    with pytest.raises(sw.ShardwiseError, match="not a path inside the group"):
        list(sw.open(path))


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_it_lists_a_group_on_a_web_server(path, http_server, zarr_format):
    root = sw.open(http_server.url_of(consolidated(path, zarr_format)))
    assert list(root["g"]) == ["b", "h"]


def test_it_is_renewed_in_a_bucket(s3):
    sw.create_group(s3.url, storage_options=s3.options).create_array("my data/a", data=VALUES)
    zarr.consolidate_metadata(store := zarr.storage.ObjectStore(s3.obstore()))
    sw.open(f"{s3.url}/my data/a", "r+", storage_options=s3.options).append(VALUES)
    assert zarr.open_group(store, use_consolidated=True)["my data/a"].shape == (8, 6)


def test_a_group_that_may_not_be_written_warns_and_the_append_is_whole(path, monkeypatch):
    def forbidding(file, *arguments):
        if file == f"{path}/zarr.json.__lock":
            raise PermissionError(errno.EACCES, "Permission denied")
        return os_open(file, *arguments)

    array, os_open = sw.open(consolidated(path) / "a", "r+"), os.open
    monkeypatch.setattr(os, "open", forbidding)
    with pytest.warns(UserWarning, match="out of date for 'a'"):
        array.append(VALUES)
    assert_array_equal(sw.open(path / "a")[4:], VALUES)
