"""Rules for other people's functions and classes, and the patches that put them in place."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxcast import errors
from fxcast.amp._decorators import under_rule
from fxcast.amp._eager import Settings, session
from fxcast.policy import names, rules
from fxcast.runtime import cache
from fxcast.runtime.casts import HALF_DTYPES
from fxcast.torch_internals import nn_modules, regions

_INHERITED = object()
_HOMES_OF_OPS = (torch, Tensor, F, torch.fft, torch.linalg, torch.special)

# (id(owner), name) -> (owner, what the attribute was). An owner need not be hashable.
_originals: dict[tuple[int, str], tuple[object, object]] = {}
# Ops are patched only after `init()`.
_op_rules: dict[tuple[object, str], str] = {}


def register_half_function(module: object, name: str) -> None:
    """Run `module.name` in half precision. `module` may be a class."""
    _register(module, name, "half")


def register_float_function(module: object, name: str) -> None:
    """Run `module.name` in float32. `module` may be a class."""
    _register(module, name, "float")


def register_promote_function(module: object, name: str) -> None:
    """Run `module.name` in the widest dtype among its arguments. `module` may be a class."""
    _register(module, name, "promote")


def register_float_module(module_class: type[nn.Module], cast_args: bool = False) -> None:
    """Run modules of this class and its subclasses in float32.

    After `init()`, `model.half()` passes over them, and with `cast_args` their arguments are cast.
    """
    if not (isinstance(module_class, type) and issubclass(module_class, nn.Module)):
        raise ValueError(
            f"register_float_module takes a subclass of torch.nn.Module, got {module_class!r}"
        )
    rules.registry.add_float_module(module_class)
    wrap = functools.partial(under_rule, rule="float", cast_args=cast_args)
    for member in names.family(module_class):
        if member is module_class or "forward" in vars(member):
            _patch(member, "forward", wrap)
    _patch(module_class, nn_modules.CONVERTER, _keeping_float32)


def start_casting(settings: Settings) -> None:
    session.handle = settings
    for (owner, name), rule in _op_rules.items():
        _patch_op(owner, name, rule)


def reset() -> None:
    """Undo `init()` and every registration, and empty the weight cache."""
    for (_, name), (owner, _) in list(_originals.items()):
        _restore(owner, name)
    _op_rules.clear()
    rules.registry.clear()
    session.handle = session.training = None
    cache.shut_down()


def _register(owner: Any, name: str, rule: str) -> None:
    if not hasattr(owner, name):
        known = [attribute for attribute in dir(owner) if not attribute.startswith("_")]
        raise errors.unknown(
            f"function of {getattr(owner, '__name__', type(owner).__name__)}",
            name,
            known or dir(owner),
        )
    if not callable(getattr(owner, name)):
        raise ValueError(f"{name!r} is not a function: it is {getattr(owner, name)!r}")
    _restore(owner, name)
    function = getattr(owner, name)
    if not (any(owner is home for home in _HOMES_OF_OPS) or hasattr(function, "overloads")):
        _patch(owner, name, functools.partial(under_rule, rule=rule))
        rules.registry.add_patch(owner, name, rule)
        if (
            name == "apply"
            and isinstance(owner, type)
            and issubclass(owner, torch.autograd.Function)
        ):
            # Dynamo never calls `apply`, and goes straight to `forward`.
            _patch(owner, "forward", functools.partial(under_rule, rule=rule, cast_args=False))
        return
    # An op is a node of its own, so graphs need no patch, and torch stays as it is until `init()`.
    rules.registry.add_op(owner, name, rule)
    if owner is torch.ops.aten:
        return  # torch's compilers use these as keys.
    _op_rules[owner, name] = rule
    if session.handle is not None:
        _patch_op(owner, name, rule)


class _Packet:
    """Stands in for an entry of `torch.ops`, whose overloads and schemas torch still reads."""

    def __init__(self, packet: object, wrapper: Callable[..., Any]) -> None:
        self._packet, self._wrapper = packet, wrapper

    @regions.never_a_frame
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._packet, name)


def _patch_op(owner: object, name: str, rule: str) -> None:
    def wrap(op: Any) -> Callable[..., Any]:
        wrapper = under_rule(op, rule, replaces_op=True)
        rules.registry.originals[wrapper] = op
        return _Packet(op, wrapper) if hasattr(op, "overloads") else wrapper

    regions.learn_torch_functions()
    _patch(owner, name, wrap)


def _patch(owner: object, name: str, wrap: Callable[[Any], Any]) -> None:
    """Wrap an attribute, in place of any earlier wrapping of it."""
    _restore(owner, name)
    found = inspect.getattr_static(owner, name, None) if isinstance(owner, type) else None
    function = getattr(owner, name)
    replacement: object
    if isinstance(found, (staticmethod, classmethod)):
        replacement = type(found)(wrap(found.__func__))
    elif inspect.ismethod(function) and function.__self__ is owner:
        # A copy of the owner gets a method of its own.
        replacement = types.MethodType(wrap(function.__func__), owner)
    else:
        replacement = wrap(function)
    original = vars(owner).get(name, _INHERITED)
    setattr(owner, name, replacement)
    _originals[id(owner), name] = owner, original


def _restore(owner: object, name: str) -> None:
    if (id(owner), name) not in _originals:
        return
    _, original = _originals.pop((id(owner), name))
    if original is _INHERITED:
        delattr(owner, name)
    else:
        setattr(owner, name, original)


def _keeping_float32(apply: Callable[..., nn.Module]) -> Callable[..., nn.Module]:
    """What serves a module's `half()` and `to()`, made to move tensors but not narrow."""

    @functools.wraps(apply)
    def wrapper(
        self: nn.Module, convert: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any
    ) -> nn.Module:
        def move(tensor: Tensor) -> Tensor:
            result = convert(tensor)
            if tensor.dtype == torch.float32 and result.dtype in HALF_DTYPES:
                return tensor.to(result.device)
            return result

        return apply(self, convert if session.handle is None else move, *args, **kwargs)

    return wrapper
