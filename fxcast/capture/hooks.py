"""Hooks that run while Dynamo traces, and change the trace only for fxcast's backend.

Dynamo gives a backend no say in tracing, and patching the traced functions themselves would reach
eager code and TorchScript. So a few of Dynamo's methods are wrapped instead. They also run for
other backends, only to note what those give up on: see `_narrow_skips`.
"""

import collections
import functools
import operator
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.utils import rnn

from fxcast.capture import (
    autocast_queries,
    bounded_deques,
    give_ups,
    loops,
    packed_sequence,
    sequences,
    sru_package,
)
from fxcast.cells import CELLS
from fxcast.ops.packed_sequence import count_sequences, pack
from fxcast.policy import options
from fxcast.torch_internals import backends, dispatcher, patches, regions
from fxcast.torch_internals.patches import Patch

Function = Callable[..., Any]
Variable = Any
"""One of Dynamo's `VariableTracker`s."""


def _for_op(function: Function, op: str) -> Function:
    return lambda *args, **kwargs: function(op, *args, **kwargs)


_FUSED_ON_CUDA = (torch.lstm_cell, torch.gru_cell)
_REPLACEMENTS: dict[Function | str, Function] = {
    nn.LSTM.forward: sequences.forward,
    nn.GRU.forward: sequences.forward,
    nn.RNN.forward: sequences.forward,
    nn.RNNBase.flatten_parameters: sequences.flatten_parameters,
    nn.RNNBase._update_flat_weights: sequences.update_flat_weights,
    **{getattr(torch, kind): _for_op(sequences.run, kind) for kind in CELLS},
    **{cell: _for_op(sequences.step, cell.__name__) for cell in _FUSED_ON_CUDA},
    rnn.pack_padded_sequence: packed_sequence.pack_padded_sequence,
    rnn.pack_sequence: packed_sequence.pack_sequence,
    rnn.pad_packed_sequence: packed_sequence.pad_packed_sequence,
    count_sequences: count_sequences,
    # The `sru` package builds an extension when it is imported, so it is known here by name.
    "sru.modules.SRU.forward": sru_package.packed_forward,
    "sru.ops.elementwise_recurrence_naive": sru_package.recurrence,
    "sru.ops.elementwise_recurrence_gpu": sru_package.cuda_recurrence,
}
_SKIPPED_BY_OTHERS = "fxcast"

_events: collections.Counter[str] = collections.Counter()
"""How often recurrent code was "left" to another backend, and how often it "refused" arguments."""


def _traces_stock_ops(compiler: Any) -> bool:
    """Whether the options ask for torch's own ops, and for a compiler that will trace them."""
    chosen = options.parse(backends.options_of(compiler))
    is_named = isinstance(chosen.compiler, str)
    return not chosen.policy.kernels and is_named and chosen.compiler != "eager"


def _claims(tx: Any) -> bool:
    ours = backends.is_ours(tx.output.compiler_fn)
    _events["left"] += not ours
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


def _is_plain_cuda(values: list[Variable]) -> bool:
    """Whether the tensors are on CUDA, in one dtype that autocast will not change."""
    nested = (x.realize().items if _is_a(x, tuple) else [x] for x in values)
    realized = (value.realize() for items in nested for value in items)
    kinds = {(x.device.type, x.dtype) for x in realized if _is_a(x, torch.Tensor)}
    return [device for device, _ in kinds] == ["cuda"] and not torch.is_autocast_enabled("cuda")


def _as_variable(function: Any) -> Variable:
    return torch._dynamo.variables.UserFunctionVariable(function)


def _call(tx: Any, function: Function, args: list[Variable], kwargs: Any) -> Variable:
    # A symbolic dropout rate would make Dynamo start again once the graph is compiled.
    with torch._dynamo.config.patch(specialize_float=True):
        try:
            return _as_variable(function).call_function(tx, args, kwargs)
        except torch._dynamo.exc.ObservedException:
            _events["refused"] += 1
            raise


