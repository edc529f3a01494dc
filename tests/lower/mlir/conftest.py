import pytest

from tests.support.devices import present


@pytest.fixture(params=["cpu", "vulkan", "cuda"])
def compiled(request):
    return present(request.param)
