"""Hooks that run while Dynamo traces, and change the trace only for fxcast's backend.

Dynamo gives a backend no say in tracing, and patching the traced functions themselves would reach
eager code and TorchScript. So a few of Dynamo's methods are wrapped instead.
"""

import functools
import operator
import pkgutil
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.utils import rnn

from fxcast.capture import packing, sequences, sru
from fxcast.errors import warn
from fxcast.kernels.packing import count_sequences, pack

Function = Callable[..., Any]
Variable = Any
"""One of Dynamo's `VariableTracker`s."""

_REPLACEMENTS: dict[Function, Function] = {
    **sequences.REPLACEMENTS,
    rnn.pad_packed_sequence: packing.pad_packed_sequence,
}
_DATA_DEPENDENT: dict[Function, Function] = {
    rnn.pack_padded_sequence: packing.pack_padded_sequence,
    rnn.pack_sequence: packing.pack_sequence,
}
_BY_NAME: dict[str, Function] = {
    "sru.ops.elementwise_recurrence_naive": sru.recurrence,
    "sru.ops.elementwise_recurrence_gpu": sru.cuda_recurrence,
}
_SRU_FORWARD = "sru.modules.SRU.forward"
_LEFT_TO_FXCAST = "fxcast"

_backends: list[Function] = []
_passed_over = 0
"""How often another backend has met something that fxcast would have captured."""


def _is_ours(compiler: Any) -> bool:
    """Look through the wrappers of `torch.compile`, of Dynamo's minifier and of DDP."""
    while compiler is not None and not any(compiler is backend for backend in _backends):
        owner = compiler.__self__ if isinstance(compiler, types.MethodType) else compiler
        fields = getattr(owner, "__dict__", {})
        names = ("_torchdynamo_orig_backend", "compiler_fn", "backend_compile_fn", "__wrapped__")
        inner = owner.func if isinstance(owner, functools.partial) else None
        compiler = next((fields[name] for name in names if name in fields), inner)
    return compiler is not None


def _claims(tx: Any) -> bool:
    global _passed_over
    ours = _is_ours(tx.output.compiler_fn)
    _passed_over += not ours
    return ours


def _allow_recurrent_modules(wrap_module: Function, builder: Any, module: nn.Module) -> Variable:
    if isinstance(module, nn.RNNBase) and _claims(builder.tx):
        with torch._dynamo.config.patch(allow_rnn=True):
            return wrap_module(builder, module)
    return wrap_module(builder, module)


def _known_batch(tx: Any, batch_sizes: Variable) -> Variable | None:
    """`batch_sizes[0]` as an ordinary size, on which the model is free to branch."""
    from torch._dynamo import source
    from torch._dynamo.variables.builder import VariableBuilder, wrap_fx_proxy

    proxy = batch_sizes.as_proxy()
    node = proxy.node
    if node.target is operator.getitem and node.args[0].target is pack:
        lengths = torch.fx.Proxy(node.args[0].args[1], proxy.tracer)
        if isinstance(batch := lengths.node.meta["example_value"].shape[0], int):
            return torch._dynamo.variables.ConstantVariable.create(batch)
        return wrap_fx_proxy(tx, tx.output.create_proxy("call_method", "size", (lengths, 0), {}))
    if batch_sizes.source is not None and "grapharg" in node.meta:
        values = source.CallFunctionNoArgsSource(source.AttrSource(batch_sizes.source, "tolist"))
        first = node.meta["grapharg"].example.tolist()[0]
        return VariableBuilder(tx, source.GetItemSource(values, 0))(first)
    return None


def _is_a(variable: Variable, cls: type) -> bool:
    try:
        return issubclass(variable.python_type(), cls)
    except NotImplementedError:
        return False


def _call(tx: Any, function: Function, args: list[Variable], kwargs: Any) -> Variable:
    callee = torch._dynamo.variables.UserFunctionVariable(function)
    # A symbolic dropout rate would make Dynamo start again once the graph is compiled.
    with torch._dynamo.config.patch(specialize_float=True):
        return callee.call_function(tx, args, kwargs)


