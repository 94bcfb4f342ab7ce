"""`enable` and `disable`: mixed precision for every way into a model, compiled or not.

`entries` stands at each method, `session` compiles what they lead to, and `leftovers` takes the
products that no graph got.
"""

from typing import Any, TypeVar

from torch import nn

from fxcast.analysis import frozen_models
from fxcast.enabled import entries
from fxcast.enabled.session import Session
from fxcast.policy import PolicyOrPath
from fxcast.policy.options import parse

Model = TypeVar("Model", bound=nn.Module)


def enable(model: Model, *, policy: PolicyOrPath | None = None, **options: Any) -> Model:
    """Run `model` in mixed precision from now on, through any method of it or of a submodule.

    It changes `model` in place and returns it. A second call replaces the options. As after
    `nn.Module.compile`, a copy or a pickle of the model is a plain one.

    Args:
        policy: a `Policy`, or the path of a saved one.
        options: those of the backend, such as `dtype` or `compiler`.
    """
    root = _root(model)
    given = parse({"policy": policy, **options})
    chosen = frozen_models.policy_for(root, given.policy, root.parameters())
    session = Session(root, given._replace(policy=chosen))
    disable(root)
    entries.install(session)
    return model


def disable(model: Model) -> Model:
    """Undo `enable`, for `model` and every module in it."""
    for module in _root(model).modules():
        entries.remove(module)
    return model


def _root(model: nn.Module) -> nn.Module:
    from fxcast.torch_internals.frames import unwrapped

    if not isinstance(model, nn.Module):
        raise TypeError(
            f"the model must be a torch.nn.Module, got {model!r:.60}. For a function, use "
            'torch.compile(function, backend="fxcast")'
        )
    return unwrapped(model)
