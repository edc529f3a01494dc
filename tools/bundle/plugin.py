"""Makes pytest run, from a bundle's artifacts, the tests that take one of its devices as a parameter."""

import pytest

from tools.bundle import store


# It comes last, so that it wraps any driver that the tests register.
@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    store.install()


def _is_wanted(item: pytest.Item) -> bool:
    if not isinstance(item, pytest.Function) or not hasattr(item, "callspec"):
        return False
    # Another process would bypass the bundle's drivers, and so would IREE's own tools, which take a "driver".
    if hasattr(item.function, "is_isolated"):
        return False
    values = [value for name, value in item.callspec.params.items() if name != "driver"]
    return any(isinstance(value, str) and value in store.MACHINES for value in values)


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    items[:] = filter(_is_wanted, items)
