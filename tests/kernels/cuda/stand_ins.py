"""CPU tensors in the place of CUDA's.

torch's CPU functions then play cuDNN, and Triton's interpreter plays the GPU if the process was
started with TRITON_INTERPRET=1.
"""

import os

import torch

from fxcast import compilers
from fxcast.formats import Flat, Panels
from fxcast.ops import dispatch
from fxcast.runtime.cache import sampling


def use_cuda_code_on_the_cpu(monkeypatch):
    def package(op, device, original=dispatch.package):
        return "cuda" if "cuda" in dispatch.DEVICES[op] else original(op, device)

    monkeypatch.setattr(dispatch, "package", package)
    monkeypatch.setattr(sampling, "is_on_host", lambda weight: False)
    monkeypatch.setattr(Flat, "serves", staticmethod(lambda weight: True))
    monkeypatch.setattr(Panels, "serves", staticmethod(lambda weight: False))
    # Or Inductor's disk cache would hand back the graphs of the CPU's own kernels.
    key = f"{compilers.source_hash()} on stand-ins"
    monkeypatch.setattr(compilers, "source_hash", lambda: key)
    # oneDNN's LSTM raises on half tensors where the CPU has no half arithmetic.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    if os.environ.get("TRITON_INTERPRET") == "1":
        from tests.kernels.cuda.interpreter import make_strict

        make_strict(monkeypatch)
