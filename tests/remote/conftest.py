import pytest
from support.clouds import Azure, Google


@pytest.fixture(autouse=True)
def _isolated(_no_cloud_settings):
    pass


@pytest.fixture
def azure():
    with Azure() as server:
        yield server


@pytest.fixture
def google():
    with Google() as server:
        yield server


@pytest.fixture(params=["azure", "google"])
def cloud(request):
    return request.getfixturevalue(request.param)
