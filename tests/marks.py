"""Most cases of a sweep run only under `-m slow`."""

import pytest


def slow(*values):
    """One case for `parametrize`."""
    return pytest.param(*values, marks=pytest.mark.slow)


def sweep(values, quick_every):
    return [slow(x) if index % quick_every else x for index, x in enumerate(values)]
