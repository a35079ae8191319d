"""Writers on S3 that are killed outright, at each request that would change something."""

import itertools
import os
import signal
import subprocess
import sys
import textwrap

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.arrays import counting
from support.processes import run_python
from support.remote import assert_stored, create, reopen

VALUES = counting((6, 8))
OPEN = "import os, sys, shardwise as sw; array = sw.open(sys.argv[1], 'r+')\n"


def was_killed(proxied_s3, code, is_fatal):
    """Run a writer, and kill it as the first fatal request arrives. That request is dropped."""
    command = [sys.executable, "-c", OPEN + code]
    environment, dead = os.environ | proxied_s3.environment, []

    def fault(request):
        if not dead and is_fatal(request):
            dead.append(True)
            writer.kill()
        return "cut" if dead else None

    proxied_s3.proxy.fault = fault
    with subprocess.Popen([*command, proxied_s3.url], env=environment) as writer:
        pass
    assert writer.returncode == (-signal.SIGKILL if dead else 0)
    return bool(dead)


def test_a_kill_at_each_step_leaves_whole_shards_and_blocks_nobody(proxied_s3, s3):
    code = "array[1] = -1; array.append([[-2] * 8]); array[...] = -3"
    changed = np.where(np.arange(6)[:, None] == 1, -1, VALUES)
    grown, appended = (np.pad(changed, ((0, 1), (0, 0)), constant_values=n) for n in (0, -2))
    states, seen = [VALUES, changed, grown, appended, np.full_like(grown, -3)], []
    for step in itertools.count():
        create(s3, VALUES, overwrite=True)
        changes = itertools.count(-step)
        killed = was_killed(
            proxied_s3, code, lambda r, n=changes: r.method not in ("GET", "HEAD") and not next(n)
        )
        array = reopen(s3)
        seen.append([np.array_equal(array[...], state) for state in states].index(True))
        expected = states[seen[-1]].copy()
        array[0] = expected[0] = 9
        assert_stored(s3, expected)
        if not killed:
            break
    assert seen == sorted(seen)
    assert set(seen) == set(range(len(states)))


@pytest.fixture
def large(s3):
    """One shard, which takes a multipart upload."""
    values = np.ones((20, 1 << 20), "u1")
    return create(s3, values, (1, 1 << 20), values.shape, compressors=None)


def test_a_kill_during_a_multipart_upload_leaves_the_old_shard(proxied_s3, large):
    assert was_killed(proxied_s3, "array[...] = 2", lambda r: r.query.get("partNumber") == "2")
    assert_array_equal(large[:, -1], 1)
    large[...] = 3
    assert_array_equal(large[:, -1], 3)


def test_the_helper_of_a_killed_worker_does_not_store_half_a_shard(s3_env, large):
    code = """
        def parts():
            yield from [bytes(9 << 20)] * 3
            os.kill(os.getpid(), 9)
        if not os.fork():
            array._stored.store.put("c/0/0", parts())
        assert os.wait()[1] == 9
    """
    # The helper shares the pipe for errors, so this returns only once the helper has ended.
    run_python(OPEN + textwrap.dedent(code), s3_env.url)
    assert_array_equal(large[:, -1], 1)
    assert s3_env.keys() == ["c/0/0", "zarr.json"]
