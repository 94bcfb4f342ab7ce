"""Why a model gives NaN or infinity in float32 too, where no policy can help."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from fxcast.diagnose.outputs import tensors_of
from fxcast.diagnose.probes import Reading, Readings
from fxcast.diagnose.statistics import has_nan
from fxcast.diagnose.tracing import Call
from fxcast.policy import names
from fxcast.runtime.casts import HALF_DTYPES


class Failure(NamedTuple):
    text: str
    first: Reading | None


def _given(model: Any, call: Call) -> Iterator[tuple[str, Tensor]]:
    for key, argument in (*enumerate(call.args), *call.kwargs.items()):
        yield from ((f"input {key}", tensor) for tensor in tensors_of(argument))
    if isinstance(owner := getattr(model, "__self__", model), nn.Module):
        state = itertools.chain(owner.named_parameters(), owner.named_buffers())
        yield from ((f"weight {name}", tensor) for name, tensor in state)


def _fails_in_own_half(results: list[Reading]) -> str:
    """The half dtype of an op that is not finite in the run with no casts, if there is one."""
    uncast = (x.op.row for x in results if x.result.not_finite and not x.op.is_half)
    halves = [*map(names.of_dtype, HALF_DTYPES)]
    return next((row.dtype for row in uncast if row and row.dtype in halves), "")


def failure(model: Any, call: Call, outputs: list[Tensor], readings: Readings) -> Failure | None:
    """An infinity beside finite values may be a mask, and is no failure."""
    results = [reading for reading in readings.values() if reading.op.row]
    floating = [x.to_dense() for x in outputs if x.is_floating_point() and x.numel()]
    # An index of NaN looks like any other.
    is_nan = has_nan(outputs) if floating else any(x.result.has_nan for x in results[-1:])
    if not is_nan and all(x.isfinite().any() for x in floating):
        return None
    result = "NaN" if is_nan else "infinity"
    text = f"float32 fails too: it gives {result} without any half."
    if own := _fails_in_own_half(results):
        text = (
            f"The model gives {result} as it is, and runs in {own} by itself. If it is stored in "
            "half, call model.float() first. If it is transformed, give the original."
        )
    first = next(
        (x for x in results if (x.result.has_nan if is_nan else x.result.not_finite)), None
    )
    broken = [
        name
        for name, tensor in _given(model, call)
        if has_nan(tensor) or (isinstance(tensor, nn.Parameter) and has_nan(tensor * 0))
    ]
    if first and (row := first.op.row):
        broken.sort(key=lambda name: not name.startswith(f"weight {first.module}."))
        text += f" The first op to do so is {row.op} in {first.module or 'the model itself'}."
    return Failure(f"{text} The {broken[0]} is not finite." if broken else text, first)
