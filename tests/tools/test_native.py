import pytest

from rudac.runtime.drivers import native
from tools.native.module import MACHINES, digest


@pytest.mark.parametrize("machine", MACHINES, ids=str)
def test_the_native_code_is_built_from_its_source(machine):
    assert digest(machine).encode() in native.path(machine.cpu.architecture).read_bytes(), "run python -m tools.native"
