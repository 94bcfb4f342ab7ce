"""`enable` and `disable`: mixed precision for every way into a model, compiled or not.

`entries` stands at each method, `session` compiles what they lead to, and `leftovers` takes the
products that no graph got.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeVar

from torch import nn

from fxcast.analysis import frozen_models
from fxcast.analysis.replanning import is_planned
from fxcast.enabled import entries
from fxcast.enabled.session import Session
from fxcast.errors import warn
from fxcast.policy import PolicyOrPath
from fxcast.policy.options import of_compiler, parse
from fxcast.reporting.records import restore_records
from fxcast.torch_internals import backends

Model = TypeVar("Model", bound=nn.Module)


def enable(model: Model, *, policy: PolicyOrPath | None = None, **options: Any) -> Model:
    """Run `model` in mixed precision from now on, through any method of it or of a submodule.

    It changes `model` in place and returns it. A second call replaces the options. As after
    `nn.Module.compile`, a copy or a pickle of the model is a plain one.

    Args:
        policy: a `Policy`, or the path of a saved one. By default, that of a compiled model.
        options: those of the backend, such as `dtype` or `compiler`.
    """
    enable_members(model, list(root_of(model).modules()), {"policy": policy, **options})
    return model


def enable_members(
    model: nn.Module, members: Collection[nn.Module], options: Mapping[str, Any]
) -> None:
    """`enable` for some of a model's modules. The others stay as they are."""
    root, options = root_of(model), dict(options)
    policy = options.pop("policy", None)
    if policy is None and (own := of_compiler(backends.compiler_of(model))):
        policy = own.policy
    given = parse({"policy": policy, **options})
    chosen = frozen_models.policy_for(root, given.policy, root.parameters(), options)
    session = Session(root, given._replace(policy=chosen), set(members))
    _remove_entries(members)
    restore_records(root)
    if is_planned(root):
        warn(
            "A module from transform or export has its casts already, and enable leaves it as it "
            "is. Enable the original, or give this one to torch.compile."
        )
    entries.install(session)


def disable(model: Model) -> Model:
    """Undo `enable`, for `model` and every module in it."""
    if (session := entries.session_of(root := root_of(model))) and session.model is not root:
        warn(
            "This module is a part of an enabled model, and still runs in half when that calls it. "
            f"To keep it float32, enable that model with float_modules={session.modules[root]!r}."
        )
    _remove_entries(root.modules())
    return model


def _remove_entries(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        entries.remove(module)


def root_of(model: nn.Module) -> nn.Module:
    from fxcast.torch_internals.frames import unwrapped

    if not isinstance(model, nn.Module):
        raise TypeError(
            f"the model must be a torch.nn.Module, got {model!r:.60}. For a function, use "
            'torch.compile(function, backend="fxcast")'
        )
    return unwrapped(model)
