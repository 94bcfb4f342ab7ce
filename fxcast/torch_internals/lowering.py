"""Make the Python code that Inductor generates call an attribute of an op, and not the op.

The code names `torch.ops.<op>.<attribute>`, so another process can load it from Inductor's cache
wherever the op exists. The op itself is still called for a tensor off the CPU, from a C++ wrapper,
and when Inductor does not assert that sizes are as they were traced.

Importing this module imports all of Inductor.
"""

from typing import Any

import torch
from torch._inductor import config, ir, lowering
from torch._inductor.virtualized import V
from torch.utils._pytree import tree_leaves


def _may_skip_op(args: Any) -> bool:
    tensors = [x for x in tree_leaves(args) if isinstance(x, ir.IRNode)]
    is_on_cpu = all(tensor.get_device() == torch.device("cpu") for tensor in tensors)
    return is_on_cpu and config.size_asserts and not (V.graph.cpp_wrapper or V.graph.fx_wrapper)


def call_attribute(op: Any, attribute: str) -> None:
    """The attribute takes the op's arguments and returns its results."""
    constraint = lowering.tag_to_layout_constraint(lowering.get_layout_constraint_tag(op))
    lowering.make_fallback(op, constraint, warn=False)
    call_op = lowering.lowerings[op]

    def lower(*args: Any) -> Any:
        first_new = len(V.graph.operations)
        results = call_op(*args)
        if not _may_skip_op(args):
            return results
        for call in V.graph.operations[first_new:]:
            if isinstance(call, ir.FallbackKernel) and call.op_overload is op:
                call.set_python_kernel_name(f"torch.ops.{op}.{attribute}")
        return results

    lowering.lowerings[op] = lower


def fill_products(matmul: Any, linear: Any, attribute: str, transposing: Any) -> None:
    """`matmul`'s attribute takes `left, right[, bias], out=`, and Inductor reuses `out`."""
    call_matmul, call_linear = lowering.lowerings[matmul], lowering.lowerings[linear]

    def fill(left: Any, right: Any, bias: Any, columns: Any, dtype: torch.dtype) -> Any:
        operands = [ir.ExternKernel.realize_input(x) for x in (left, right, bias) if x is not None]
        layout = ir.FixedLayout(left.get_device(), dtype, [*left.get_size()[:-1], columns])
        name = f"torch.ops.{matmul}.{attribute}"
        return ir.TensorBox.create(ir.ExternKernelOut(layout, operands, python_kernel_name=name))

    def lower_matmul(left: Any, right: Any, bias: Any, dtype: torch.dtype) -> Any:
        if not _may_skip_op([left, right, bias]):
            return call_matmul(left, right, bias, dtype)
        return fill(left, right, bias, right.get_size()[1], dtype)

    def lower_linear(input: Any, weight: Any, bias: Any, rounded: Any) -> Any:
        if not _may_skip_op([input, bias, rounded]):
            return call_linear(input, weight, bias, rounded)
        right = lowering.permute(rounded, transposing(len(rounded.get_size())))
        return fill(input, right, bias, weight.get_size()[0], input.get_dtype())

    lowering.lowerings[matmul], lowering.lowerings[linear] = lower_matmul, lower_linear
