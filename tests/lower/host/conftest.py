import pytest

from rudac.runtime.drivers import native


@pytest.fixture(params=["native", "virtual machine"])
def either_host(request, monkeypatch):
    """What the test compiles or loads for the CPU runs with each kind of host code in turn."""
    if request.param == "virtual machine":
        monkeypatch.setattr(native, "runs_host_code", lambda: False)
