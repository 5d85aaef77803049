import pytest

from tests.support import TARGETS, require


@pytest.fixture(scope="session", params=["ref", *TARGETS])
def any_target(request):
    """As `target`, and the reference too."""
    if request.param != "ref":
        require(request.param)
    return request.param