def _replace_call(tx: Any, callee: Variable, function: Any, args: Any, kwargs: Any) -> Variable:
    """Trace what stands in for `function`, or return None if it is to be traced as it is."""
    if not isinstance(function, types.FunctionType | types.BuiltinFunctionType):
        return None
    if autocast_queries.is_query(function):
        is_ours = backends.is_ours(tx.output.compiler_fn)
        return autocast_queries.answer(tx, function.__name__) if is_ours else None
    name = f"{function.__module__}.{function.__qualname__}"
    replacement = _REPLACEMENTS.get(function) or _REPLACEMENTS.get(name)
    if function in _FUSED_ON_CUDA and not _is_plain_cuda([*args, *kwargs.values()]):
        return None
    if replacement is None or not _claims(tx):
        return None
    args = [*getattr(callee, "self_args", list)(), *args]
    values = [value.realize() for value in (*args, *kwargs.values())]
    if any(_is_a(value, torch.Tensor) and value.dtype.is_complex for value in values):
        return None
    if function is count_sequences:
        return _known_batch(tx, values[0])

    packs = function in (rnn.pack_padded_sequence, rnn.pack_sequence)
    takes_packed = any(_is_a(value, rnn.PackedSequence) for value in values)
    if (packs or takes_packed) and _traces_stock_ops(tx.output.compiler_fn):
        torch._dynamo.exc.unimplemented(
            gb_type="Packed sequence with kernels=False",
            context=name,
            explanation="torch's own ops for packed sequences cannot be compiled.",
            hints=['Give fxcast kernels=True or compiler="eager", or allow graph breaks.'],
        )
    # Without `fullgraph`, a graph break at packing keeps every later size one to branch on.
    if packs and not tx.fake_mode.shape_env.allow_dynamic_output_shape_ops:
        return None
    if replacement is sru_package.packed_forward:
        forward = _as_variable(function)
        return _call(tx, replacement, [forward, *args], kwargs) if takes_packed else None
    return _call(tx, replacement, args, kwargs)


def _redirect(field: str, call: Function, callee: Variable, tx: Any, args: Any, kwargs: Any) -> Any:
    result = _replace_call(tx, callee, getattr(callee, field, None), args, kwargs)
    return call(callee, tx, args, kwargs) if result is None else result


def _narrow_skips(
    convert: Function, self: Any, frame: Any, entry: Any, hooks: Any, state: Any, skip: int = 0
) -> Any:
    """Dynamo marks the code of a frame that it gives up on, and no backend sees it again.

    Where another backend gave up on something that fxcast captures, the mark goes in the frame's
    state instead, and holds for other backends alone. A call with bad arguments leaves no mark.
    """
    if _SKIPPED_BY_OTHERS in state and not backends.is_ours(self._torchdynamo_orig_backend):
        return state[_SKIPPED_BY_OTHERS]
    before = _events.copy()
    result = convert(self, frame, entry, hooks, state, skip + 1)
    if (events := _events - before) and result.guarded_code is None:
        result.apply_to_code = False
        if events["left"]:
            state[_SKIPPED_BY_OTHERS] = result
    return result


def _skip_for_now(convert: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
    """Under a dispatch mode, such as a count of FLOPs, Dynamo would give a frame up for good."""
    result = convert(self, *args, **kwargs)
    if dispatcher.count_modes() and result.guarded_code is None and backends.is_ours(self):
        result.apply_to_code = False
    return result


def _forget_earlier_skips(undo: object) -> None:
    """Frames skipped before the hooks were there get another try. Their compiled code is kept."""
    for reference in torch._dynamo.convert_frame.input_codes.seen:
        if (code := reference()) is not None:
            regions.set_frame_actions(code, "DEFAULT", "DEFAULT")


def _in_dynamo(*paths: str) -> list[str]:
    return [f"torch._dynamo.{path}" for path in paths]


_LOSS = "recurrent modules may compile slowly or stay in float32"
_FOR_REDIRECTS = _in_dynamo(
    "config:specialize_float",
    "exc:ObservedException",
    "exc:unimplemented",
    "source:CallFunctionNoArgsSource",
    "variables:UserFunctionVariable",
    "variables.builder:wrap_fx_proxy",
)


def _hook(name: str, path: str, hook: Function, relies_on: Sequence[str] = ()) -> Patch:
    return patches.wrapping(f"Dynamo: {name}", _LOSS, f"torch._dynamo.{path}", hook, relies_on)


_PATCHES = (
    _hook(
        "allow recurrent modules",
        "variables.builder:VariableBuilder.wrap_module",
        _allow_recurrent_modules,
        _in_dynamo("config:allow_rnn"),
    ),
    *(
        _hook(
            f"redirect {kind} functions",
            f"variables.{variable}.call_function",
            functools.partial(_redirect, field),
            _FOR_REDIRECTS,
        )
        for kind, variable, field in (
            ("Python", "functions:BaseUserFunctionVariable", "fn"),
            ("skipped", "functions:SkipFunctionVariable", "value"),
            ("built-in", "torch:TorchInGraphFunctionVariable", "value"),
        )
    ),
    _hook("keep other backends' skips apart", "convert_frame:ConvertFrame.__call__", _narrow_skips),
    patches.wrapping(
        "Dynamo: compile again after a dispatch mode",
        "one call under a dispatch mode leaves a model in float32",
        "torch._dynamo.convert_frame:CatchErrorsWrapper.__call__",
        _skip_for_now,
    ),
    Patch(
        "Dynamo: retry frames skipped before",
        _LOSS,
        _forget_earlier_skips,
        _in_dynamo("convert_frame:input_codes.seen"),
    ),
)


def install(backend: Function) -> None:
    """Capture recurrent code wherever Dynamo traces for `backend`."""
    backends.ours.append(backend)
    patches.install(*_PATCHES, *give_ups.PATCHES, bounded_deques.PATCH, loops.PATCH)
