"""A tensor with no memory of its own, and what its `__torch_dispatch__` must know of an op."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch.utils._python_dispatch import TorchDispatchMode

from fxcast.torch_internals import aten, modes

Op = torch._ops.OpOverload
Self = TypeVar("Self", bound="Wrapper")


class Wrapper(Tensor):
    """One of fxcast's own. It computes as a plain float32 tensor does, and takes fxcast's ops."""

    notes: tuple[Any, ...]
    """What `__tensor_flatten__` gives beside the names of the inner tensors."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def of_layout(
        cls: type[Self], shape: Sequence[int], strides: Sequence[int], offset: Any, like: Tensor
    ) -> Self:
        # A view of a normal tensor is a normal one, even in inference mode.
        with torch.inference_mode(like.is_inference()):
            return Tensor._make_wrapper_subclass(  # type: ignore[return-value]
                cls, shape, strides, offset, dtype=torch.float32, device=like.device
            )


class Listener(TorchDispatchMode):
    """Tells of each op that runs. Unlike other modes, it lets Dynamo compile."""

    supports_higher_order_operators = True

    def __init__(self, hear: Callable[[Any, Sequence[Any], dict[str, Any]], None]) -> None:
        super().__init__()
        self.hear = hear

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(op, Op) and op.is_view and is_composite(op):  # It may copy, as `to` does.
            with self:
                return open_composite(op, args, kwargs or {}, is_traced=False)
        self.hear(op, args, kwargs or {})
        return op(*args, **(kwargs or {}))


class _HidingBodies(TorchDispatchMode):
    """Keeps higher-order ops from the FLOP counter below it, which fails on all but `cond`."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_hidden = aten.is_higher_order(op) and op is not torch.ops.higher_order.cond
        with modes.without_dispatch_modes() if is_hidden else contextlib.nullcontext():
            return op(*args, **(kwargs or {}))


@contextlib.contextmanager
def counting_flops() -> Iterator[Callable[[], int]]:
    # It imports Triton, which `import fxcast` does not.
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter, _HidingBodies():
        # Its hooks on modules break `autograd.grad`, with which `flex_attention` traces a body.
        counter.mod_tracker.__exit__()
        yield counter.get_total_flops


def become(tensor: Tensor, other: Tensor) -> None:
    """`torch.utils.swap_tensors`, which does not mind the weak references that Dynamo leaves."""
    torch._C._swap_tensor_impl(tensor, other)
    tensor.__class__, other.__class__ = other.__class__, tensor.__class__
    tensor.__dict__, other.__dict__ = other.__dict__, tensor.__dict__


def is_composite(op: Op) -> bool:
    """Made of other ops. Autograd opens these, so they arrive only where it is off."""
    return op.namespace == "aten" and op.has_kernel_for_dispatch_key(
        DispatchKey.CompositeImplicitAutograd
    )


def open_composite(op: Op, args: Sequence[Any], kwargs: dict[str, Any], is_traced: bool) -> Any:
    """Tracers have versions in Python, which keep sizes symbolic and are slow."""
    if is_traced:
        return op.decompose(*args, **kwargs)
    return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def written_arguments(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    return [
        args[index] if index < len(args) else kwargs.get(parameter.name)
        for index, parameter in enumerate(op._schema.arguments)
        if parameter.alias_info and parameter.alias_info.is_write
    ]
