"""Which weights a program stores in half: those that only half ops read, and large tables."""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Node

from fxcast.analysis import nodes, recurrences, weight_reads
from fxcast.analysis.loops import Group, Loop, is_loop
from fxcast.analysis.nodes import op_name, value
from fxcast.cells.call import CELL_OF, position
from fxcast.deploy import choice, frozen_modules
from fxcast.deploy.exporting.tracing import Traced
from fxcast.errors import warn
from fxcast.policy import lists, names, rules
from fxcast.runtime import casts, copies, frozen, half
from fxcast.torch_internals import nn_modules

_MOVES = lists.VIEWS | lists.DROPOUTS | lists.ops("cat clone flip index index_select pack")
"""Give values of their first argument as they are."""
_WITH_BODIES = lists.ops("cond tag_activation_checkpoint wrap_with_set_grad_enabled")
_CASTS = (casts.narrow, casts.reuse, copies.pack_weight)


class Use(NamedTuple):
    operand: Node
    user: Node
    place: int | str


@contextlib.contextmanager
def thawed(model: nn.Module) -> Iterator[Collection[Tensor]]:
    """Inside, the weights of a frozen model are these plain float32 ones."""
    plain = []
    with contextlib.ExitStack() as undo, torch.inference_mode(False):
        for places in frozen_modules.places(model).values():
            if isinstance(weight := getattr(*places[0]), frozen.FrozenWeight):
                plain.append(frozen.as_parameter(weight.float_values()))
                for place in places:
                    undo.callback(nn_modules.replace_parameter, *place, getattr(*place))
                    nn_modules.replace_parameter(*place, plain[-1])
        yield plain


def _inside(call: Node, operand: Node) -> list[Node]:
    """The placeholders that stand for an operand in the subgraphs of a call."""
    if is_loop(call):
        given = Loop(call).operands(Group.ROWS, Group.CONSTANTS, Group.COPIES)
        is_state = operand in Loop(call).operands(Group.STATES).values()
        return [] if is_state else [inner for inner, outer in given.items() if outer is operand]
    if op_name(call) not in _WITH_BODIES:
        return []
    operands = [x for x in nodes.nodes_in(call.args) if x not in nodes.bodies(call)]
    bodies = (nodes.attribute(x).graph.find_nodes(op="placeholder") for x in nodes.bodies(call))
    pairs = (pair for body in bodies for pair in zip(body[::-1], operands[::-1], strict=False))
    return [inner for inner, outer in pairs if outer is operand]


def _passed_on(use: Use) -> list[Node]:
    is_cast = use.user.target in _CASTS or any(isinstance(x, torch.dtype) for x in use.user.args)
    if op_name(use.user) in _MOVES and use.place == 0 and not is_cast:
        return [use.user]
    return _inside(use.user, use.operand)


def _reads(source: Node) -> Iterator[Use]:
    """The uses of a node's values, beyond the ops that only pass them on."""
    seen, waiting = {source}, [source]
    while waiting:
        node = waiting.pop()
        for user in node.users:
            for place, argument in nodes.arguments(user).items():
                if node not in nodes.nodes_in(argument) or op_name(user) in lists.QUERIES:
                    continue
                if not (onward := _passed_on(use := Use(node, user, place))):
                    yield use
                waiting += [x for x in onward if x not in seen and nodes.may_be_floating(x)]
                seen.update(onward)


def _parameters(traced: Traced) -> dict[Tensor, list[Use]]:
    found: dict[Tensor, list[Use]] = {}
    placeholders = traced.module.graph.find_nodes(op="placeholder")
    for node, source in zip(placeholders, traced.inputs, strict=True):
        if type(source) is nn.Parameter and casts.is_narrowed(source):
            found.setdefault(source, []).extend(_reads(node))
    return found


def _fits(weight: Tensor, dtype: torch.dtype) -> bool:
    return not frozen.largest(weight.detach()).to(dtype).isinf()


