"""`enable` for apex's `initialize`, which must keep the options of whatever is enabled already."""

import collections
from collections.abc import Collection, Mapping
from typing import Any

from torch import nn

from fxcast.analysis.selectors import rules_of
from fxcast.enabled import enable_members, root_of
from fxcast.enabled.entries import session_of
from fxcast.enabled.session import Session


def outermost(models: list[nn.Module]) -> list[nn.Module]:
    """A part that is enabled by itself would leave its model's rules behind."""
    roots = list(map(root_of, models))
    parts = {part for root in roots for part in root.modules() if part is not root}
    return [model for model, root in zip(models, roots, strict=True) if root not in parts]


def _by_session(model: nn.Module) -> dict[Session | None, list[nn.Module]]:
    """A module that has none goes with the model."""
    root, members = root_of(model), collections.defaultdict(list)
    for part in root.modules():
        members[session_of(part) or session_of(root)].append(part)
    return members


def _changes(session: Session, requested: Mapping[str, Any]) -> bool:
    return any(getattr(session.options.policy, name) != x for name, x in requested.items())


def _check_keeps_rules(given: Collection[nn.Module], requested: Mapping[str, Any]) -> None:
    for part in given:
        if (session := session_of(part)) and session.model not in given:
            if _changes(session, requested) and rules_of(session.options.policy):
                raise ValueError(
                    f"cast_model_type would take {session.modules[part]!r} out of an enabled "
                    "model, and out of reach of that model's rules. Initialize the whole model, "
                    "or first give this part its own rules with fxcast.enable"
                )


def enable_all(models: list[nn.Module], requested: Mapping[str, Any]) -> None:
    """`requested` may hold a dtype, which all of them get."""
    given = dict.fromkeys(part for model in models for part in model.modules())
    _check_keeps_rules(given, requested)
    for model in outermost(models):
        for session, members in _by_session(model).items():
            if session is None:
                # These scripts may differentiate twice or keep a graph, which Inductor refuses.
                enable_members(model, members, {"compiler": "eager", **requested})
                continue
            options, changes = (
                {**session.options._asdict(), **requested},
                _changes(session, requested),
            )
            if changes and session.model not in given:
                enable_members(model, members, options)
            elif changes or not all(map(session_of, members)):
                enable_members(session.model, [*session.modules, *members], options)
