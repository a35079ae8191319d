"""What has threads behind it works or raises in a forked child."""

import multiprocessing

import numpy as np
import pytest

import shardwise as sw

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def passes_in_a_child(check):
    child = multiprocessing.get_context("fork").Process(target=check, daemon=True)
    child.start()
    child.join(30)
    child.kill()
    return child.exitcode == 0


@pytest.mark.parametrize("reuse", [1, 2])
def test_a_begun_loader_goes_on_with_the_same_batches(path, reuse):
    array = sw.create_array(path, data=np.arange(4096).reshape(64, 64))
    loader = sw.CropLoader(array, (8, 8), batch_size=2, batches=150, reuse=reuse)
    expected, batches = list(loader)[1:], iter(loader)
    next(batches)
    assert passes_in_a_child(lambda: np.testing.assert_array_equal(list(batches), expected))
    np.testing.assert_array_equal(list(batches), expected)


def test_only_its_own_process_closes_a_writer(path):
    def close():
        with pytest.raises(sw.ShardwiseError, match="one process"):
            writer.close()

    with sw.TileWriter(sw.create_array(path, shape=(4,), dtype="u1")) as writer:
        writer[:2] = 1
        assert passes_in_a_child(close)
    assert sw.open(path)[...].tolist() == [1, 1, 0, 0]
