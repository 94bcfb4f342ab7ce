"""Half arguments for an `autograd.Function` that Dynamo could not trace.

Such a function runs between graphs, where no pass sees it. Casting the arguments of the half
function around it would not do: that may also use float32 tensors which it was not given.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from fxcast.amp import _eager
from fxcast.policy import Policy, auto, options, rules
from fxcast.runtime import casts
from fxcast.torch_internals import autograd_functions, backends, regions


@regions.untraced
def in_half(apply: Callable[..., Any], callback: object) -> Callable[..., Any]:
    """`apply`, with casts around it if it is under a half rule between fxcast's graphs."""
    if rules.ambient.rule != "half" or not backends.is_ours(callback):
        return apply
    return functools.partial(_call, apply, options.parse(backends.options_of(callback)).policy)


@regions.untraced
def _call(apply: Callable[..., Any], policy: Policy, /, *args: Any, **kwargs: Any) -> Any:
    dtype = auto.settled(policy, (*args, *kwargs.values())).dtype
    narrowed = _eager.CastArguments("half", (args, kwargs), dtype)
    args, kwargs = narrowed.arguments
    result = apply(*args, **kwargs)
    narrowed.write_back()
    return casts.widen(result, torch.float32 if narrowed.casts else None)


PATCH = autograd_functions.intercepting(
    "an autograd function that breaks the graph gets no half arguments", in_half
)
