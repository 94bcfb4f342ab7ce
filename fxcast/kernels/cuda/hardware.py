"""What a device can do. Where there is no GPU to ask, as with fake tensors, it is an A100."""

import functools
from typing import NamedTuple

import torch

ON_CHIP_WARPS = {16: 1, 32: 2, 64: 4, 128: 8}
"""The on-chip kernels' tile sizes in units, and their warps: one for each tensor-core tile."""


class Hardware(NamedTuple):
    is_ampere_or_newer: bool
    """Older GPUs have no bfloat16, and Triton does not use their tensor cores."""
    shared_memory: int
    """The most that one program may use, in bytes."""


def is_present(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_available()


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def wait_for(device: torch.device) -> None:
    if is_present(device):
        torch.cuda.synchronize(device)


@functools.cache
def of(device: torch.device) -> Hardware:
    if not is_present(device):
        return Hardware(True, 163 * 1024)
    if torch.version.hip:
        return Hardware(False, 64 * 1024)
    properties = torch.cuda.get_device_properties(device)
    shared_memory = properties.shared_memory_per_block_optin  # type: ignore[attr-defined]
    return Hardware(properties.major >= 8, shared_memory)


def has_dtype(tensor: torch.Tensor) -> bool:
    """Whether cuBLAS takes the tensor's dtype on its device."""
    return tensor.dtype != torch.bfloat16 or of(tensor.device).is_ampere_or_newer
