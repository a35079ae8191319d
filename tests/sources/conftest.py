import pytest


@pytest.fixture
def out(tmp_path):
    """Where a test converts to."""
    return tmp_path / "out.zarr"
