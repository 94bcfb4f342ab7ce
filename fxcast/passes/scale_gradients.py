"""No gradient is rounded to float16 before it has been scaled to fit, nor leaves half scaled.

One scale for the graph cannot do that: with the loss inside it, the gradient arrives as 1 and
shrinks on the way. So each half region gets an exit that gives its result in float32, and picks a
scale in backward. Whatever takes that result, in float32 or in half, sends its gradient there.

Only gradient edges move. Forward computes what it did, from the same half values.
"""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from fxcast.analysis import half_regions, nodes, operands, recurrences
from fxcast.analysis.decision import Rewrite
from fxcast.analysis.effects import inside_function_transforms
from fxcast.analysis.half_regions import HalfRegion, Kind, origin, result_of
from fxcast.analysis.kernel_choice import matrix_product
from fxcast.analysis.loops import spans_steps
from fxcast.analysis.nodes import op_name, value
from fxcast.analysis.operands import Role
from fxcast.passes import builder
from fxcast.passes.context import Context
from fxcast.policy import lists
from fxcast.runtime import casts, gains, half, modules, scales
from fxcast.runtime.convolutions import leave_convolution

_EXITS = (scales.leave, scales.leave_linear, leave_convolution)
_STRONG_FOLLOWERS = lists.ops("batch_norm glu max_pool1d max_pool2d max_pool3d pad")
_ADD_FIRST = lists.ops("addbmm addmm addmv addr baddbmm")
_CONTRACTIONS = lists.MATMULS | lists.ops("bilinear conv_tbc dot prelu tensordot vdot")


def _gain(region: HalfRegion, context: Context) -> Any:
    """A number, or a node that finds it from the operands."""
    node, result = region.members[0], result_of(region.members[0])
    name, given = op_name(node), half_regions.differentiable_operands(node)

    def named(*keywords: str) -> list[Any]:
        return [nodes.argument(node, *pair) for pair in enumerate(keywords)]

    def measure(function: gains.Gain, *args: Any) -> Node:
        return builder.call(node, function, result, *args)

    if region.kind is Kind.FOLLOWERS:
        is_mild = _STRONG_FOLLOWERS.isdisjoint(map(op_name, region.members))
        return gains.MILD if is_mild else gains.STRONG
    if name == "sru":
        return measure(gains.sru, nodes.argument(node, 4, "cell"))
    if name in lists.RECURRENT:
        is_opened = context.plan[node].kernel.rewrite is Rewrite.OPENED_STEP
        return measure(
            gains.recurrence, node.args[0], recurrences.is_sequence(node) and not is_opened
        )
    if half_regions.is_rewritten(node):
        return measure(gains.contraction, node.args[:2], node.args[2])
    if name in _CONTRACTIONS:
        given = operands.with_role(node, Role.HALF)
        has_bias = len(given) == {"linear": 3, "conv_tbc": 3, "bilinear": 4}.get(name)
        addends = [given.pop(0)] if name in _ADD_FIRST else [given.pop()] if has_bias else []
        factors = [nodes.arguments(node).get(keyword, 1) for keyword in ("alpha", "beta")]
        return measure(gains.contraction, given, addends, *factors)
    if name in lists.CONVOLUTIONS:
        return measure(gains.convolution, *named("input", "weight", "bias"))
    if name in lists.ATTENTION:
        masks = operands.with_role(node, Role.MASK)
        return measure(gains.attention, *named("query", "key", "value"), *masks)
    return measure(gains.broadcast if name in lists.FOLLOW else gains.unknown, given)


