"""Remote arrays in other processes. Each test has a parent process of its own to put at risk."""

import time
from contextlib import suppress

import numpy as np
import psutil
import pytest
from support.arrays import counting
from support.processes import run_python
from support.remote import assert_stored, create

VALUES = counting((90,), "int64")

PRELUDE = """
        import multiprocessing, os, signal, sys, numpy as np, psutil, shardwise as sw
        signal.alarm(300)
        url, values = sys.argv[1], np.arange(1, 91)

        def in_child(function):
            if not (pid := os.fork()):
                signal.alarm(300)
                function()
                sys.exit()  # This frees all that the child has inherited.
            assert os.waitpid(pid, 0)[1] == 0
"""


@pytest.fixture
def run(s3_env):
    create(s3_env, VALUES, (5,), (15,))
    return lambda code, *arguments: run_python(PRELUDE + code, s3_env.url, *arguments)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_read_an_open_array_and_leave_the_parent_working(run, method):
    code = """
        array = sw.open(url)
        assert (array[...] == values).all()
        with multiprocessing.get_context(sys.argv[2]).Pool(2) as pool:
            results = pool.map_async(array.__getitem__, [slice(None), slice(7, 52)] * 4, 1)
            while not results.ready():
                assert array[33] == 34
        assert [result.sum() for result in results.get()] == [4095, values[7:52].sum()] * 4
        assert (array[...] == values).all()
    """
    run(code, method)


def test_a_child_does_everything_through_a_helper_that_ends_with_it(run, s3_env):
    code = """
        array = sw.open(url, "r+")

        def everything():
            import obstore.store
            for name in ("get", "put", "delete", "list", "list_with_delimiter"):
                setattr(obstore.store.S3Store, name, None)
            array[7] = -1
            in_child(lambda: array.append([91]))
            group = sw.create_group(url + "-group")
            group.create_array("a", data=values)
            large = np.random.default_rng(0).integers(0, 256, 17 << 20, "u1")
            layout = {"chunks": (1 << 20,), "shards": large.shape}
            group.create_array("a", data=large, overwrite=True, **layout)
            assert list(group) == ["a"] and (group["a"][...] == large).all()
            try:
                sw.open(url + "/typo")
            except FileNotFoundError:
                [helper] = psutil.Process().children()
                print(helper.pid)

        in_child(everything)
        assert array[7] == -1
    """
    assert_ends(int(run(code)))
    assert_stored(s3_env, np.array([*VALUES[:7], -1, *VALUES[8:], 91]))


def assert_ends(pid):
    with suppress(psutil.NoSuchProcess):
        deadline = time.monotonic() + 300
        while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.01)


def test_a_child_may_be_the_first_to_use_shardwise_after_its_parent_used_obstore(run):
    code = """
        import obstore.store
        theirs = obstore.store.from_url(url)
        theirs.head("zarr.json")
        assert "shardwise.stores.remote" not in sys.modules

        def read():
            assert (sw.open(url)[...] == values).all()

        in_child(read)
        theirs.head("zarr.json")
    """
    run(code)


def test_a_helper_that_dies_is_replaced(run):
    code = """
        array = sw.open(url)

        def read():
            assert array[0] == 1
            [helper] = psutil.Process().children()
            helper.kill()
            os.waitid(os.P_PID, helper.pid, os.WEXITED | os.WNOWAIT)
            assert array[50] == 51

        in_child(read)
    """
    run(code)


def test_options_that_cannot_reach_the_helper_are_named(run):
    code = """
        def keys():
            names = ("access_key_id", "secret_access_key")
            return {n: os.environ[f"AWS_{n.upper()}"] for n in names} | {"expires_at": None}

        for provider in (keys, lambda: keys()):
            array = sw.open(url, storage_options={"credential_provider": provider})

            def read():
                try:
                    array[0]
                except sw.ShardwiseError as error:
                    print(error)

            in_child(read)
    """
    assert run(code).count("define a credential_provider in a module") == 2
