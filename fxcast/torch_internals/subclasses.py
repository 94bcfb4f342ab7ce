"""Subclasses of `Tensor`: which of them compute as a plain one does."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from fxcast.torch_internals.python_dispatch import Wrapper

_AS_PLAIN = (FakeTensor, FunctionalTensor, Wrapper)
_PLAIN_FUNCTIONS = (Tensor.__torch_function__.__func__, torch._C._disabled_torch_function_impl)  # type: ignore[attr-defined]


def _is_instance(tensor: object, module: str, name: str) -> bool:
    """Without importing the module, which takes a second."""
    return isinstance(tensor, getattr(sys.modules.get(module), name, ()))


def is_distributed(tensor: object) -> bool:
    return type(tensor) is not Tensor and _is_instance(
        tensor, "torch.distributed.tensor", "DTensor"
    )


def overrides_dispatch(tensor: Tensor) -> bool:
    """Whether it has ops of its own, and may know none but torch's."""
    if type(tensor) in (Tensor, nn.Parameter) or isinstance(tensor, _AS_PLAIN):
        return False
    if _is_instance(tensor, "torch.distributed._functional_collectives", "AsyncCollectiveTensor"):
        return False
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def overrides_ops(tensor: Tensor) -> bool:
    """At either level. Dynamo has already traced through a `__torch_function__`."""
    if type(tensor) in (Tensor, nn.Parameter) or isinstance(tensor, Wrapper):
        return False
    function = getattr(type(tensor).__torch_function__, "__func__", type(tensor).__torch_function__)
    overrides_functions = function not in _PLAIN_FUNCTIONS and torch._C._is_torch_function_enabled()
    return overrides_dispatch(tensor) or overrides_functions


def whole(tensor: Any) -> Tensor:
    """A plain tensor, with the same values on every rank."""
    return tensor.full_tensor() if is_distributed(tensor) else tensor


def without_labels(compile_graph: Callable[..., Any]) -> Callable[..., Any]:
    """A compiler whose graphs get plain tensors for subclasses that have no ops of their own.

    AOTAutograd watches the first call of a graph with custom ops, and refuses any other type.
    """

    @functools.wraps(compile_graph, updated=())
    def compile_plain(module: Any, examples: Sequence[Any]) -> Any:
        compiled = compile_graph(module, examples)
        labelled = [
            index
            for index, x in enumerate(examples)
            if isinstance(x, Tensor) and not isinstance(x, nn.Parameter | FakeTensor)
            if type(x) is not Tensor and type(x).__torch_dispatch__ is Tensor.__torch_dispatch__
        ]

        def run(*args: Any) -> Any:
            return compiled(
                *(x.as_subclass(Tensor) if i in labelled else x for i, x in enumerate(args))
            )

        return run if labelled else compiled

    return compile_plain
