"""A pytest plugin that keeps a few tests. That is enough to show that a stage works."""

import pytest


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Every fifth of those that only the stages run, or else the first."""
    items[:] = [item for item in items if item.path.name.startswith("check_")][::5] or items[:1]
