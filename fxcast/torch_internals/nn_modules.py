"""What torch keeps on a module: hooks, children and FSDP's state."""

import copy
import sys
import weakref
from types import FrameType
from typing import Any

import torch

CONVERTER = "_apply"
"""The method of `nn.Module` through which `half()` and `to()` convert each tensor."""
REPLICATOR = "_replicate_for_data_parallel"
"""The one through which `DataParallel` copies a module."""


def called_in(frame: FrameType) -> torch.nn.Module | None:
    """The module, if `frame` is that of `nn.Module.__call__`."""
    is_call = frame.f_code.co_name in ("_wrapped_call_impl", "_call_impl")
    module = frame.f_locals.get("self") if is_call else None
    return module if isinstance(module, torch.nn.Module) else None


def has_hooks(module: torch.nn.Module, ignoring: type | tuple[()] = ()) -> bool:
    return bool(
        module._forward_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or any(not isinstance(hook, ignoring) for hook in pre_hooks(module))
    )


def pre_hooks(module: torch.nn.Module) -> list[object]:
    return list(module._forward_pre_hooks.values())


def weight_names(recurrent: Any) -> list[str]:
    """The parameters of an `nn.RNNBase`, in the order in which `torch.lstm` takes them."""
    return recurrent._flat_weights_names


load_own_state = torch.nn.Module._load_from_state_dict


def replace_parameter(module: torch.nn.Module, name: str, new: torch.Tensor | None) -> None:
    """An `nn.RNNBase` has a second list of its parameters, and weak references to them."""
    setattr(module, name, new)
    # opacus' `__setattr__` goes on to register the old one again, from another of its places.
    module._parameters[name] = new  # type: ignore[assignment]
    if isinstance(module, torch.nn.RNNBase):
        module._flat_weight_refs = [
            x if x is None else weakref.ref(x) for x in module._flat_weights
        ]


def replace_submodule(root: torch.nn.Module, path: str, new: torch.nn.Module) -> None:
    """Set a child of `root`, copying the modules between them, which others may share."""
    name, _, rest = path.partition(".")
    if rest:
        between = copy.copy(getattr(root, name))
        between._modules = dict(between._modules)
        replace_submodule(between, rest, new)
        new = between
    setattr(root, name, new)


def is_fsdp_parameter(parameter: torch.Tensor) -> bool:
    if getattr(parameter, "_fsdp_flattened", False):
        return True
    # FSDP2 gathers into a plain Parameter, which only its own state can identify.
    registry = sys.modules.get("torch.distributed._composable_state")
    states = [ref() for ref in list(registry._module_state_mapping.values())] if registry else []
    return any(
        getattr(managed, "_unsharded_param", None) is parameter
        for state in states
        for group in getattr(state, "_fsdp_param_groups", None)
        or [getattr(state, "_fsdp_param_group", None)]
        for managed in getattr(group, "fsdp_params", ())
    )
