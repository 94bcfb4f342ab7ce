"""What a module with frozen weights does differently: its state dict, `to`, and scripting.

Hooks and shadows are plain functions of the module, so a copy or a pickle gets its own. Pickles
name them, so none may move or be renamed.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from fxcast.runtime import frozen
from fxcast.runtime.frozen import FrozenWeight
from fxcast.torch_internals import nn_modules, python_dispatch

Place = tuple[nn.Module, str]
_IS_ADAPTED = "fxcast_has_frozen_weights"


def places(model: nn.Module) -> dict[int, list[Place]]:
    """Where each parameter is kept, by its `id`. A tied one has several places."""
    found: dict[int, list[Place]] = {}
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False, remove_duplicate=False):
            found.setdefault(id(weight), []).append((module, name))
    return found


def replace(where: list[Place], weight: Tensor) -> None:
    parameter = frozen.as_parameter(weight)
    for module, name in where:
        nn_modules.replace_parameter(module, name, parameter)


def _put(container: Any, key: Any, value: Any) -> None:
    try:
        container[key] = value
    except TypeError:  # It is read-only, as FX's are.
        base: Any = dict if isinstance(container, dict) else list
        base.__setitem__(container, key, value)


def _rebound(value: Any, places: WeakIdKeyDictionary, seen: set[int]) -> Any:
    """Lists and dicts are changed in place, since they may have other names."""
    if isinstance(value, nn.Parameter) and value in places:
        return getattr(*places[value])
    if isinstance(value, list | dict) and id(value) not in seen:
        seen.add(id(value))
        for key, old in list(value.items() if isinstance(value, dict) else enumerate(value)):
            if (new := _rebound(old, places, seen)) is not old:
                _put(value, key, new)
    elif type(value) is tuple or (isinstance(value, tuple) and hasattr(value, "_make")):
        items = [_rebound(old, places, seen) for old in value]
        if any(map(operator.is_not, items, value)):
            return getattr(value, "_make", tuple)(items)
    return value


@contextlib.contextmanager
def aliases_following(model: nn.Module) -> Iterator[None]:
    """An attribute that holds a parameter unregistered, as in a list, gets what replaces it."""
    before = WeakIdKeyDictionary()
    for place, *_ in places(model).values():
        before[getattr(*place)] = place
    try:
        yield
    finally:
        _rebound([vars(module) for module in model.modules()], before, set())


def _frozen_weights(module: nn.Module, prefix: str) -> Iterator[tuple[str, FrozenWeight]]:
    for name, weight in module.named_parameters(remove_duplicate=False):
        if isinstance(weight, FrozenWeight):
            yield prefix + name, weight


def save_plain(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """Tied weights share a tensor, as in any state dict. `keep_vars` keeps the parameters."""
    saved: dict[int, Tensor] = {}
    for key, weight in _frozen_weights(module, prefix):
        if (entry := state.get(key)) is None or entry is weight:
            continue
        if isinstance(entry, FrozenWeight):
            entry = entry.half_values().contiguous().detach()
            # safetensors refuses the parts of cuDNN's buffer.
            entry = entry if entry.untyped_storage().nbytes() == entry.nbytes else entry.clone()
        state[key] = saved.setdefault(id(weight.rounded), entry)


def keep_frozen(
    module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any
) -> None:
    """With `assign=True`, the plain half tensors themselves would become the parameters."""
    if metadata.get("assign_to_params_buffers"):
        for key, weight in _frozen_weights(module, prefix):
            entry = state.get(key)
            if type(entry) in (Tensor, nn.Parameter) and entry.shape == weight.shape:  # type: ignore[union-attr]
                frozen.check_range(entry, weight.rounded.dtype)  # type: ignore[arg-type]
                state[key] = FrozenWeight.of(entry, weight.rounded.dtype, weight.key)  # type: ignore[arg-type]


def convert_module(
    module: nn.Module, convert: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any
) -> Any:
    """torch refuses to move such a weight once it is compiled, and unties it for another dtype."""
    own = module.named_parameters(recurse=False, remove_duplicate=False)
    weights = {name: weight for name, weight in own if isinstance(weight, FrozenWeight)}
    for weight in weights.values():
        if (converted := convert(weight)) is not weight:
            python_dispatch.become(weight, frozen.as_parameter(converted))
    try:
        for name in weights:
            nn_modules.replace_parameter(module, name, None)
        return getattr(type(module), nn_modules.CONVERTER)(module, convert, *args, **kwargs)
    finally:
        for name, weight in weights.items():
            nn_modules.replace_parameter(module, name, weight)


def refuse_script(module: nn.Module) -> nn.Module:
    """A script would run, and then save zeros for each frozen weight."""
    if any(_frozen_weights(module, "")):
        raise RuntimeError(frozen.NO_TORCHSCRIPT)
    return module


def adapt(module: nn.Module) -> None:
    """For the model, and each module in it that has a frozen weight of its own."""
    if not vars(module).get(_IS_ADAPTED):
        vars(module)[_IS_ADAPTED] = True
        vars(module)[nn_modules.CONVERTER] = functools.partial(convert_module, module)
        vars(module)["__prepare_scriptable__"] = functools.partial(refuse_script, module)
        module.register_state_dict_post_hook(save_plain)
        module.register_load_state_dict_pre_hook(keep_frozen)


@contextlib.contextmanager
def thawed(model: nn.Module) -> Iterator[list[Tensor]]:
    """Inside, the weights of a frozen model are these plain float32 ones."""
    weights = ((getattr(*where[0]), where) for where in places(model).values())
    were_frozen = [(x, where) for x, where in weights if isinstance(x, FrozenWeight)]
    if not were_frozen:
        yield []
        return
    try:
        with aliases_following(model), torch.inference_mode(False):
            for weight, where in were_frozen:
                replace(where, weight.float_values())
        yield [getattr(*where[0]) for _, where in were_frozen]
    finally:
        with aliases_following(model):
            for weight, where in were_frozen:
                for place in where:
                    nn_modules.replace_parameter(*place, weight)
