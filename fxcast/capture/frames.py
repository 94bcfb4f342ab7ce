"""Which of the user's modules are running while Dynamo compiles a frame."""

import inspect

from torch import nn
from torch._dynamo.eval_frame import OptimizedModule
from torch._dynamo.symbolic_convert import tls


def running_modules() -> tuple[nn.Module | None, nn.Module | None]:
    """The model that the user compiled, and the module that the frame belongs to."""
    stack = []
    if translator := getattr(tls, "current_tx", None):
        code, names = translator.f_code, translator.f_locals
        stack += [names.get(name) for name in ("self", *code.co_varnames[:1], *code.co_freevars)]
    own = next((module for module in stack if isinstance(module, nn.Module)), None)
    stack = []
    frame = inspect.currentframe()
    while frame := frame.f_back if frame else None:
        if frame.f_code.co_name in ("_wrapped_call_impl", "_call_impl"):
            stack.append(frame.f_locals.get("self"))
    callers = [module for module in stack if isinstance(module, nn.Module)]
    for module in reversed(callers):
        if isinstance(module, OptimizedModule):
            root = unwrapped(module._orig_mod)
            break
        if module._compiled_call_impl is not None:
            root = unwrapped(module)
            break
    else:
        root = callers[-1] if callers else own
    return root, unwrapped(callers[0]) if own is None and callers else own


def unwrapped(module: nn.Module) -> nn.Module:
    return module._orig_mod if isinstance(module, OptimizedModule) else module
