"""Marks. Most cases of a sweep run only under `-m slow`."""

import pytest
import torch

_HAS_TORCHSCRIPT = hasattr(torch.jit, "script")  # Up to torch 2.15.
needs_torchscript = pytest.mark.skipif(not _HAS_TORCHSCRIPT, reason="needs TorchScript")


def sru_package():
    if not _HAS_TORCHSCRIPT:
        pytest.skip("the sru package needs TorchScript")
    return pytest.importorskip("sru")


def slow(*values):
    """One case for `parametrize`."""
    return pytest.param(*values, marks=pytest.mark.slow)


def sweep(values, quick_every):
    return [slow(x) if index % quick_every else x for index, x in enumerate(values)]
