"""What the user decides: the half dtype, and exceptions to the lists."""

import dataclasses
import os
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import nn

from fxcast.errors import unknown
from fxcast.policy import file, names, typed


class Pin(NamedTuple):
    """Keeps in float32 the calls of `op` in `module` and in all that is inside it."""

    module: str
    op: str
    code: str = ""
    """The source line of the call, stripped. Empty for every such call."""
    reason: str = ""


@dataclasses.dataclass(frozen=True, eq=False)
class Policy:
    """How to transform a model. Frozen and hashable.

    Args:
        dtype: `torch.float16` or `torch.bfloat16`, or a name such as "bf16". "auto" takes the
            faster of them on each graph's device, and float16 on a tie.
        whitelist, blacklist: ops to run in half, or in float32, whatever the default lists say.
            An op is a name, a function, a `torch.ops` op or a `torch.nn` class.
        half_modules, float_modules: classes, their names, or globs over those of `named_modules()`.
            A rule covers all that is inside the module, and where both match, float32 wins.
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
            "dtype": typed.dtype(self.dtype),
            "whitelist": typed.ops(self.whitelist),
            "blacklist": typed.ops(self.blacklist),
            "half_modules": typed.module_rules(self.half_modules),
            "float_modules": typed.module_rules(self.float_modules),
            "weight_cache": typed.weight_cache(self.weight_cache),
            "pins": tuple(dict.fromkeys(Pin(**pin) for pin in typed.pins(self.pins))),
        }
        for field, value in checked.items():
            object.__setattr__(self, field, value)
        if both := set(self.whitelist) & set(self.blacklist):
            raise ValueError(f"{sorted(both)} cannot be in both whitelist and blacklist; keep one")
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
        if not os.path.exists(policy := os.path.expanduser(policy)):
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
