"""Make the Python code that Inductor generates call a function, and not an op.

The code imports the function, so another process can load it from Inductor's cache. The op itself
is still called for another backend, for another device, from a C++ wrapper, and when Inductor does
not assert that sizes are as they were traced.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from fxcast.torch_internals import patches
from fxcast.torch_internals.inductor import compiles_for_fxcast

RELIES_ON = [
    "torch._C:_dynamo.guards.assert_size_stride",
    "torch._inductor.config:size_asserts",
    "torch._inductor.ir:ExternKernel.set_python_kernel_name",
    "torch._inductor.ir:ExternKernelOut",
    "torch._inductor.ir:FallbackKernel",
    "torch._inductor.lowering:empty",
    "torch._inductor.lowering:get_layout_constraint_tag",
    "torch._inductor.lowering:make_fallback",
    "torch._inductor.lowering:tag_to_layout_constraint",
    "torch._inductor.utils:convert_shape_to_inductor",
]


def extend_header(undo: contextlib.ExitStack, imports: list[str], quicken: str) -> None:
    """`quicken` is among the `imports`. On the CPU, it replaces the function that asserts sizes.

    The asserts cannot go: a guard filter may drop Dynamo's checks of parameters, and nothing else
    checks what a hook hands to a backward.
    """

    def write_header(original: Callable[[Any], None], codegen: Any) -> None:
        original(codegen)
        if compiles_for_fxcast():
            codegen.header.writelines(imports)
            if torch._inductor.virtualized.V.graph.device_types <= {"cpu"}:
                codegen.header.writeline(f"assert_size_stride = {quicken}(assert_size_stride)")

    path = "torch._inductor.codegen.wrapper:PythonWrapperCodegen.write_header"
    patches.wrap(undo, path, write_header)


def _may_skip_op(args: Any, device: str) -> bool:
    inductor = torch._inductor
    graph = inductor.virtualized.V.graph
    places = (x.get_device() for x in tree_leaves(args) if isinstance(x, inductor.ir.IRNode))
    return (
        {getattr(place, "type", None) for place in places} | {"cpu"} == {"cpu", device}
        and inductor.config.size_asserts
        and not (graph.cpp_wrapper or graph.fx_wrapper)
    )


def _lowering(op: Any) -> Callable[..., Any]:
    from torch._inductor import lowering

    if op not in lowering.lowerings:  # As Inductor does on meeting an op that it does not know.
        constraint = lowering.tag_to_layout_constraint(lowering.get_layout_constraint_tag(op))
        lowering.make_fallback(op, constraint, warn=False)
    return lowering.lowerings[op]


def lower_for_fxcast(undo: contextlib.ExitStack, op: Any, lower: Callable[..., Any]) -> None:
    """`lower` takes the lowering that it replaces, and then the op's arguments."""
    from torch._inductor import lowering

    usual = _lowering(op)
    undo.callback(lowering.lowerings.update, {op: usual})
    lowering.lowerings[op] = lambda *args: (
        lower(usual, *args) if compiles_for_fxcast() else usual(*args)
    )


def _lower_with(
    undo: contextlib.ExitStack, op: Any, lower: Callable[..., Any], device: str = "cpu"
) -> None:
    def unless_op_is_needed(call_op: Callable[..., Any], *args: Any) -> Any:
        return lower(call_op, *args) if _may_skip_op(args, device) else call_op(*args)

    lower_for_fxcast(undo, op, unless_op_is_needed)


def _call_function(op: Any, function: str, call_op: Callable[..., Any], *args: Any) -> Any:
    from torch._inductor import ir, virtualized

    operations = virtualized.V.graph.operations
    first_new = len(operations)
    results = call_op(*args)
    for call in operations[first_new:]:
        if isinstance(call, ir.FallbackKernel) and call.op_overload is op:
            call.set_python_kernel_name(function)
    return results


def call_function(undo: contextlib.ExitStack, op: Any, function: str, device: str = "cpu") -> None:
    """The function takes the op's arguments and returns its results."""
    _lower_with(undo, op, functools.partial(_call_function, op, function), device)


def call_filler(undo: contextlib.ExitStack, op: Any, filler: Any, function: str) -> None:
    """The function, like `filler`, takes room for the op's results and then the op's arguments."""
    from torch._inductor import lowering, utils, virtualized

    def lower(_: object, *args: Any) -> Any:
        results = [
            lowering.empty(utils.convert_shape_to_inductor(x.shape), dtype=x.dtype, device=x.device)
            for x in virtualized.V.graph.current_node.meta["val"]
        ]
        _call_function(filler, function, _lowering(filler), results, *args)
        return results

    _lower_with(undo, op, lower)


def fill_products(
    undo: contextlib.ExitStack, matmul: Any, linear: Any, function: str, transposing: Any
) -> None:
    """The function takes `left, right[, bias], out=`, and Inductor reuses `out`."""
    from torch._inductor import ir, lowering

    def fill(left: Any, right: Any, bias: Any, columns: Any, dtype: torch.dtype) -> Any:
        operands = [ir.ExternKernel.realize_input(x) for x in (left, right, bias) if x is not None]
        layout = ir.FixedLayout(left.get_device(), dtype, [*left.get_size()[:-1], columns])
        call = ir.ExternKernelOut(layout, operands, python_kernel_name=function)
        return ir.TensorBox.create(call)

    def lower_matmul(_: object, left: Any, right: Any, bias: Any, dtype: torch.dtype) -> Any:
        return fill(left, right, bias, right.get_size()[1], dtype)

    def lower_linear(_: object, input: Any, weight: Any, bias: Any, rounded: Any) -> Any:
        right = lowering.permute(rounded, transposing(len(rounded.get_size())))
        return fill(input, right, bias, weight.get_size()[0], input.get_dtype())

    _lower_with(undo, matmul, lower_matmul)
    _lower_with(undo, linear, lower_linear)
