"""The `options` of `torch.compile(model, backend="fxcast")`."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from fxcast.errors import unknown, warn
from fxcast.policy import FIELDS, Policy, resolve, typed
from fxcast.torch_internals import backends, inductor

_OF_TORCH_COMPILE = ("backend", "disable", "dynamic", "fullgraph", "options")


class Options(NamedTuple):
    policy: Policy
    compiler: str | Callable[..., Any] = "inductor"
    mode: str | None = None
    inductor: dict[str, Any] | None = None
    verbose: bool = False


def _copied(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    return value if isinstance(value, tuple) or typed.is_single(value) else tuple(value)


def as_of_now(given: dict[str, Any]) -> dict[str, Any]:
    """A copy that no later edit reaches, and no reading uses up. Errors are left to `parse`."""
    own = {name: _copied(value) for name, value in given.items()}
    # The caller may give the same dict for another model.
    given.update({name: own[name] for name in own if isinstance(given[name], Iterator)})
    if isinstance(path := own.get("policy"), str | os.PathLike):
        with contextlib.suppress(OSError, ValueError):
            own["policy"] = Policy.load(path)
    return own


def _check_types(options: Options) -> None:
    if not isinstance(options.inductor or {}, Mapping):
        raise TypeError(
            '"inductor" takes a dict of Inductor\'s options, such as {"max_autotune": True}, got '
            f'{options.inductor!r}. To choose the compiler, give "compiler"'
        )
    if isinstance(options.verbose, str):
        warn(f'"verbose" takes True or False. Any text but "" is true, also {options.verbose!r}.')


def of_compiler(compiler: Any) -> Options | None:
    """Those that `torch.compile` has given one of Dynamo's compilers, if it is fxcast's."""
    return parse(backends.options_of(compiler)) if backends.is_ours(compiler) else None


def parse(given: Mapping[str, Any] | None, mode: str | None = None) -> Options:
    """`mode` is `torch.compile`'s own argument. A field of `Policy` overrides that of "policy"."""
    if not isinstance(given or {}, Mapping):
        raise TypeError(
            f'options must be a dict, got {given!r:.60}. Give a policy as options={{"policy": ...}}'
        )
    own = {"mode": mode, **(given or {})}
    fields = {name: own.pop(name) for name in FIELDS if name in own}
    for name in own:
        if name not in Options._fields:
            if inductor.has_option(name):
                raise ValueError(
                    f"unknown option {name!r}. It is one of Inductor's, so give it as "
                    f'options={{"inductor": {{"{name}": ...}}}}'
                )
            if name in _OF_TORCH_COMPILE:
                raise ValueError(
                    f"unknown option {name!r}. It is an argument of torch.compile, which goes "
                    "beside options, and which enable does not take. fxcast's options, each a "
                    f"keyword of enable, are {', '.join((*Options._fields, *FIELDS))}."
                )
            raise unknown("option", name, (*Options._fields, *FIELDS))
    options = Options(resolve(own.pop("policy", None), fields), **own)
    _check_types(options)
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
