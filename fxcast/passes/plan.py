"""Decide each node's precision and kernel, with a reason. The graph is not changed.

Lists and rules first say which nodes are half, which are float32, and which could go either way.
The last kind are half only between a half producer and a half consumer. That needs no search:
start with all of them half, and drop those that fail until none does.
"""

import functools

import torch
from torch.fx import Graph, Node

from fxcast.analysis import (
    autocast,
    consumers,
    flex_attention,
    frozen_models,
    loops,
    nodes,
    operands,
    ranges,
    recurrences,
    replanning,
    selectors,
)
from fxcast.analysis.decision import LEFT_TO_AUTOCAST, NOT_FLOAT32, Decision
from fxcast.analysis.effects import Effects
from fxcast.analysis.facts import Target
from fxcast.analysis.kernel_choice import (
    choose_kernel,
    has_no_kernels,
    keeps_torchs_rnn,
    lacks_kernel,
)
from fxcast.analysis.nodes import op_name, value
from fxcast.analysis.operands import Role
from fxcast.analysis.risks import find_risks
from fxcast.passes.context import Context
from fxcast.policy import lists, rules
from fxcast.torch_internals import memory

# Autograd adds a half value's gradients in half, which is exact enough for a few terms only.
_MOST_HALF_CONSUMERS = 8

_FOLLOWS = Decision(True, "follows its input")
_FORCEABLE = lists.LISTED - lists.VIEWS
_RARE_PRODUCTS = lists.ops("bilinear inner tensordot")
_TUPLES = frozenset({"chunk", "split", "split_with_sizes", "tensor_split", "unbind"})


