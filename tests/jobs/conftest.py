import pytest
from distributed import Client


@pytest.fixture(scope="module")
def client():
    """Its workers are threads, which see what a test patches. Tasks are pickled all the same."""
    settings = {"n_workers": 1, "threads_per_worker": 2, "dashboard_address": None}
    local = {"processes": False, "host": "127.0.0.1", "protocol": "tcp", "silence_logs": 50}
    with Client(set_as_default=False, **settings, **local) as client:
        yield client