def protect_large(traced: Traced, model: nn.Module, dtype: torch.dtype) -> None:
    """Before the passes: keep in float32 the products of a weight that half cannot hold."""
    named: dict[Tensor, str] = {weight: name for name, weight in model.named_parameters()}
    for weight, uses in _parameters(traced).items():
        products = [use.user for use in uses if op_name(use.user) in lists.WITH_PRODUCTS]
        if products and not _fits(weight, dtype):
            for product in products:
                rules.set_rule(product, "float")
            warn(
                f"{named.get(weight, 'A weight')} is outside the range of {names.of_dtype(dtype)}, "
                "so it stays float32, and so do the ops that read it."
            )


def _is_half(node: Any) -> bool:
    return getattr(value(node), "dtype", None) in casts.HALF_DTYPES


def _takes_half(use: Use, dtype: torch.dtype) -> bool:
    """Whether a use belongs to a half op, which takes the operand in half as well."""
    _, user, place = use
    name = op_name(user)
    if user.target in _CASTS:
        return True
    if name in ("to", "_to_copy"):
        return place == 0 and value(user).dtype == dtype
    if user.target in (half.linear, half.matmul):
        return place in (1, 4) and _is_half(user.args[3])
    if not nodes.is_fxcast_op(user):
        return False
    if name in ("linear", "sru"):
        return place == 1 and _is_half(user.args[3 if name == "linear" else 0])
    is_half = name in CELL_OF and _is_half(recurrences.call_of(user).rounded[0])
    return is_half and place in (position(name, "input"), position(name, "weights"))


def _is_lookup(use: Use) -> bool:
    return weight_reads.indices_of(use.user, use.operand) is not None


def _reads_values(use: Use) -> bool:
    """Not so `weight.new_zeros`, or the check of a dtype in an exported graph."""
    name = op_name(use.user)
    is_template = name.startswith("new_") or name.endswith("_like")
    return not (use.place == 0 and (is_template or name == "_assert_tensor_metadata"))


def _only_half_reads(uses: Collection[Use], dtype: torch.dtype) -> bool:
    return all(
        _only_half_reads(list(_reads(use.user)), dtype)
        if _is_lookup(use)
        else _takes_half(use, dtype)
        for use in filter(_reads_values, uses)
    )


def _widen(use: Use) -> None:
    """Let a use that needs float32 have it. A lookup widens just the rows that it takes."""
    operand, user, _ = use
    if not _reads_values(use):
        user.update_kwarg("dtype", getattr(value(user), "dtype", None))
    elif _is_lookup(use):
        others = list(user.users)
        with user.graph.inserting_after(user):
            wide = user.graph.call_method("float", (user,))
        for other in others:
            other.replace_input_with(user, wide)
    else:
        with user.graph.inserting_before(user):
            user.replace_input_with(operand, user.graph.call_method("float", (operand,)))


def choose(
    traced: Traced, model: nn.Module, dtype: torch.dtype, were_frozen: Collection[Tensor]
) -> set[Tensor]:
    """After the passes: the weights to be stored in half. The graph is made ready for that."""
    uses, weights, halved, tables = _parameters(traced), dict(model.named_parameters()), [], []
    chosen = set(were_frozen)
    for name, weight in weights.items():
        reads = list(filter(_reads_values, uses.get(weight, ())))
        lookups = [weight_reads.lookup(use.user).kind for use in reads if _is_lookup(use)]
        if weight in chosen:
            halved.append(name)
        elif not reads or weight_reads.Kind.FLOAT in lookups or not _fits(weight, dtype):
            continue
        elif _only_half_reads(reads, dtype):
            halved.append(name)
        elif all(_is_lookup(use) or _takes_half(use, dtype) for use in reads):
            tables.append(name)
    if tables := choice.tables_to_round(weights, tables, halved):
        warn(
            f"export rounds the embedding {', '.join(tables)} to {names.of_dtype(dtype)}, which "
            "changes the results by that rounding. float_modules=[torch.nn.Embedding] keeps "
            "them, in a larger file."
        )
    chosen.update(weights[name] for name in (*halved, *tables))
    for use in [x for weight in chosen for x in uses.get(weight, ()) if not _takes_half(x, dtype)]:
        _widen(use)
    return chosen
