"""Which weights a program stores in half: those that only half ops read, and large tables."""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from fxcast.analysis import weight_reads
from fxcast.analysis.nodes import op_name, value
from fxcast.deploy import choice, uses
from fxcast.deploy.exporting.tracing import Traced
from fxcast.deploy.uses import Use
from fxcast.errors import warn
from fxcast.policy import lists, names, rules
from fxcast.runtime import casts, frozen


def _parameters(traced: Traced) -> dict[Tensor, list[Use]]:
    found: dict[Tensor, list[Use]] = {}
    placeholders = traced.module.graph.find_nodes(op="placeholder")
    for node, source in zip(placeholders, traced.inputs, strict=True):
        if type(source) is nn.Parameter and casts.is_narrowed(source):
            found.setdefault(source, []).extend(uses.of(node))
    return found


def _fits(weight: Tensor, dtype: torch.dtype) -> bool:
    """A tiny bias is lost beside its product anyway."""
    if weight.dim() > 1:
        return not choice.is_out_of_range(weight, dtype)
    return not frozen.largest(weight.detach()).to(dtype).isinf()


def protect_large(traced: Traced, model: nn.Module, dtype: torch.dtype) -> None:
    """Before the passes: keep in float32 the products of a weight that half cannot hold."""
    named: dict[Tensor, str] = {weight: name for name, weight in model.named_parameters()}
    for weight, found in _parameters(traced).items():
        products = [use.user for use in found if op_name(use.user) in lists.WITH_PRODUCTS]
        if products and not _fits(weight, dtype):
            for product in products:
                rules.set_rule(product, "float")
            warn(
                f"{named.get(weight, 'A weight')} is outside the range of {names.of_dtype(dtype)}, "
                "so it stays float32, and so do the ops that read it."
            )


def _widen(use: Use) -> None:
    """Let a use that needs float32 have it. A lookup widens just the rows that it takes."""
    operand, user, _ = use
    if not uses.reads_values(use):
        user.update_kwarg("dtype", getattr(value(user), "dtype", None))
    elif uses.is_lookup(use):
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
    found, weights, halved, tables = _parameters(traced), dict(model.named_parameters()), [], []
    chosen = set(were_frozen)
    for name, weight in weights.items():
        reads = list(filter(uses.reads_values, found.get(weight, ())))
        lookups = [weight_reads.lookup(use.user).kind for use in reads if uses.is_lookup(use)]
        if weight in chosen:
            halved.append(name)
        elif not reads or weight_reads.Kind.FLOAT in lookups or not _fits(weight, dtype):
            continue
        elif all(uses.takes_half(use, dtype) for use in uses.past_lookups(reads)):
            halved.append(name)
        elif all(uses.is_lookup(use) or uses.takes_half(use, dtype) for use in reads):
            tables.append(name)
    if tables := choice.tables_to_round(weights, tables, halved):
        warn(
            f"export rounds the embedding {', '.join(tables)} to {names.of_dtype(dtype)}, which "
            "changes the results by that rounding. float_modules=[torch.nn.Embedding] keeps "
            "them, in a larger file."
        )
    chosen.update(weights[name] for name in (*halved, *tables))
    all_uses = (use for weight in chosen for use in found.get(weight, ()))
    for use in [use for use in all_uses if not uses.takes_half(use, dtype)]:
        _widen(use)
    return chosen
