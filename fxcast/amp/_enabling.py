"""`enable` for apex's `initialize`, which must keep the options of whatever is enabled already."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from fxcast.analysis.selectors import rules_of
from fxcast.enabled import enable
from fxcast.enabled.entries import session_of
from fxcast.enabled.session import Session


def _unwrapped(model: nn.Module) -> nn.Module:
    from fxcast.torch_internals.frames import unwrapped

    return unwrapped(model)


def outermost(models: list[nn.Module]) -> list[nn.Module]:
    """A part that is enabled by itself would leave its model's rules behind."""
    roots = list(map(_unwrapped, models))
    parts = {part for root in roots for part in root.modules() if part is not root}
    return [model for model, root in zip(models, roots, strict=True) if root not in parts]


def _sessions(root: nn.Module) -> dict[nn.Module, Session]:
    return {part: session for part in root.modules() if (session := session_of(part))}


def _is_enabled_as(root: nn.Module, requested: Mapping[str, Any]) -> bool:
    policies = [session.options.policy for session in _sessions(root).values()]
    agrees = all(x.dtype == requested.get("dtype", x.dtype) for x in policies)
    return agrees and session_of(root) is not None


def _check_keeps_rules(root: nn.Module) -> None:
    inside = set(root.modules())
    for part, session in _sessions(root).items():
        if session.model not in inside and rules_of(session.options.policy):
            raise ValueError(
                f"amp.initialize would take {session.modules[part]!r} out of an enabled model, and "
                "out of reach of that model's rules. Initialize only the whole model, or first "
                "give what holds this part its own rules with fxcast.enable"
            )


def enable_all(models: list[nn.Module], requested: Mapping[str, Any]) -> None:
    """`requested` may hold a dtype, which all of them get."""
    changing = [x for x in outermost(models) if not _is_enabled_as(_unwrapped(x), requested)]
    for model in changing:
        _check_keeps_rules(_unwrapped(model))
    for model in changing:
        root = _unwrapped(model)
        earlier = {x: own for x, own in _sessions(root).items() if x in (root, own.model)}
        if root not in earlier:
            # These scripts may differentiate twice or keep a graph, which Inductor refuses.
            enable(model, compiler="eager", **requested)
        for part, session in earlier.items():
            enable(part, **session.options._asdict(), **requested)
