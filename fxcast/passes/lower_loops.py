"""Each loop becomes the scan op, or stays the Python loop that it means, with a note of why.

This comes after all the other passes, and only before a compiler: the op holds its step as ATen
ops, in which the diagnostics could find none of the planned nodes.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import guard_scalar

from fxcast.analysis import autocast, half_regions, nodes
from fxcast.analysis.autocast import Region
from fxcast.analysis.kernel_choice import matrix_product
from fxcast.analysis.loops import Group, Loop, has_sparse_gradient, is_loop, obstacle_to
from fxcast.analysis.nodes import op_name, value
from fxcast.errors import summary, warn
from fxcast.ops import scan
from fxcast.ops.scan.joint import Body, Product, stand_in
from fxcast.ops.scan.step import LAYER, Settings, Step
from fxcast.passes import builder
from fxcast.passes.defer_weight_gradients import deferred_products
from fxcast.passes.loops import edits
from fxcast.passes.loops.half_rows import take_half_rows
from fxcast.passes.scale_gradients import with_true_gradient
from fxcast.reporting import GraphRecord
from fxcast.runtime import loops, scales
from fxcast.torch_internals import compiled_autograd, fx_graphs


@contextlib.contextmanager
def _inside(regions: Sequence[Region]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for device, enabled, dtype in regions:
            stack.enter_context(torch.autocast(device, dtype, enabled, cache_enabled=False))
        yield


def _traced(operand: Any) -> Any:
    return value(operand) if isinstance(operand, Node) else operand


def _fix_floats(step: GraphModule) -> None:
    """Dynamo passes a Python float as a tensor, whose `item` no kernel could read at each step."""
    for node in step.graph.find_nodes(op="call_method", target="item"):
        if isinstance(value(node), torch.SymFloat):
            for user in list(node.users):
                nodes.substitute(user, node, guard_scalar(value(node)))
            step.graph.erase_node(node)
    step.recompile()


def _pass_formats_in(loop: Loop) -> None:
    """A copy got its format after the step was planned, and an inner loop is traced for that."""
    for placeholder, copy in loop.operands(Group.COPIES).items():
        builder.set_value(placeholder, value(copy), placeholder)


def _with_factors(step: GraphModule, products: list[Node]) -> GraphModule:
    """A step that also gives each product's input, and the value that gets its true gradient."""
    output, factors = step.graph.output_node(), list[Any]()
    for node in products:
        operands: Any = node.args if half_regions.is_rewritten(node) else matrix_product(node)
        factors += [operands[0], with_true_gradient(node)]
    results = output.args
    output.args = ((*nodes.nodes_in(results), *factors),)
    copy = fx_graphs.copy_graph_module(step)
    output.args = results
    copy.recompile()
    return copy


class _Arguments:
    """The op takes tensors and then sizes. Other numbers become part of the step."""

    def __init__(self, loop: Loop) -> None:
        traced = {inner: _traced(outer) for inner, outer in loop.operands().items()}
        kinds = (Tensor, torch.SymInt)
        self.passed = [x for kind in kinds for x in traced if isinstance(traced[x], kind)]
        self._fixed = [None if x in self.passed else _fixed(traced[x]) for x in traced]
        self._places = [self.passed.index(x) if x in self.passed else None for x in traced]

    def caller_of(self, step: GraphModule, regions: Sequence[Region]) -> Any:
        return functools.partial(_call_step, step, self._places, self._fixed, regions)


def _fixed(traced: Any) -> Any:
    return guard_scalar(traced) if isinstance(traced, torch.SymFloat | torch.SymBool) else traced


def _call_step(
    step: GraphModule,
    places: list[int | None],
    fixed: list[Any],
    regions: Sequence[Region],
    *args: Any,
) -> Any:
    given = (x if place is None else args[place] for place, x in zip(places, fixed, strict=True))
    with _inside(regions):
        return fx_graphs.call_quietly(step, *given)


