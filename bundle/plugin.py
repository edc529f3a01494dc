"""Makes pytest run, from a bundle's artifacts, the tests that take one of its devices as a parameter."""

import pytest

from bundle import store


def pytest_configure(config: pytest.Config) -> None:
    store.install()


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    def is_wanted(item: pytest.Item) -> bool:
        given = item.callspec.params if hasattr(item, "callspec") else {}
        return any(isinstance(value, str) and value in store.MACHINES for value in given.values())

    items[:] = filter(is_wanted, items)
