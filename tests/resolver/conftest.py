import pytest

from tests.support.following import OLD
from tests.support.mock_server import mock_server


@pytest.fixture
def mock():
    with mock_server(OLD) as running:
        yield running
