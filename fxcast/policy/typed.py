"""Each field of a policy, from the ways in which people type it."""

import inspect
import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from fxcast.errors import unknown, warn
from fxcast.policy import names
from fxcast.torch_internals import aten

AUTO = "auto"
_DTYPES: dict[str, torch.dtype | str] = {
    AUTO: AUTO,
    **dict.fromkeys(("float16", "fp16", "f16", "half"), torch.float16),
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
}
_WIDE_DTYPES = ("float32", "fp32", "f32", "float", "tf32", "float64", "fp64", "double", "none")
_CACHE_MODES = ("auto", "frozen", "off")
_CACHE_SWITCHES = {"true": "auto", "on": "auto", "false": "off", "none": "off"}
_TORCH_NAMESPACES = ("aten", "at", "fxcast", "nn", "torch")
_CUSTOM_OP = re.compile(r"(\w+)::(\w+)(\.\w+)?|torch\.ops\.(\w+)\.(\w+)(\.\w+)?")
_DOTTED_NAME = re.compile(r"\w+((\.|::)\w+)*")
_PIN_FIELDS = ("module", "op", "code", "reason")


def dtype(given: object) -> torch.dtype | str:
    name = str(given).strip().lower().removeprefix("torch.")
    if name in _WIDE_DTYPES:
        raise ValueError(
            f"unknown half dtype {given!r}. To run in float32, leave fxcast out, or set "
            f'float_modules="*". Valid choices: {", ".join(sorted(_DTYPES))}.'
        )
    if name not in _DTYPES:
        raise unknown("half dtype", given, _DTYPES)
    return _DTYPES[name]


def weight_cache(given: object) -> str:
    name = str(given).strip().lower()
    if (mode := _CACHE_SWITCHES.get(name, name)) not in _CACHE_MODES:
        raise unknown("weight_cache", given, _CACHE_MODES)
    return mode


def is_single(given: object) -> bool:
    return isinstance(given, str) or callable(given) or not isinstance(given, Iterable)


def _items(given: Any) -> tuple[Any, ...]:
    if given is None:
        return ()
    return (given,) if is_single(given) else tuple(given)


def ops(given: Any) -> tuple[str, ...]:
    found = set()
    for item in _items(given):
        for op in re.findall(r"[^\s,;]+", item) if isinstance(item, str) else [item]:
            found.add(name := _op(op))
            # These classes stand for either nonlinearity.
            if str(getattr(op, "__name__", op)).rpartition(".")[2] in ("RNN", "RNNCell"):
                found.add(name.replace("tanh", "relu"))
    return tuple(sorted(found))


def _op(op: object) -> str:
    if isinstance(op, type) and issubclass(op, nn.Module):
        name = _op_of_class(op)
    elif isinstance(op, str):
        name = _op_from_text(op.strip())
    else:
        name = names.canonical(names.spelling(op))
    if name in names.known() or "::" in name:
        return name
    if callable(op):
        raise ValueError(
            f"{name} is not a torch op. Give a module class to half_modules or float_modules, and "
            "mark a function with fxcast.amp.half_function or float_function"
        )
    error = unknown("op", name if isinstance(op, str) else op, names.known())
    raise ValueError(f"{error} A module's name goes in half_modules or float_modules.")


def _op_of_class(cls: type) -> str:
    return "multi_head_attention_forward" if cls is nn.MultiheadAttention else names.of_module(cls)


def _op_from_text(text: str) -> str:
    """Accepts "softmax", "torch.linalg.norm", "aten::softmax", "aten.softmax.int", "Softmax"."""
    if not _DOTTED_NAME.fullmatch(text):
        raise ValueError(
            f'{text!r} is not the name of one op. Write "softmax", "nn.Softmax" or "library::op"'
        )
    parts = text.removeprefix("torch.ops.").replace("::", ".").split(".")
    if parts[0] not in _TORCH_NAMESPACES and ("::" in text or text.startswith("torch.ops.")):
        return _custom_op(text, parts)
    if "aten" in parts[:-1]:
        return names.canonical(parts[parts.index("aten") + 1])
    if len(parts) > 1 and not _is_in_torch(parts[0]):
        warn(
            f"The op rule {text!r} means every {parts[-1]}, in any module. To choose a module by "
            "its name, give that to float_modules or half_modules."
        )
    cls = getattr(nn, parts[-1], None)
    if isinstance(cls, type):
        return _op_of_class(cls)
    is_prefixed = len(parts) > 1 and parts[-2] in ("linalg", "fft")
    return names.canonical("_".join(parts[-2:]) if is_prefixed else parts[-1])


def _is_in_torch(prefix: str) -> bool:
    known = (*_TORCH_NAMESPACES, "F", "Tensor", "functional", "operator")
    return prefix in known or inspect.ismodule(vars(torch).get(prefix))


def _custom_op(text: str, parts: list[str]) -> str:
    """It may not exist yet: a policy can be loaded before the library that it speaks of."""
    if not _CUSTOM_OP.fullmatch(text):
        raise ValueError(f'{text!r} is not the name of an op. Write a custom one as "library::op"')
    if not aten.has_operator(*parts[:2]):
        warn(
            f"There is no op {text!r}, so the policy's rule for it matches nothing. Check its "
            "spelling, or first import the library that defines it."
        )
    return "::".join(parts[:2])


def pins(given: Any) -> list[dict[str, str]]:
    """Each pin's fields by name. One pin may stand for a list of them."""
    items = (given,) if isinstance(given, Mapping) or hasattr(given, "_fields") else _items(given)
    return list(map(_pin, items))


def _pin(given: Any) -> dict[str, str]:
    pin = dict(given) if isinstance(given, Mapping) else {}
    if isinstance(given, tuple | list) and len(given) <= len(_PIN_FIELDS):
        pin = dict(zip(_PIN_FIELDS, given, strict=False))
    if not {"module", "op"} <= pin.keys() <= set(_PIN_FIELDS):
        raise TypeError(
            'pins must be a list of (module name, op) pairs, such as [("head", "linear")], or of '
            f'dicts with "module", "op" and optionally "code" and "reason", but it holds {given!r}'
        )
    if not all(isinstance(text, str) for key, text in pin.items() if key != "op"):
        raise TypeError(f"a pin's module, code and reason are strings, got {given!r}")
    return pin | {"op": _op(pin["op"]), "code": pin.get("code", "").strip()}


def module_rules(given: Any) -> tuple[type[nn.Module] | str, ...]:
    for rule in (rules := _items(given)):
        if not isinstance(rule, str) and not (
            isinstance(rule, type) and issubclass(rule, nn.Module)
        ):
            raise TypeError(
                "a module rule is a subclass of nn.Module or a glob over the names of "
                f"named_modules(), got an instance of {type(rule).__name__}"
            )
    return tuple(dict.fromkeys(rules))
