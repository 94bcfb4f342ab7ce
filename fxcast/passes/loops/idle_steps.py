"""Keep a loop's backward out of the work that eager code gives no gradient.

A scan's backward is the same at each step, so it gives that work zeros. An infinite derivative
turns those into NaN, and a custom backward into anything. So the operands of such ops go through a
`where` that passes their gradient only at the steps at which eager code has one.
"""

import functools

import torch
from torch import Tensor
from torch.fx import Node

from fxcast.analysis import nodes
from fxcast.analysis.effects import Effects
from fxcast.analysis.live_steps import EVERY_STEP, Span, live_steps
from fxcast.analysis.loops import Group, Loop
from fxcast.analysis.nodes import op_name, value
from fxcast.passes import builder
from fxcast.passes.loops import edits, purity
from fxcast.policy import lists

_SINGULAR = lists.ops("""
    acos acosh addcdiv asin atan2 atanh autograd_function_apply cosh cross_entropy digamma div entr
    erfinv exp exp2 expm1 float_power hypot kl_div lgamma linalg_norm linalg_vector_norm log log10
    log1p log2 log_softmax logaddexp logaddexp2 logcumsumexp logit logsumexp norm pow reciprocal
    rsqrt sinh softmax sqrt std xlog1py xlogy
""")


def _is_singular(node: Node) -> bool:
    name, number = op_name(node), nodes.argument(node, 1, "other")
    if isinstance(number, int | float) and (name == "div" or (name == "pow" and number >= 1)):
        return False
    inner = (x for body in nodes.bodies(node) for x in nodes.attribute(body).graph.nodes)
    return name in _SINGULAR or any(map(_is_singular, inner))


def _spoiling_zeros(loop: Loop) -> list[Node]:
    """The singular ops, and the multiplications by what they may have made infinite."""
    found, tainted, steady = [], set[Node](), purity.steady_nodes(loop)
    for node in (x for x in loop.graph.nodes if x not in steady):
        if (is_singular := _is_singular(node)) or not tainted.isdisjoint(node.all_input_nodes):
            tainted.add(node)
            found += [node] * (is_singular or op_name(node) == "mul")
    return found


def _add_flag(loop: Loop, span: Span | None, device: torch.device) -> Node:
    """A row of the loop that is true at the steps of `span`."""
    splicer = builder.Splicer(loop.node)
    with loop.node.graph.inserting_before(loop.node):
        length = splicer.proxies(loop.length)
        steps = splicer.call(torch.arange, length, device=device)
        first, last = (x + length if x < 0 else x for x in span) if span else (1, 0)
        flags = ((steps >= first) & (steps <= last)).node
    flag = edits.add_operand(loop, Group.ROWS, flags, flags)
    builder.set_value(flag, value(flags).new_empty(()), flags)
    return flag


def gate_idle_steps(loop: Loop) -> None:
    if not torch.is_grad_enabled() or not (spoiling := _spoiling_zeros(loop)):
        return
    spans, effects = live_steps(loop), Effects(loop.graph, {})
    flag_for = functools.cache(functools.partial(_add_flag, loop))
    for node in (x for x in spoiling if spans.get(x, EVERY_STEP) != EVERY_STEP):
        for operand in node.all_input_nodes:
            traced = value(operand)
            if (
                isinstance(traced, Tensor)
                and traced.requires_grad
                and not effects.is_written(operand)
            ):
                splicer, flag = builder.Splicer(node), flag_for(spans[node], traced.device)
                with loop.graph.inserting_before(node):
                    is_live, tensor = splicer.proxies((flag, operand))
                    gated = splicer.call(torch.where, is_live, tensor, tensor.detach())
                node.replace_input_with(operand, gated.node)
