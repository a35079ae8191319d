import re

import matplotlib.image
import numpy as np
import pytest
from support.commands import shardwise


@pytest.fixture(autouse=True)
def quick(monkeypatch, tmp_path):
    monkeypatch.setattr("shardwise.cli.demo._SECONDS", 0.01)
    monkeypatch.chdir(tmp_path)


def test_the_sample_image():
    code, out, _ = shardwise("demo")
    assert code == 0
    assert "nuclei.tif: (60, 256, 256)" in out
    assert re.findall(r"Files \w+: +(\d+)", out) == ["513", "5"]
    assert len(re.findall(r"sharded +[\d,]+", out)) == 3
    assert matplotlib.image.imread("shardwise-demo.png").std() > 0.1


def test_an_ome_zarr_image(test_data):
    code, out, _ = shardwise("demo", test_data / "data/microscopy/tubhiswt4D_sub.zarr")
    assert code == 0
    assert "(3, 1, 2, 512, 512) uint8" in out


def test_an_image_smaller_than_a_crop_and_one_that_is_none():
    np.save("small.npy", np.full((3, 5), np.nan))
    np.save("line.npy", np.arange(5))
    assert shardwise("demo", "small.npy").code == 0
    code, _, err = shardwise("demo", "line.npy")
    assert code == 2
    assert "line.npy holds no image" in err
