"""The rules of random ops, whose numbers are drawn for all steps before the loop."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxcast.kernels.scan import values
from fxcast.kernels.scan.aten_ops import RULES, Call, rule
from fxcast.kernels.scan.inputs import Traced
from fxcast.kernels.scan.program import Unsupported
from fxcast.kernels.scan.values import Value, apply


@rule("exponential normal_functional rand_like randn_like uniform")
def _draw_like(call: Call, like: Value, *args: Any, **options: Any) -> Value:
    if any(isinstance(x, Value) for x in (*args, *options.values())):
        raise Unsupported("with parameters that are tensors")
    return call.inputs.draw(lambda empty: call.op(empty, *args, **options), call.result)


def _draw(fill: Callable[[Tensor], Tensor], call: Call, *args: Any, **options: Any) -> Value:
    if options.get("generator") is not None:
        raise Unsupported("with a generator of its own")
    return call.inputs.draw(fill, call.result)


RULES["rand"] = functools.partial(_draw, Tensor.uniform_)
RULES["randn"] = functools.partial(_draw, Tensor.normal_)


@rule("bernoulli")
def _bernoulli(call: Call, x: Value, *args: Any, **options: Any) -> Value:
    if args or "p" in options:
        return _draw_like(call, x, *args, **options)
    if call.inputs.keeps_draws:
        raise Unsupported("whose numbers must be eager mode's")
    floats = call._replace(result=call.result._replace(dtype=torch.float32))
    return apply("lt", RULES["rand"](floats, **options), x)


@rule("native_dropout")
def _dropout(call: Call, x: Value, p: float, train: bool | None) -> list[Value]:
    if train is False:
        return [x, values.expand(values.number(1), x.shape)]
    like: Traced = call.result[0]
    mask = call.inputs.draw(lambda empty: call.op(empty, p, train)[1], like, torch.bool)
    return [apply("mul", apply("mul", x, mask), 0.0 if p == 1 else 1 / (1 - p)), mask]
