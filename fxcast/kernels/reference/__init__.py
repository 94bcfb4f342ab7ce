"""Each op in plain torch: its specification, and its fallback."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fxcast.formats import unpack
from fxcast.torch_internals import dispatcher


def wide_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which arithmetic on `tensor` is done."""
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


def widen(tensor: Tensor) -> Tensor:
    return tensor.to(wide_dtype(tensor))


def rounded_value(weight: Tensor, rounded: Tensor) -> Tensor:
    """The value of `rounded`, widened, with the derivatives of `weight`."""
    weight, rounded = widen(weight), widen(unpack(rounded, weight.shape))
    return rounded.detach() + (weight - weight.detach()).nan_to_num(0.0)


def fill_gradients(
    function: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor | None],
    grads: Sequence[Tensor],
    results: Sequence[Tensor | None],
) -> None:
    """Recompute `function(*inputs)`, and write each input's gradient to its place in `results`."""
    with dispatcher.recording_gradients():
        leaves = [None if x is None else widen(x).detach().requires_grad_() for x in inputs]
        outputs = function(*leaves)
        wanted = [
            (leaf, result)
            for leaf, result in zip(leaves, results, strict=True)
            if leaf is not None and result is not None
        ]
        found = torch.autograd.grad(
            outputs, [leaf for leaf, _ in wanted], grads, materialize_grads=True
        )
    for (_, result), gradient in zip(wanted, found, strict=True):
        result.copy_(gradient)
