"""A target is claimed, built and published in one way, whatever stops the job."""

import os

import pytest
from support.arrays import files_in

import shardwise as sw
from shardwise.format.documents import group_document
from shardwise.jobs import target as targets
from shardwise.jobs.runner import Job
from shardwise.jobs.target import Target
from shardwise.stores import open_store
from shardwise.stores.base import Access


class Stopped(Exception):
    pass


def make(path, name, **flags):
    """Build a group with one member, and return the shards that this run wrote."""
    job, written = Job(**{"resume": False} | flags), []
    target = Target(open_store(path, Access(write=True, fsync=False)), job)
    with target.claim({"name": name}) as journal:
        job.run(journal, lambda n, log: written.extend(log.pending("", [n], None)), 3, workers=1)
        target.publish({"": group_document(), name: group_document()})
    return written


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize(
    ("step", "call"),
    [("move_tree", 0), ("move_tree", 1), ("withdraw_node", 0), ("remove_tree", 1)],
)
def test_a_replacement_is_mended_after_any_of_its_steps(path, monkeypatch, step, call, resume):
    sw.create_group(path)
    make(path / "g", "old")
    works, calls = getattr(targets, step), iter(range(99))

    def failing(*arguments):
        if next(calls) == call:
            raise Stopped
        works(*arguments)

    monkeypatch.setattr(targets, step, failing)
    with pytest.raises(Stopped):
        make(path / "g", "new", overwrite=True)
    assert make(path / "g", "new", overwrite=True, resume=resume) == ([] if resume else [0, 1, 2])
    assert set(files_in(path)) == {"zarr.json", "g/zarr.json", "g/new/zarr.json"}
    assert sorted(os.listdir(path)) == ["g", "zarr.json"]


def test_a_replacement_keeps_the_mode_of_the_folder(path):
    make(path, "old")
    path.chmod(0o700)
    make(path, "new", overwrite=True)
    assert path.stat().st_mode & 0o777 == 0o700


def test_the_working_folder_is_replaced_where_it_lies(path, monkeypatch):
    make(path, "old")
    monkeypatch.chdir(path)
    make(".", "new", overwrite=True)
    assert sorted(os.listdir()) == ["new", "zarr.json"]


def test_a_node_that_appears_after_the_check_is_left_alone(path):
    target = Target(open_store(path, Access(write=True)), Job())
    make(path, "theirs")
    with pytest.raises(FileExistsError, match="another job"), target.claim():
        pass
    assert set(files_in(path)) == {"zarr.json", "theirs/zarr.json"}
