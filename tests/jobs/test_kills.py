"""Rule 7 of the contract: the repeated call clears up whatever a kill left, wherever it fell."""

import itertools
import os
import signal
import sys
import traceback

import dask
import pytest
from support.jobs import JOBS, VALUES, Scene, before_writes
from support.racing import FORKING

import shardwise as sw

pytestmark = FORKING

CHANGES = ("os.rename", "os.remove", "os.rmdir", "os.mkdir")


@pytest.fixture(autouse=True)
def _no_dask_threads():
    with dask.config.set(scheduler="synchronous"):  # A forked child would wait for them.
        yield


def was_killed(work):
    if not (child := os.fork()):
        try:
            work()
            os._exit(0)
        finally:
            traceback.print_exc()
            os._exit(1)
    status = os.waitpid(child, 0)[1]
    assert status in (0, signal.SIGKILL)
    return bool(status)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def tree(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


@pytest.mark.parametrize(
    ("name", "replacing"),
    [(name, False) for name in JOBS] + [(name, True) for name in JOBS if JOBS[name].has_target],
)
def test_in_a_folder(name, replacing, tmp_path, sized):
    job = JOBS[name]

    def prepared(folder):
        scene = Scene(str(tmp_path / folder)).create(VALUES + 4 * replacing)
        job.prepare(scene)
        if replacing:
            job.run(scene)
            scene.change_source(VALUES)
        return scene

    def run_until(scene, step):
        steps = itertools.count()
        sys.addaudithook(lambda event, _: event in CHANGES and next(steps) == step and die())
        job.run(scene, **job.given("overwrite"))

    job.run(prepared("unharmed"), **job.given("overwrite"))
    for step in itertools.count(sized(2, 0), sized(11, 1)):
        scene = prepared(str(step))
        if not was_killed(lambda: run_until(scene, step)):  # noqa: B023
            break
        job.run(scene, **job.given("overwrite", *["resume"] * (step % 2)))
        job.check(scene)
        assert tree(tmp_path / str(step)) == tree(tmp_path / "unharmed"), step
    assert step > 2


@pytest.mark.parametrize("name", [name for name in JOBS if JOBS[name].runs_in("s3")])
def test_in_a_bucket(name, s3, monkeypatch):
    job, scene = JOBS[name], Scene(s3.url, s3).create()
    job.prepare(scene)
    with before_writes(monkeypatch, lambda _: die()):
        assert was_killed(lambda: job.run(scene))
    job.run(scene, **job.given("resume") or job.given("overwrite"))
    job.check(scene)
    assert not [key for key in s3.keys() if "job" in key or "shardwise" in key]  # noqa: SIM118
    assert sw.verify(scene.open(scene.image)).ok
