"""One name for each op, whether it is spelt as a function, method, operator, module or ATen op."""

import functools
import operator
import re
from typing import Any

import torch
import torch.nn.functional as F

from fxcast.policy import lists
from fxcast.torch_internals import aten

_SPELLINGS = {
    "abs": "absolute",
    "acos": "arccos",
    "add": "iadd radd",
    "asin": "arcsin",
    "atan2": "arctan2",
    "batch_norm": "_native_batch_norm_legit_no_training sync_batch_norm",
    "cat": "concat concatenate",
    "clamp": "clip",
    "convolution": "_convolution",
    "cross": "linalg_cross",
    "cross_entropy": "cross_entropy_loss",
    "data": "_get_data_attr",
    "div": "divide itruediv rdiv rtruediv true_divide truediv",
    "ge": "greater_equal",
    "grid_sample": "grid_sampler",
    "group_norm": "native_group_norm",
    "gru_cell": "_thnn_fused_gru_cell",
    "gt": "greater",
    "layer_norm": "native_layer_norm",
    "le": "less_equal",
    "log_sigmoid": "logsigmoid",
    "log_softmax": "_log_softmax",
    "lstm_cell": "_thnn_fused_lstm_cell",
    "lt": "less",
    "matmul": "linalg_matmul rmatmul",
    "movedim": "moveaxis",
    "mul": "imul multiply rmul",
    "ne": "not_equal",
    "neg": "negative",
    "nll_loss": "nll_loss2d nll_loss_nd",
    "norm": "linalg_norm",
    "pad": "constant_pad_nd",
    "pow": "ipow rpow",
    "reshape": "_unsafe_view",
    "sigmoid": "expit",
    "softmax": "_softmax",
    "sub": "isub rsub subtract",
    "swapaxes": "swapdims",
    "T": "numpy_T",
    "threshold": "_threshold",
}
_CANONICAL = {other: name for name, others in _SPELLINGS.items() for other in others.split()}
_MODULE_SPELLINGS = {
    "bceloss": "binary_cross_entropy",
    "bcewithlogitsloss": "binary_cross_entropy_with_logits",
    "crossentropyloss": "cross_entropy",
    "kldivloss": "kl_div",
    "rnn": "rnn_tanh",
    "rnncell": "rnn_tanh_cell",
    "syncbatchnorm": "batch_norm",
    **dict.fromkeys(("upsample", "upsamplingbilinear", "upsamplingnearest"), "interpolate"),
}
_OWN_NAMESPACES = ("aten", "fxcast")


def spelling(target: Any) -> str:
    """A callable's own name. Anything from outside torch is qualified, so it matches no list."""
    if isinstance(target, str):
        return target
    if qualified := aten.operator_name(target):
        namespace, name = qualified.split("::")
        return name if namespace in _OWN_NAMESPACES else qualified
    name = getattr(target, "__name__", type(target).__name__)
    module = getattr(target, "__module__", None) or "torch"
    is_ours = module.partition(".")[0] in ("torch", "_operator", "builtins", "fxcast")
    if not is_ours or module.startswith(("torch.masked", "torch.sparse", "torch.ao")):
        return f"{module}.{name}"
    return name


@functools.cache
def canonical(name: str) -> str:
    """The name of the op that `name` spells, in place or not."""
    name = name.strip("_") if name.startswith("__") else name.removesuffix("_")
    name = name.removeprefix("special_")
    if name.lstrip("_").startswith("upsample"):
        return "interpolate"
    return _CANONICAL.get(name, name)


def of_module(cls: type) -> str:
    """The op that a `torch.nn` class stands for, or else its qualified name."""
    return _of_class(cls.__module__, cls.__name__)


@functools.cache
def _of_class(module: str, class_name: str) -> str:
    if module.startswith("torch.nn."):
        squashed = class_name.lower()
        by_squashed = {name.replace("_", ""): name for name in sorted(known())}
        for key in (squashed, re.sub(r"[123]d$", "", squashed)):
            if name := _MODULE_SPELLINGS.get(key) or by_squashed.get(key):
                return name
    return f"{module}.{class_name}"


def qualified(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def family(root: type[Any]) -> list[type[Any]]:
    """A class and all the subclasses that it has so far."""
    members = [root, *(member for child in root.__subclasses__() for member in family(child))]
    return list(dict.fromkeys(members))


def of_dtype(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@functools.cache
def known() -> frozenset[str]:
    """The names of torch's own ops."""
    namespaces = (torch.Tensor, F, operator, aten.torch_functions)
    public = {name for space in namespaces for name in dir(space) if name.islower()}
    spellings = {name for name in public if not name.startswith("_")} | aten.aten_names()
    return frozenset(map(canonical, spellings)) | lists.LISTED | lists.QUERIES
