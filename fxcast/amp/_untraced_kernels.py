"""Half arguments for an `autograd.Function` that Dynamo could not trace.

Such a function runs between graphs, where no pass sees it. Casting the arguments of the half
function around it would not do: that may also use float32 tensors which it was not given.
"""

from typing import Any

import torch

from fxcast import casts, compat, rules
from fxcast.amp import _eager
from fxcast.capture import regions
from fxcast.capture.hooks import options_of
from fxcast.policy import FIELDS, resolve


@regions.untraced
def _half_dtype(function: type, callback: object) -> torch.dtype | None:
    is_users = not function.__module__.startswith(("torch.", "fxcast."))
    if rules.ambient.rule != "half" or not is_users or not regions.between_fxcast_graphs(callback):
        return None
    options = options_of(callback)
    return resolve(options.get("policy"), {k: options[k] for k in FIELDS if k in options}).dtype


@regions.untraced
def _apply_in_half(function: type, dtype: torch.dtype, args: Any, kwargs: Any) -> Any:
    narrowed = _eager.CastArguments("half", (args, kwargs), dtype)
    args, kwargs = narrowed.arguments
    result = compat.apply_autograd_function(function, *args, **kwargs)
    narrowed.write_back()
    return casts.widen(result, torch.float32 if narrowed.casts else None)


@regions.never_a_frame
def _apply(function: type, *args: Any, **kwargs: Any) -> Any:
    if dtype := _half_dtype(function, regions.frame_callback()):
        return _apply_in_half(function, dtype, args, kwargs)
    return compat.apply_autograd_function(function, *args, **kwargs)


def install() -> None:
    compat.intercept_autograd_functions(_apply)


def uninstall() -> None:
    compat.intercept_autograd_functions(None)
