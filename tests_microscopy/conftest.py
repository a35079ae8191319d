"""These tests need Python 3.12 and ngio, so `make test-microscopy` gives them an environment."""

import os
from pathlib import Path

import pytest


@pytest.fixture
def test_data():
    """The folder of public test files."""
    return Path(os.environ["SHARDWISE_TEST_DATA"])


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.zarr"
