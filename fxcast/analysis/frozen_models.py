"""Mark a model as frozen, and read the marks in the graphs that are later made of it.

Rules name modules from the root, but a graph may be of a wrapper, a function or a part. So each
module is marked with its own place under those rules.
"""

import collections
import dataclasses
import functools
from collections.abc import Container, Iterable, Sequence

import torch
from torch import nn
from torch.fx import Node

from fxcast.analysis import nodes, selectors
from fxcast.analysis.facts import Facts, Target
from fxcast.analysis.scopes import Scopes
from fxcast.policy import FIELDS, Pin, Policy, auto, lists, names
from fxcast.policy.frozen import Frozen, Place, Places, Rules, by_module, places_of
from fxcast.runtime.frozen import FrozenWeight

_ATTRIBUTE = "fxcast_frozen"
_PLACES = "fxcast_frozen_places"


def mark(model: nn.Module, frozen: Frozen) -> None:
    vars(model)[_ATTRIBUTE] = frozen
    modules, scopes = dict(model.named_modules(remove_duplicate=False)), Scopes(model)
    rules = Rules(
        frozen.policy, {x: scopes.rule_of(x, frozen.policy.float_modules) for x in modules}
    )
    by_class = collections.defaultdict(list)
    for name, module in modules.items():
        by_class[type(module)].append(name)
        others = [x for x in places_of(id(module)) if (x.name, x.rules) != (name, rules)]
        place = Place(rules, name, by_class[type(module)])
        vars(module)[_PLACES] = Places(module, [*others, place])


def _names_in_twins(place: Place, frame: nn.Module | None) -> list[str]:
    """A graph may serve every module of its frame's class, if no weight tells them apart."""
    return [
        f"{twin}.{place.name[len(own.name) :].lstrip('.')}".strip(".")
        for own in places_of(id(frame))
        if own.rules is place.rules and own.name and own.name in selectors.lineage(place.name)
        for twin in own.twins
    ]


def _why_float_as(name: str, node: Node, rules: Rules) -> str:
    is_named_by = functools.partial(selectors.is_pinned_module, modules=rules.float_modules)

    def pin_of(op: str, lines: Sequence[str], pins: Iterable[Pin]) -> Pin | None:
        return next((x for x in pins if selectors.covers(x, op, name, lines, is_named_by)), None)

    return selectors.why_float(node, rules.policy, rules.float_modules.get(name), pin_of)


def why_float(node: Node, facts: Facts) -> str:
    """Why a policy that the node's module was frozen with keeps it in float32, if one does."""
    if not by_module:
        return ""
    scopes, parameters = facts.scopes, facts.parameters_of(node)
    # The rules of a frozen root are the graph's own, whose scopes know the twins.
    may_be_shared = not (parameters or facts.target is Target.EXPORT or mark_of(scopes.root))
    for place in (x for module in scopes.modules_of(node, parameters) for x in places_of(module)):
        for name in (place.name, *_names_in_twins(place, scopes.frame if may_be_shared else None)):
            if reason := _why_float_as(name, node, place.rules):
                return reason
        is_narrower = place.rules.policy.dtype == torch.bfloat16 != facts.policy.dtype
        if is_narrower and nodes.op_name(node) in lists.PRODUCTS:
            return "frozen in bfloat16"
    return ""


def mark_of(model: nn.Module | None) -> Frozen | None:
    return None if model is None else vars(model).get(_ATTRIBUTE)


def policy_for(
    model: nn.Module | None, given: Policy, tensors: Iterable[object], keywords: Container[str] = ()
) -> Policy:
    """`given`, with each field that is at its default as it was when the weights were frozen.

    Only the caller's `keywords` tell a request for the default dtype from none.
    """
    dtypes = [x.rounded.dtype for x in tensors if isinstance(x, FrozenWeight)]
    frozen, default = mark_of(model), Policy()
    if frozen is None and not dtypes:
        return given
    own = frozen.policy if frozen else Policy(dtypes[0])
    is_requested = "dtype" in keywords or given.dtype != default.dtype
    if is_requested and given.dtype not in (auto.AUTO, own.dtype):
        raise ValueError(
            f"{'this model' if frozen else 'a part of this model'} is frozen in "
            f"{names.of_dtype(own.dtype)}, and cannot run in {names.of_dtype(given.dtype)}. Leave "
            "out the dtype, or freeze a float32 model in it"
        )
    chosen = {x: getattr(given, x) for x in FIELDS if getattr(given, x) != getattr(default, x)}
    return dataclasses.replace(own, **(chosen | {"dtype": own.dtype}))
