"""Registration with torch.library, which is the same for every op."""

import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from fxcast.ops import fallback
from fxcast.torch_internals import dispatcher, regions

Op = Callable[..., Any]

_LIBRARY = torch.library.Library("fxcast", "FRAGMENT")
_cpu_kernels: dict[Op, Op] = {}

primitives = _cpu_kernels.keys()
fillers: dict[Op, Op] = {}
"""For a primitive, the op that writes its results into tensors that it is given."""
prechecked = SimpleNamespace()
"""What compiled code calls in an op's place: by its name on the CPU, and with `_cuda` after it."""


def _define(schema: str, *tags: torch.Tag) -> tuple[str, Op]:
    name = _LIBRARY.define(schema, tags=[*{torch.Tag.pt2_compliant_tag, *tags}])
    return name, getattr(torch.ops.fxcast, name).default


def composite(schema: str, body: Op) -> Op:
    """An op made of other ops: one node to Dynamo and export, opened up by AOTAutograd."""
    name, op = _define(schema, torch.Tag.flexible_layout)
    _LIBRARY.impl(name, body, "CompositeImplicitAutograd")
    _LIBRARY.impl(name, body, "FuncTorchBatchedDecomposition")
    return op


def primitive(
    schema: str,
    run: Op,
    fake: Op,
    check: Op = lambda *args: None,
    layout: torch.Tag = torch.Tag.flexible_layout,
    reads_host_data: bool = False,
    draws: bool = False,
) -> Op:
    """An op that no compiler looks into. `run` takes the type of device before the arguments.

    `check` comes before `run` and `fake`, and reads only shapes, dtypes and devices. So code that
    was compiled for those may skip it, and the dispatcher too, by way of `prechecked`.

    `layout` tells Inductor which strides to give the operands. An op that `reads_host_data` is
    kept out of CUDA graphs, which would replay the values that they were captured with. One that
    `draws` random numbers is run again, as for a checkpoint, only from the same seed.
    """
    tags = [torch.Tag.cudagraph_unsafe] * reads_host_data
    name, op = _define(schema, layout, *tags, *[torch.Tag.nondeterministic_seeded] * draws)

    @regions.untraced
    def checked_run(device: str, *args: Any) -> Any:
        check(*args)
        return run(device, *args)

    def checked_fake(*args: Any) -> Any:
        check(*args)
        return fake(*args)

    def prechecked_on(device: str) -> Op:
        return lambda *args: op(*args) if dispatcher.needs_dispatcher() else run(device, *args)

    def outside_autocast(*args: Any) -> Any:
        with dispatcher.without_autocast():
            return op(*args)

    for key, device in (("CPU", "cpu"), ("CUDA", "cuda"), ("CompositeExplicitAutograd", "other")):
        _LIBRARY.impl(name, functools.partial(checked_run, device), key)
    _cpu_kernels[op] = functools.partial(checked_run, "cpu")
    torch.library.register_fake(f"fxcast::{name}", checked_fake, lib=_LIBRARY)
    setattr(prechecked, name, prechecked_on("cpu"))
    setattr(prechecked, f"{name}_cuda", prechecked_on("cuda"))
    _LIBRARY.impl(name, outside_autocast, "AutocastCPU")
    _LIBRARY.impl(name, outside_autocast, "AutocastCUDA")
    return op


def serves(direct: Op, *args: Any) -> bool:
    """Try a function of `kernels.cpu.direct`. The usual route meets any error again."""
    try:
        return not fallback.failures and direct(*args)
    except Exception:
        return False


def add_filler(op: Any, fill: Op, direct: Op = lambda *args: False) -> None:
    """Let compiled code allocate the results of a primitive, which it does several times faster.

    `fill` takes the type of device, the contiguous results, and then the op's arguments.
    """
    name, arguments = dispatcher.name_of(op), dispatcher.arguments_of(op)
    name, filler = _define(f"{name}_into(Tensor(a!)[] results, {arguments}) -> ()", *op.tags)

    def by_copying(results: Sequence[Tensor], *args: Any) -> None:
        for result, value in zip(results, op(*args), strict=True):
            result.copy_(value)

    def in_place(*args: Any) -> None:
        if not serves(direct, *args):
            fill("cpu", *args)

    @regions.untraced
    def cpu_kernel(*args: Any) -> None:
        with dispatcher.without_autocast():
            in_place(*args)

    def prechecked_on_cpu(*args: Any) -> None:
        if not dispatcher.needs_dispatcher():
            in_place(*args)
        elif dispatcher.count_modes():  # A FLOP counter knows the primitive, but not its filler.
            by_copying(*args)
        else:
            filler(*args)

    _LIBRARY.impl(name, cpu_kernel, "CPU")
    _LIBRARY.impl(name, by_copying, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fxcast::{name}", lambda *args: None, lib=_LIBRARY)
    setattr(prechecked, name, prechecked_on_cpu)
    fillers[op] = filler


def resolved(grads: Sequence[Tensor]) -> list[Tensor]:
    """Autograd can hand compiled code a lazily negated gradient, whose sign no kernel reads."""
    return [grad.resolve_neg() for grad in grads]


def differentiate(op: Any, record: Op, reference: Op) -> None:
    """Give a primitive its derivatives.

    `record` runs it under ordinary autograd. `torch.func` and forward mode get `reference`, which
    is plain torch and so right under all of them.
    """
    on_cpu = _cpu_kernels[op]

    def with_autograd(keys: Any, *args: Any) -> Any:
        if dispatcher.in_function_transform():
            return reference(*args)
        if torch.is_grad_enabled() and dispatcher.any_requires_grad(*args):
            return record(*args)
        with dispatcher.below_autograd():
            # A second trip through the dispatcher would cost more than a small product does.
            return on_cpu(*args) if dispatcher.leads_straight_to_cpu(keys) else op(*args)

    _LIBRARY.impl(op, with_autograd, "Autograd", with_keyset=True)
    _LIBRARY.impl(op, reference, "FuncTorchBatched")


def needs_reference(grads: Sequence[Tensor]) -> bool:
    """Whether a backward is recorded, or is for a batch of gradients. No kernel serves either."""
    return torch.is_grad_enabled() or any(map(dispatcher.is_batch_of_gradients, grads))


def differentiable_gradients(
    function: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor | None],
    grads: Sequence[Tensor],
) -> list[Tensor | None]:
    """The gradients of `function(*inputs)`; in a backward with `create_graph=True`, as a graph."""
    with torch.enable_grad():
        # A tensor that is passed twice must get each place's own gradient, not their sum twice.
        inputs = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        results = function(*inputs)
    wanted = [tensor for tensor in inputs if tensor is not None and tensor.requires_grad]
    pairs = [pair for pair in zip(results, grads, strict=True) if pair[0].requires_grad]
    outputs, grads = zip(*pairs, strict=True)
    found = torch.autograd.grad(
        outputs, wanted, grads, create_graph=torch.is_grad_enabled(), allow_unused=True
    )
    by_input = dict(zip(wanted, found, strict=True))
    return [None if tensor is None else by_input.get(tensor) for tensor in inputs]
