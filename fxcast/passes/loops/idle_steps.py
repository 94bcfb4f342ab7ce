"""Keep a loop's backward out of the work that eager code gives no gradient.

A scan's backward is the same at each step, so it gives that work zeros. An infinite derivative
turns those into NaN, and a custom backward into anything. So the operands of such ops go through a
`where` that passes their gradient only at the steps at which eager code has one.
"""

import functools
from collections.abc import Hashable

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

_QUOTIENTS = lists.ops("div fmod imod mod remainder")
_SINGULAR = _QUOTIENTS | lists.ops("""
    acos acosh addcdiv arccosh arctanh asin atan2 atanh autograd_function_apply cosh cross_entropy
    digamma entr erfinv exp exp2 expm1 float_power gammaln hypot kl_div lgamma linalg_norm
    linalg_vector_norm log log10 log1p log2 log_softmax logaddexp logaddexp2 logcumsumexp logit
    logsumexp ndtri norm polygamma pow psi reciprocal rsqrt sinh softmax sqrt std std_mean xlog1py
    xlogy
""")
_SINGULAR_WITHOUT_EPS = lists.ops("""
    cosine_similarity group_norm instance_norm layer_norm normalize rms_norm
""")
_MULTIPLICATIONS = lists.ops("addcmul lerp mul")


def _has_no_eps(norm: Node) -> bool:
    """A built-in function may get it by position, where only its type tells it from a `dim`."""
    return nodes.option(norm, "eps") == 0 or any(type(x) is float and x == 0 for x in norm.args)


def _is_singular(node: Node) -> bool:
    name, number = op_name(node), nodes.argument(node, 1, "other")
    if isinstance(number, int | float) and (name in _QUOTIENTS or (name == "pow" and number >= 1)):
        return False
    if name in _SINGULAR_WITHOUT_EPS:
        return _has_no_eps(node)
    inner = (x for body in nodes.bodies(node) for x in nodes.attribute(body).graph.nodes)
    return name in _SINGULAR or any(map(_is_singular, inner))


def _spoiling_zeros(loop: Loop, effects: Effects) -> list[Node]:
    """The singular ops, and the multiplications by what they may have made infinite."""
    found, tainted, steady = [], set[Hashable](), purity.steady_nodes(loop)
    for node in (x for x in loop.graph.nodes if x not in steady):
        is_singular = _is_singular(node)
        if is_singular or not tainted.isdisjoint(map(effects.group, node.all_input_nodes)):
            tainted.update(map(effects.group, [node, *effects.written_by(node)]))
            found += [node] * (is_singular or op_name(node) in _MULTIPLICATIONS)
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


def _gate(node: Node, operand: Node, flag: Node, is_overwritten: bool) -> None:
    splicer = builder.Splicer(node)
    with node.graph.inserting_before(node):
        is_live, tensor = splicer.proxies((flag, operand))
        gated = splicer.call(torch.where, is_live, tensor, tensor.detach())
        # The operand's other readers must still see what the node writes.
        node.replace_input_with(operand, (tensor.copy_(gated) if is_overwritten else gated).node)


def gate_idle_steps(loop: Loop) -> None:
    if not torch.is_grad_enabled():
        return
    effects = Effects(loop.graph, {})
    if not (spoiling := _spoiling_zeros(loop, effects)):
        return
    spans, flag_for = live_steps(loop), functools.cache(functools.partial(_add_flag, loop))
    for node in (x for x in spoiling if spans.get(x, EVERY_STEP) != EVERY_STEP):
        for operand in node.all_input_nodes:
            traced, is_overwritten = value(operand), operand in effects.written_by(node)
            # A subgraph may write, or give back, any of its operands.
            is_unknown = nodes.bodies(node) and effects.is_written(operand)
            if isinstance(traced, Tensor) and traced.requires_grad and not is_unknown:
                _gate(node, operand, flag_for(spans[node], traced.device), is_overwritten)
