import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def microscopy():
    """The folder of public images."""
    return Path(os.environ["SHARDWISE_TEST_DATA"]) / "data" / "microscopy"
