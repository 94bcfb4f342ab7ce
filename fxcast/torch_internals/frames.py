"""Which of the user's modules are running while Dynamo compiles a frame."""

import inspect
from typing import Any

from torch import nn
from torch._dynamo.eval_frame import OptimizedModule
from torch._dynamo.symbolic_convert import tls
from torch.fx import GraphModule

from fxcast.torch_internals import nn_modules


def _variables() -> dict[str, Any]:
    translator = getattr(tls, "current_tx", None)
    return translator.f_locals if translator else {}


def frame_module() -> nn.Module | None:
    """The `self` of the frame being compiled, if that is a module."""
    own = _variables().get("self")
    return own if isinstance(own, nn.Module) else None


def running_modules() -> tuple[nn.Module | None, nn.Module | None]:
    """The model that the user compiled, and the module that the frame belongs to."""
    own = frame_module()
    if callers := _callers():
        root = next(filter(_is_compiled, reversed(callers)), callers[-1])
        return unwrapped(root), unwrapped(callers[0]) if own is None else own
    if own is not None:
        return own, own
    # A compiled function has a model only if it can see just one.
    seen = {value for value in _variables().values() if isinstance(value, nn.Module)}
    return seen.pop() if len(seen) == 1 else None, None


def is_whole_call(gm: GraphModule, root: nn.Module | None) -> bool:
    """Whether Dynamo's graph holds all that the compiled model or function does in this call."""
    translator = getattr(tls, "current_tx", None)
    reason = getattr(gm, "compile_subgraph_reason", None)
    if translator is None or reason is None or reason.graph_break:
        return False
    name, own = translator.f_code.co_name, frame_module()
    is_outermost = all(unwrapped(caller) is root for caller in _callers())
    is_entry = own is None or (own is root and name == "forward")
    return is_outermost and is_entry and not name.startswith("torch_dynamo_resume_in")


def _callers() -> list[nn.Module]:
    """The modules whose calls are on the stack, innermost first."""
    callers, frame = [], inspect.currentframe()
    while frame := frame.f_back if frame else None:
        callers.append(nn_modules.called_in(frame))
    return [module for module in callers if module is not None]


def _is_compiled(module: nn.Module) -> bool:
    return isinstance(module, OptimizedModule) or module._compiled_call_impl is not None


def unwrapped(module: nn.Module) -> nn.Module:
    return module._orig_mod if isinstance(module, OptimizedModule) else module
