"""Tasks run once each, on threads and on a cluster, and never after their job."""

import threading
import time

import pytest

from shardwise.jobs import cluster
from shardwise.jobs.journal import Journal
from shardwise.jobs.runner import Job
from shardwise.jobs.shard_log import ShardLog
from shardwise.stores import open_store
from shardwise.stores.base import Access


@pytest.fixture
def store(path):
    return open_store(path, Access(write=True, fsync=False))


@pytest.fixture
def journal(store):
    with Journal(store) as journal:
        journal.start({})
        yield journal


@pytest.mark.parametrize("on_cluster", [False, True])
def test_a_resumed_job_may_cut_its_tasks_otherwise(store, path, client, on_cluster):
    job = Job(scheduler=client if on_cluster else None)

    def in_runs_of(length, last):
        def task(number, log):
            for shard in log.pending("a", range(number * length, (number + 1) * length), None):
                if shard > last:
                    time.sleep(0.1)
                    raise ZeroDivisionError
                (path / f"{shard} of {length}").touch()

        return task

    with pytest.raises(ZeroDivisionError), Journal(store) as journal:  # noqa: PT012
        journal.start({})
        job.run(journal, in_runs_of(3, last=5), 4, workers=1)
    with Journal(store) as journal:
        assert journal.resume({}, [])
        job.run(journal, in_runs_of(4, last=11), 3, workers=2)
    written = {f"{n} of {3 if n < 6 else 4}" for n in range(12)}
    assert {file.name for file in path.iterdir()} == written


def test_a_task_on_a_cluster_stops_at_its_next_shard(journal, path, client):
    def task(number, log):
        while number == 0 and not (path / "0").exists():
            time.sleep(0.01)
        for shard in log.pending("a", range(1000 * number), None):
            (path / str(shard)).touch()
            time.sleep(0.01)
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        Job(scheduler=client).run(journal, task, 2, workers=1)
    assert not (path / "999").exists()
    assert not cluster._users


def test_a_second_ctrl_c_stops_the_waiting_and_says_so(journal, monkeypatch):
    using, go_on = threading.Event(), threading.Event()

    def use(permit):
        with permit.used():
            using.set()
            go_on.wait()

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(cluster, "_is_used", interrupt)

    def job():
        with cluster.permitting(journal) as permit:
            threading.Thread(target=use, args=[permit]).start()
            using.wait()
            interrupt()

    with pytest.warns(UserWarning, match="Stopped waiting"), pytest.raises(KeyboardInterrupt):
        job()
    go_on.set()


def test_the_next_job_stops_the_tasks_of_a_killed_one(store):
    killed = Journal(store)
    with killed.held():
        killed.start()
        store.put(killed.permit, [b"\n"])
    permit = cluster.Permit(store, killed.permit)
    permit.check()
    with Journal(store), pytest.raises(OSError, match="Every worker must reach the target"):
        permit.check()


def test_many_tasks_reach_a_cluster_in_few_batches(journal, client, monkeypatch):
    batches, merge = [], ShardLog.merge
    monkeypatch.setattr(ShardLog, "merge", lambda *args: (batches.append(args[1]), merge(*args)))
    monkeypatch.setattr(cluster, "_LEAST_THREADS", 1)
    Job(scheduler=client).run(journal, lambda n, log: log.finish("a", [n], None), 10**5, workers=1)
    assert len(batches) <= 2 * 128
    assert journal.log.snapshot() == {"a": [0, 10**5]}
