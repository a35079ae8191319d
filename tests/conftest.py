import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

pytest_plugins = ["support.servers"]

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.register_profile("long", settings.get_profile("seeded"), max_examples=2000)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="run the `sized` tests at full size")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "sized" in item.fixturenames:
            item.add_marker("sized")


@pytest.fixture
def sized(request):
    """`sized(3, 200)` is 3 under `make test`, and 200 under `make test-long`."""
    return lambda small, full: full if request.config.getoption("long") else small


@pytest.fixture(scope="session")
def test_data():
    """The folder of public test files."""
    if not (folder := os.environ.get("SHARDWISE_TEST_DATA")):
        pytest.skip("SHARDWISE_TEST_DATA does not name the folder of public test files")
    return Path(folder)


@pytest.fixture
def path(tmp_path):
    """Where a test may create an array or a group."""
    return tmp_path / "data.zarr"


@pytest.fixture(scope="module")
def client():
    """Its workers are threads, which see what a test patches. Tasks are pickled all the same."""
    from distributed import Client

    settings = {"n_workers": 1, "threads_per_worker": 2, "dashboard_address": None}
    local = {"processes": False, "host": "127.0.0.1", "protocol": "tcp", "silence_logs": 50}
    with Client(set_as_default=False, **settings, **local) as client:
        yield client


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _refuse_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _refuse_skip((yield))


def _refuse_skip(report):
    """Where everything is meant to be installed, a skip is a failure."""
    if report.skipped and os.environ.get("SHARDWISE_TESTS_MAY_SKIP") == "no":
        report.outcome, report.longrepr = "failed", f"No test may skip here: {report.longrepr}"
    return report
