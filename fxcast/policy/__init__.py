"""What the user decides: the half dtype, and exceptions to the lists."""

import dataclasses
import os
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import nn

from fxcast.errors import unknown
from fxcast.policy import file, names

_DTYPES = {
    **dict.fromkeys(("float16", "fp16", "f16", "half"), torch.float16),
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
}
_CACHE_MODES = ("auto", "frozen", "off")


class Pin(NamedTuple):
    """Keeps in float32 the calls of `op` that `module` itself makes."""

    module: str
    op: str
    code: str = ""
    """The source line of the call, stripped. Empty for every such call."""
    reason: str = ""


@dataclasses.dataclass(frozen=True, eq=False)
class Policy:
    """How to transform a model. Frozen and hashable.

    Args:
        dtype: `torch.float16` or `torch.bfloat16`, or a name such as "bf16".
        whitelist, blacklist: ops to run in half, or in float32, whatever the default lists say.
            An op is a name, a function, a `torch.ops` op or a `torch.nn` class.
        half_modules, float_modules: classes, or globs over the names of `named_modules()`. A rule
            covers all that is inside the module, and where both match, float32 wins.
        weight_cache: "auto", "frozen" or "off".
        kernels: False inserts casts only, and no fxcast ops.
        pins: single ops kept in float32, as `calibrate` finds them.
        scale_gradients: False leaves the range of float16 gradients to a `GradScaler`.
    """

    dtype: Any = torch.float16
    whitelist: Iterable[Any] = ()
    blacklist: Iterable[Any] = ()
    half_modules: Iterable[type[nn.Module] | str] = ()
    float_modules: Iterable[type[nn.Module] | str] = ()
    weight_cache: str = "auto"
    kernels: bool = True
    pins: Iterable[Pin] = ()
    scale_gradients: bool = True

    def __post_init__(self) -> None:
        checked = {
            "dtype": _dtype(self.dtype),
            "whitelist": _ops(self.whitelist),
            "blacklist": _ops(self.blacklist),
            "half_modules": _module_rules(self.half_modules),
            "float_modules": _module_rules(self.float_modules),
            "pins": tuple(dict.fromkeys(map(_pin, self.pins))),
        }
        for field, value in checked.items():
            object.__setattr__(self, field, value)
        if both := set(self.whitelist) & set(self.blacklist):
            raise ValueError(f"{sorted(both)} cannot be in both whitelist and blacklist; keep one")
        if self.weight_cache not in _CACHE_MODES:
            raise unknown("weight_cache", self.weight_cache, _CACHE_MODES)
        for field in ("kernels", "scale_gradients"):
            if not isinstance(getattr(self, field), bool):
                raise TypeError(f"{field} must be True or False, got {getattr(self, field)!r}")

    def _plain(self) -> dict[str, Any]:
        """The fields as a file holds them. A class is the same rule as its qualified name."""
        fields = {field: getattr(self, field) for field in FIELDS}
        for field in ("half_modules", "float_modules"):
            rules = (x if isinstance(x, str) else names.qualified(x) for x in fields[field])
            fields[field] = tuple(dict.fromkeys(rules))
        return fields | {"dtype": names.of_dtype(self.dtype)}

    def __eq__(self, other: object) -> bool:
        return self._plain() == other._plain() if isinstance(other, Policy) else NotImplemented

    def __hash__(self) -> int:
        return hash(tuple(self._plain().values()))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the dtype, and each field that is not at its default, as JSON. It is atomic."""
        defaults = Policy()._plain() | {"dtype": None}
        fields = {key: value for key, value in self._plain().items() if value != defaults[key]}
        if self.pins:
            fields["pins"] = [
                {key: text for key, text in pin._asdict().items() if text or key == "module"}
                for pin in self.pins
            ]
        file.write(path, fields)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Policy":
        """Read a file of at most 1 MiB. Nothing that it names is imported or run."""
        try:
            return cls(**file.read(path))
        except ValueError as error:
            raise ValueError(f"cannot load the policy file {path}: {error}") from None


FIELDS = tuple(field.name for field in dataclasses.fields(Policy))
PolicyOrPath = Policy | str | os.PathLike[str]


def resolve(policy: PolicyOrPath | None, fields: dict[str, Any]) -> Policy:
    """`policy`, or the default one, with `fields` overriding it."""
    if isinstance(policy, str | os.PathLike):
        if not os.path.exists(policy):
            raise FileNotFoundError(
                f"there is no policy file {os.path.abspath(policy)!r}. policy takes an "
                "fxcast.Policy, or a path for Policy.load. Give a dtype as the option dtype"
            )
        policy = Policy.load(policy)
    if policy is not None and not isinstance(policy, Policy):
        raise TypeError(
            "policy must be an fxcast.Policy or the path of a saved one, got "
            f"{type(policy).__name__}"
        )
    for field in fields:
        if field not in FIELDS:
            raise unknown("option", field, FIELDS)
    return dataclasses.replace(policy or Policy(), **fields)


def _dtype(dtype: object) -> torch.dtype:
    name = str(dtype).strip().lower().removeprefix("torch.")
    if name not in _DTYPES:
        raise unknown("half dtype", dtype, _DTYPES)
    return _DTYPES[name]


def _items(value: Any) -> tuple[Any, ...]:
    is_single = isinstance(value, str) or callable(value) or not isinstance(value, Iterable)
    return (value,) if is_single else tuple(value)


def _ops(given: Any) -> tuple[str, ...]:
    found = set()
    for op in _items(given):
        found.add(name := _op(op))
        # These classes stand for either nonlinearity.
        if str(getattr(op, "__name__", op)).rpartition(".")[2] in ("RNN", "RNNCell"):
            found.add(name.replace("tanh", "relu"))
    return tuple(sorted(found))


def _op(op: object) -> str:
    if isinstance(op, type) and issubclass(op, nn.Module):
        name = names.of_module(op)
    elif isinstance(op, str):
        name = _op_from_text(op)
    else:
        name = names.canonical(names.spelling(op))
    if name in names.known() or "::" in name:
        return name
    if callable(op):
        raise ValueError(
            f"{name} is not a torch op. Give a module class to half_modules or float_modules, and "
            "mark a function with fxcast.amp.half_function or float_function"
        )
    raise unknown("op", op, names.known())


def _op_from_text(text: str) -> str:
    """Accepts "softmax", "torch.linalg.norm", "aten::softmax", "aten.softmax.int", "Softmax"."""
    if "::" in text and not text.startswith("aten::"):
        return text
    parts = text.replace("::", ".").split(".")
    if "aten" in parts[:-1]:
        return names.canonical(parts[parts.index("aten") + 1])
    cls = getattr(nn, parts[-1], None)
    if isinstance(cls, type):
        return names.of_module(cls)
    is_prefixed = len(parts) > 1 and parts[-2] in ("linalg", "fft")
    return names.canonical("_".join(parts[-2:]) if is_prefixed else parts[-1])


def _pin(given: Any) -> Pin:
    if not isinstance(given, tuple | list | dict):
        raise TypeError(f"pins must be a list of (module name, op) pairs, but it holds {given!r}")
    pin = Pin(**given) if isinstance(given, dict) else Pin(*given)
    if not all(isinstance(text, str) for text in (pin.module, pin.code, pin.reason)):
        raise TypeError(f"a pin's module, code and reason are strings, got {given!r}")
    return pin._replace(op=_op(pin.op), code=pin.code.strip())


def _module_rules(rules: Any) -> tuple[type[nn.Module] | str, ...]:
    for rule in (rules := _items(rules)):
        if not isinstance(rule, str) and not (
            isinstance(rule, type) and issubclass(rule, nn.Module)
        ):
            raise TypeError(
                "a module rule is a subclass of nn.Module or a glob over the names of "
                f"named_modules(), got an instance of {type(rule).__name__}"
            )
    return tuple(dict.fromkeys(rules))
