"""Turn calls of torch.nn modules into calls of functions, so that their weights can be cast.

Only `symbolic_trace` leaves such calls. A module with hooks stays a call, because they must run.
"""

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.fx import Graph, Node, Proxy
from torch.nn.utils import parametrize
from torch.nn.utils.weight_norm import WeightNorm

from fxcast.analysis import nodes
from fxcast.analysis.shadows import has_own_forward
from fxcast.cells.call import STEPS, Call, split_parameters
from fxcast.ops import recurrent
from fxcast.passes.builder import Splicer, splicing
from fxcast.passes.context import Context
from fxcast.passes.open_attention import Projections, attend
from fxcast.policy import lists, names
from fxcast.runtime import attention, modules
from fxcast.torch_internals import aten, nn_modules


class Opened:
    """Stands in for `self` in a module's forward, and records what it reads and calls."""

    def __init__(self, module: nn.Module, path: str, splicer: Splicer) -> None:
        self._module, self._path, self._splicer = module, path, splicer

    def __getattr__(self, name: str) -> Any:
        module, path = self._module, f"{self._path}.{name}"
        if parametrize.is_parametrized(module, name):
            target = f"{self._path}.parametrizations.{name}"
            return self._splicer.create_proxy("call_module", target, (), {})
        for hook in nn_modules.pre_hooks(module):
            if isinstance(hook, WeightNorm) and hook.name == name:
                direction, norm = getattr(self, f"{name}_v"), getattr(self, f"{name}_g")
                return aten.weight_norm(direction, norm, hook.dim)
        found = getattr(module, name)
        if isinstance(found, torch.Tensor):
            return self._splicer.create_proxy("get_attr", path, (), {})
        if isinstance(found, nn.ModuleList):
            return [Opened(item, f"{path}.{i}", self._splicer) for i, item in enumerate(found)]
        if isinstance(found, nn.Module):
            return Opened(found, path, self._splicer)
        return found.__func__.__get__(self) if inspect.ismethod(found) else found

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        splicer, outer = self._splicer, self._splicer.meta
        stack = {**outer.get("nn_module_stack", {}), self._path: (self._path, type(self._module))}
        splicer.meta = {**outer, "nn_module_stack": stack}
        if forward := _forward_of(self._module, args, kwargs):
            result = forward(self, *args, **kwargs)
        else:
            result = splicer.create_proxy("call_module", self._path, args, kwargs)
        splicer.meta = outer
        return result

    def _itself(self) -> Proxy:
        return self._splicer.create_proxy("get_attr", self._path, (), {})

    def like_fast_path(self, output: Any, input: Any, *masks: Any) -> Any:
        if not attention.has_fast_path(self._module):  # type: ignore[arg-type]
            return output
        is_fast = self._splicer.call(attention.takes_fast_path, input, self._itself(), *masks)
        return attention.contiguous_if(output, is_fast)

    def in_training(self, input: Proxy) -> Any:
        return (
            self._splicer.call(modules.is_training, input, self._itself())
            if self.dropout
            else False
        )


def _conv_transpose(self: Opened, input: Proxy) -> Any:
    function = getattr(F, f"conv_transpose{len(self.kernel_size)}d")
    options = (self.stride, self.padding, self.output_padding, self.groups, self.dilation)
    return function(input, self.weight, self.bias, *options)


def _cell(self: Opened, input: Proxy, hx: Any = None) -> Any:
    op = names.of_module(_class_of(self._module))
    op = op.replace("tanh", getattr(self._module, "nonlinearity", "tanh"))
    if not isinstance(hx, Proxy):
        state = list(hx or ())
    elif nodes.op_name(hx.node) == op:
        state = [hx[0], hx[1]] if STEPS[op].has_cell_state else [hx]  # type: ignore[index]
    else:
        state = modules.state_list(hx)  # type: ignore[arg-type]
    weights = [self.weight_ih, self.weight_hh]
    biases = [self.bias_ih, self.bias_hh] if self.bias else []
    call = Call(op, input, state, weights, biases, weights)
    return self._splicer.call(recurrent.OPS[op], *call.args)


def _sequence(self: Opened, input: Proxy, hx: Any = None) -> Any:
    parameters = [getattr(self, name) for name in nn_modules.weight_names(self._module)]
    layers, both, splice = self.num_layers, self.bidirectional, self._splicer.call
    weights, biases = split_parameters(parameters, self.bias, layers, both)
    operands = splice(modules.sequence_operands, input, hx)
    data, batch_sizes, state = (splice(operator.getitem, operands, index) for index in range(3))
    options = layers, self.dropout, self.in_training(input), both, self.batch_first
    call = Call(self.mode.lower(), data, state, weights, biases, weights, batch_sizes, *options)
    return splice(modules.sequence_results, splice(recurrent.OPS[call.op], *call.args), input)


