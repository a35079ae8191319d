import json
import shutil
import sys
import time

import numpy as np
import pytest
import xarray as xr
import zarr
from support.arrays import counting, stored
from support.waits import Overlap

import shardwise as sw
from shardwise.nodes.changes import renewing_once
from shardwise.nodes.consolidated import with_catalog
from shardwise.nodes.walk import Fault, Flaw, LooseFile, Node, walk
from shardwise.sources import open_dataset
from shardwise.stores import open_store
from shardwise.stores.base import Access
from shardwise.stores.local.store import LocalStore
from shardwise.tools.info import diagnose, survey
from shardwise.tools.verify import check_chunks

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

GROUP = {"zarr_format": 3, "node_type": "group", "attributes": {}}


def store_at(path):
    return open_store(path, Access())


def write_plate(path, wells, consolidated):
    """Four nodes for each well: its row, itself, an image and the image's one level."""
    level = zarr.create_array({}, shape=(2, 2), dtype="u1", dimension_names=["y", "x"])
    level = json.loads(json.dumps(level.metadata.to_dict()))
    image = {"multiscales": [{"axes": ["y", "x"], "datasets": [{"path": "0"}]}]}

    def group(**keys):
        return GROUP | {"attributes": {"ome": {"version": "0.5"} | keys}}

    nodes, rows = {}, [f"R{n}" for n in range(wells)]
    for row in rows:
        nodes |= {row: GROUP, f"{row}/1": group(well={"images": [{"path": "0"}]})}
        nodes |= {f"{row}/1/0": group(**image), f"{row}/1/0/0": level}
    plate = {"rows": [{"name": row} for row in rows], "columns": [{"name": "1"}]}
    root = group(plate=plate | {"wells": [{"path": f"{row}/1"} for row in rows]})
    for name, node in ({"": with_catalog(root, nodes) if consolidated else root} | nodes).items():
        (path / name).mkdir()
        (path / name / "zarr.json").write_text(json.dumps(node))
    return path


def test_nodes_files_and_faults_of_an_untidy_tree(path):
    root = sw.create_group(path, fsync=False)
    for name in ("bare/a", "broken/a", "lost", "sound", "hidden"):
        root.create_array(name, data=counting((2,)))
    for name in ("bare", "lost"):
        (path / name / "zarr.json").unlink()
    (path / "broken/zarr.json").write_text("{")
    (path / "hidden").rename(path / "._hidden")
    (path / "loop").symlink_to(path)
    (path / "unmounted").symlink_to("nowhere")
    for name in ("notes/day.txt", "sound/about.txt", "half/.shardwise-job.json"):
        (path / name).parent.mkdir(exist_ok=True)
        (path / name).write_text("{}")
    found = list(walk(store_at(path)))
    nodes = [(f.path, f.is_implied) for f in found if isinstance(f, Node)]
    assert nodes == [("", False), ("sound", False), ("bare", True), ("bare/a", False)]
    files = {f.path for f in found if isinstance(f, LooseFile)}
    assert files == {"notes/day.txt", "sound/about.txt", "lost/c/0"}
    assert {f.path: f.flaw for f in found if isinstance(f, Fault)} == {
        "._hidden": Flaw.STRAY_NAME,
        "broken": Flaw.UNREADABLE,
        "half": Flaw.UNFINISHED,
        "loop": Flaw.LOOP,
        "lost": Flaw.NO_METADATA,
        "unmounted": Flaw.UNREACHABLE,
    }


@pytest.mark.parametrize("name", ["._a", "Thumbs.db", "a.__tmp", "__MACOSX/deep/a"])
def test_convert_warns_of_an_array_with_a_strays_name(path, tmp_path, name):
    sw.create_group(path).create_array("kept", data=counting((2,)))
    stored(path / name, counting((2,)))
    with pytest.warns(UserWarning, match=f"{name} is left out"):
        assert list(sw.convert(path, tmp_path / "out")) == ["kept"]


def test_convert_refuses_a_member_that_it_cannot_reach(path, tmp_path):
    sw.create_group(path).create_array("kept", data=counting((2,)))
    (path / "linked").symlink_to(tmp_path / "unmounted")
    with pytest.raises(sw.ShardwiseError, match="linked"):
        sw.convert(path, tmp_path / "out")