class _Scaler:
    def __init__(self, graph: Graph, context: Context) -> None:
        self.graph, self.context = graph, context
        self.regions = half_regions.find_regions(context.plan, context)
        self.widened = builder.Retyper(torch.float32, source=torch.float16)
        self.exits: dict[Node, Node] = {}
        self.tokens: dict[Node, Node] = {}

    def source(self, operand: Node) -> Any:
        """The float32 value that an operand stands for."""
        found = origin(operand)
        return self.exits.get(found) or half_regions.before_cast(found)

    def replace_operands(self, node: Node, new: dict[Node, Node]) -> None:
        arguments = nodes.arguments(node)
        for key in half_regions.differentiable_keys(node):
            replaced = map_arg(arguments[key], lambda operand: new.get(operand, operand))
            if isinstance(key, int):
                node.update_arg(key, replaced)
            else:
                node.update_kwarg(key, replaced)

    def cut(self, node: Node, crossing: list[Node]) -> None:
        """For a node with no scale: its half operands send their gradients to their exits."""
        new = {}
        for operand in (x for x in crossing if origin(x) in self.exits):
            # Where no gradient is recorded, an exit is half, and must still be widened.
            is_emulated = operand.target is half.emulated
            copy = operand.all_input_nodes[0] if is_emulated else operand
            edge = builder.call(
                node, casts.reuse, self.exits[origin(copy)], copy, traced=value(copy)
            )
            new[operand] = builder.call(node, half.emulated, edge) if is_emulated else edge
        self.replace_operands(node, new)
        for operand in (x for x in new if x.target is half.emulated and not x.users):
            self.graph.erase_node(operand)

    def enter(self, node: Node, crossing: list[Node]) -> None:
        sources = list(map(self.source, crossing))
        entered = builder.call(node, scales.enter, sources, crossing)
        self.tokens[node], *values = (
            builder.call(node, operator.getitem, entered, index, traced=value(operand))
            for index, operand in enumerate([None, *crossing])
        )
        self.replace_operands(node, dict(zip(crossing, values, strict=True)))

    def rewire_operands(self, node: Node, region: HalfRegion) -> None:
        if op_name(node) in lists.RECURRENT - {"sru"} and not recurrences.has_half_state(node):
            input = nodes.nodes_in(node.args[0])[0]
            node.update_arg(0, self.exits.get(origin(input), input))
        given = half_regions.differentiable_operands(node)
        crossing = [x for x in given if self.regions.get(origin(x)) is not region]
        if region.kind in (Kind.LINEAR, Kind.CONVOLUTION, Kind.FOREIGN):
            self.cut(node, crossing)
        elif region.kind in (Kind.FOLLOWERS, Kind.SINGLE) and crossing:
            self.enter(node, crossing)

    def convolved(self, node: Node) -> tuple[Any, ...]:
        """What `leave_convolution` takes after the result."""
        given = half_regions.convolution_arguments(node)
        assert given is not None
        sources = map_arg([given[name] for name in ("input", "weight", "bias")], self.source)
        halves = map_arg(
            (given["input"], given["weight"]),
            lambda x: x.args[0] if x.target is half.emulated else x,
        )
        sizes = [given[name] for name in ("stride", "padding", "dilation")]
        rest = ["transpose" in op_name(node), given.get("output_padding", 0), given["groups"]]
        return sources, *halves, [*sizes, *rest]

    def exit(self, node: Node, region: HalfRegion) -> Node:
        result = result_of(node)
        traced = self.widened(value(result))
        if region.kind is Kind.VIEW:
            data = half_regions.differentiable_operands(node)[0]
            return builder.repeat(node, {data: self.source(data)}, traced)
        if region.kind is Kind.LINEAR:
            product: Any = matrix_product(node)
            if half_regions.is_rewritten(node):
                product = (*node.args[:2], node.args[4])
            rounded = node.args[3] if half_regions.is_rewritten(node) else product[1]
            args = map_arg(list(product), self.source), product[0], rounded
            options = op_name(node) == "linear", spans_steps(node)
            return builder.call(node, scales.leave_linear, result, *args, *options, traced=traced)
        if region.kind is Kind.CONVOLUTION:
            return builder.call(
                node, leave_convolution, result, *self.convolved(node), traced=traced
            )
        tokens = [self.tokens[member] for member in region.members if member in self.tokens]
        gain = _gain(region, self.context)
        return builder.call(node, scales.leave, result, tokens, gain, traced=traced)

    def visit(self, node: Node) -> None:
        region, result = self.regions[node], result_of(node)
        with self.graph.inserting_before(node):
            if node.op == "call_module" and region.kind is not Kind.VIEW:
                _pass_parameters(node)
            self.rewire_operands(node, region)
        if region.kind in (Kind.FOLLOWERS, Kind.SINGLE, Kind.LINEAR, Kind.CONVOLUTION):
            node.meta["fxcast_is_scaled"] = True
        if node is not region.members[0] or region.kind is Kind.WIDE:
            return
        users = list(result.users)
        with self.graph.inserting_before(result.next):
            if region.kind is Kind.FOREIGN:
                exit = builder.call(node, casts.widen, result, torch.float32)
            else:
                exit = self.exit(node, region)
        self.exits[node] = exit
        gives_float32 = op_name(node) in lists.RECURRENT and node not in self.context.half_results
        for user in users:
            if user.target is casts.widen:
                user.args = (exit, user.args[1], True)
            elif gives_float32:
                user.replace_input_with(result, exit)


def _pass_parameters(node: Node) -> None:
    """A closed module, such as a batch norm, is handed its parameters, so they can be entered."""
    if not (names := [name for name, _ in nodes.attribute(node).named_parameters()]):
        return
    graph, path = node.graph, node.target
    parameters = [graph.get_attr(f"{path}.{name}") for name in names]
    input = nodes.argument(node, 0, "input")
    node.op, node.target, node.kwargs = "call_function", modules.call_with, {}
    node.args = (input, graph.get_attr(str(path)), names, parameters)


def with_true_gradient(node: Node) -> Node | None:
    """Where a planned node's gradient arrives unscaled. Inside a region, nowhere."""
    result = result_of(node)
    if not node.meta.get("fxcast_is_scaled"):
        return result
    exits = (x for x in result.users if x.target in _EXITS)
    return next((x for x in exits if x.args[0] is result), None)


def scale_gradients(graph: Graph, context: Context) -> None:
    if not context.scales_gradients:
        return
    inside = (x for x in inside_function_transforms(graph) if x in context.plan)
    if any(context.plan[x].half or nodes.bodies(x) for x in inside):
        context.note_unscaled(
            "Float16 gradients are not scaled inside torch.func or forward mode, and can "
            "underflow there."
        )
    scaler = _Scaler(graph, context)
    for node in context.walk(scaler.regions):
        scaler.visit(node)
        if scaler.regions[node].kind is Kind.FOREIGN:
            where = context.scopes_of(node)[0].name or "(model)"
            context.note_unscaled(
                f"A custom backward in {where} gets unscaled float16 gradients, which can "
                "underflow."
            )