class _Planner:
    def __init__(self, graph: Graph, context: Context) -> None:
        self.context, self.policy, self.effects = context, context.policy, context.effects
        self.out_of_range, self.sensitive = find_risks(graph, context)

    def float_rule(self, node: Node) -> str:
        """Why the policy keeps a node in float32, if it does."""
        context, policy = self.context, self.policy
        scopes = context.scopes_of(node) if policy.float_modules or policy.pins else []
        owners = context.owners_of_views(node) if policy.float_modules else []
        rule = context.scopes.matching([*scopes, *owners], policy.float_modules, every=False)
        if policy.pins and nodes.CHILD in node.meta:  # Older files pin the layer around it.
            scopes = [*scopes, *context.scopes.of(node, context.parameters_of(node))]
        pin_of = functools.partial(context.scopes.pin_of, scopes)
        return selectors.why_float(node, policy, rule, pin_of)

    def user_rule(self, node: Node) -> Decision | None:
        context, policy, name = self.context, self.policy, op_name(node)
        mark = rules.of(node)
        if region := context.regions.get(node):
            return Decision(False, LEFT_TO_AUTOCAST if region.enabled else "autocast is disabled")
        if mark in ("float", "off"):
            return Decision(False, "amp: float" if mark == "float" else "amp: casts disabled")
        if name in lists.WHITELIST and context.scopes.is_foreign(
            node, context.tensors_read_by(node)
        ):
            return Decision(False, "part of another model")
        if reason := self.float_rule(node) or frozen_models.why_float(node, context):
            return Decision(False, reason)
        if replanning.was_left_in_float32(node, context):
            return Decision(False, "planned earlier")
        if policy.half_modules:
            rule = context.scopes.matching(context.scopes_of(node), policy.half_modules, every=True)
            if rule and name in _FORCEABLE:
                return Decision(True, f"half module {selectors.label(rule)}")
        if mark == "half" and (name in _FORCEABLE or operands.is_library_kernel(node)):
            return Decision(True, "amp: half")
        if mark == "promote" and name in lists.WHITELIST:
            # A recurrent op's float32 state is the widest of its operands.
            if name in lists.RECURRENT:
                return Decision(False, "amp: promote")
            return self.follower(node)
        return Decision(True, "policy whitelist") if name in policy.whitelist else None

    def obstacle(self, node: Node) -> str:
        """Why a node cannot run in half, whoever asks for it."""
        name, data = op_name(node), operands.with_role(node, Role.HALF, Role.ROUNDED)
        examples = [value(node), *map(value, data), *map(self.context.tensors.get, data)]
        for tensor in nodes.tensors_in(examples):
            if tensor.is_complex() or (
                tensor.is_floating_point() and tensor.dtype != torch.float32
            ):
                return NOT_FLOAT32
            if tensor.layout != torch.strided or tensor.is_nested:
                return "not a dense tensor"
        if self.context.has_subclass(node):
            return "a tensor subclass"
        if not nodes.may_be_floating(node) or not (data or name == "sru"):
            return NOT_FLOAT32
        if node.op == "call_module" and name not in lists.STRUCTURAL:
            if name in lists.WHITELIST or list(nodes.attribute(node).state_dict()):
                return "the module could not be opened"
        if name in lists.RECURRENT and (
            not nodes.is_fxcast_op(node) or keeps_torchs_rnn(node, self.context)
        ):
            return "torch's op would hold its state in half"
        written = self.effects.written_by(node)
        if written and (name != "batch_norm" or data[0] in written):
            return "writes in place"
        constants = nodes.constants_in(list(nodes.arguments(node).values()))
        if node.kwargs.get("dtype") or any(isinstance(x, torch.dtype) for x in constants):
            return "explicit dtype"
        if name not in lists.STRUCTURAL and ranges.has_unfit_constant(node, self.policy.dtype):
            return "constant outside half's range"
        if flex_attention.is_one(node) and flex_attention.has_read_statistics(node):
            return "its log-sum-exp or maximum is read"
        return ""

    def product(self, node: Node) -> Decision:
        name, data = op_name(node), operands.with_role(node, Role.HALF)
        if node.meta.get("fxcast_needs_context"):
            return Decision(False, "only a graph could show that half is safe")
        if node in self.context.fixed:
            return Decision(False, "depends on no parameter or float input")
        if not self.out_of_range.isdisjoint(data):
            return Decision(False, "constant outside half's range")
        if name == "einsum" and (
            len(data) < 2 or _sums_nothing(nodes.argument(node, 0, "equation"))
        ):
            return Decision(False, "not a product")
        if use := self.sensitive.get(node):
            return Decision(False, use.value)
        weights = [x for x in data if nodes.is_parameter(x, self.context.tensors)]
        if consumers.gives_angles(node, weights, self.context):
            return Decision(False, "gives an angle")
        if not weights and consumers.may_add_mask(node, self.context):
            return Decision(False, "may add a mask")
        return Decision(True, "whitelist")

    def follower(self, node: Node) -> Decision:
        name = op_name(node)
        if self.effects.is_written(node):
            return Decision(False, "written in place")
        if self.effects.is_exposed(node):
            return Decision(False, "seen by the caller")
        if loops.spans_steps(node) and self.context.trains and self.policy.dtype == torch.float16:
            return Decision(False, "spans the steps of a loop")
        if name == "getitem" and not _is_basic_index(node):
            return Decision(False, "indexed by a tensor")
        if name == "add" and not _is_plain_sum(node):
            return Decision(False, "arithmetic")
        if name == "index_put" and nodes.argument(node, 3, "accumulate"):
            return Decision(False, "accumulates")
        if name == "pad" and nodes.argument(node, 2, "mode") == "replicate":
            return Decision(False, "accumulates")
        return _FOLLOWS

    def decide(self, node: Node) -> Decision:
        if loops.is_loop(node):
            return Decision(False, "keeps the dtypes of its states")
        name, decision = op_name(node), self.user_rule(node)
        if decision is None:
            if name in lists.BLACKLIST:
                return Decision(False, "blacklist")
            if name not in lists.LISTED:
                return Decision(False, "has hooks" if name.endswith("(hooked)") else "on no list")
        elif not decision.half:
            return decision
        if obstacle := self.obstacle(node):
            return Decision(False, obstacle)
        if decision is None:
            decision = self.product(node) if name in lists.WHITELIST else self.follower(node)
        elif name in lists.VIEWS or name in lists.DROPOUTS:
            decision = self.follower(node)
        if decision is _FOLLOWS or not decision.half:
            return decision
        if self.context.target is Target.INDUCTOR and lacks_kernel(node, self.context):
            return Decision(False, "no half kernel on this CPU", planned_half=True)
        # With the casts around cuDNN in the graph, a half neighbour needs none.
        may_move = self.context.target is Target.MODULE
        if not may_move and recurrences.goes_to_cudnn(node, self.policy.dtype):
            recurrences.plan_half_state(node)
        return decision._replace(
            held=self.effects.is_written(node) or self.effects.is_exposed(node)
        )


def _sums_nothing(equation: object) -> bool:
    """As an outer product, such as that of positions and frequencies."""
    if not isinstance(equation, str):
        return False
    operands, arrow, result = equation.partition("->")
    indices = list(filter(str.isalpha, operands))
    if not arrow:
        return len(indices) == len(set(indices))
    return set(indices) <= set(result) and ("..." in result or "..." not in operands)


def _is_plain_sum(node: Node) -> bool:
    return len(operands.with_role(node, Role.HALF)) == 2 and node.kwargs.get("alpha", 1) in (1, -1)