def test_many_changes_renew_each_catalog_once(path, monkeypatch):
    write_plate(path, 3, consolidated=False)
    for group in (path / "R0", path):
        zarr.consolidate_metadata(group)
    root, updated, update = sw.open(path, "r+"), [], LocalStore.update
    monkeypatch.setattr(LocalStore, "update", lambda s, *a: updated.append(str(s)) or update(s, *a))
    with renewing_once():
        for row in root:
            root[f"{row}/1/0"].attrs["seen"] = row
            root.create_array(f"{row}/new/a", shape=(1,), dtype="u1")
    assert (updated.count(str(path)), updated.count(str(path / "R0"))) == (1, 1)
    theirs = zarr.open_consolidated(path)
    assert (theirs["R2/1/0"].attrs["seen"], theirs["R1/new/a"].shape) == ("R2", (1,))
    assert sw.verify(path)


def test_a_group_takes_only_its_own_part_of_a_catalog(path):
    root = sw.create_group(path, fsync=False)
    for name in ("a/x", "a.b/y", "a0/z", "a b/w"):
        root.create_group(name)
    zarr.consolidate_metadata(path)
    shutil.rmtree(path / "a")
    members = {name: list(group) for name, group in sw.open(path).items()}
    assert members == {"a": ["x"], "a b": ["w"], "a.b": ["y"], "a0": ["z"]}


def open_all(group):
    return [open_all(member) for member in group.values() if isinstance(member, sw.Group)]


def change_all(path):
    root = sw.open(path, "r+", fsync=False)
    with renewing_once():
        for row in root:
            root[row].attrs["seen"] = True


WALKS = {
    "groups": lambda path: open_all(sw.open(path)),
    "source": open_dataset,
    "info": lambda path: diagnose(survey(store_at(path))),
    "verify": sw.verify,
    "xarray": lambda path: xr.open_groups(path, engine="shardwise"),
    "levels": lambda path: np.asarray(sw.open_levels(path)[0]),
    "changes": change_all,
}


@pytest.fixture(scope="module")
def plates(tmp_path_factory):
    made = {}

    def plate(nodes):
        if nodes not in made:
            made[nodes] = write_plate(tmp_path_factory.mktemp("plate") / "p", nodes // 4, True)
        return made[nodes]

    yield plate
    for path in made.values():
        shutil.rmtree(path)


def calls_in(function, path, monkeypatch):
    """Calls of any function, in C too. On one thread, since a profiler sees only its own."""
    count = 0

    def note(frame, event, argument):
        nonlocal count
        count += event in ("call", "c_call")

    monkeypatch.setattr("shardwise.threads._pool", no_threads)
    sys.setprofile(note)
    try:
        function(path)
    finally:
        sys.setprofile(None)
    return count


def no_threads():
    raise RuntimeError


@pytest.mark.filterwarnings("ignore:.*had no scale")
@pytest.mark.parametrize("name", WALKS)
def test_a_walk_costs_no_more_for_each_node_in_a_larger_plate(name, plates, sized, monkeypatch):
    few, many = sized((40, 400), (2_000, 20_000))
    WALKS[name](plates(4))  # The first call imports.
    calls, seconds = {}, {}
    for nodes in (few, many):
        plate, began = plates(nodes), time.process_time()
        calls[nodes] = calls_in(WALKS[name], plate, monkeypatch) / nodes
        seconds[nodes] = (time.process_time() - began) / nodes
    print(name, {n: f"{calls[n]:.0f} calls, {1e6 * seconds[n]:.0f} µs profiled" for n in calls})
    assert calls[many] < 1.1 * calls[few]


@pytest.mark.filterwarnings("ignore:.*had no scale")
@pytest.mark.parametrize("name", ["groups", "source", "info", "verify", "xarray", "levels"])
def test_a_walk_waits_for_many_documents_at_once(path, monkeypatch, name):
    write_plate(path, 12, consolidated=False)
    reads = Overlap(monkeypatch, LocalStore, "read")
    WALKS[name](path)
    assert reads.most >= 4


def test_verify_lists_many_arrays_at_once(path, monkeypatch):
    write_plate(path, 12, consolidated=False)
    listings = Overlap(monkeypatch, check_chunks, "list_array")
    assert sw.verify(path).arrays == 12
    assert listings.most >= 4
