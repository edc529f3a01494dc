import os

import pytest

from rudac.runtime import devices


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests neither read nor fill the user's cache."""
    os.environ["RUDAC_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(params=["interpret", "cpu"])
def device(request):
    """A conformance test runs once on each device."""
    return request.param


@pytest.fixture(params=devices.runnable_targets())
def target(request):
    """Each CPU target that this machine can run, for `rd.compile`."""
    return f"cpu:{request.param}"