def _is_basic_index(node: Node) -> bool:
    key = node.args[1]
    return not any(
        isinstance(item, list | tuple)
        or (isinstance(item, Node) and not isinstance(value(item), int | torch.SymInt))
        for item in (key if isinstance(key, tuple) else (key,))
    )


def gives_half(node: Node, plan: dict[Node, Decision]) -> bool:
    """Whether a node's own result is half. Only on cuDNN is a recurrent op's state half too."""
    if node not in plan or not plan[node].half:
        return False
    if op_name(node) == "sru":
        gates = node.args[0]
        assert isinstance(gates, Node)
        return node.args[-1] is True and is_half_value(gates, plan)
    return op_name(node) not in lists.RECURRENT or recurrences.has_half_state(node)


def is_half_value(node: Node, plan: dict[Node, Decision]) -> bool:
    """Whether consumers can take a node's result in half, with no cast."""
    return gives_half(node, plan) and not plan[node].held


def _settle_followers(plan: dict[Node, Decision]) -> None:
    inputs = {
        node: operands.with_role(node, Role.HALF, Role.EITHER)
        for node, decision in plan.items()
        if decision.half
    }
    edges = {(operand, user) for user in inputs for operand in inputs[user]}
    followers = [node for node in inputs if plan[node] is _FOLLOWS]

    def takes_half(user: Node, node: Node) -> bool:
        return (node, user) in edges and plan[user].half

    def drop_those_without_half_inputs() -> None:
        for node in followers:
            is_state = op_name(inputs[node][0]) == "sru" and node.args[1:] != (0,)
            if is_state or not all(is_half_value(x, plan) for x in inputs[node]):
                plan[node] = Decision(False, "float32 input")

    def drop_those_not_wanted() -> None:
        only_half_follows = set()
        for node in reversed(followers):
            if not plan[node].half:
                continue
            users = [user for user in node.users if op_name(user) not in lists.QUERIES]
            wants = [user for user in users if takes_half(user, node)]
            if len(wants) == len(users) and all(
                plan[user] is not _FOLLOWS or user in only_half_follows for user in wants
            ):
                only_half_follows.add(node)
            if not wants:
                plan[node] = Decision(False, "no consumer wants half")
            elif op_name(node) in lists.SATURATING and node not in only_half_follows:
                plan[node] = Decision(False, "would saturate")

    def settle() -> None:
        count = None
        while count != (count := len(followers)):
            drop_those_without_half_inputs()
            drop_those_not_wanted()
            followers[:] = [node for node in followers if plan[node].half]

    settle()
    for node in inputs:
        if gives_half(node, plan) and op_name(node) not in _TUPLES:
            if sum(takes_half(user, node) for user in node.users) > _MOST_HALF_CONSUMERS:
                plan[node] = plan[node]._replace(held=True)
    followers[:] = [node for node in followers if plan[node] is _FOLLOWS]
    settle()


def _note_unlisted_layers(context: Context, planner: _Planner) -> None:
    """Such as the grouped product of a mixture of experts."""
    for node, decision in context.plan.items():
        name = op_name(node)
        is_unknown = decision.reason == "on no list" and ("::" in name or name.endswith("_mm"))
        if is_unknown or (
            name in _RARE_PRODUCTS and not (decision.half or planner.user_rule(node))
        ):
            given = list(map(context.example_of, node.all_input_nodes))
            weights = filter(memory.is_parameter_or_view, nodes.tensors_in(given))
            if any(weight.dim() > 1 and weight.dtype == torch.float32 for weight in weights):
                context.notes.append(
                    f"{name} reads a weight in float32, and its FLOPs are not counted: the op is "
                    "not on the whitelist. If it can take half, add it."
                )


def plan(graph: Graph, context: Context) -> None:
    context.effects = Effects(graph, context.tensors)
    context.regions = autocast.innermost(graph, context.region)
    ranges.find_fixed(graph, context)
    planner = _Planner(graph, context)
    for node in context.walk(filter(nodes.is_call, graph.nodes)):
        context.plan[node] = planner.decide(node)
    _settle_followers(context.plan)
    _note_unlisted_layers(context, planner)
    for node in context.walk(x for x in context.plan if op_name(x) in lists.PRODUCTS):
        decision, device = context.plan[node], context.device_of(node)
        context.plan[node] = decision._replace(kernel=choose_kernel(node, decision.half, context))
        if context.policy.kernels and op_name(node) in lists.RECURRENT and has_no_kernels(device):
            context.notes.append(
                f"fxcast has no kernels for {device.type}. LSTMs, GRUs and RNNs run on torch's "
                "own ops there, and an SRU on a loop in plain torch."
            )
