import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.arrays import counting, stored
from support.processes import run_python

import shardwise as sw

torch = pytest.importorskip("torch", reason="PyTorch is not installed")
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")

IMAGE = counting((40, 33), "f4")


@pytest.fixture
def image(path):
    return stored(path, IMAGE, chunks=4, shards=16)


def through_workers(loader, **settings):
    return torch.utils.data.DataLoader(loader, batch_size=None, num_workers=2, **settings)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_share_out_the_same_batches_in_each_epoch(image, method):
    loader = sw.CropLoader((image, image), 5, batch_size=4, batches=7)
    workers = through_workers(loader, multiprocessing_context=method, persistent_workers=True)
    assert len(workers) == 7
    for epoch in range(2):
        loader.set_epoch(epoch)
        for expected, found in zip(list(loader), workers, strict=True):
            assert_array_equal(torch.stack(list(found)), expected)


def test_workers_that_reuse_have_streams_of_their_own(image):
    loader = sw.CropLoader(image, 5, batch_size=4, batches=7, reuse=4)
    workers, batches = through_workers(loader, multiprocessing_context="fork"), []
    for epoch in range(2):
        loader.set_epoch(epoch)
        batches += [batch.numpy().tobytes() for batch in workers]
    assert len(set(batches)) == len(batches) == 14


def test_pytorch_may_be_imported_after_the_loader_is_made(image, path):
    code = """
        import sys, shardwise as sw
        loader = sw.CropLoader(sys.argv[1], 5, batch_size=4)
        from torch.utils.data import DataLoader
        print(next(iter(DataLoader(loader, batch_size=None))).shape)
    """
    assert run_python(code, path) == "torch.Size([4, 5, 5])\n"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_fn_may_return_a_tensor_with_a_gradient(image, tmp_path, dtype):
    scale = torch.tensor(2.0, requires_grad=True)

    def model(batch):
        return (torch.from_numpy(batch % 100) * scale).to(getattr(torch, dtype))

    result = sw.map_tiles(model, image, tmp_path / "result", tile=16, overlap=4)
    assert_array_equal(result[...], IMAGE % 100 * np.float32(2), strict=True)
