"""Leave in a graph only calls that trace to what a saved program can hold.

fxcast's scan op knows its step by a digest, so a loop becomes torch's `scan`, which holds it.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from fxcast.analysis import nodes
from fxcast.analysis.loops import is_loop
from fxcast.cells.call import CELL_OF, Call
from fxcast.deploy.exporting.sizes import is_fixed
from fxcast.ops import portable
from fxcast.ops.library import Op
from fxcast.ops.portable import layers
from fxcast.runtime import casts, half
from fxcast.torch_internals import exporting, fx_graphs


def graph_modules(module: torch.nn.Module) -> Iterator[GraphModule]:
    return (inner for inner in module.modules() if isinstance(inner, GraphModule))


def _either(is_new: Tensor, new: Tensor, old: Tensor) -> Tensor:
    """ONNX Runtime has no `Where` of booleans, nor of the narrowest integers."""
    is_new = is_new.to(old.device)
    if old.dtype in (torch.bool, torch.int8, torch.int16):
        return torch.where(is_new, new.int(), old.int()).to(old.dtype)
    return torch.where(is_new, new, old)


def _scan_of_any_length(
    step: Callable[..., Sequence[Tensor]],
    length: int,
    states: Sequence[Tensor],
    rows: Sequence[Tensor],
    constants: Sequence[Any],
) -> Sequence[Tensor]:
    """A scan needs a step, and a loop over `x[1:]` may have none. So this adds an idle one."""
    count = len(states)

    def masked(*args: Any) -> list[Tensor]:
        is_real, results = args[count], step(*args[:count], *args[count + 1 :])
        pairs = zip(results[:count], args[:count], strict=True)
        return [*(_either(is_real, new, old) for new, old in pairs), *results[count:]]

    is_real = torch.arange(length + 1, device=rows[0].device) < length
    padded = [torch.cat([x, x.new_zeros(1, *x.shape[1:])]) for x in rows]
    results = exporting.scan(masked, states, [is_real, *padded], constants)
    return [*results[:count], *(x.narrow(0, 0, length) for x in results[count:])]


def _as_traced(operand: Any) -> Any:
    """A model's tensor that is no parameter or buffer is real until an op takes it."""
    return operand.detach() if type(operand) is Tensor else operand


def _scan(
    step: GraphModule,
    length: Any,
    states: Sequence[Tensor],
    rows: Sequence[Tensor],
    constants: Sequence[Any],
    copies: Sequence[Tensor] = (),
) -> tuple[Tensor, ...]:
    """`runtime.loops.loop`. The op needs a row to count by, and takes no other Python values."""
    given, count = [*constants, *copies], len(states) + len(rows)
    placeholders = step.graph.find_nodes(op="placeholder")[count:]
    passed = {
        index: x
        for index, (x, node) in enumerate(zip(given, placeholders, strict=True))
        if isinstance(x, Tensor | torch.SymInt) and node.users
    }
    counter = [] if rows else [torch.arange(length, device=states[0].device if states else None)]

    result_count = len(nodes.nodes_in(step.graph.output_node().args))

    def call(*args: Any) -> Any:
        inner = dict(zip(passed, args[count + len(counter) :], strict=True))
        others = (inner.get(index, x) for index, x in enumerate(given))
        results = fx_graphs.call_quietly(step, *args[:count], *others)
        # Inductor fails on a scan that has a single result.
        return [*results, results[0].new_zeros(())] if result_count == 1 else results

    groups = states, [*rows, *counter], passed.values()
    operands = [list(map(_as_traced, group)) for group in groups]
    if is_fixed(length) or length.node.expr.is_Symbol:
        return tuple(exporting.scan(call, *operands))[:result_count]
    return tuple(_scan_of_any_length(call, length, *operands))[:result_count]


def _call_body(body: Callable[..., Any], *args: Any, **options: Any) -> Any:
    return body(*args)


def _with_state(run: Op, op: str, dtype: torch.dtype, *args: Any) -> Any:
    return run(*layers.with_state(Call.of(op, args), dtype).args)


def _retarget(node: Node, function: Op) -> None:
    """FX needs a name for the code that it writes."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    node.target = call


def op_of(node: Node) -> Any:
    return getattr(node.target, "default", node.target) if nodes.is_fxcast_op(node) else None


def replace_ops(module: GraphModule, replacements: Mapping[Op, Op]) -> None:
    for inner in graph_modules(module):
        for node in inner.graph.nodes:
            if (op := op_of(node)) is None:
                continue
            function, name = replacements.get(op, op), nodes.op_name(node)
            if name in CELL_OF:
                dtype = next(nodes.tensors_in(nodes.value(node))).dtype
                function = functools.partial(_with_state, function, name, dtype)
            _retarget(node, function)
        inner.recompile()


def _in_float32(norm: Op, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    result = norm(input.float(), *args, **kwargs)
    if isinstance(result, Tensor):
        return result.to(input.dtype)
    return result[0].to(input.dtype), *result[1:]


def widen_batch_norms(module: GraphModule) -> None:
    """ONNX's optimizer folds float32 statistics into a half layer, and the file is then invalid."""
    for inner in graph_modules(module):
        for node in inner.graph.nodes:
            if node.op == "call_function" and nodes.op_name(node) == "batch_norm":
                operands = nodes.tensors_in([nodes.value(x) for x in node.all_input_nodes])
                if len({x.dtype for x in operands}) > 1:
                    _retarget(node, functools.partial(_in_float32, node.target))
        inner.recompile()


def lower(module: GraphModule, keeps_kernels: bool) -> None:
    for inner in graph_modules(module):
        for node in inner.graph.nodes:
            if is_loop(node):
                node.target = _scan
            elif nodes.op_name(node) == "tag_activation_checkpoint":
                node.target = _call_body
            elif node.target in (half.linear, half.matmul):
                # The unrounded operands only get gradients, and a scan need not be given them.
                input, _, bias, rounded, *_ = node.args
                node.args = (input, rounded, bias, rounded)
            elif node.target is casts.reuse:
                for user in list(node.users):
                    nodes.substitute(user, node, node.args[1])
                inner.graph.erase_node(node)
    widen_batch_norms(module)
    replace_ops(module, {} if keeps_kernels else portable.replacements())
