"""torch's stacks of function and dispatch modes, and the depth of its autocast regions."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from fxcast.torch_internals import patches

push = torch._C._push_on_torch_function_stack
pop = torch._C._pop_torch_function_stack
depth = torch._C._len_torch_function_stack
without_dispatch_modes = _disable_current_modes

_at = torch._C._get_function_stack_at


def is_active(mode: TorchFunctionMode) -> bool:
    count = depth()
    return count > 0 and (_at(count - 1) is mode or any(_at(i) is mode for i in range(count)))


def is_innermost(mode: TorchFunctionMode) -> bool:
    return depth() > 0 and _at(depth() - 1) is mode


def autocast_depth() -> int:
    """How many `torch.autocast` blocks this thread is in, be they enabled or not."""
    try:
        torch.autocast_increment_nesting()
    finally:  # Even on Ctrl-C, or autocast would never again drop its copies of weights.
        outer = torch.autocast_decrement_nesting()
    return outer


def hiding_from_dynamo(mode: TorchFunctionMode) -> patches.Patch:
    """For a mode that changes nothing while Dynamo traces, which would inline it at every op."""

    def has_other_modes(has_modes: Callable[[Any], bool], state: Any) -> bool:
        return has_modes(state) and any(x.python_type() is not type(mode) for x in state.mode_stack)

    return patches.wrapping(
        "Dynamo: pass over fxcast's function mode",
        "enabled models take longer to compile",
        "torch._dynamo.variables.torch_function:SymbolicTorchFunctionState.in_torch_function_mode",
        has_other_modes,
    )
