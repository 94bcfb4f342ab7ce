"""Which half dtype a device multiplies faster, for `dtype="auto"` and for the report."""

import dataclasses
from collections.abc import Iterable

import torch

from fxcast.kernels import cpu
from fxcast.kernels.cuda import hardware
from fxcast.policy import Policy
from fxcast.policy.typed import AUTO


def device_of(values: Iterable[object]) -> torch.device:
    """Where work on these runs. Lengths and scalars stay on the CPU beside a GPU's tensors."""
    devices = (x.device for x in values if isinstance(x, torch.Tensor) and not x.is_cpu)
    return next(devices, torch.device("cpu"))


def faster_dtype(device: torch.device) -> torch.dtype | None:
    """None on a tie."""
    if device.type == "cuda":
        return (
            None if hardware.of(device).is_ampere_or_newer or torch.version.hip else torch.float16
        )
    if device.type != "cpu":
        return None
    lead = cpu.half_speed(torch.bfloat16) - cpu.half_speed(torch.float16)
    return torch.bfloat16 if lead > 0 else torch.float16 if lead < 0 else None


def settled(policy: Policy, values: Iterable[object]) -> Policy:
    """`policy` with a real dtype, for work on these values."""
    if policy.dtype != AUTO:
        return policy
    return dataclasses.replace(policy, dtype=faster_dtype(device_of(values)) or torch.float16)
