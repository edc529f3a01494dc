"""Makes pytest run, from a bundle's artifacts, the tests that take one of its devices as a parameter."""

import pytest

from tools.bundle import store


def pytest_configure(config: pytest.Config) -> None:
    store.install()


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    def is_wanted(item: pytest.Item) -> bool:
        given = item.callspec.params if hasattr(item, "callspec") else {}
        # Another process would bypass the stand-in, and so would IREE's own tools, which take a "driver".
        if hasattr(getattr(item, "function", None), "is_isolated"):
            return False
        return any(name != "driver" and isinstance(x, str) and x in store.MACHINES for name, x in given.items())

    items[:] = filter(is_wanted, items)
