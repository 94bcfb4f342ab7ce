"""Let a half part of a model feed a float32 part, and the reverse, as autocast does.

Where torch would refuse an op's operands for their dtypes, they take the dtype of its weight,
or else float32.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn.utils.rnn import PackedSequence

from fxcast.analysis import nodes
from fxcast.cells.call import CELL_OF, Call
from fxcast.enabled.state import current
from fxcast.policy import lists, names
from fxcast.runtime.casts import HALF_DTYPES, in_autocast
from fxcast.torch_internals import aten, fx_graphs, memory, nn_modules

_NORMS = lists.ops("group_norm layer_norm")
_WIDENED = lists.ops("bilinear cdist cross dot grid_sample kl_div prelu tensordot vdot") | {
    name for name in lists.BLACKLIST if "loss" in name or "entropy" in name
}
RECONCILED = (lists.WITH_PRODUCTS - {"sru"}) | _NORMS | _WIDENED

_CASTABLE = frozenset({torch.float32, *HALF_DTYPES})


def _common_dtype(name: str, operands: Sequence[Any]) -> torch.dtype | None:
    """None if the operands need no cast."""
    tensors = [x for x in operands if isinstance(x, Tensor) and x.dtype in _CASTABLE]
    # A mask may be float32 beside half queries.
    tensors = tensors[:3] if name in lists.ATTENTION else tensors
    if len({x.dtype for x in tensors}) < 2 or in_autocast(tensors[0]):
        return None
    if name in _WIDENED:
        return torch.float32
    if name in _NORMS:
        is_supported = tensors[0].is_cpu and tensors[1].dtype == torch.float32
        return None if is_supported else torch.float32
    weights = (x for x in tensors if x.dim() > 1 and memory.is_parameter_or_view(x))
    return next((x.dtype for x in weights), torch.float32)


def _map(arguments: Any, function: Callable[[Any], Any]) -> Any:
    return torch.fx.node.map_aggregate(arguments, function)


def _is_changed(tensor: Any, dtype: torch.dtype) -> bool:
    return isinstance(tensor, Tensor) and tensor.dtype in _CASTABLE and tensor.dtype != dtype


def reconcile(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """The arguments of a call in uncompiled code."""
    operands = list(nodes.tensors_in((args, list(kwargs.values()))))
    if "out" in kwargs or (dtype := _common_dtype(name, operands)) is None:
        return args, kwargs
    return _map((args, kwargs), lambda x: x.to(dtype) if _is_changed(x, dtype) else x)


def _is_planned(target: Any, name: str, args: Any) -> bool:
    """fxcast's own ops mix dtypes on purpose, unless they only stand in for torch's."""
    if not (aten.operator_name(target) or "").startswith("fxcast::"):
        return False
    if name not in CELL_OF:
        return True
    call = Call.of(name, args)
    return call.rounded[0].node is not call.weights[0].node


def _reconcile_traced(target: Any, args: Any, kwargs: Any, cast: fx_graphs.Cast) -> Any:
    name = names.canonical(names.spelling(target)) if current.running else ""
    if name not in RECONCILED or "out" in kwargs or _is_planned(target, name, args):
        return args, kwargs

    def traced(item: Any) -> Any:
        return nodes.value(item.node) if isinstance(item, Proxy) else None

    operands: list[Any] = []
    _map((args, kwargs), lambda x: operands.append(traced(x)))
    if (dtype := _common_dtype(name, operands)) is None:
        return args, kwargs
    return _map((args, kwargs), lambda x: cast(x, dtype) if _is_changed(traced(x), dtype) else x)


def for_recurrent(module: nn.RNNBase, args: Any, kwargs: dict[str, Any]) -> Any:
    """`nn.LSTM` and its kin check their input's dtype before any op can see it."""
    dtype = getattr(module, nn_modules.weight_names(module)[0]).dtype

    def cast(item: Any) -> Any:
        if isinstance(item, PackedSequence):
            return item.to(dtype) if _is_changed(item.data, dtype) else item
        if isinstance(item, tuple):
            return tuple([cast(part) for part in item])
        return item.to(dtype) if _is_changed(item, dtype) and not in_autocast(item) else item

    if dtype not in _CASTABLE:
        return args, kwargs
    return cast(args), {key: cast(value) for key, value in kwargs.items()}


PATCH = fx_graphs.casting_arguments(
    "a model with half and float32 parts does not compile", _reconcile_traced
)
