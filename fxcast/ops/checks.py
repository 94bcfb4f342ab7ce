"""What every op checks before a kernel sees a pointer."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fxcast import formats

_FLOATING = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def check_shape(op: str, name: str, tensor: Tensor | None, expected: Sequence[int]) -> None:
    if tensor is not None and tensor.shape != tuple(expected):
        raise RuntimeError(
            f"{op}: expected {name} of shape {list(expected)}, got {list(tensor.shape)}"
        )


def check_rounded(op: str, rounded: Tensor, shape: Sequence[int], gates: int = 1) -> None:
    """`rounded` can stand for a matrix of `shape`."""
    if rounded.shape not in formats.of_rank(rounded.dim()).shapes(shape[0], shape[1], gates):
        check_shape(op, "a rounded weight", rounded, shape)


def check_operands(op: str, first: Tensor, *others: Tensor | None) -> None:
    """Operands share a device. Half and float32 may mix, but float64 is all or nothing."""
    device, is_double = first.device, first.dtype == torch.float64
    for tensor in (first, *others):
        if tensor is None:
            continue
        dtype = tensor.dtype
        if dtype not in _FLOATING:
            raise RuntimeError(
                f"{op}: expected float32, float16, bfloat16 or float64 tensors, got {dtype}"
            )
        if (dtype == torch.float64) != is_double:
            raise RuntimeError(
                f"{op}: got both {first.dtype} and {dtype}. Convert the input or the model with "
                "`.to(dtype)` so that they have the same dtype"
            )
        if tensor.device != device:
            raise RuntimeError(
                f"{op}: expected all tensors on the same device, got {device} and "
                f"{tensor.device}. Move the input or the model with `.to(device)`"
            )
