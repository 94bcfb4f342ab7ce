"""The `options` of `torch.compile(model, backend="fxcast")`."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from fxcast.errors import unknown
from fxcast.policy import FIELDS, Policy, resolve


class Options(NamedTuple):
    policy: Policy
    compiler: str | Callable[..., Any] = "inductor"
    mode: str | None = None
    inductor: dict[str, Any] | None = None
    verbose: bool = False


def parse(given: Mapping[str, Any] | None, mode: str | None = None) -> Options:
    """`mode` is `torch.compile`'s own argument. A field of `Policy` overrides that of "policy"."""
    own = {"mode": mode, **(given or {})}
    fields = {name: own.pop(name) for name in FIELDS if name in own}
    for name in own:
        if name not in Options._fields:
            raise unknown("option", name, (*Options._fields, *FIELDS))
    options = Options(resolve(own.pop("policy", None), fields), **own)
    compiler = options.compiler
    if compiler == "inductor":
        return options
    if options.inductor or options.mode not in (None, "default"):
        raise ValueError(
            f'"mode" and "inductor" are options of Inductor, but the compiler is {compiler!r}. '
            'Remove them, or the "compiler" option'
        )
    if not callable(compiler):
        names = set(torch.compiler.list_backends(exclude_tags=())) - {"fxcast"}
        if compiler not in names:
            raise unknown("compiler", compiler, names)
    return options