def _register(
    loop: Loop, arguments: _Arguments, regions: Sequence[Region], settings: Settings
) -> str:
    operands, results, count = loop.operands(), value(loop.node), loop.state_count
    trains = any(result.requires_grad for result in results)
    rows, copies = loop.operands(Group.ROWS), loop.operands(Group.COPIES)
    examples, products = [], dict[Node, Product]()
    for place, inner in enumerate(arguments.passed):
        traced = value(operands[inner])
        needs_gradient = trains and inner not in copies and getattr(traced, "requires_grad", False)
        if place < count:
            traced = results[place]  # Code after the loop may count on the strides of a state.
            needs_gradient |= traced.requires_grad
        examples.append(stand_in(value(inner) if inner in rows else traced, needs_gradient))
        for node in deferred_products(inner) if needs_gradient else ():
            products[node] = Product(place, op_name(node) != "linear", scales.summed_product)
    function = arguments.caller_of(_with_factors(loop.step, list(products)), regions)
    outputs = list(map(value, loop.results[count:]))
    body = Body(function, examples, count, len(rows), outputs, list(products.values()))
    plain = functools.partial(loops.loop, arguments.caller_of(loop.step, regions))
    with torch.set_grad_enabled(trains), compiled_autograd.switched_off():
        return scan.register(body, plain, settings._replace(length=_traced(loop.node.args[1])))


def _lower(loop: Loop, regions: Sequence[Region], settings: Settings) -> str:
    """Why the loop stays as it is, if it does."""
    if obstacle := obstacle_to(loop):
        return obstacle
    if has_sparse_gradient(loop):
        if settings.inductor is None:
            return "a gradient in its step is sparse"
        warn(
            f"The loop at {nodes.source(loop.node)[0]} gives a dense gradient where eager code "
            "gives a sparse one, because Inductor cannot add sparse gradients. For SparseAdam, "
            'move the lookup out of the loop, or use compiler="aot_eager".'
        )
    try:
        _fix_floats(loop.step)
        take_half_rows(loop)
        arguments = _Arguments(loop)
        key = _register(loop, arguments, regions, settings)
    except Exception as error:  # Whatever it was, the plain loop gives eager's results.
        return f"its step could not be traced ({summary(error)})"
    node, attribute, operands = loop.node, loop.node.all_input_nodes[0], loop.operands()
    with node.graph.inserting_before(node):
        for inner, copy in loop.operands(Group.COPIES).items():
            operands[inner] = builder.call(node, torch.detach, copy, traced=value(copy))
    varying = len(loop.operands(Group.STATES, Group.ROWS))
    constants = [operands[inner] for inner in arguments.passed[varying:]]
    node.target, node.args = scan.call, (key, *node.args[1 : Group.CONSTANTS], constants)
    edits.release(attribute)
    return ""


class _Lowering:
    def __init__(self, record: GraphRecord, settings: Settings) -> None:
        self._record, self._settings = record, settings

    def visit(self, module: GraphModule, around: Sequence[Region]) -> None:
        """Inner loops come first, so that the step around one is traced with its op."""
        for node, regions in autocast.nested(module.graph, *around):
            if is_loop(node):
                _pass_formats_in(Loop(node))
            for body in map(nodes.attribute, nodes.bodies(node)):
                if _has_loop(body):
                    self.visit(body, regions)
            if is_loop(node):
                self._visit_loop(Loop(node), regions)
        module.recompile()

    def _visit_loop(self, loop: Loop, regions: Sequence[Region]) -> None:
        record, place = self._record, nodes.source(loop.node)[0]
        name = f"The loop at {place}" if place else "A loop"
        obstacle = (
            _lower(loop, regions, self._settings) if record.policy.kernels else "kernels=False"
        )
        if obstacle:
            record.notes.append(
                f"{name} was traced once, but is no scan: {obstacle}. It runs as a Python loop, "
                "which a compiler unrolls for each length."
            )
            return
        passes = scan.passes_of(str(loop.node.args[0]))
        record.notes.append(f"{name} runs as one scan.{_not_fused(passes)}")
        how = " and ".join(dict.fromkeys(step.describe() for step in passes))
        planned, device = loop.node.meta.get("fxcast_row"), nodes.device_of(loop.node)
        for index, row in enumerate(record.rows):
            if planned and device and row._replace(shared=0) == planned:
                record.rows[index] = row._replace(
                    kernel=f"fxcast scan, {how}",
                    family="scan",
                    device=device.type,
                    layer=LAYER,
                    steps=tuple(step.key for step in passes),
                )
                return


def _not_fused(passes: Sequence[Step]) -> str:
    for part, step in zip(("step", "backward"), passes, strict=False):
        if step.obstacle:
            return f" Its {part} is not fused into one kernel, because {step.obstacle}."
    return ""


def _has_loop(module: GraphModule) -> bool:
    graphs = (inner.graph for inner in module.modules() if isinstance(inner, GraphModule))
    return any(graph.find_nodes(op="call_function", target=loops.loop) for graph in graphs)


def lower_loops(module: GraphModule, record: GraphRecord, settings: Settings) -> None:
    if _has_loop(module):
        _Lowering(record, settings).visit(module, autocast.of_caller())