def _attention(
    self: Opened,
    query: Proxy,
    key: Proxy,
    value: Proxy,
    key_padding_mask: Any = None,
    need_weights: bool = True,
    attn_mask: Any = None,
    average_attn_weights: bool = True,
    is_causal: Any = False,
) -> Any:
    inputs: list[Any] = [query, key, value]
    if self.batch_first:
        swapped = {id(x): attention.sequence_first(x) for x in {id(x): x for x in inputs}.values()}
        inputs = [swapped[id(x)] for x in inputs]
    weight = self.in_proj_weight
    if weight is None:
        weight = [self.q_proj_weight, self.k_proj_weight, self.v_proj_weight]
    output, weights = attend(
        self._splicer,
        inputs,
        Projections(weight, self.in_proj_bias, self.out_proj.weight, self.out_proj.bias),
        self.num_heads,
        masks=(attn_mask, key_padding_mask),
        need_weights=need_weights,
        average=average_attn_weights,
        dropout=self.dropout * self.in_training(query),
        appended=[(self.bias_k, self.bias_v)] * (self._module.bias_k is not None)
        + [(None, None)] * self.add_zero_attn,
    )
    output = attention.sequence_first(output) if self.batch_first else output
    if query is key is value:
        output = self.like_fast_path(output, query, attn_mask, key_padding_mask)
    return output, weights


def _encoder_layer(
    self: Opened,
    src: Proxy,
    src_mask: Any = None,
    src_key_padding_mask: Any = None,
    is_causal: Any = False,
) -> Any:
    masks = (src_mask, src_key_padding_mask)
    if self.norm_first:
        mixed = src + self._sa_block(self.norm1(src), *masks)
        return self.like_fast_path(mixed + self._ff_block(self.norm2(mixed)), src)
    src = self.norm1(src + self._sa_block(src, *masks))
    return self.norm2(src + self._ff_block(src))


def _encoder(
    self: Opened,
    src: Proxy,
    mask: Any = None,
    src_key_padding_mask: Any = None,
    is_causal: Any = None,
) -> Any:
    for layer in self.layers:
        src = layer(src, src_mask=mask, src_key_padding_mask=src_key_padding_mask)
    return src if self.norm is None else self.norm(src)


def _decoder(self: Opened, tgt: Proxy, *args: Any, tgt_is_causal: Any = None, **kwargs: Any) -> Any:
    for layer in self.layers:
        tgt = layer(tgt, *args, **kwargs)
    return tgt if self.norm is None else self.norm(tgt)


def _transformer(self: Opened, *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(nn.Transformer.forward).bind(self, *args, **kwargs).arguments
    padding = given.get("src_key_padding_mask")
    memory = self.encoder(given["src"], mask=given.get("src_mask"), src_key_padding_mask=padding)
    masks = {k: v for k, v in given.items() if k.endswith("mask") and not k.startswith("src")}
    return self.decoder(given["tgt"], memory, **masks)


_TRACEABLE = (
    *(nn.Linear, nn.Bilinear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.PReLU),
    *(nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, nn.TransformerDecoderLayer),
)
_FORWARDS: dict[type, Callable[..., Any]] = {
    **{cls: cls.forward for cls in _TRACEABLE},
    **dict.fromkeys((nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d), _conv_transpose),
    **dict.fromkeys((nn.LSTMCell, nn.GRUCell, nn.RNNCell), _cell),
    **dict.fromkeys((nn.LSTM, nn.GRU, nn.RNN), _sequence),
    nn.MultiheadAttention: _attention,
    nn.TransformerEncoderLayer: _encoder_layer,
    nn.TransformerEncoder: _encoder,
    nn.TransformerDecoder: _decoder,
    nn.Transformer: _transformer,
}


_signature = functools.cache(inspect.signature)


def _class_of(module: nn.Module) -> type:
    return parametrize.type_before_parametrizations(module)


def _forward_of(module: nn.Module, args: Any, kwargs: Any) -> Callable[..., Any] | None:
    cls = _class_of(module)
    if nn_modules.has_hooks(module, ignoring=WeightNorm) or has_own_forward(module):
        return None
    is_activation = names.of_module(cls) in lists.FOLLOW - lists.STRUCTURAL
    forward = cls.forward if is_activation else _FORWARDS.get(cls)  # type: ignore[attr-defined]
    if forward is None:
        return None
    try:
        given = _signature(forward).bind(module, *args, **kwargs).arguments
    except TypeError:
        return None
    decided_later = any(
        isinstance(given.get(option), Proxy | Node)
        for option in ("need_weights", "average_attn_weights")
    )
    # Its nested-tensor path zeroes the padded outputs, and is chosen at run time.
    may_nest = getattr(module, "use_nested_tensor", False) and not module.training
    is_padded = given.get("src_key_padding_mask") is not None
    return None if decided_later or (may_nest and is_padded) else forward


def open_modules(graph: Graph, context: Context) -> None:
    for node in context.walk(graph.find_nodes(op="call_module")):
        module = nodes.attribute(node)
        if _forward_of(module, node.args, node.kwargs):
            with splicing(node) as splicer:
                args, kwargs = splicer.proxies((node.args, node.kwargs))
                splicer.finish(Opened(module, str(node.target), splicer)(*args, **kwargs))
