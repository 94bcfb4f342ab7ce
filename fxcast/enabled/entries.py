"""The attributes by which an enabled module shadows its class's methods."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from fxcast.analysis.methods import body_of
from fxcast.analysis.replanning import is_planned
from fxcast.analysis.shadows import Shadow, shadow_of
from fxcast.enabled import fast_paths, mixed_dtypes
from fxcast.enabled.session import Session, inlines
from fxcast.errors import is_library_file, warn
from fxcast.torch_internals import nn_modules, regions

Function = Callable[..., Any]


def _restore(attributes: dict[str, Any]) -> None:
    for name, attribute in list(attributes.items()):
        if (shadow := shadow_of(attribute)) is None:
            continue
        if shadow.replaced is not None:
            attributes[name] = shadow.replaced
        elif name == shadow.name:
            del attributes[name]
        else:  # Somebody has kept the method under another name, to wrap it.
            module = attribute.__self__
            attributes[name] = types.MethodType(getattr(type(module), shadow.name), module)


def _is_method_of(module: nn.Module, attribute: object) -> bool:
    return isinstance(attribute, types.MethodType) and attribute.__self__ is module


def _method_names(module: nn.Module) -> list[str]:
    """`forward`, and the methods that the user's classes add to those of `nn.Module`."""
    # Through a shadow, Dynamo would not see which of a planned graph's ops must stay float32.
    if isinstance(module, torch.jit.ScriptModule) or is_planned(module):
        return []
    members = {name: x for cls in reversed(type(module).__mro__) for name, x in vars(cls).items()}
    added = [
        name
        for name, member in members.items()
        if inspect.isfunction(member) and not name.startswith("__") and not hasattr(nn.Module, name)
        if not is_library_file(inspect.unwrap(member).__code__.co_filename)
        if callable(vars(module).get(name, member))
    ]
    aliases = [name for name, x in vars(module).items() if _is_method_of(module, x)]
    return list(dict.fromkeys(["forward", *added, *aliases]))


def _entry(session: Session, name: str, method: Function, own: Function | None) -> Function:
    """`own` is the instance's function. The class's is looked up at each call: it may change."""
    token, is_driver = session.token, name != "forward" and body_of(method).has_loop

    @regions.never_a_frame
    def entry(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        function = getattr(type(self), name) if own is None else own
        if isinstance(self, nn.RNNBase) and name == "forward":
            args, kwargs = mixed_dtypes.for_recurrent(self, args, kwargs)
        if not torch.compiler.is_dynamo_compiling():
            result = session.enter(self, name, function, regions.frame_callback(), args, kwargs)
            if name == "forward" and isinstance(self, fast_paths.LAYERS):
                return fast_paths.with_their_strides(self, args, kwargs, result)
            return result
        if not inlines(token, is_driver):
            regions.graph_break("a model under fxcast.enable compiles itself")
        return function(self, *args, **kwargs)

    return functools.wraps(method, updated=())(entry)


def _as_function(attribute: Function, module: nn.Module) -> Function:
    """A callable that is stored on a module, as a function that takes the module first."""
    if _is_method_of(module, attribute):
        return attribute.__func__  # type: ignore[attr-defined]

    @regions.never_a_frame
    def function(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return attribute(*args, **kwargs)

    signature = inspect.signature(attribute)
    first = inspect.Parameter("_module", inspect.Parameter.POSITIONAL_ONLY)
    vars(function)["__signature__"] = signature.replace(
        parameters=[first, *signature.parameters.values()]
    )
    return function


def _plain_copies() -> dict[str, Function]:
    """Shadows of the methods that copy a module's attributes, which would lead to the original."""

    def reduce(self: nn.Module, protocol: int) -> Any:
        def plain(part: Any) -> Any:
            if type(part) is dict:
                _restore(part := dict(part))
            return part

        reduced: Any = type(self).__reduce_ex__(self, protocol)
        rebuild, args, *rest = reduced
        return rebuild, tuple(map(plain, args)), *map(plain, rest)

    def replicate(self: nn.Module) -> nn.Module:
        warn("DataParallel's replicas are not enabled. Use DistributedDataParallel.")
        replica = getattr(type(self), nn_modules.REPLICATOR)(self)
        _restore(vars(replica))
        return replica

    def script(self: nn.Module) -> nn.Module:
        raise RuntimeError("TorchScript needs the plain model. Call fxcast.disable(model) first")

    return {
        "__reduce_ex__": reduce,
        nn_modules.REPLICATOR: replicate,
        "__prepare_scriptable__": script,
    }


def install(session: Session) -> None:
    for module in session.modules:
        attributes, shadows = vars(module), _plain_copies()
        for name in _method_names(module):
            own = _as_function(attributes[name], module) if name in attributes else None
            shadows[name] = _entry(session, name, own or getattr(type(module), name), own)
        for name, function in shadows.items():
            Shadow(function, session, name, attributes.get(name)).attach()
            # Bound, so that a class's own `__deepcopy__` binds it to the copy.
            attributes[name] = types.MethodType(function, module)


def session_of(model: object) -> Session | None:
    """Of a module, or of one of its methods."""
    module = model.__self__ if isinstance(model, types.MethodType) else model
    shadow = shadow_of(getattr(module, "__dict__", {}).get("__reduce_ex__"))
    return shadow.session if shadow and module in shadow.session.modules else None


def remove(module: nn.Module) -> None:
    """For a root, also from the modules that have been taken out of it since."""
    if session := session_of(module):
        for member in list(session.modules) if module is session.model else [module]:
            if session_of(member) is session:
                _restore(vars(member))
                del session.modules[member]
