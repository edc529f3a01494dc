import pytest

import rudac as rd
from tests.support.devices import present
from tools.cuda_stand_in import control


@pytest.fixture(params=["cuda"])
def device(request):
    yield present(request.param)
    rd.synchronize()


@pytest.fixture
def stand_in():
    """For a test that needs the stand-in's log, or its very late streams."""
    if not control.is_active():
        pytest.skip("this needs `python -m tools.cuda_stand_in`")
    control.use_card()
    yield present("cuda")
    rd.synchronize()