def _replace_call(tx: Any, callee: Variable, function: Any, args: Any, kwargs: Any) -> Variable:
    """Trace what stands in for `function`, or return None if it is to be traced as it is."""
    if not isinstance(function, types.FunctionType | types.BuiltinFunctionType):
        return None
    name = f"{function.__module__}.{function.__qualname__}"
    replacement = _REPLACEMENTS.get(function) or _DATA_DEPENDENT.get(function) or _BY_NAME.get(name)
    if not (replacement or function is count_sequences or name == _SRU_FORWARD) or not _claims(tx):
        return None
    args = [*getattr(callee, "self_args", list)(), *args]
    values = [value.realize() for value in (*args, *kwargs.values())]
    if any(_is_a(value, torch.Tensor) and value.dtype.is_complex for value in values):
        return None
    if function is count_sequences:
        return _known_batch(tx, values[0])
    if replacement is None:
        if not any(_is_a(value, rnn.PackedSequence) for value in values):
            return None
        forward = torch._dynamo.variables.UserFunctionVariable(function)
        return _call(tx, sru.packed_forward, [forward, *args], kwargs)
    # Without `fullgraph`, a graph break at packing keeps every later size one to branch on.
    if function in _DATA_DEPENDENT and not tx.fake_mode.shape_env.allow_dynamic_output_shape_ops:
        return None
    return _call(tx, replacement, args, kwargs)


def _redirect(field: str, call: Function, callee: Variable, tx: Any, args: Any, kwargs: Any) -> Any:
    result = _replace_call(tx, callee, getattr(callee, field, None), args, kwargs)
    return call(callee, tx, args, kwargs) if result is None else result


def _skip_for_others_only(
    convert: Function, self: Any, frame: Any, entry: Any, hooks: Any, state: Any, skip: int = 0
) -> Any:
    """Dynamo marks the code of a frame that it gives up on, and no backend sees it again.

    Where the cause may be something that fxcast captures, keep the mark in the frame's state, which
    `torch._dynamo.reset` clears too, and apply it to the other backends alone.
    """
    if _LEFT_TO_FXCAST in state and not _is_ours(self._torchdynamo_orig_backend):
        return state[_LEFT_TO_FXCAST]
    before = _passed_over
    result = convert(self, frame, entry, hooks, state, skip + 1)
    if _passed_over != before and result.guarded_code is None:
        result.apply_to_code = False
        state[_LEFT_TO_FXCAST] = result
    return result


def _forget_earlier_skips() -> None:
    """Frames skipped before the hooks were there get another try. Their compiled code is kept."""
    from torch._C._dynamo.eval_frame import set_code_exec_strategy
    from torch._dynamo.convert_frame import input_codes
    from torch._dynamo.types import FrameAction, FrameExecStrategy

    for reference in input_codes.seen:
        if (code := reference()) is not None:
            set_code_exec_strategy(
                code, FrameExecStrategy(FrameAction.DEFAULT, FrameAction.DEFAULT)
            )


_HOOKS: dict[str, Function] = {
    "variables.builder:VariableBuilder.wrap_module": _allow_recurrent_modules,
    "variables:UserFunctionVariable.call_function": functools.partial(_redirect, "fn"),
    "variables:SkipFunctionVariable.call_function": functools.partial(_redirect, "value"),
    "variables:TorchInGraphFunctionVariable.call_function": functools.partial(_redirect, "value"),
    "convert_frame:ConvertFrame.__call__": _skip_for_others_only,
}


def _wrap(path: str, hook: Function) -> None:
    owner_path, name = f"torch._dynamo.{path}".rsplit(".", 1)
    owner = pkgutil.resolve_name(owner_path)
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    setattr(owner, name, wrapper)


def install(backend: Function) -> None:
    """Capture recurrent code wherever Dynamo traces for `backend`."""
    _backends.append(backend)
    if len(_backends) > 1:
        return
    steps = [functools.partial(_wrap, path, hook) for path, hook in _HOOKS.items()]
    missing = []
    for step in (*steps, _forget_earlier_skips):
        try:
            step()
        except (ImportError, AttributeError) as error:
            missing.append(str(error))
    if missing:
        warn(
            f"fxcast cannot hook all of Dynamo in torch {torch.__version__}, so recurrent modules "
            "may compile slowly or stay in float32. Use a torch release that fxcast supports. "
            f"Cause: {'; '.join(missing)}"
        )
