"""The contract of every job (docs/guarantees.md), in a folder, in S3 and on a Dask cluster.

A new job joins by a line in `support.jobs.JOBS`. Rule 7 is in test_kills.py.
"""

import os
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait

import dask
import numpy as np
import pytest
from support.jobs import JOBS, VALUES, Scene, Stopped, before_writes
from support.processes import added_memory
from support.racing import FORKING

import shardwise as sw


def every_job(rule, taking="", places=("folder", "s3", "cluster")):
    """Those that a rule binds and that take an argument, in each place where they can run."""
    cases = [
        pytest.param(job, place, id=f"{name}-{place}")
        for name, job in JOBS.items()
        for place in places
        if str(rule) in job.rules and taking in job.takes and job.runs_in(place)
    ]
    return pytest.mark.parametrize(("job", "place"), cases)


@pytest.fixture
def scene(job, place, request, tmp_path):
    s3 = request.getfixturevalue("s3") if place == "s3" else None
    client = request.getfixturevalue("client") if place == "cluster" else None
    scene = Scene(s3.url if s3 else str(tmp_path), s3, client).create()
    # Rivals set and restore Dask's scheduler out of turn, and would leave it to later tests.
    with dask.config.set(scheduler="threads"):
        job.prepare(scene)
        yield scene


def run_and_fail(job, scene, monkeypatch, **arguments):
    def fail(_):
        raise Stopped

    with before_writes(monkeypatch, fail), pytest.raises(Stopped):
        job.run(scene, **arguments)


def assert_unfinished(job, scene):
    if job.stays_readable:
        job.check(scene)
    else:
        with pytest.raises(sw.ShardwiseError):
            job.read(scene)


@every_job(1)
def test_1_it_owns_its_target(job, place, scene, monkeypatch):
    rivals, waits = [], job.waits_on_files and place != "s3"

    def start_rival(number):
        if number == 0:
            rivals.append(pool.submit(job.run, scene, **job.given("overwrite")))
            assert bool(wait(rivals, 0.2 if waits else 60).done) != waits

    with ThreadPoolExecutor(1) as pool, before_writes(monkeypatch, start_rival):
        job.run(scene)
    job.check(scene)
    if waits:
        rivals[0].result()
        return
    who = f"process {os.getpid()} on {socket.gethostname()}"
    with pytest.raises(FileExistsError, match=who) as refusal:
        rivals[0].result()
    assert "overwrite" not in str(refusal.value)


@every_job(2)
def test_2_it_is_over_when_it_returns(job, scene, monkeypatch, request):
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    begun = []

    def fail():
        time.sleep(0.03)  # Let another write begin.
        raise Stopped

    def press_ctrl_c():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    def write_slowly(number):
        begun.append(number)
        if number == 0:
            stop()
        time.sleep(0.1)

    for stop, error in [(fail, Stopped), (press_ctrl_c, KeyboardInterrupt)]:  # noqa: B007
        with before_writes(monkeypatch, write_slowly) as under_way:
            with pytest.raises(error):
                job.run(scene, **job.given("overwrite"))
            count = len(begun)
            assert not under_way
            time.sleep(0.03)
            assert len(begun) == count


@every_job(3)
def test_3_an_absent_source_is_not_an_empty_one(job, scene, monkeypatch):
    def remove(number):
        if number == 0:
            scene.remove_source()

    with before_writes(monkeypatch, remove, of="records"), pytest.raises(sw.ShardwiseError):
        job.run(scene)


@every_job(4, "overwrite", ("folder", "cluster"))
def test_4_overwrite_keeps_the_old_target_until_the_new_is_whole(job, scene, monkeypatch):
    job.run(scene)
    run_and_fail(job, scene, monkeypatch, overwrite=True)
    job.check(scene)
    scene.change_source(VALUES + 4)
    job.run(scene, overwrite=True)
    job.check(scene, VALUES + 4)


@pytest.mark.filterwarnings("ignore:.*since its statistics were built")
@every_job(5)
def test_5_no_reader_opens_an_unfinished_target(job, scene, monkeypatch):
    def look_and_fail(_):
        assert_unfinished(job, scene)
        raise Stopped

    with before_writes(monkeypatch, look_and_fail), pytest.raises(Stopped):
        job.run(scene)
    assert_unfinished(job, scene)


@every_job(6, "resume")
def test_6_resume_needs_the_same_source_and_settings(job, scene, monkeypatch):
    run_and_fail(job, scene, monkeypatch)
    if job.other_settings:
        with pytest.raises(ValueError, match="started with different"):
            job.run(scene, resume=True, **job.other_settings)
    scene.change_source(VALUES + 4)
    with pytest.raises(ValueError, match="started with different source"):
        job.run(scene, resume=True)
    run_and_fail(job, scene, monkeypatch, overwrite=True)
    job.run(scene, resume=True)
    job.check(scene, VALUES + 4)


@FORKING
@pytest.mark.parametrize("name", [name for name, job in JOBS.items() if "memory" in job.takes])
def test_8_it_stays_within_its_memory(name, tmp_path, sized):
    """The source is larger than the allowance, of which the imports have taken their share."""
    job, side, allowance = JOBS[name], sized(6144, 16384), sized(60e6, 200e6)
    if name == "segment to labels":  # With its levels it takes about 70 MB at the small size.
        side, allowance = sized(8192, 16384), sized(110e6, 200e6)
    job.prepare(small := Scene(str(tmp_path / "small")).create())
    job.run(small)  # This imports all that the job needs, whichever tests ran before.
    scene = Scene(str(tmp_path), layout={"chunks": (128, 512), "shards": (256, 2048)})
    job.prepare(scene.create(np.broadcast_to(np.uint16(4), (side, side))))
    assert added_memory(lambda: job.run(scene, memory="30MB")) < allowance
